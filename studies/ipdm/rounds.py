"""IPDM's default search, in rounds: the wording, the paper's rates, the template, and the two balance weights.

A sampler that draws all five at once spends its trials on hopeless rates, and tries few templates at a good one.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from ehr_models.ipdm.settings import DEFAULTS, PAPER_RATES
from ehr_models.ipdm.templates import STEMS, templates, variants
from studies.engine.space import Space
from studies.engine.study import Round
from studies.ipdm.costs import Size

# Most of the 14 rates are hopeless for any one model, so each wording is first tried at those that suit its size.
LIKELY_RATES = {
    "small": (("embedded", 1e-4), ("levels", 5e-4), ("embedded", 5e-5), ("digits", 5e-4), ("both", 5e-4)),
    "large": (("embedded", 1e-5), ("levels", 5e-5), ("embedded", 5e-5), ("digits", 5e-5), ("both", 5e-5)),
}
BALANCES = ((1.0, 1e-3), (0.5, 1.0), (0.5, 1e-3), (1.0, 1.0), (0.8, 0.1), (0.65, 0.01), (0.9, 0.01))


def rounds(task: str, size: Size) -> list[Round]:
    start = {"template": templates(task)[0], "hard_cap": DEFAULTS["hard_cap"], "soft_weight": DEFAULTS["soft_weight"]}
    return [
        Round(5, lambda leader: [start | {"wording": wording, "lr": lr} for wording, lr in LIKELY_RATES[size]]),
        Round(12, lambda leader: [{"lr": lr} for lr in sorted(PAPER_RATES, key=partial(_distance, leader["lr"]))]),
        Round(8, lambda leader: [{"template": template} for template in _spread_out(task)]),
        Round(5, lambda leader: [{"hard_cap": cap, "soft_weight": weight} for cap, weight in BALANCES]),
    ]


def likeliest_first(space: Space, size: Size) -> list[dict[str, Any]]:
    """A grid's points. A trial can fall behind only those that came before it."""
    likeliest = dict(LIKELY_RATES[size])["levels"]
    return sorted(space.grid() or [], key=lambda point: _distance(space.settings(point)["lr"], likeliest))


def _distance(rate: float, other: float) -> float:
    return abs(math.log(rate / other))


def _spread_out(task: str) -> list[str]:
    """The stems take turns, each with its marks in another order."""
    random = np.random.RandomState(0)
    by_stem = [random.permutation(variants(stem)).tolist() for stem in reversed(STEMS[task])]
    return [template for turn in zip(*by_stem, strict=True) for template in turn]
