"""How names are spelled, and where a text file has those of its columns."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, product

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
LETTER = re.compile(r"[^\W\d]")


@dataclass(frozen=True)
class Header:
    written: tuple[str, ...]
    separator: str = ""  # none for Parquet
    lines_above: int = 0
    types: tuple[str, ...] = ()  # Arrow's names for those of a Parquet file

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(column_key, self.written))


def fold(text: str) -> str:
    """What is left of a value when letter case and a closing full stop do not count."""
    return unicodedata.normalize("NFKC", text).replace("\0", "").strip().casefold().removesuffix(".")


def column_key(name: str) -> str:
    """The same for `heart_rate`, `Heart Rate` and `heart.rate`."""
    return re.sub(r"[\s_.]+", "_", fold(name))


def identifier(text: str) -> str:
    """One spelling for an identifier that may have passed through a spreadsheet, or R, in one file but not in another.

    >>> [identifier(text) for text in ("007", "7.0", "P007", "1e+05", "1.25E+02", "1.25E+11", "12,000")]
    ['7', '7', 'P007', '100000', '125', '1.25E+11', '12000']
    """
    text = unicodedata.normalize("NFKC", text).rstrip("\0")
    if re.fullmatch(r"[1-9][0-9]{0,2}([, '][0-9]{3})+", text):
        return re.sub("[, ']", "", text)
    power = re.fullmatch(r"[1-9](?:\.([0-9]+))?([eE])\+([01]?[0-9])", text)
    if power and (len(power[1]) >= int(power[3]) if power[1] else power[2] == "e"):  # no digit has been rounded away
        text = repr(float(text))
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(?:[.,]0+)?", text)) else text


def lab_name(text: str) -> str:
    """A lab item as a vocabulary has it."""
    return identifier(fold(text))


def find_header(lines: Sequence[str], expected: Iterable[str]) -> Header | None:
    """The line and separator that give the most `expected` names, and then the most words. None for an empty file.

    DuckDB's sniffer goes by the rows' widths, so it takes a title that a spreadsheet has padded for the header.

    >>> find_header(["Visits, 2024;", "", "Patient ID;Age;", "7;61;"], ["patient_id"])
    Header(written=('Patient ID', 'Age'), separator=';', lines_above=2, types=())
    """
    wanted, filled = set(map(column_key, expected)), [above for above, line in enumerate(lines) if line.strip()]
    usual = [separator for separator in SEPARATORS if 2 * sum(separator in line for line in lines) > len(filled)]

    def likeness(start: tuple[int, str]) -> tuple[int, bool, int]:
        words = list(filter(LETTER.search, next(_rows(lines, *start), [])))
        return sum(name in wanted for name in set(map(column_key, words))), start[1] in usual, len(words)

    if not filled:
        return None
    above, separator = max(product(filled, SEPARATORS), key=likeness)
    names, *rows = list(_rows(lines, above, separator)) or [[]]
    while names and not names[-1].strip():
        names.pop()
    if _has_row_names(names, list(filter(None, rows)), surely_split=separator != "," or lines[above][0] == '"'):
        names.insert(0, "")
    return Header(tuple(names), separator, above)


def _rows(lines: Sequence[str], above: int, separator: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # a cell that is too long to be a name
        yield from csv.reader(lines[above:], delimiter=separator, skipinitialspace=True)


def _has_row_names(names: list[str], rows: list[list[str]], surely_split: bool) -> bool:
    """R's write.table numbers the rows in a column that the header lacks. A decimal comma also makes one more cell."""
    if len(rows) < 3 or not all(len(row) == len(names) + 1 and row[0].isdecimal() for row in rows):
        return False
    rising = all(int(one[0]) < int(other[0]) for one, other in pairwise(rows))
    numbers_its_own = (
        re.search(r"(id|no|nr|number|row|patient|subject|visit)$", column_key(names[0])) if names else True
    )
    return rising and any(row[-1].strip() for row in rows) and (surely_split or not numbers_its_own)
