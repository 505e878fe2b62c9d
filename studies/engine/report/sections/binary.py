"""Calibration, curves, the decision threshold and the decision curve of a two-class task.

A curve with a step for each sample would give away single patients' predictions and outcomes, so samples are pooled.

Shapes: N samples, B bins, T thresholds.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ehr_models.protocol import Split
from studies.engine.evaluation.intervals import Interval
from studies.engine.evaluation.risks import CALIBRATION, DECISIONS, Risks, measure_risks, net_benefit_at, truth_of
from studies.engine.report.cohort.cells import SMALLEST_GROUP, is_small
from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.words import metric_name, number, with_interval

CURVE_BINS, CALIBRATION_BINS = 40, 10
ODDS_AGAINST_RATE = np.geomspace(1 / 6, 6, 11)  # where a decision curve is drawn, around the observed rate
# An interval that lies wholly outside these calls for recalibration.
TOLERATED = {"calibration_intercept": (-0.1, 0.1), "calibration_slope": (0.9, 1.1)}
Measures = Mapping[str, Mapping[str, Interval]]  # by model and measure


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


def risk_sections(test: Split, models: Mapping[str, Risks], caption: str) -> list[Section]:
    """They are about the first of `models`, with the others beside it. `caption` says which fits on which patients."""
    truth_N = truth_of(test.targets)
    if len(np.unique(test.patients)) < SMALLEST_GROUP or not test.targets.can_rank_models:
        return [Section("Calibration", f"Risks can be judged only on {SMALLEST_GROUP} patients, with both classes.")]
    odds_T = ODDS_AGAINST_RATE * truth_N.sum() / (~truth_N).sum()
    cuts = sorted({float(f"{odds / (1 + odds):.2g}") for odds in odds_T} - {1.0})
    measures = {
        label: measure_risks(test, risks, list(_showable_cuts(cuts, risks.risk_N, test.patients)))
        for label, risks in models.items()
    }
    return [
        _calibration(test, next(iter(models.values())).risk_N, measures, caption),
        _threshold(models, measures),
        _decision_curve(float(truth_N.mean()), cuts, measures),
    ]


def _calibration(test: Split, risk_N: np.ndarray, measures: Measures, caption: str) -> Section:
    truth_N, ours = truth_of(test.targets), next(iter(measures.values()))
    fine, coarse = (pooled(risk_N, truth_N, test.patients, most) for most in (CURVE_BINS, CALIBRATION_BINS))
    rate, hits_B, alarms_B = float(truth_N.mean()), fine.events_B.cumsum(), fine.samples_B.cumsum()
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
    brier, plain = ours["brier"]["mean"], rate * (1 - rate)
    rows: list[list[Cell]] = [[label, *(one[name] for name in CALIBRATION)] for label, one in measures.items()]
    rows.append(["the observed rate for everyone", plain, rate, None, None])
    off = any(ours[name]["high"] < low or ours[name]["low"] > high for name, (low, high) in TOLERATED.items())
    return Section(
        "Calibration, ROC and precision-recall",
        f"The Brier score is {brier:.3g}, {'better' if brier < plain else 'no better'} than the {plain:.3g} of giving "
        f"everyone the observed rate; mean predicted risk is {risk_N.mean():.1%} and the observed rate {rate:.1%}, "
        f"with a calibration slope of {with_interval(ours['calibration_slope'])}.",
        [Figure("calibration", panels)],
        [Table("calibration", ["model", *map(metric_name, CALIBRATION)], rows)],
        f"{caption} The 95% intervals cover patients. An intercept below 0 means that risks run high, and a slope "
        f"below 1 that they are too extreme. Each point pools at least {SMALLEST_GROUP} patients; the reported areas "
        "are exact. Dashed lines show perfect calibration, and chance.",
        "Do not read the model's outputs as risks until they are recalibrated." * (off or brier >= plain),
    )


def _threshold(models: Mapping[str, Risks], measures: Measures) -> Section:
    first, ours = next(iter(models.values())), next(iter(measures.values()))
    rows: list[list[Cell]] = [
        [label, _threshold_text(risks), *(measures[label][name] for name in DECISIONS)]
        for label, risks in models.items()
    ]
    sensitivity, specificity, ppv, npv = (number(ours[name]["mean"]) for name in DECISIONS[:4])
    return Section(
        "Decision threshold",
        "No threshold was chosen on validation. "
        * (first.threshold is None)
        + f"An alarm from a risk of {_threshold_text(first)} has sensitivity {sensitivity}, specificity {specificity}, "
        f"PPV {ppv} and NPV {npv}.",
        tables=[Table("threshold", ["model", "threshold", *map(metric_name, DECISIONS)], rows)],
        caption="Each threshold maximises its model's sensitivity plus specificity on validation, so it weighs both "
        "equally. It is 0.5 where none was chosen. The 95% intervals cover patients.",
    )


def _threshold_text(risks: Risks) -> str:
    if risks.threshold is None:
        return "0.5"
    low, high = float(np.min(risks.threshold)), float(np.max(risks.threshold))
    return str(low) if low == high else f"{low} to {high}, by fold"


def _showable_cuts(cuts: Sequence[float], risk_N: np.ndarray, patients: np.ndarray) -> Iterator[float]:
    """Two net benefits tell the outcomes of the patients between their thresholds, so those must not be few."""
    patient_N, shown = np.unique(patients, return_inverse=True)[1], 0.0
    for cut in cuts:
        groups = (risk_N >= shown) & (risk_N < cut), risk_N >= cut
        if not any(is_small(np.count_nonzero(np.bincount(patient_N[rows]))) for rows in groups):
            shown = cut
            yield cut


def _decision_curve(rate: float, cuts: Sequence[float], measures: Measures) -> Section:
    everyone = {cut: rate - (1 - rate) * cut / (1 - cut) for cut in cuts}
    curves = {
        label: {cut: one[net_benefit_at(cut)] for cut in cuts if net_benefit_at(cut) in one}
        for label, one in measures.items()
    }
    ours, floor = next(iter(curves.values())), -rate / 4
    above_floor = [cut for cut in cuts if everyone[cut] > floor]
    low, high = ([np.maximum(one[end], floor) for one in ours.values()] for end in ("low", "high"))
    series = [
        Series(list(ours), low, "band", until=high),
        Series(above_floor, [everyone[cut] for cut in above_floor], "line", "alarm for everyone", None),
        Series([cuts[0], cuts[-1]], [0, 0], "dashed", "alarm for nobody", None),
        *(
            Series(list(curve), [max(one["mean"], floor) for one in curve.values()], "joined", label, colour)
            for colour, (label, curve) in enumerate(curves.items())
        ),
    ]
    useful = [cut for cut, benefit in ours.items() if benefit["mean"] > max(0, everyone[cut]) + 1e-12]
    rows: list[list[Cell]] = [[f"{cut:g}", everyone[cut], *(one.get(cut) for one in curves.values())] for cut in cuts]
    return Section(
        "Decision curve",
        f"Acting on the model has a higher net benefit than acting on everyone or on nobody at {len(useful)} of the "
        f"{len(ours)} thresholds shown"
        + (f", the lowest {useful[0]:g} and the highest {useful[-1]:g}." if useful else "."),
        [Figure("decision_curve", [Panel(series=series, x_label="threshold", y_label="net benefit")])],
        [Table("decision_curve", ["threshold", "alarm for everyone", *curves], rows)],
        "Net benefit is true alarms per sample, less false alarms weighted by the threshold's odds. The 95% intervals "
        "cover patients, and the figure is cut off a little below zero. A threshold is left out where it would set "
        f"apart fewer than {SMALLEST_GROUP} patients.",
    )
