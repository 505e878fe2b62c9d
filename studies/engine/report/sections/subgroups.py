"""The winner's test score by sex and by age, without giving away a small group."""

import math
from collections.abc import Sequence

import numpy as np

from ehr_models.metrics import ClassTargets, Targets, sign
from ehr_models.protocol import Split
from studies.engine.evaluation.folds import pool
from studies.engine.evaluation.intervals import estimates
from studies.engine.report.charts import interval_panel
from studies.engine.report.cohort.cells import SMALLEST_GROUP
from studies.engine.report.content import Cell, Figure, Section, Table
from studies.engine.report.words import metric_name, number

UNKNOWN = "unknown"


def showable(groups: np.ndarray, patients: np.ndarray) -> dict[str, int]:
    """The groups that may be shown, with their patients.

    The whole less the shown groups describes the hidden ones together, so they too must add up to a large enough group.
    """
    sizes = {str(name): len(np.unique(patients[groups == name])) for name in np.unique(groups)}
    shown = {name: size for name, size in sizes.items() if size >= SMALLEST_GROUP and name != UNKNOWN}
    # Someone who aged into a hidden band is also in a shown one. Subtracting the counts leaves only those who are not.
    hidden = ~np.isin(groups, list(shown))
    if shown and hidden.any() and len(np.setdiff1d(patients[hidden], patients[~hidden])) < SMALLEST_GROUP:
        del shown[min(shown, key=shown.__getitem__)]
    return shown


def subgroups(
    test: Split, predictions: Sequence[np.ndarray], metric: str, whose: str = "The winner on test"
) -> Section:
    return subgroups_over([(test, predictions)], metric, whose)


def subgroups_over(folds: Sequence[tuple[Split, Sequence[np.ndarray]]], metric: str, whose: str) -> Section:
    """Each fold has its test split and its seeds' predictions, and a group's score is its mean over them."""
    title, name, tests = "Subgroups", metric_name(metric), [test for test, _ in folds]
    if not tests[0].groups or type(tests[0].targets).take is Targets.take:
        return Section(title, "The data gives neither sex nor age.")
    scores, sizes, gaps, whole = {}, {}, [], True
    for kind in tests[0].groups:
        groups = np.concatenate([test.groups[kind] for test in tests])
        shown = showable(groups, np.concatenate([test.patients for test in tests]))
        all_shown = bool(np.isin(groups, list(shown)).all())
        whole &= all_shown
        labels = {group: f"{kind}: {group}" for group in shown}
        for group, label in labels.items():
            parts = [
                (test.targets.take(rows), test.patients[rows], [one[rows] for one in predictions])
                for test, predictions in folds
                if len(rows := np.flatnonzero(test.groups[kind] == group))
            ]
            # Table 1 may hide other groups than these, and the counts of both would give away the small one.
            sizes[label] = shown[group] if all_shown else None
            if np.min(sum(_patients_by_class(answers, patients) for answers, patients, _ in parts)) >= SMALLEST_GROUP:
                measured = [estimates(*part) for part in parts]
                scores[label] = (pool(measured) if len(folds) > 1 else measured[0])[metric].summary()
        defined = [label for label in labels.values() if label in scores and not math.isnan(scores[label]["mean"])]
        gaps += [(scores[a]["mean"] - scores[b]["mean"], a, b) for a in defined for b in defined if a != b]
    rule = (
        f"Groups under {SMALLEST_GROUP} patients are hidden, and so is the next smallest where subtraction would "
        "reveal them; the rest then have no count. Samples of unknown sex or age are left out."
    )
    if not sizes:
        return Section(title, "No group is large enough to show.", caption=rule)
    finding, advice = "No two groups of one kind can be compared.", ""
    if gaps:
        _, high, low = max(gaps)
        worse = low if sign(metric) > 0 else high
        apart = scores[low]["high"] < scores[high]["low"]
        finding = (
            f'The widest gap in {name} is between "{high}" ({number(scores[high]["mean"])}) and "{low}" '
            f"({number(scores[low]['mean'])}), {'and' if apart else 'but'} their intervals "
            f"{'lie apart' if apart else 'do not separate them'}."
        )
        advice = f'Find out why the model does worse for "{worse}" before it is used for them.' * apart
    table: list[list[Cell]] = [[label, size, scores.get(label, "too few events")] for label, size in sizes.items()]
    return Section(
        title,
        finding,
        [Figure("subgroups", [interval_panel(f"test {name}", {"": scores})])] if scores else [],
        [Table("subgroups", ["group", "patients", name], table)],
        f"{whose}, with 95% intervals. "
        + f"A score needs {SMALLEST_GROUP} patients in each class. " * (len(scores) < len(sizes))
        + ("No group is hidden." if whole else rule),
        advice,
    )


def _patients_by_class(targets: Targets, patients: np.ndarray) -> np.ndarray:
    if not isinstance(targets, ClassTargets):
        return np.array([len(np.unique(patients))])
    return np.array([len(np.unique(patients[targets.labels == one])) for one in range(len(targets.classes))])
