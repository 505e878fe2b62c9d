"""What a verdict may claim. The chance that any of its claims is false is at most 5%.

That risk is divided among the rivals by weights that are fixed before test is seen (Bonferroni's inequality). An even
split would often miss the gain that matters most, so the rival that is strongest on validation gets most of it. With
folds the split is even, because one fold's validation patients are another's test patients.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ehr_models.metrics import sign
from studies.engine.evaluation.arms import ArmResult
from studies.engine.evaluation.intervals import TAIL, Estimate, difference, judge

STRONGEST_SHARE = 0.9


def headline_metric(summary: Mapping[str, Any]) -> str:
    """The objective, unless test leaves it undefined."""
    test = summary["test"]
    defined = [one for one in (summary["objective"], *test) if one in test and not math.isnan(test[one]["mean"])]
    return (defined or list(test))[0]


def with_intervals(claims: Mapping[str, Mapping[str, Any]]) -> int:
    return sum(not math.isnan(gain["low"]) for gain in claims.values())


def joint_gains(winner: Estimate, rivals: Sequence[Estimate], *, even: bool = False) -> list[dict[str, float]]:
    """Gains whose intervals hold together at 95%, each with its own "level". The strongest rival comes first."""
    others = len(rivals) - 1
    shares = [1 / len(rivals) for _ in rivals]
    if others > 0 and not even:
        shares = [STRONGEST_SHARE, *[(1 - STRONGEST_SHARE) / others] * others]
    return [
        difference(winner, rival, share * TAIL) | {"level": 1 - 2 * share * TAIL}
        for rival, share in zip(rivals, shares, strict=True)
    ]


def claims_of(winner: ArmResult[Any], rivals: Sequence[ArmResult[Any]]) -> dict[str, Any]:
    """Their part of summary.json. Beating an arm that did not learn shows nothing, so it has no claim."""
    learned = {one.arm.name: one.learned for one in (winner, *rivals) if one.test}
    claims: dict[str, Any] = {}
    if winner.test:
        metric = headline_metric({"test": winner.scores, "objective": winner.arm.objective})

        def strength(rival: ArmResult[Any]) -> float:
            return -math.inf if math.isnan(score := rival.strength(metric)) else sign(metric) * score

        fair = [one for one in rivals if learned.get(one.arm.name) and one.runs != winner.runs]
        fair.sort(key=strength, reverse=True)
        even = bool(winner.arm.study.data.design.folds)
        gains = joint_gains(winner.test[metric], [one.test[metric] for one in fair], even=even)
        for rival, gain in zip(fair, gains, strict=True):
            unearned = judge(gain) == "clear gain" and not winner.learned
            claims[rival.arm.name] = gain | {"claim": "no clear gain" if unearned else judge(gain)}
    return {"learned": learned, "strongest_rival": next(iter(claims), None), "claims": claims}
