"""Text cells as typed columns: numbers in any of their spellings, or categories."""

import difflib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ehr_models.data.files.headers import column_key, fold
from ehr_models.data.tabular.records import Feature
from ehr_models.errors import InputError

MISSING = ("", "na", "n/a", "n.a.", "nan", "<na>", "nat", "null", "\\n", "#n/a")
# Among words these can be values, such as the "-" of a negative test.
MISSING_NUMBER = r"[-.?]+|#[A-Z/0]+[!?]"
THOUSANDS = {".": ", '", ",": ". '"}  # by decimal mark


@dataclass(frozen=True, eq=False)
class TextTable:
    file: str
    cells: pd.DataFrame  # text, indexed by where each row is in the file
    row_word: str
    separator: str | None = None
    decimal: str | None = None  # where the format settles it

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
        return replace(self, cells=self.cells.loc[kept])

    def at(self, row: int) -> str:
        return f"{self.file}, {self.row_word} {row}"

    def text(self, name: str) -> pd.Series:
        """A column's tidied cells, missing where they hold nothing."""
        cells = self.cells[self.find(name)]
        odd = cells.str.contains(r"[^ -~]|^ | $|  ").to_numpy(bool)  # the rest, nearly always all, need no tidying
        if odd.any():
            cells = cells.mask(odd, cells[odd].map({cell: _tidy(cell) for cell in cells[odd].unique()}))
        return cells.mask(cells.str.lower().isin(MISSING))

    def categories(self, name: str) -> pd.Series:
        """A column as text, with each value in its commonest spelling."""
        text = self.text(name).str.replace(r"^(-?\d+)[.,]0{1,2}$", r"\1", regex=True)
        spellings = text.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
        commonest = {fold(spelling): spelling for spelling in spellings[::-1]}
        if len(commonest) == 1:  # letter case is all that differs, as in the genotypes AA, Aa and aa
            return text
        return text.map({spelling: commonest[fold(spelling)] for spelling in spellings}).astype("string")

    def is_numeric(self, name: str) -> bool:
        """Whether most of a column is numbers, by cells or by distinct values. `numbers` refuses the rest."""
        counts = _number_cells(self.text(name)).value_counts()
        numeric = np.logical_or(*(_spelled_with(counts.index.to_series(), mark) for mark in THOUSANDS)).to_numpy()
        return bool(2 * counts[numeric].sum() >= counts.sum() or 2 * numeric.sum() > len(numeric))

    def numbers(self, name: str, *, censored: bool = False) -> pd.Series:
        """A column as floats. With `censored`, a value such as >1700 reads as its limit."""
        cells = self.text(name)
        distinct = cells.dropna().drop_duplicates()
        text = _number_cells(distinct.str.lstrip("<>= ") if censored else distinct)
        readings = {mark: _read_with(text, mark) for mark in THOUSANDS}
        mark = max(readings, key=lambda mark: readings[mark].count())
        if len(stray := text.index.difference(readings[mark].dropna().index)):
            raise InputError(
                f"{self.at(stray[0])}: column {name!r} holds numbers, but this cell is {text[stray[0]][:40]!r} "
                f"({cells.isin(distinct[stray]).sum()} such in all). Correct or empty those cells, or leave the column "
                "out. If its values are categories, write them all as words."
            )
        if readings["."].count() == readings[","].count() and not readings["."].equals(readings[","]):
            mark = self._decimal_mark(text[readings["."] != readings[","]])
        return cells.map(readings[mark].reindex(distinct.index).set_axis(distinct)).astype(float)

    def typed(self, name: str) -> pd.Series:
        return self.numbers(name) if self.is_numeric(name) else self.categories(name)

    def columns_for(self, features: Sequence[Feature]) -> pd.DataFrame:
        """New rows' columns, typed as they were in training whatever these few rows look like."""
        return pd.DataFrame(
            {f.name: self.numbers(f.name) if f.categories is None else self.categories(f.name) for f in features}
        )

    def _decimal_mark(self, ambiguous: pd.Series) -> str:
        """Whether cells such as 1.234 are near one or over a thousand."""
        row, cell = ambiguous.index[0], ambiguous.iloc[0]
        if self.decimal or (self.separator == "," and "." in cell):
            return self.decimal or "."
        if len(self._marks_in_use) == 1:
            return next(iter(self._marks_in_use))
        raise InputError(
            f"{self.at(row)}: {cell!r} in column {ambiguous.name!r} may have decimals or thousands, and the other "
            "columns do not settle it. Save the file with commas between cells, decimal points and no thousands marks."
        )

    @cached_property
    def _marks_in_use(self) -> set[str]:
        columns = (_number_cells(self.text(name).drop_duplicates()) for name in self.cells)
        possible = ([mark for mark in THOUSANDS if _spelled_with(text, mark).all()] for text in columns)
        return {marks[0] for marks in possible if len(marks) == 1}


def _tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\0", "").split())


def _number_cells(text: pd.Series) -> pd.Series:
    text = text.dropna()
    text = text[~text.str.fullmatch(MISSING_NUMBER)].str.replace("\N{MINUS SIGN}", "-")
    return text.str.rstrip("% ") if text.str.endswith("%").all() else text


def _spelled_with(text: pd.Series, decimal: str) -> pd.Series:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{THOUSANDS[decimal]}][0-9]{{3}})+)"
    return text.str.fullmatch(rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]{{1,2}})?")


def _read_with(text: pd.Series, decimal: str) -> pd.Series:
    plain = text[_spelled_with(text, decimal)].str.replace(f"[{THOUSANDS[decimal]}]", "", regex=True)
    return plain.str.replace(decimal, ".").astype(float).reindex(text.index)
