"""Text cells as typed columns: numbers in any of their spellings, or categories."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ehr_models.data.files.headers import column_key
from ehr_models.data.files.values import MISSING, MISSING_NUMBER
from ehr_models.data.tabular.cells import Cells
from ehr_models.data.tabular.records import Feature
from ehr_models.errors import InputError, Problems

Parse = TypeVar("Parse", bound=Callable[..., Any])


def _once(parse: Parse) -> Parse:
    """A table keeps what `parse` makes of each column."""

    @wraps(parse)
    def remembering(table: "TextTable", name: str, **options: bool) -> Any:
        if (key := (parse.__name__, name, *options.items())) not in table._parsed:
            table._parsed[key] = parse(table, name, **options)
        return table._parsed[key]

    return remembering  # type: ignore[return-value]


@dataclass(frozen=True)
class Marks:
    """What the user says of how a table is written."""

    missing: Sequence[str] = ()  # each is MARK, or COLUMN=MARK
    decimal: str | None = None  # for the cells that the file does not settle

    @property
    def columns(self) -> list[str]:
        return [one.partition("=")[0] for one in self.missing if "=" in one]

    def missing_in(self, name: str) -> list[str]:
        """In lower case, and with 1.0 written as 1."""
        pairs = (one.split("=", 1) if "=" in one else (name, one) for one in self.missing)
        marks = (mark.strip().lower() for column, mark in pairs if column_key(column) == column_key(name))
        return [re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", mark) for mark in marks]


@dataclass(frozen=True, eq=False)
class TextTable:
    file: str
    cells: pd.DataFrame  # text, indexed by where each row is in the file
    row_word: str
    separator: str | None = None
    decimal: str | None = None  # where the format settles it
    categorical: frozenset[str] = frozenset()  # columns that hold categories, even if they are written as numbers
    marks: Marks = field(default_factory=Marks)
    _parsed: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        keys = self.cells.columns.map(column_key)
        if keys.has_duplicates:
            name = self.cells.columns[keys.duplicated()][0]
            raise InputError(f"{self.file} has two columns named {name!r}. Rename or remove one.")

    @cached_property
    def _names(self) -> dict[str, str]:
        return {column_key(name): name for name in self.cells}

    def has(self, name: str) -> bool:
        return column_key(name) in self._names

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name."""
        if not self.has(name):
            # Only near names are offered: in a file without a header, these "names" are a patient's row.
            near = difflib.get_close_matches(column_key(name), self._names, cutoff=0.5)
            advice = f"Did you mean {' or '.join(repr(self._names[key]) for key in near)}?"
            raise InputError(f"{self.file} has no column {name!r}. {advice if near else 'Check its header row.'}")
        return self._names[column_key(name)]

    def rows(self, kept: pd.Index) -> "TextTable":
        return self if kept.equals(self.cells.index) else replace(self, cells=self.cells.loc[kept])

    def at(self, row: int) -> str:
        return f"{self.file}, {self.row_word} {row}"

    def marked(self, marks: Marks) -> "TextTable":
        return replace(self, marks=marks)

    @_once
    def written(self, name: str) -> Cells:
        """A column's tidied cells, missing where they hold nothing."""
        cells = Cells.of(self.cells[self.find(name)])
        cells = cells.without(cells.among(MISSING))
        if marks := self.marks.missing_in(name):
            marked = np.zeros(len(cells.values), bool)
            marked[cells.places] = cells.whole.among(marks)[cells.whole.places]
            cells = cells.without(marked)
        return cells

    def text(self, name: str) -> pd.Series:
        return self.written(name).series(self.cells.index, self.find(name))

    def categories(self, name: str) -> pd.Series:
        """A column as text, with each value in its commonest spelling."""
        return self.written(name).categories.series(self.cells.index, self.find(name))

    def is_numeric(self, name: str, *, wholly: bool = False) -> bool:
        """Whether most of a column is numbers, by cells or by distinct values. `numbers` refuses the rest."""
        if self.find(name) in self.categorical:
            return False
        cells = self._number_cells(name, censored=False)
        if wholly:
            return bool(_possible_marks(cells))
        numeric = np.logical_or(*cells.spelled.values())
        return bool(2 * cells.counts[numeric].sum() >= cells.counts.sum() or 2 * numeric.sum() > cells.present.sum())

    @_once
    def numbers(self, name: str, *, censored: bool = False) -> pd.Series:
        """A column as floats. With `censored`, a value such as >1700 reads as its limit."""
        cells = self._number_cells(name, censored=censored)
        if not (possible := _possible_marks(cells)):
            stray = cells.present & ~max(cells.spelled.values(), key=np.count_nonzero)
            position, cell = cells.first_of(stray)
            raise InputError(
                f"{self.at(self.cells.index[position])}: column {name!r} holds numbers, but this cell is {cell[:40]!r} "
                f"({cells.counts[stray].sum()} such in all). Correct those cells, name their mark with --missing, or "
                "leave the column out. If its values are categories, name it with --keep."
            )
        readings = {mark: cells.floats(mark) for mark in possible}
        mark = possible[0]
        if len(possible) == 2 and (ambiguous := cells.present & (readings["."] != readings[","])).any():
            mark = self._decimal_mark(name, *cells.first_of(ambiguous))
        # A mark is the same number however many zeros a spreadsheet has put after it.
        missing = [float(one) for one in self.marks.missing_in(name) if re.fullmatch(r"-?\d+(\.\d+)?", one)]
        values = np.where(np.isin(readings[mark], missing), np.nan, readings[mark])
        return pd.Series(values[cells.places], self.cells.index, name=self.find(name))

    def typed(self, name: str) -> pd.Series:
        return self.numbers(name) if self.is_numeric(name) else self.categories(name)

    def columns_for(self, features: Sequence[Feature]) -> pd.DataFrame:
        """New rows' columns, typed as they were in training whatever these few rows look like."""
        problems, columns = Problems(), {}
        for feature in features:
            with problems.noted():
                columns[feature.name] = (self.numbers if feature.categories is None else self.categories)(feature.name)
        if problems:
            raise problems.error()
        return pd.DataFrame(columns)

    @_once
    def _number_cells(self, name: str, *, censored: bool) -> Cells:
        cells = self.written(name).uncensored() if censored else self.written(name)
        return cells.without(cells.matching(MISSING_NUMBER)).bare()

    def _decimal_mark(self, name: str, position: int, cell: str) -> str:
        """Whether cells such as 1.234 are near one or over a thousand."""
        if "." in cell and (self.decimal or self.separator == ","):
            return self.decimal or "."
        if mark := self.decimal_in_use or self.marks.decimal or self.decimal:
            return mark
        raise InputError(
            f"{self.at(self.cells.index[position])}: {cell!r} in column {name!r} may have decimals or thousands, and "
            "the other columns do not settle it. Give a search --decimal '.' or --decimal ',', or save the file with "
            "commas between cells, decimal points and no thousands marks."
        )

    @cached_property
    def decimal_in_use(self) -> str | None:
        """The mark of all the columns of a text file that can be read in only one way."""
        if self.decimal:
            return None
        possible = (_possible_marks(self._number_cells(name, censored=False)) for name in self.cells)
        in_use = {marks[0] for marks in possible if len(marks) == 1}
        return in_use.pop() if len(in_use) == 1 else None


def _possible_marks(cells: Cells) -> list[str]:
    return [mark for mark, spelled in cells.spelled.items() if spelled[cells.present].all()]
