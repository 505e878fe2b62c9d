"""What a two-class model's risks are worth: calibration, the alarms at a threshold, and net benefit.

Every measure is a ratio of sums over patients, so all resamples together cost one matrix product. The calibration slope
and intercept are fitted once, and a resample moves them by a Newton step, which gives the sandwich variance.

Shapes: N samples, P patients, R resamples, T thresholds, K sums.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from ehr_models.metrics import ClassTargets, Targets
from ehr_models.protocol import Split
from studies.engine.evaluation.intervals import estimates

SUREST = 1e-7  # a risk of exactly 0 or 1 has no log odds
CALIBRATION = ("brier", "mean_risk", "calibration_intercept", "calibration_slope")
DECISIONS = ("sensitivity", "specificity", "ppv", "npv", "f1", "accuracy")


@dataclass(frozen=True)
class Risks:
    """One model's, for the samples of a split."""

    risk_N: np.ndarray
    threshold: float | np.ndarray | None  # for each sample where folds chose their own; None if none was chosen

    @classmethod
    def of(cls, predictions: np.ndarray, valid: Targets, valid_predictions: np.ndarray) -> "Risks":
        return cls(predictions[:, 1].astype(float), chosen_threshold(valid, valid_predictions))

    @property
    def alarm_N(self) -> np.ndarray:
        return self.risk_N > 0.5 if self.threshold is None else self.risk_N >= self.threshold


def has_two_classes(targets: Targets) -> bool:
    return isinstance(targets, ClassTargets) and len(targets.classes) == 2


def truth_of(targets: Targets) -> np.ndarray:
    assert isinstance(targets, ClassTargets)
    return targets.labels == 1


def chosen_threshold(valid: Targets, predictions: np.ndarray) -> float | None:
    """The risk at and above which an alarm maximises sensitivity plus specificity. It is nobody's own prediction."""
    if not (has_two_classes(valid) and valid.can_rank_models) or np.ptp(risk_N := predictions[:, 1]) == 0:
        return None
    risk_T, truth_N = np.unique(risk_N), truth_of(valid)
    missed_T, cleared_T = (np.sort(risk_N[mask]).searchsorted(risk_T) / mask.sum() for mask in (truth_N, ~truth_N))
    best = (cleared_T - missed_T).argmax()
    below, above = float(risk_T[best - 1]) if best else 0.0, float(risk_T[best])
    rounded = (float(f"{(below + above) / 2:.{digits}g}") for digits in range(2, 18))
    return next((one for one in rounded if below < one < above), above)


def net_benefit_at(cut: float) -> str:
    return f"net_benefit_at_{cut:g}"


def measure_risks(split: Split, risks: Risks, cuts: Sequence[float] = ()) -> dict[str, dict[str, float]]:
    """CALIBRATION, DECISIONS and the net benefit at each of `cuts`, with intervals over patients."""
    truth_N, risk_N, alarm_N = truth_of(split.targets), risks.risk_N, risks.alarm_N
    patient_N = np.unique(split.patients, return_inverse=True)[1]

    def ratio(top_N: np.ndarray, bottom_N: np.ndarray | None = None) -> np.ndarray:
        return np.stack([np.bincount(patient_N, top_N), np.bincount(patient_N, bottom_N)], 1)

    intercept_N, slope_N = _recalibration(risk_N, truth_N)
    hit_N, clear_N = alarm_N & truth_N, ~alarm_N & ~truth_N
    ratios = {
        "brier": ratio((risk_N - truth_N) ** 2),
        "mean_risk": ratio(risk_N),
        "calibration_intercept": ratio(intercept_N),
        "calibration_slope": ratio(slope_N),
        "sensitivity": ratio(hit_N, truth_N),
        "specificity": ratio(clear_N, ~truth_N),
        "ppv": ratio(hit_N, alarm_N),
        "npv": ratio(clear_N, ~alarm_N),
        "f1": ratio(2.0 * hit_N, 1.0 * alarm_N + truth_N),
        "accuracy": ratio(hit_N | clear_N),
    } | {net_benefit_at(cut): ratio((risk_N >= cut) * np.where(truth_N, 1, -cut / (1 - cut))) for cut in cuts}
    targets = _Ratios(truth_N * 1, ("no", "yes"), sums_P2=ratios)
    measured = estimates(targets, patient_N, [risk_N], seeded=False)
    return {name: estimate.summary() for name, estimate in measured.items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Ratios(ClassTargets):
    """The measures of one model, from each patient's part of their numerators and denominators."""

    sums_P2: Mapping[str, np.ndarray]

    @property
    def metrics(self) -> tuple[str, ...]:
        return tuple(self.sums_P2)

    def limits(self, metric: str) -> tuple[float, float]:
        return (-np.inf, np.inf) if metric.startswith(("calibration", "net_benefit")) else (0, 1)

    def scores(self, predictions: np.ndarray) -> dict[str, float]:
        with np.errstate(invalid="ignore"):
            return {name: float(np.divide(*sums_P2.sum(0))) for name, sums_P2 in self.sums_P2.items()}

    def by_patient(
        self, predictions: np.ndarray, weights_RP: np.ndarray, patient_N: np.ndarray
    ) -> dict[str, np.ndarray]:
        totals_KR = (weights_RP @ np.hstack(list(self.sums_P2.values()))).T
        with np.errstate(invalid="ignore"):
            return dict(zip(self.sums_P2, totals_KR[::2] / totals_KR[1::2], strict=True))


def _recalibration(risk_N: np.ndarray, truth_N: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the intercept (at a slope of 1) and the slope: each sample's influence plus the estimate, so their mean."""
    odds_N, undefined_N = logit(risk_N.clip(SUREST, 1 - SUREST)), np.full(len(risk_N), np.nan)
    if truth_N.all() or not truth_N.any():
        return undefined_N, undefined_N
    intercept = brentq(lambda shift: expit(odds_N + shift).mean() - truth_N.mean(), -50, 50)
    fitted_N = expit(odds_N + intercept)
    intercept_N = intercept + (truth_N - fitted_N) / np.mean(fitted_N * (1 - fitted_N))
    # Where the classes do not overlap, the slope is infinite; where all risks are equal, there is none.
    if odds_N[truth_N].min() >= odds_N[~truth_N].max() or odds_N[truth_N].max() <= odds_N[~truth_N].min():
        return intercept_N, undefined_N
    inputs_N2, line = np.stack([np.ones_like(odds_N), (odds_N - odds_N.mean()) / odds_N.std()], 1), np.zeros(2)
    for _ in range(100):
        fitted_N = expit(inputs_N2 @ line)
        curvature = (inputs_N2.T * (fitted_N * (1 - fitted_N))) @ inputs_N2 / len(risk_N)
        steps_N2 = (inputs_N2 * (truth_N - fitted_N)[:, None]) @ np.linalg.pinv(curvature)
        if np.abs(step := steps_N2.mean(0)).max() < 1e-8:
            return intercept_N, (line[1] + steps_N2[:, 1]) / odds_N.std()
        line += step
    return intercept_N, undefined_N
