"""Which of the searched settings matter.

The trials cannot say: the sampler chose them, most were cut short, and the winner is partly the luckiest. So the winner
is trained again beside one variant for each setting, over shared fresh seeds, and the pairs are compared on validation.
The intervals hold jointly at 95%.

Shapes: S seeds, R resamples.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from ehr_models.storage import digest
from studies.engine.evaluation.intervals import FEWEST_PATIENTS, Estimate, estimates
from studies.engine.jobs import Job
from studies.engine.space import Range, is_ordered
from studies.engine.storage.record import Run
from studies.engine.tuning.search import Search, seed_for

ERROR_RATE = 0.05
# The seeds that each look has, and its share of that. The second is for variants that more seeds could settle.
LOOKS = ((3, 0.2), (8, 0.8))
WITHIN_REACH = 0.6  # of the margin that the last look would have
NEGLIGIBLE = 0.1  # of the winner's lead over chance
MATTERS, NO_EFFECT, UNSETTLED = "matters", "no detectable effect", "too little evidence"

# Trains the jobs. Each gives its validation predictions under "valid", beside its probe's; or its state, if it broke.
Train = Callable[[Sequence[Job]], Sequence[Mapping[str, np.ndarray] | str]]


@dataclass(frozen=True)
class Variant:
    key: str
    value: Any
    among: int  # how many values the trials' scores chose it from


@dataclass(frozen=True)
class Gap:
    """By how much one model is ahead of another under the same seeds, with the parts of one seed's variance."""

    mean: float
    seeds: int
    rarest: int
    of_patients: float = math.nan  # what all seeds agree on, which the search may have selected for
    of_both: float = math.nan  # their disagreement about single patients
    of_seeds: float = math.nan

    @classmethod
    def between(cls, first: Sequence[Estimate], second: Sequence[Estimate]) -> "Gap":
        gaps_S = first[0].sign * np.array([a.scores_S[0] - b.scores_S[0] for a, b in zip(first, second, strict=True)])
        gaps_SR = np.array([a.resampled_SR[0] - b.resampled_SR[0] for a, b in zip(first, second, strict=True)])
        defined_R, seeds, rarest = np.isfinite(gaps_SR).all(0), len(gaps_S), first[0].rarest
        if seeds < 2 or rarest < FEWEST_PATIENTS or defined_R.mean() < 0.9:
            return cls(float(gaps_S.mean()), seeds, rarest)
        gaps_SR = gaps_SR[:, defined_R]
        of_both = (gaps_SR - gaps_SR.mean(1, keepdims=True)).var(0, ddof=1).mean()
        of_patients = max(gaps_SR.mean(0).var(ddof=1) - of_both / seeds, 0)
        return cls(float(gaps_S.mean()), seeds, rarest, of_patients, of_both, max(gaps_S.var(ddof=1) - of_both, 0))

    def margin(self, chance: float, selections: float, seeds: int | None = None) -> float:
        """Half an interval that errs by that `chance`, if the patients' luck was the best of so many `selections`."""
        seeds, tail = seeds or self.seeds, chance / 2
        resampled = self.of_patients * (ndtri(tail / selections) / ndtri(tail)) ** 2 + self.of_both / seeds
        if not (variance := resampled + self.of_seeds / seeds) > 1e-20:
            return variance
        freedom = variance**2 / (resampled**2 / (self.rarest - 1) + (self.of_seeds / seeds) ** 2 / (seeds - 1))
        return float(stdtrit(freedom, 1 - tail) * math.sqrt(variance))


def variants_of(search: Search, winner: Run) -> list[Variant]:
    """For each setting, the value that is likeliest to differ: the far end of a range, or the worst choice so far."""
    space, variants = search.study.space, []
    for key, own in winner.params.items():
        if (domain := space.dimensions.get(key)) is None:
            continue
        if is_ordered(domain):
            values, count = _ends_farthest_first(own, domain), 1
        else:
            assert isinstance(domain, list)
            tried = [run for run in search.runs if key in run.params and run.valid]
            best = {run.params[key]: run.sort_key for run in sorted(tried, key=lambda run: run.sort_key)}
            values, count = sorted(domain, key=lambda value: best.get(value, (math.inf,))), max(1, len(best) - 1)
        if others := [value for value in values if value != own and space.allows({**winner.params, key: value})]:
            variants.append(Variant(key, others[0], count))
    return variants


class Confirmation:
    """The runs of the winner, which is the variant None, and of its variants."""

    def __init__(self, search: Search, winner: Run, train: Train) -> None:
        self.search, self.winner, self.train = search, winner, train
        self.valid = search.study.data.valid
        metrics = self.valid.targets.metrics
        self.metric = search.objective if search.objective in metrics else metrics[0]
        self.outcomes: dict[Variant | None, list[Any]] = defaultdict(list)
        self.scores: dict[Variant | None, list[Estimate | None]] = defaultdict(list)

    @property
    def own(self) -> list[Mapping[str, np.ndarray]]:
        return [outcome for outcome in self.outcomes[None] if not isinstance(outcome, str)]

    def extend(self, variants: Sequence[Variant], seeds: int) -> None:
        wanted = [(one, number) for one in (None, *variants) for number in range(len(self.outcomes[one]), seeds)]
        outcomes = self.train([_job(self.search, self.winner, *pair) for pair in wanted])
        for (one, _), outcome in zip(wanted, outcomes, strict=True):
            self.outcomes[one].append(outcome)
            self.scores[one].append(None if isinstance(outcome, str) else self._measured(outcome["valid"]))

    def gap(self, variant: Variant) -> Gap | None:
        pairs = [(a, b) for a, b in zip(self.scores[None], self.scores[variant], strict=False) if a and b]
        return Gap.between([a for a, _ in pairs], [b for _, b in pairs]) if pairs else None

    def lead_over_chance(self) -> Gap:
        shuffled = (np.random.default_rng(seed).permutation(one["valid"]) for seed, one in enumerate(self.own))
        return Gap.between(list(filter(None, self.scores[None])), list(map(self._measured, shuffled)))

    def why_nothing_can_be_found(self) -> str:
        """A model that has learned nothing still has settings that happen to suit the validation patients."""
        if len(self.own) < 2:
            return "the winner did not train to its end again"
        lead = self.lead_over_chance()
        if math.isnan(error := math.sqrt(lead.of_patients + lead.of_both / lead.seeds)):
            return "there are too few validation patients"
        learned = lead.mean > -ndtri(ERROR_RATE / len(self.search.runs)) * error
        return "" if learned else "the winner's lead over chance could be the luck of the search"

    def parts(self) -> dict[str, float]:
        """The winner's mean score, under "valid", and that of each array from the study's `parts`."""
        score = self.valid.targets.scores
        return {name: float(np.mean([score(one[name])[self.metric] for one in self.own])) for name in self.own[0]}

    def _measured(self, predictions: np.ndarray) -> Estimate:
        return estimates(self.valid.targets, self.valid.patients, [predictions])[self.metric]


def find(search: Search, winner: Run, train: Train) -> dict[str, Any]:
    """The part of summary.json that has a finding for each searched setting."""

    def unsettled(why: str) -> dict[str, dict[str, Any]]:
        idle = "it does not act at the winner's settings"
        return {
            key: {"finding": UNSETTLED, "winner": winner.params.get(key), "why": why if key in winner.params else idle}
            for key in search.study.space.dimensions
        }

    runs, variants = Confirmation(search, winner, train), variants_of(search, winner)
    findings = unsettled("it can take no other value at the winner's settings")
    if not variants:
        return {"findings": findings}
    if not runs.valid.targets.can_rank_models:
        return {"findings": unsettled("the validation patients lack a class")}
    runs.extend([], LOOKS[0][0])
    if why := runs.why_nothing_can_be_found():
        return {"findings": unsettled(why)}
    # Any trial could have won, and led to its own comparisons.
    selections = len(search.runs) * float(np.mean([one.among for one in variants]))
    negligible, open_ones = NEGLIGIBLE * runs.lead_over_chance().mean, variants
    for seeds, share in LOOKS:
        runs.extend(open_ones, seeds)
        gaps, open_ones = {one: runs.gap(one) for one in open_ones}, []
        for one, gap in gaps.items():
            found = findings[one.key] = findings[one.key] | {"against": one.value, "seeds": seeds, "why": ""}
            if gap is None:
                diverges = set(map(str, runs.outcomes[one])) == {"diverged"} and len(runs.own) == seeds
                found |= (
                    {"finding": MATTERS, "why": "the variant diverged"} if diverges else {"why": "the variant failed"}
                )
                continue
            margin = gap.margin(share * ERROR_RATE / len(variants), selections)
            last_margin = gap.margin(LOOKS[-1][1] * ERROR_RATE / len(variants), selections, LOOKS[-1][0])
            found["effect"] = {"mean": gap.mean, "low": gap.mean - margin, "high": gap.mean + margin}
            if abs(gap.mean) > margin + 1e-9:
                found["finding"] = MATTERS
            elif abs(gap.mean) + margin < negligible:
                found["finding"] = NO_EFFECT
            elif abs(gap.mean) > WITHIN_REACH * last_margin:
                open_ones.append(one)
        if not open_ones:
            break
    return {"findings": findings, "confirmation": {"metric": runs.metric, **runs.parts()}}


def most_runs(dimensions: int) -> int:
    return (dimensions + 1) * LOOKS[-1][0] * bool(dimensions)


def _job(search: Search, winner: Run, variant: Variant | None, number: int) -> Job:
    study, change = search.study, {variant.key: variant.value} if variant else {}
    name = f"{winner.label} with {variant.key}={variant.value}" if variant else f"{winner.label} as it is"
    return study.job(
        settings := study.space.settings({**winner.params, **change}),
        seed_for(search.options.seed, "confirmation", number),
        key=f"confirmation-{digest(search.name, settings, number, variant is None)}",
        kind="confirmation",
        name=f"{name[:200]}, seed {number + 1}",
        objective=search.objective,
        ends_on_plateau=search.options.prune,
        predicts=True,
        probe=None if variant else study.parts,
    )


def _ends_farthest_first(own: Any, domain: list[Any] | Range) -> list[Any]:
    if isinstance(domain, list):
        ordered = sorted(domain)
        return sorted(ordered, key=lambda value: -abs(ordered.index(value) - ordered.index(own)))
    scale = math.log if domain.log else float
    return sorted((domain.low, domain.high), key=lambda end: -abs(scale(end) - scale(own)))
