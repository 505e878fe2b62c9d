"""Intervals that cover both sources of luck: which patients were tested, and which seeds were trained.

A mean's variance is its variance over resampled patients, plus the seeds' variance over their number. Part of the
seeds' spread is only their disagreement about single patients. Resampling has counted that part already, so it is
taken off. Few seeds or few patients leave the variance itself uncertain, so the interval uses Student's t with
Satterthwaite's degrees of freedom.

Shapes: S seeds, R resamples, N samples, P patients.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from ehr_models.metrics import ClassTargets, Targets, sign

RESAMPLES = 400
WEIGHTS_AT_ONCE = 20_000_000
FEWEST_PATIENTS = 5  # for an interval
TAIL = 0.025

Interval = Mapping[str, float]  # "mean", "low" and "high"; the bounds are NaN where there is no interval


@dataclass(frozen=True)
class Estimate:
    """One model's metric."""

    scores_S: np.ndarray
    resampled_SR: np.ndarray
    patients: int
    rarest: int  # the patients in the smallest class, on whom the metric mostly rests
    seeded: bool = True  # False if every seed gives the same model
    constant: bool = False  # True if it says the same of every patient
    limits: tuple[float, float] = (0, 1)
    sign: int = 1  # -1 where lower is better

    def as_trained(self) -> "Estimate":
        """Of these very seeds' mean, so that only the patients are left to chance."""
        scores_S, resampled_SR = self.scores_S.mean(keepdims=True), self.resampled_SR.mean(0, keepdims=True)
        return replace(self, scores_S=scores_S, resampled_SR=resampled_SR, seeded=False)

    def summary(self) -> dict[str, float]:
        """With one seed, the interval covers patients alone."""
        mean = float(self.scores_S.mean())
        margin = _margin(self.resampled_SR.mean(0), [self])
        sd = float(self.scores_S.std(ddof=1)) if len(self.scores_S) > 1 else np.nan if self.seeded else 0.0
        return {
            "mean": mean,
            "sd": sd,
            "low": float(np.maximum(mean - margin, self.limits[0])),
            "high": float(np.minimum(mean + margin, self.limits[1])),
        }


def difference(first: Estimate, second: Estimate, tail: float = TAIL) -> dict[str, float]:
    """How much better `first` is, paired on the same patients. One seed of a seeded model gives no interval."""
    mean, span = first.sign * float(first.scores_S.mean() - second.scores_S.mean()), np.ptp(first.limits)
    unknown = any(one.seeded and len(one.scores_S) < 2 for one in (first, second))
    resampled_R = first.resampled_SR.mean(0) - second.resampled_SR.mean(0)
    margin = np.nan if unknown else _margin(resampled_R, [first, second], tail)
    return {
        "mean": mean,
        "low": float(np.maximum(mean - margin, -span)),
        "high": float(np.minimum(mean + margin, span)),
    }


def judge(gain: Interval) -> Literal["clear gain", "clear loss", "no clear gain", "cannot tell"]:
    if np.isnan(gain["low"]):
        return "cannot tell"
    return "clear gain" if gain["low"] > 0 else "clear loss" if gain["high"] < 0 else "no clear gain"


def estimates(
    targets: Targets, patients: np.ndarray, predictions: Sequence[np.ndarray], *, seeded: bool = True
) -> dict[str, Estimate]:
    """Each metric of one model, from its predictions under each seed. Equal `patients` get equal resamples."""
    patient_N = np.unique(patients, return_inverse=True)[1]
    rarest = count = int(patient_N.max()) + 1
    if isinstance(targets, ClassTargets):
        rarest = min(len(np.unique(patient_N[targets.labels == label])) for label in np.unique(targets.labels))
    constant = all((one == one[0]).all() for one in predictions)
    plain = [targets.scores(one) for one in predictions]
    chunks = [[targets.by_patient(one, weights, patient_N) for one in predictions] for weights in _resamples(patient_N)]
    return {
        metric: Estimate(
            np.array([scores[metric] for scores in plain]),
            np.hstack([[scores[metric] for scores in chunk] for chunk in chunks]),
            count,
            rarest,
            seeded,
            constant,
            targets.limits(metric),
            sign(metric),
        )
        for metric in targets.metrics
    }


def _resamples(patient_N: np.ndarray) -> Iterator[np.ndarray]:
    count, random, at_once = patient_N.max() + 1, np.random.default_rng(0), max(1, WEIGHTS_AT_ONCE // len(patient_N))
    for done in range(0, RESAMPLES, at_once):
        drawn_RP = random.integers(count, size=(min(at_once, RESAMPLES - done), count))
        cells = (drawn_RP + count * np.arange(len(drawn_RP))[:, None]).ravel()
        yield np.bincount(cells, minlength=drawn_RP.size).reshape(drawn_RP.shape).astype(float)


def _margin(resampled_R: np.ndarray, models: Sequence[Estimate], tail: float = TAIL) -> float:
    """Half the width of the interval that leaves `tail` on either side."""
    defined_R, patients, rarest = np.isfinite(resampled_R), models[0].patients, models[0].rarest
    # Resamples that often miss a class come from too few patients to say anything.
    if patients < FEWEST_PATIENTS or rarest < 2 or defined_R.mean() < 0.9:
        return np.nan
    of_patients = resampled_R[defined_R].var(ddof=1) * patients / (patients - 1)
    parts = [(of_patients, min(rarest, RESAMPLES) - 1)]
    for one in models:
        if (seeds := len(one.scores_S)) > 1:
            resampled_SR = one.resampled_SR[:, defined_R]
            counted = (resampled_SR - resampled_SR.mean(1, keepdims=True)).var(0, ddof=1).mean()
            parts.append((max(one.scores_S.var(ddof=1) - counted, 0) / seeds, seeds - 1))
    variance, margin = sum(part for part, _ in parts), 0.0
    if variance > 1e-20:
        freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
        margin = float(stdtrit(freedom, 1 - tail) * np.sqrt(variance))
    if of_patients < 1e-20 and not all(one.constant for one in models):
        # Resampling cannot show an error that no patient showed. This is the highest rate that could have gone unseen.
        return max(margin, 1 - tail ** (1 / rarest))
    return margin
