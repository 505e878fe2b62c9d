"""What a report says, as plain data. All text in it is plain text: each writer escapes it for its own format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# A mapping is a score with its interval: "mean", "low" and "high".
Cell = str | int | float | Mapping[str, float] | None
Style = Literal["line", "dashed", "joined", "dots", "specks", "rings", "crosses", "star", "bars", "spans", "band"]


@dataclass(frozen=True)
class Table:
    name: str  # of its exported files
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    shown: int | None = None  # how many rows the page shows; the exports hold them all


@dataclass(frozen=True)
class Series:
    x: Any
    y: Any
    style: Style = "line"
    label: str = ""  # for the figure's legend
    colour: int | None = 0  # a place in the palette, or None for grey
    until: Any = None  # where each span ends, which starts at x; or a band's upper edge, whose lower is y


@dataclass(frozen=True, kw_only=True)
class Panel:
    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    x_log: bool = False
    y_log: bool = False
    x_names: Sequence[str] = ()  # of the places 0, 1, ... along the axis
    y_names: Sequence[str] = ()  # likewise, from the top down
    x_marks: Sequence[float] = ()  # dotted upright lines
    spokes: Sequence[str] = ()  # makes it a radar chart, in which x is an angle in radians and y runs from 0 to 1


@dataclass(frozen=True)
class Figure:
    name: str  # of its exported file
    panels: Sequence[Panel]
    most_columns: int = 3


@dataclass(frozen=True)
class Section:
    title: str
    finding: str  # one sentence, computed from the data
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    caption: str = ""  # how to read it
    advice: str = ""  # what to do, if the finding calls for anything
    files: Mapping[str, str] = field(default_factory=dict)  # further exports, as text by name


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    subtitle: str = ""
    verdict: Sequence[str]  # the first sentence is the headline
    notes: Sequence[str] = ()
    sections: Sequence[Section]
    synthetic: bool = False

    @property
    def advice(self) -> list[str]:
        return [section.advice for section in self.sections if section.advice]
