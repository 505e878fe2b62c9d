"""Draws a `Figure`. Margins follow from the labels' lengths, because a layout engine would double the time."""

import io
import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from studies.engine.report.content import Figure, Panel, Series
from studies.engine.report.words import one_line

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#9aa3ad"
MARKS: dict[str, dict[str, Any]] = {
    "line": {},
    "dashed": {"linestyle": "--", "linewidth": 1},
    "joined": {"marker": "o", "markersize": 3},
    "dots": {"linestyle": "", "marker": "o"},
    "specks": {"linestyle": "", "marker": ".", "markersize": 3},
    "rings": {"linestyle": "", "marker": "o", "markerfacecolor": "none"},
    "crosses": {"linestyle": "", "marker": "x", "markersize": 6},
    "star": {"linestyle": "", "marker": "*", "markersize": 12},
}
STYLE: Any = {
    "text.parse_math": False,  # a user's $ is a dollar
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, type 3
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 8.5,
    "lines.markersize": 4.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.unicode_minus": False,
    "axes.xmargin": 0.06,
    "axes.ymargin": 0.08,
}
# In inches.
WIDTH, PANEL_HEIGHT, NAMED_ROW, LEGEND_ROW, LETTER = 9.6, 1.9, 0.24, 0.22, 0.072
LEFT, RADAR_LEFT, RIGHT, BELOW, ABOVE = 0.7, 0.3, 0.2, 0.5, 0.1
LONGEST_LABEL = 44


def draw(figure: Figure, formats: Sequence[str], stamp: str = "") -> dict[str, bytes]:
    """The figure in each of `formats`, such as "svg" and "pdf". `stamp` is written in its corner."""
    with matplotlib.rc_context(STYLE):
        canvas, files = _canvas(figure.panels, figure.most_columns, stamp), {}
        for form in formats:
            file = io.BytesIO()
            unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type")) if form == "svg" else None
            canvas.savefig(file, format=form, metadata=unsigned)
            files[form] = file.getvalue()
    return files


def _canvas(panels: Sequence[Panel], most_columns: int, stamp: str) -> matplotlib.figure.Figure:
    rows = math.ceil(len(panels) / most_columns)
    columns = math.ceil(len(panels) / rows)
    width = WIDTH if columns > 1 else 0.7 * WIDTH
    labels = {one.label: _short(one.label) for panel in panels for one in panel.series if one.label and len(one.x)}
    longest = max(map(len, labels.values()), default=0)
    legend_columns = max(1, int((width - 1.1) / (0.45 + LETTER * longest)))
    inner = max(NAMED_ROW * (len(panel.y_names) + 0.5) if panel.y_names else PANEL_HEIGHT for panel in panels)
    cell_width, cell_height = width / columns, inner + BELOW + ABOVE
    height = rows * cell_height + LEGEND_ROW * max(math.ceil(len(labels) / legend_columns), bool(stamp))

    canvas, handles = matplotlib.figure.Figure((width, height)), {}
    for place, panel in enumerate(panels):
        row, column = divmod(place, columns)
        left = 0.25 + LETTER * max(len(_short(name)) for name in panel.y_names) if panel.y_names else LEFT
        left = RADAR_LEFT if panel.spokes else left
        x, y, across = column * cell_width + left, (rows - 1 - row) * cell_height + BELOW, cell_width - left - RIGHT
        box = x / width, y / height, max(across, 0.5) / width, (inner - NAMED_ROW * bool(panel.spokes)) / height
        axes = canvas.add_axes(box, polar=bool(panel.spokes))
        for series in panel.series:
            if len(series.x):
                handles[series.label] = _plot(axes, series)
        (_label_radar if panel.spokes else _label)(axes, panel, across)
    if labels:
        shown = [handles[label] for label in labels]
        canvas.legend(shown, labels.values(), loc="upper left", ncols=legend_columns, frameon=False, borderaxespad=0)
    canvas.text(0.99, 1 - 0.05 / height, stamp, color=PALETTE[1], ha="right", va="top")
    return canvas


def _plot(axes: Axes, series: Series) -> Any:
    colour = GREY if series.colour is None else PALETTE[series.colour % len(PALETTE)]
    if series.style == "bars":
        return axes.barh(series.y, series.x, 0.6, color=colour)
    if series.style == "spans":
        return axes.hlines(series.y, series.x, series.until, color=colour)
    if series.style == "band":
        return axes.fill_between(series.x, series.y, series.until, color=colour, alpha=0.15, linewidth=0)
    return axes.plot(series.x, series.y, color=colour, **MARKS[series.style])[0]


def _label(axes: Axes, panel: Panel, across: float) -> None:
    for mark in panel.x_marks:
        axes.axvline(mark, color="#555555", linestyle=":", linewidth=1)
    axes.set(xlabel=one_line(panel.x_label, int(across / LETTER) + 6), ylabel=one_line(panel.y_label, 30))
    if panel.x_log:
        axes.set_xscale("log")
    if panel.y_log:
        axes.set_yscale("log")
    if panel.x_names:
        room = max(4, int(across / LETTER / len(panel.x_names)) + 1)
        crowded = any(len(one + other) > 2 * room + 1 for one, other in pairwise(panel.x_names))
        axes.set_xticks(range(len(panel.x_names)), [one_line(name, room * (2 - crowded)) for name in panel.x_names])
        axes.set_xlim(-0.5, len(panel.x_names) - 0.5)
    else:
        _ticks(axes.xaxis, panel.x_log, all(isinstance(x, Integral) for one in panel.series for x in one.x))
    if panel.y_names:
        axes.set_yticks(range(len(panel.y_names)), [_short(name) for name in panel.y_names])
        axes.set_ylim(len(panel.y_names) - 0.4, -0.6)
    else:
        _ticks(axes.yaxis, panel.y_log, whole=False)


def _label_radar(axes: Axes, panel: Panel, across: float) -> None:
    axes.set_xticks([2 * math.pi * place / len(panel.spokes) for place in range(len(panel.spokes))], panel.spokes)
    for label, side in zip(axes.get_xticklabels(), (math.cos(angle) for angle in axes.get_xticks()), strict=True):
        label.set_horizontalalignment("center" if abs(side) < 0.5 else "left" if side > 0 else "right")
    axes.tick_params("x", pad=-4)
    axes.set(ylim=(0, 1), yticks=(0.5, 1), xlabel=one_line(panel.x_label, int(across / LETTER) + 6))


def _ticks(axis: Axis, log: bool, whole: bool) -> None:
    low, high = axis.get_view_interval()
    if log and high > 30 * low:
        axis.set_major_locator(LogLocator(numticks=5))
    elif log and high > 5 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole))
    if log:  # matplotlib's own labels for it are mathtext
        axis.set_major_formatter(FuncFormatter(lambda value, place: f"{value:g}"))
        axis.set_minor_locator(NullLocator())


def _short(label: str) -> str:
    return one_line(label, LONGEST_LABEL)
