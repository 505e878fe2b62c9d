"""Calibration, ROC and precision-recall curves, and a threshold, for the saved model of a two-class task.

A curve with a step for each sample would give away single patients' predictions and outcomes, so samples are pooled.

Shapes: N samples, B bins, T thresholds.
"""

from dataclasses import dataclass

import numpy as np

from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Split
from studies.engine.evaluation.intervals import estimates
from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.sections.subgroups import SMALLEST_GROUP
from studies.engine.report.words import number

CURVE_BINS, CALIBRATION_BINS = 40, 10


@dataclass(frozen=True)
class Bins:
    """Highest risk first."""

    samples_B: np.ndarray
    events_B: np.ndarray
    risk_B: np.ndarray  # the mean prediction


def pooled(risk_N: np.ndarray, truth_N: np.ndarray, patients: np.ndarray, most: int) -> Bins:
    """At most `most` bins of similar risk, each of at least SMALLEST_GROUP patients. Ties share a bin."""
    order = np.argsort(-risk_N, kind="stable")
    risk_N, truth_N, who = risk_N[order].astype(float), truth_N[order].astype(int), patients[order].tolist()
    starts = [0]
    seen: set[object] = set()
    for place, patient in enumerate(who):
        full = len(seen) >= SMALLEST_GROUP and place - starts[-1] >= len(who) / most
        if full and risk_N[place] != risk_N[place - 1]:
            starts.append(place)
            seen = set()
        seen.add(patient)
    if len(seen) < SMALLEST_GROUP:
        starts.pop()
    samples_B, cuts = np.diff([*starts, len(who)]), np.array(starts, int)
    return Bins(samples_B, np.add.reduceat(truth_N, cuts), np.add.reduceat(risk_N, cuts) / samples_B)


def best_threshold(risk_N: np.ndarray, truth_N: np.ndarray) -> float:
    """The risk at and above which an alarm maximises sensitivity plus specificity. It is nobody's own prediction."""
    risk_T = np.unique(risk_N)
    missed_T, cleared_T = (np.sort(risk_N[mask]).searchsorted(risk_T) / mask.sum() for mask in (truth_N, ~truth_N))
    best = (cleared_T - missed_T).argmax()
    below, above = float(risk_T[best - 1]) if best else 0.0, float(risk_T[best])
    rounded = (float(f"{(below + above) / 2:.{digits}g}") for digits in range(2, 18))
    return next((one for one in rounded if below < one < above), above)


def calibration(test: Split, risk_N: np.ndarray, train_rate: float) -> Section:
    title, truth_N = "Calibration, ROC and precision-recall", _truth(test)
    fine, coarse = (pooled(risk_N, truth_N, test.patients, most) for most in (CURVE_BINS, CALIBRATION_BINS))
    if not len(fine.samples_B) or not test.targets.can_rank_models:
        return Section(title, f"Curves need both classes among at least {SMALLEST_GROUP} test patients.")
    brier, plain = (float(np.mean((risk - truth_N) ** 2)) for risk in (risk_N, train_rate))
    rate, hits_B, alarms_B = truth_N.mean(), fine.events_B.cumsum(), fine.samples_B.cumsum()
    recall_B, false_B = hits_B / truth_N.sum(), (alarms_B - hits_B) / (~truth_N).sum()
    observed_B = coarse.events_B / coarse.samples_B
    top = max(coarse.risk_B.max(), observed_B.max())
    panels = [
        Panel(
            series=[Series(ideal[0], ideal[1], "dashed", colour=None), Series(x, y, "joined")],
            x_label=across,
            y_label=up,
        )
        for ideal, x, y, across, up in (
            (([0, top], [0, top]), coarse.risk_B, observed_B, "predicted risk", "observed rate"),
            (([0, 1], [0, 1]), [0, *false_B], [0, *recall_B], "1 - specificity", "sensitivity"),
            (([0, 1], [rate, rate]), recall_B, hits_B / alarms_B, "recall", "precision"),
        )
    ]
    rows: list[list[Cell]] = [[brier, plain, float(risk_N.mean()), float(rate)]]
    return Section(
        title,
        f"The Brier score is {brier:.3f}, {'better' if brier < plain else 'no better'} than the {plain:.3f} of giving "
        f"everyone the training rate; mean predicted risk is {risk_N.mean():.1%} and the observed rate {rate:.1%}.",
        [Figure("calibration", panels)],
        [Table("calibration", ["Brier score", "Brier score of the training rate", "mean risk", "observed rate"], rows)],
        f"The saved model, on test. Each point pools at least {SMALLEST_GROUP} patients; the reported areas are "
        "exact. Dashed lines show perfect calibration, and chance.",
        "" if brier < plain else "Do not read the model's outputs as risks until they are recalibrated.",
    )


def threshold(valid: Split, valid_risk_N: np.ndarray, test: Split, risk_N: np.ndarray) -> Section:
    title = "Decision threshold"
    if not valid.targets.can_rank_models:
        return Section(title, "No threshold can be chosen, because the validation patients lack a class.")
    chosen, metrics = best_threshold(valid_risk_N, _truth(valid)), ("sensitivity", "specificity", "f1", "accuracy")
    rows: list[list[Cell]] = []
    scores = []
    for name, cut in (("chosen on validation", chosen), ("usual", 0.5)):
        alarm_N = risk_N.astype(float) >= cut
        measured = estimates(test.targets, test.patients, [np.stack([~alarm_N, alarm_N], 1) * 1.0], seeded=False)
        scores.append([measured[metric].summary() for metric in metrics])
        rows.append([name, str(cut), *scores[-1]])
    sensitivity, specificity = (number(score["mean"]) for score in scores[0][:2])
    return Section(
        title,
        f"An alarm at a risk of {chosen} or more has test sensitivity {sensitivity} and specificity {specificity}.",
        tables=[Table("threshold", ["rule", "threshold", "sensitivity", "specificity", "F1", "accuracy"], rows)],
        caption="The threshold maximises the saved model's sensitivity plus specificity on validation, so it weighs "
        "both equally. The 95% intervals cover patients.",
    )


def _truth(split: Split) -> np.ndarray:
    assert isinstance(split.targets, ClassTargets)
    return split.targets.labels == 1
