"""IPDM's settings, their values in the paper, and their limits."""

import math
import operator
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ehr_models.errors import InputError
from ehr_models.ipdm.templates import SLOT, templates
from ehr_models.protocol import Idle, Settings

HEADS = ("discriminator", "masked", "cls")  # "auto" takes the first that the checkpoint has
WORDINGS = ("digits", "levels", "both", "embedded", "bare_digits", "bare_levels")
SCHEDULES = ("constant", "linear")
PAPER_RATES = tuple(float(f"{a}e-{b}") for b in range(7, 0, -1) for a in (1, 5))


@dataclass(frozen=True, kw_only=True)
class Config:
    plm: str = "google/electra-base-discriminator"
    head: str = "auto"
    template: str = templates("table")[0]
    wording: str = "digits"
    record_lr: float = 1e-3  # of the record vector, which only the wording "embedded" has
    experts: int = 2
    top_k: int = 1
    hard_cap: float = 0.8
    soft_weight: float = 0.01
    lr: float = 2e-5
    gate_speed: float = 1.0  # the gate's learning rate as a multiple of `lr`
    schedule: str = "constant"
    batch_size: int = 16
    weight_decay: float = 0.01
    dropout: float = 0.1


PAPER: dict[str, Any] = {name: value for name, value in asdict(Config()).items() if name != "record_lr"}
DEFAULTS = PAPER | {"embedded.record_lr": Config.record_lr}

IDLE = (
    Idle(("hard_cap", "soft_weight", "gate_speed"), ("experts",), lambda experts: experts == 1, "with one expert"),
    Idle(("hard_cap",), ("top_k", "experts"), operator.eq, "when top_k equals experts"),
)

Rule = tuple[Callable[[Any], bool], str]


def _one_of(*choices: str) -> Rule:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


def _number(allowed: Callable[[float], bool], limits: str) -> Rule:
    def is_valid(value: Any) -> bool:
        return (
            isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value) and allowed(value)
        )

    return is_valid, f"a number {limits}"


_COUNT: Rule = (lambda value: type(value) is int and value >= 1, "a whole number of at least 1")
_RULES: dict[str, Rule] = {
    "plm": (lambda value: isinstance(value, str) and bool(value.strip()), "a hub name or a folder"),
    "head": _one_of("auto", *HEADS),
    "template": (
        lambda value: isinstance(value, str) and value.count(SLOT) == 1,
        f'text with {SLOT} in it once, such as "patient will : {SLOT}"',
    ),
    "wording": _one_of(*WORDINGS),
    "record_lr": _number(lambda value: value > 0, "above 0"),
    "experts": _COUNT,
    "top_k": _COUNT,
    "hard_cap": _number(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "soft_weight": _number(lambda value: value >= 0, "of at least 0"),
    "lr": _number(lambda value: value > 0, "above 0"),
    "gate_speed": _number(lambda value: value > 0, "above 0"),
    "schedule": _one_of(*SCHEDULES),
    "batch_size": _COUNT,
    "weight_decay": _number(lambda value: value >= 0, "of at least 0"),
    "dropout": _number(lambda value: 0 <= value < 1, "of at least 0 and below 1"),
}


def check_settings(settings: Settings) -> Config:
    """Refuse a bad value. What is not named takes the paper's value."""
    for name, value in settings.items():
        if name not in _RULES:
            raise InputError(f"IPDM has no setting {name!r}. Its settings are {', '.join(_RULES)}.")
        is_valid, wanted = _RULES[name]
        if not is_valid(value):
            raise InputError(f"{name} is {value!r}; it must be {wanted}.")
    config = Config(**settings)
    if config.top_k > config.experts:
        raise InputError(f"top_k={config.top_k} exceeds experts={config.experts}; lower top_k or add experts.")
    return config
