"""One column's cells. Each distinct value is parsed once, by Arrow: pandas' cost per call adds up in a wide table."""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehr_models.data.files.headers import fold

THOUSANDS = {".": ", '", ",": ". '"}  # by decimal mark


@dataclass(frozen=True, eq=False)
class Cells:
    places: np.ndarray  # of each row, in `values`
    values: pa.Array  # text, in the order of first appearance; null where it is missing

    @classmethod
    def of(cls, column: pd.Series) -> "Cells":
        """The column with its spaces and look-alike characters tidied."""
        encoded = pa.chunked_array(pa.array(column, pa.large_string())).combine_chunks().dictionary_encode()
        cells = cls(encoded.indices.to_numpy(), encoded.dictionary)
        if not (odd := cells.matching(r".*(?:[^ -~]|  ).*| .*|.* ")).any():  # nearly always
            return cells
        tidied = pa.array([_tidy(cell) for cell in cells.values.filter(odd).to_pylist()], pa.large_string())
        return cells.rewritten(pc.replace_with_mask(cells.values, odd, tidied))

    def rewritten(self, values: pa.Array) -> "Cells":
        """With each value replaced by its counterpart. Those that become equal are merged."""
        encoded = values.dictionary_encode(null_encoding="encode")
        return Cells(encoded.indices.to_numpy()[self.places], encoded.dictionary)

    def without(self, missing: np.ndarray) -> "Cells":
        return Cells(self.places, pc.if_else(missing, None, self.values)) if missing.any() else self

    def matching(self, pattern: str) -> np.ndarray:
        return _flags(pc.match_substring_regex(self.values, f"(?s)^(?:{pattern})$"))

    def among(self, lower_case: Collection[str]) -> np.ndarray:
        return _flags(pc.is_in(pc.utf8_lower(self.values), pa.array(lower_case, pa.large_string())))

    def first_of(self, chosen: np.ndarray) -> tuple[int, str]:
        """The position and the text of the first cell that has one of the `chosen` values."""
        position = int(chosen[self.places].argmax())
        return position, self.values[self.places[position]].as_py()

    @cached_property
    def present(self) -> np.ndarray:
        return _flags(self.values.is_valid())

    @cached_property
    def counts(self) -> np.ndarray:
        """How many cells have each value; none for a missing one."""
        return np.bincount(self.places, minlength=len(self.values)) * self.present

    def series(self, index: pd.Index, name: str) -> pd.Series:
        return pd.Series(pd.arrays.ArrowStringArray(self.values.take(self.places)), index, name=name)

    @cached_property
    def whole(self) -> "Cells":
        """With 1.0 written as 1."""
        return self.rewritten(pc.replace_substring_regex(self.values, r"^(-?\d+)[.,]0{1,2}$", r"\1"))

    @cached_property
    def categories(self) -> "Cells":
        """With each value in its commonest spelling."""
        cells = self.whole
        if cells.matching("-?[0-9]+")[cells.present].all():  # digits have one spelling, and may be millions
            return cells
        spellings = cells.values.to_pylist()
        folded = {one: fold(one) for one in spellings if one is not None}
        ranked = sorted((-n, one) for n, one in zip(cells.counts.tolist(), spellings, strict=True) if one is not None)
        commonest = {folded[one]: one for _, one in reversed(ranked)}
        if len(commonest) == 1:  # letter case is all that differs, as in the genotypes AA, Aa and aa
            return cells
        return cells.rewritten(pa.array([one and commonest[folded[one]] for one in spellings], pa.large_string()))

    def uncensored(self) -> "Cells":
        return Cells(self.places, pc.utf8_ltrim(self.values, "<>= "))

    def bare(self) -> "Cells":
        """With plain minus signs, and without a per cent sign that every value has."""
        values = pc.replace_substring(self.values, "\N{MINUS SIGN}", "-")
        return Cells(self.places, pc.utf8_rtrim(values, "% ") if pc.all(pc.ends_with(values, "%")).as_py() else values)

    @cached_property
    def spelled(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the values that are numbers with it."""
        return {mark: self.matching(_number_pattern(mark)) for mark in THOUSANDS}

    def floats(self, decimal: str) -> np.ndarray:
        """Each value as a number, if all are `spelled` with that mark."""
        plain = pc.replace_substring_regex(self.values, f"[{THOUSANDS[decimal]}]|^[+]", "")
        return pc.replace_substring(plain, decimal, ".").cast(pa.float64()).to_numpy(zero_copy_only=False)


def _flags(array: pa.Array) -> np.ndarray:
    return (array.fill_null(False) if array.null_count else array).to_numpy(zero_copy_only=False)


def _tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\0", "").split())


def _number_pattern(decimal: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{THOUSANDS[decimal]}][0-9]{{3}})+)"
    return rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]{{1,2}})?"
