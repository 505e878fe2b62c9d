"""What a study can learn before its first trial: whether the language model suits the task, and what it will cost."""

import math
import time
from dataclasses import dataclass

import torch

from ehr_models.data.tabular.records import Records
from ehr_models.errors import InputError
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.model import IPDM
from ehr_models.ipdm.predictor import Description
from ehr_models.nn.precision import has_bf16
from ehr_models.protocol import Settings, Setup

# The share of a large product's speed that a whole step attains, and what a step costs whatever its size.
EFFICIENCY = {"cpu": 0.6, "cuda": 0.25}
SECONDS_PER_LAYER = {"cpu": 1.5e-3, "cuda": 3e-4}
TOKEN_BYTES = 100  # in a tokenizer's files


@dataclass(frozen=True, kw_only=True)
class Survey:
    head: str  # never "auto"
    longest: int  # of the training prompts, in tokens
    max_length: int
    dropped_clauses: int  # in all the splits given
    shortened_prompts: int
    weights_bytes: int  # of `weights()`; `state()` is three times as large
    checkpoint_bytes: int  # of the pretrained model and its tokenizer, as they are saved
    operations: float  # floating-point, in an epoch of training
    layer_passes: int  # in an epoch of training

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the results must know."""
        if not self.dropped_clauses:
            return ()
        return (
            f"{self.shortened_prompts:,} prompts exceeded the language model's {self.max_length} tokens and lost "
            f"{self.dropped_clauses:,} clauses from their ends. Fewer features or shorter descriptions would avoid it.",
        )

    def seconds_per_epoch(self, device: str = "cpu") -> float:
        """A rough guess from this device's speed at one product, on as many threads as PyTorch now uses."""
        kind = torch.device(device).type
        bf16 = kind == "cuda" and has_bf16(torch.device(device))
        size = 8192 if kind == "cuda" else 768
        square = torch.ones(size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
        seconds = math.inf
        for _ in range(4):
            started = time.perf_counter()
            (square @ square)[0, 0].item()
            seconds = min(seconds, time.perf_counter() - started)
        speed = EFFICIENCY[kind] * 2 * size**3 / seconds
        return self.operations / speed + self.layer_passes * SECONDS_PER_LAYER[kind]


def survey(settings: Settings, train: Records, *others: Records) -> Survey:
    """Raises InputError unless the language model loads and runs with this head, template and these classes.

    `others` count only towards the dropped clauses.
    """
    description = Description.fit(settings, train)
    config = description.config
    checkpoint = load_language_model(config.plm, config.head)
    try:
        model = IPDM(Setup(settings={**settings, "experts": 1, "top_k": 1}, train=train))
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        if checkpoint.bert_layout:
            raise
        raise InputError(
            f"{config.plm} does not run with the {config.head} head ({error}). "
            'Set head to "cls", or choose another --plm.'
        ) from error
    prompts, expert = model.prompts, model.network.experts[0]
    dropped = [~one.kept_SF for one in (prompts, *map(description.prompts, others))]

    layers, width = checkpoint.model.config.num_hidden_layers, checkpoint.model.config.hidden_size
    multiplied = sum(one.weight.numel() for one in expert.modules() if isinstance(one, torch.nn.Linear))
    whole_layers = layers - 5 / 6 if checkpoint.bert_layout else layers  # the last computes only keys and values
    lengths_S = prompts.lengths_S.astype(float)
    forward = whole_layers * (2 * multiplied / layers * lengths_S + 4 * width * lengths_S**2).sum()
    return Survey(
        head=config.head,
        longest=int(lengths_S.max()),
        max_length=prompts.frame.max_length,
        dropped_clauses=sum(int(dropped_SF.sum()) for dropped_SF in dropped),
        shortened_prompts=sum(int(dropped_SF.any(1).sum()) for dropped_SF in dropped),
        weights_bytes=config.experts * sum(tensor.nbytes for tensor in model.weights().values()),
        checkpoint_bytes=sum(tensor.nbytes for tensor in checkpoint.model.parameters())
        + TOKEN_BYTES * len(checkpoint.tokenizer),
        operations=3 * config.top_k * float(forward),
        layer_passes=model.steps_per_epoch * config.experts * layers,
    )
