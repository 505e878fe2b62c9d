"""The winner's test score by sex and by age, without giving away a small group."""

import math
from collections.abc import Sequence

import numpy as np

from ehr_models.metrics import Targets, sign
from ehr_models.protocol import Split
from studies.engine.evaluation.intervals import estimates
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Section, Table
from studies.engine.report.words import metric_name, number

SMALLEST_GROUP = 11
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


def subgroups(test: Split, predictions: Sequence[np.ndarray], metric: str) -> Section:
    title, name, targets = "Subgroups", metric_name(metric), test.targets
    if not test.groups or type(targets).take is Targets.take:
        return Section(title, "The data gives neither sex nor age.")
    scores, sizes, gaps, whole = {}, {}, [], True
    for kind, groups in test.groups.items():
        shown = showable(groups, test.patients)
        whole &= bool(np.isin(groups, list(shown)).all())
        labels = {group: f"{kind}: {group}" for group in shown}
        for group, label in labels.items():
            rows = np.flatnonzero(groups == group)
            measured = estimates(targets.take(rows), test.patients[rows], [one[rows] for one in predictions])
            scores[label], sizes[label] = measured[metric].summary(), shown[group]
        defined = [label for label in labels.values() if not math.isnan(scores[label]["mean"])]
        gaps += [(scores[a]["mean"] - scores[b]["mean"], a, b) for a in defined for b in defined if a != b]
    rule = (
        f"Groups under {SMALLEST_GROUP} patients are hidden, and so is the next smallest where subtraction would "
        "reveal them. Samples of unknown sex or age are left out."
    )
    if not scores:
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
    table: list[list[Cell]] = [[label, sizes[label], score] for label, score in scores.items()]
    return Section(
        title,
        finding,
        [Figure("subgroups", [interval_panel(f"test {name}", {"": scores})])],
        [Table("subgroups", ["group", "patients", name], table)],
        "The winner on test, with 95% intervals. " + ("No group is hidden." if whole else rule),
        advice,
    )
