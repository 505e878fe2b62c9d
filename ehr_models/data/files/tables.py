"""A CSV or Parquet file's header, and which of its columns are wanted for what."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ehr_models.data.files.errors import explained, refuse
from ehr_models.data.files.headers import Header, find_header
from ehr_models.data.files.text import first_lines
from ehr_models.data.files.values import Column, Values
from ehr_models.errors import InputError

MOST_COLUMNS = 10_000


@dataclass(frozen=True)
class TableFile:
    """A file that has the columns that are wanted of it."""

    path: Path
    columns: tuple[Column, ...]
    header: Header

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return self.header.names

    def candidates(self, column: Column) -> list[int]:
        return [place for place, name in enumerate(self._names) if name in column.spellings]

    def place(self, column: Column) -> int | None:
        return next(iter(self.candidates(column)), None)

    def heading(self, column: Column) -> str | None:
        """What the file calls `column`, if it has it."""
        return None if (place := self.place(column)) is None else self.header.written[place].strip()

    def values(self, column: Column) -> Values:
        place, types = self.place(column), self.header.types
        return Values(column, types[place] if types and place is not None else "string", self.header.separator)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_header(path: Path, expected: Sequence[str]) -> Header:
    with explained(path):
        header = _parquet_header(path) if is_parquet(path) else find_header(first_lines(path), expected)
    if header is None or not header.written:
        raise InputError(f"{path} is empty. Export, download or copy it again.")
    if len(header.written) > MOST_COLUMNS:
        raise InputError(f"{path} has {len(header.written):,} columns, and the limit is {MOST_COLUMNS:,}. Remove some.")
    return header


def open_table(path: Path, columns: Sequence[Column], header: Header | None = None, remedy: str = "") -> TableFile:
    """Read the header, and nothing more, so that a missing column is reported before any long scan."""
    header = header or read_header(path, [name for one in columns for name in one.spellings])
    table, problems = TableFile(path, tuple(columns), header), []
    for column in columns:
        found = [header.written[place].strip() for place in table.candidates(column)]
        if len(found) > 1:
            problems.append(f"It has more than one column that could be {column.name}: {', '.join(found)}.")
        elif not found and not column.may_be_absent:
            problems.append(f"It has no column {' or '.join(column.headings) or column.name}.")
    refuse(path, problems, remedy or "Give each of those exactly one column.")
    return table


def _parquet_header(path: Path) -> Header:
    from pyarrow import ArrowInvalid, parquet

    try:
        with path.open("rb") as file:
            schema = parquet.read_schema(file)
    except ArrowInvalid:
        raise EOFError from None
    return Header(tuple(schema.names), types=tuple(map(str, schema.types)))
