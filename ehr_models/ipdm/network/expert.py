"""One expert: a whole language model, and the head that turns it into class scores.

Shapes: R rows, L tokens, E embedding width, H hidden width, Q positions that the head reads, C classes.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from ehr_models.ipdm.language_model import LanguageModel
from ehr_models.ipdm.prompts import Frame
from ehr_models.nn.dropout import Dropout

# Not cuDNN's kernel, which plans anew for every shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Expert(nn.Module):
    pool_QC: Tensor

    def __init__(self, checkpoint: LanguageModel, frame: Frame, dropout: float) -> None:
        super().__init__()
        self.head, self.bert_layout = checkpoint.head, checkpoint.bert_layout
        # The copy leaves out the two vocabulary-sized tables: it is given embeddings, and scores class words only.
        replacements: dict[int, Any] = {id(checkpoint.model.get_input_embeddings()): nn.Identity()}
        if self.head == "masked":
            decoder = checkpoint.model.get_output_embeddings()
            replacements |= {id(decoder): _class_words(decoder, frame.class_pieces), id(decoder.bias): None}
        self.model = deepcopy(checkpoint.model, replacements).requires_grad_()
        for name, module in list(self.model.named_modules()):
            if isinstance(module, nn.Dropout):
                self.model.set_submodule(name, Dropout(dropout))
        if self.head == "cls":
            self.classifier = nn.Linear(self.model.config.hidden_size, len(frame.class_pieces))
            nn.init.normal_(self.classifier.weight, std=0.02)
        if self.head == "discriminator":
            means = (torch.full((len(pieces), 1), 1 / len(pieces)) for pieces in frame.class_pieces)
            self.register_buffer("pool_QC", torch.block_diag(*means), persistent=False)

    def forward(self, words_RLE: Tensor, real_RL: Tensor, read_RQ: Tensor) -> Tensor:
        """Class scores, R by C."""
        if self.bert_layout:
            output = self._encode(words_RLE, real_RL, read_RQ).float()
        else:
            output = self.model(inputs_embeds=words_RLE, attention_mask=real_RL.long())[0]
            output = _at(output, read_RQ).float()
        with torch.autocast(words_RLE.device.type, enabled=False):
            if self.bert_layout and self.head != "cls":
                for part in self.model.children():
                    output = output if part is self.model.base_model else part(output)
            if self.head == "discriminator":
                return -output @ self.pool_QC  # a high logit means "replaced", and the right class looks original
            return self.classifier(output[:, 0]) if self.head == "cls" else output[:, 0]

    def hidden(self, words_RLE: Tensor, real_RL: Tensor, read_RQ: Tensor) -> Tensor:
        """The encoder's output at the read positions, R by Q by H."""
        if self.bert_layout:
            return self._encode(words_RLE, real_RL, read_RQ)
        return _at(self.model.base_model(inputs_embeds=words_RLE, attention_mask=real_RL.long())[0], read_RQ)

    def _encode(self, words_RLE: Tensor, real_RL: Tensor, read_RQ: Tensor) -> Tensor:
        """The encoder's output at the read positions, which are all that the last layer computes.

        Unlike the encoder's own `forward`, this never looks at the mask on the host, so a CUDA graph can hold it.
        """
        encoder = self.model.base_model
        hidden_RLH = encoder.embeddings(inputs_embeds=words_RLE)
        if hasattr(encoder, "embeddings_project"):
            hidden_RLH = encoder.embeddings_project(hidden_RLH)
        *layers, last = encoder.encoder.layer
        with sdpa_kernel(_ATTENTION):
            for layer in layers:
                own = layer.attention.self
                hidden_RLH = _attend(layer, hidden_RLH, real_RL, *_project(hidden_RLH, own.query, own.key, own.value))
            own, read_RQH = last.attention.self, _at(hidden_RLH, read_RQ)
            return _attend(last, read_RQH, real_RL, own.query(read_RQH), *_project(hidden_RLH, own.key, own.value))


def _project(hidden_RLH: Tensor, *maps: nn.Linear) -> tuple[Tensor, ...]:
    """Several linear maps in one product."""
    weight, bias = torch.cat([one.weight for one in maps]), torch.cat([one.bias for one in maps])
    return linear(hidden_RLH, weight, bias).chunk(len(maps), -1)


def _attend(layer: Any, hidden: Tensor, real_RL: Tensor, *query_key_value: Tensor) -> Tensor:
    """A BERT layer from its attention on."""
    own = layer.attention.self
    query, key, value = (one.unflatten(-1, (own.num_attention_heads, -1)).transpose(1, 2) for one in query_key_value)
    dropout = own.dropout.p if own.training else 0.0
    if dropout and hidden.is_cpu:  # no fused kernel there has dropout
        barred = torch.where(real_RL[:, None, None], 0.0, -torch.inf).to(query.dtype)
        context = own.dropout(((query * query.shape[-1] ** -0.5) @ key.mT + barred).softmax(-1)) @ value
    else:
        context = scaled_dot_product_attention(query, key, value, real_RL[:, None, None], dropout)
    hidden = layer.attention.output(context.transpose(1, 2).flatten(2), hidden)
    return layer.output(layer.intermediate(hidden), hidden)


def _at(output: Tensor, read_RQ: Tensor) -> Tensor:
    return output.gather(1, read_RQ if output.ndim == 2 else read_RQ[..., None].expand(-1, -1, output.shape[-1]))


@torch.no_grad()
def _class_words(decoder: nn.Linear, class_pieces: list[list[int]]) -> nn.Linear:
    """The masked-word decoder's rows for the classes. A name of several pieces starts as their mean."""
    chosen = nn.Linear(decoder.in_features, len(class_pieces), bias=decoder.bias is not None)
    for name, weight in chosen.named_parameters():
        weight.copy_(torch.stack([getattr(decoder, name)[pieces].mean(0) for pieces in class_pieces]))
    return chosen
