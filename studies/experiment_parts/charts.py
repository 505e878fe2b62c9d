"""Scores with intervals, as the panels and sentences that the experiments share."""

import math
from collections.abc import Mapping, Sequence

from studies.engine.intervals import Interval
from studies.engine.report.content import Panel, Series
from studies.experiment_parts.bench import Result

PAPER_METRICS = ("accuracy", "f1", "sensitivity", "specificity")
UNDEFINED: Interval = dict.fromkeys(("mean", "low", "high"), math.nan)


def score(result: Result, metric: str) -> Interval:
    return result.test[metric].summary() if metric in result.test else UNDEFINED


def best(scores: Mapping[str, Interval]) -> str:
    return max(scores, key=lambda name: -math.inf if math.isnan(scores[name]["mean"]) else scores[name]["mean"])


def intervals(x_label: str, groups: Mapping[str, Mapping[str, Interval]], marks: Sequence[float] = ()) -> Panel:
    """A row for each name within the groups, and a colour for each group."""
    names = list(dict.fromkeys(name for group in groups.values() for name in group))
    series = []
    for colour, (label, group) in enumerate(groups.items()):
        shift = 0.7 * (colour - (len(groups) - 1) / 2) / len(groups)
        places = [names.index(name) + shift for name in group]
        mean, low, high = ([one[key] for one in group.values()] for key in ("mean", "low", "high"))
        series += [Series(low, places, "spans", colour=colour, until=high), Series(mean, places, "dots", label, colour)]
    return Panel(series=series, x_label=x_label, y_names=names, x_marks=marks)
