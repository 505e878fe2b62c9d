"""Pretrained language models, loaded once per process and never changed."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ehr_models.errors import InputError
from ehr_models.ipdm.settings import HEADS
from ehr_models.protocol import Idle

_BERT_LAYOUT = ("bert", "electra", "roberta", "xlm-roberta", "camembert")
_REMEDY = (
    "Give --plm a hub name that this machine can download, or a folder with the model's config.json, tokenizer "
    "files, and model.safetensors or pytorch_model.bin."
)


@dataclass(frozen=True, eq=False)
class LanguageModel:
    model: Any
    tokenizer: Any
    head: str

    @property
    def words_VE(self) -> Tensor:
        return self.model.get_input_embeddings().weight.detach()

    @property
    def bert_layout(self) -> bool:
        """Whether its layers are BERT's, which `Expert` runs faster than their own `forward` does."""
        return self.model.config.model_type in _BERT_LAYOUT and not self.model.config.is_decoder

    @property
    def max_length(self) -> int:
        # RoBERTa numbers its positions from after the padding token.
        skipped = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", -1) + 1
        return min(
            self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 512) - skipped
        )


def load_language_model(plm: str, head: str) -> LanguageModel:
    for candidate in HEADS if head == "auto" else (head,):
        if checkpoint := _with_head(plm, candidate):
            return checkpoint
    if head in ("auto", "cls"):
        raise InputError(f"The checkpoint {plm} lacks some of its encoder's weights. Download or save it again.")
    raise InputError(
        f'The checkpoint {plm} has no pretrained {head} head. Set head to "auto", or choose another --plm.'
    )


NO_PROMPT = Idle(
    ("template",), ("plm", "head"), lambda plm, head: load_language_model(plm, head).head == "cls", "with the cls head"
)


@cache
def _with_head(plm: str, head: str) -> LanguageModel | None:
    """None if the checkpoint lacks weights that this head needs: random ones must never stand in for them."""
    config, tokenizer = _config_and_tokenizer(plm)
    if head == "discriminator" and config.model_type != "electra":
        return None
    kind = {"discriminator": "ElectraForPreTraining", "masked": "AutoModelForMaskedLM", "cls": "AutoModel"}[head]
    with torch.random.fork_rng(devices=[]):
        model, report = from_pretrained(kind, plm, weights_only=True, dtype=torch.float32, output_loading_info=True)
    if any(not name.startswith("pooler.") for name in report["missing_keys"]):
        return None
    if getattr(model.base_model, "pooler", None) is not None:
        model.base_model.pooler = None
    checkpoint = LanguageModel(model, tokenizer, head)
    if len(tokenizer) > len(checkpoint.words_VE):
        raise InputError(f"The tokenizer of {plm} has more words than its model. Save the two together.")
    return checkpoint


@cache
def _config_and_tokenizer(plm: str) -> tuple[Any, Any]:
    config, tokenizer = from_pretrained("AutoConfig", plm), from_pretrained("AutoTokenizer", plm)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no vocabulary
        raise InputError(f"{plm} has no tokenizer. Save the tokenizer in the same folder as the model.")
    if config.is_encoder_decoder or None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id):
        raise InputError(f"{plm} is not a text encoder. Give --plm a model such as ELECTRA, BERT or RoBERTa.")
    return config, tokenizer


def from_pretrained(kind: str, name: str, remedy: str = _REMEDY, **options: Any) -> Any:
    """`kind` is the name of a class of transformers."""
    import transformers

    logs, variable = transformers.logging, "DISABLE_SAFETENSORS_CONVERSION"
    verbosity, bars, before = logs.get_verbosity(), logs.is_progress_bar_enabled(), os.environ.get(variable)
    os.environ[variable] = "true"  # given only pytorch_model.bin, it would ask a service on the hub to convert it
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    loader = getattr(transformers, kind)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, JSON, safetensors and the tokenizers each raise their own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"The language model {name} could not be loaded: {reason} {remedy}") from error
    finally:  # this may be a user's own process
        os.environ.pop(variable) if before is None else os.environ.update({variable: before})
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()
