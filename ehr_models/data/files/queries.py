"""SQL that turns a file into the table `source`. Columns go by position, and any other text is a literal."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ehr_models.data.files.tables import TableFile
from ehr_models.data.files.text import LONGEST_LINE, is_packed
from ehr_models.data.files.values import Values, literal

BAD_VALUE = "unreadable value"
Lookups = Mapping[str, Mapping[str, np.ndarray]]


def quoted(path: Path) -> str:
    return literal(glob.escape(str(path.absolute())))


@dataclass(frozen=True)
class Queries:
    table: TableFile
    path: Path  # the table's own, or that of a copy with even line endings
    escape: str = '"'
    options: str = ""  # more of read_csv's

    @property
    def columns(self) -> list[Values]:
        return list(map(self.table.values, self.table.columns))

    @property
    def file(self) -> str:
        header = self.table.header
        if not header.separator:
            return f"read_parquet({quoted(self.path)}, hive_partitioning = false)"
        as_text = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(header.written)))
        # The quote is not left to the sniffer, which takes a file whose first quote comes late for one without any.
        return (
            f"read_csv({quoted(self.path)}, auto_detect = false, hive_partitioning = false, header = true,"
            f" skip = {header.lines_above}, delim = '{header.separator}', quote = '\"', escape = '{self.escape}',"
            f" compression = '{'gzip' if is_packed(self.path) else 'none'}', max_line_size = {LONGEST_LINE},"
            f" nullstr = ['', ' '], columns = {{{as_text}}}{self.options})"
        )

    def parsed(self, numbered: bool = False) -> str:
        """The rows that hold data, with each wanted column raw and parsed. `row` counts the file's rows from 1."""
        raw = [
            f"{'NULL::VARCHAR' if place is None else f'#{place + 1}'} AS {one.raw}"
            for one in self.columns
            for place in [self.table.place(one.column)]
        ]
        rows = f"SELECT {', '.join(raw + ['row_number() OVER () AS row'] * numbered)} FROM {self.file}"
        parsed = ", ".join(f"{one.parsed} AS parsed_{one.column.name}" for one in self.columns)
        return f"SELECT *, {parsed} FROM ({rows}) WHERE {self._holds_data}"

    def is_bad(self, values: Values) -> str:
        """Of a value that is not good: whether that is a mistake."""
        return f"{values.second_reading} ISNULL" + f" AND NOT {values.is_missing}" * values.column.optional

    def over_source(self, query: str, lookups: Lookups | None = None, numbered: bool = False) -> str:
        """A date NAME comes with NAME_has_clock and NAME_has_zone."""
        checked = ["row"] * numbered
        for one in self.columns:
            name, whole = one.column.name, "::BIGINT" * (one.column.kind == "integer")
            checked.append(
                f"CASE WHEN {one.is_good} THEN parsed_{name}{whole} WHEN {self.is_bad(one)} THEN error('{BAD_VALUE}')"
                f' ELSE {one.second_reading}{whole} END AS "{name}"'
            )
            checked += [f"{one.has_clock} AS {name}_has_clock, {one.has_zone} AS {name}_has_zone"] * one.column.is_date
        tables = [f"source AS (SELECT {', '.join(checked)} FROM ({self.parsed(numbered)}))"]
        for name, columns in (lookups or {}).items():
            # As text, because DuckDB imports pandas to take an array, which costs more than most tables do.
            lists = (f"unnest('{one.astype(np.int64).tolist()}'::BIGINT[]) AS {key}" for key, one in columns.items())
            tables.append(f"{name} AS (SELECT {', '.join(lists)})")
        return f"WITH {', '.join(tables)} FROM ({query})"

    @property
    def _holds_data(self) -> str:
        starts = [f"starts_with({one.raw}, {literal(start)})" for one in self.columns for start in one.column.only]
        present = [(one, place) for one in self.columns if (place := self.table.place(one.column)) is not None]
        if starts or not self.table.header.separator:
            return " OR ".join(starts or [f"{one.raw} NOTNULL" for one in self.columns])
        # Files that were joined end to end repeat their header.
        written = self.table.header.written
        differs = (f"{one.raw} IS DISTINCT FROM {literal(written[place])}" for one, place in present)
        filled = (f"{one.raw} NOTNULL" for one, _ in present)
        return f"({' OR '.join(filled)}) AND ({' OR '.join(differs)})"
