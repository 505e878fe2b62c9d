"""The one way in which scores are drawn with their intervals."""

from collections.abc import Mapping, Sequence

from studies.engine.evaluation.intervals import Interval
from studies.engine.report.content import Panel, Series


def interval_panel(
    x_label: str, groups: Mapping[str, Mapping[str, Interval]], marks: Sequence[float] = (), scale: float = 1
) -> Panel:
    """A row for each name within the groups, and a colour for each group."""
    names = list(dict.fromkeys(name for group in groups.values() for name in group))
    series = []
    for colour, (label, group) in enumerate(groups.items()):
        shift = 0.7 * (colour - (len(groups) - 1) / 2) / len(groups)
        places = [names.index(name) + shift for name in group]
        mean, low, high = ([scale * one[key] for one in group.values()] for key in ("mean", "low", "high"))
        series += [Series(low, places, "spans", colour=colour, until=high), Series(mean, places, "dots", label, colour)]
    return Panel(series=series, x_label=x_label, y_names=names, x_marks=marks)
