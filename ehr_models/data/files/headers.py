"""How names are spelled, and where a text file has those of its columns."""

import csv
import re
import unicodedata
from collections.abc import Iterable
from itertools import islice, product
from typing import NamedTuple

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50


class Header(NamedTuple):
    names: tuple[str, ...]  # as `column_key` spells them
    separator: str  # empty for Parquet
    lines_above: int


def fold(text: str) -> str:
    """What is left of a value when letter case and a closing full stop do not count."""
    return unicodedata.normalize("NFKC", text).strip().casefold().removesuffix(".")


def column_key(name: str) -> str:
    """The same for `heart_rate`, `Heart Rate` and `heart.rate`."""
    return re.sub(r"[\s_.]+", "_", fold(name))


def identifier(text: str) -> str:
    """One spelling for an identifier that may have passed through a spreadsheet in one file but not in another.

    >>> [identifier(text) for text in ("007", "7.0", "P007")]
    ['7', '7', 'P007']
    """
    text = unicodedata.normalize("NFKC", text)
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(?:[.,]0+)?", text)) else text


def lab_name(text: str) -> str:
    """A lab item as a vocabulary has it."""
    return identifier(fold(text))


def find_header(file: Iterable[str], expected: Iterable[str]) -> Header | None:
    """The line and separator that give the most `expected` names, and then the most words. None for an empty file.

    >>> find_header(["Visits, 2024", "", "Patient ID;Age", "7;61"], ["patient_id"])
    Header(names=('patient_id', 'age'), separator=';', lines_above=2)
    """
    wanted, longest = set(map(column_key, expected)), csv.field_size_limit()
    candidates = [
        Header(tuple(map(column_key, cells)), separator, above)
        for (above, line), separator in product(enumerate(islice(file, HEADER_WITHIN_LINES)), SEPARATORS)
        if line.strip()
        for cells in csv.reader([line[:longest]], delimiter=separator, skipinitialspace=True)
    ]

    def likeness(header: Header) -> tuple[int, int]:
        return len(wanted.intersection(header.names)), sum(bool(re.search(r"[^\W\d]", name)) for name in header.names)

    return max(candidates, key=likeness, default=None)
