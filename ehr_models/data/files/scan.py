"""Stream a CSV or Parquet file through DuckDB, in bounded memory, checking every value that is used."""

import csv
import glob
import gzip
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TextIO

import duckdb
import numpy as np

from ehr_models.data.files.headers import Header, column_key, find_header
from ehr_models.data.files.scan_errors import explained
from ehr_models.errors import InputError
from ehr_models.protocol import Progress, silent
from ehr_models.storage import Arrays

MEMORY_LIMIT = "1GB"  # beyond it DuckDB spills to disk
MAX_THREADS = 8  # each needs buffers of its own within that limit
BATCH_ROWS = 2**17
BAD_VALUE = "unreadable value"
EMPTY = "('', 'NA', 'NULL')"  # as MIMIC, R and database clients write no value

# For each kind of value: SQL that parses it, SQL for whether the result will do, and what a message asks for.
# Left to itself, DuckDB would round 50.806 to a whole number, and take 01/02/03 for a day in the year 1.
KINDS = {
    "integer": ("try_cast({0} AS DOUBLE)", "{0} = trunc({0}) AND abs({0}) < 9e15", "a whole number"),
    "number": ("try_cast({0} AS DOUBLE)", "{0} NOTNULL", "a number with a decimal point, such as 37.5"),
    "text": ("trim({0}::VARCHAR)", "{0} NOT IN " + EMPTY, "text"),
    "name": ("trim({0}::VARCHAR)", "{0} <> ''", "text"),  # in which NA is sodium
    "time": (
        "try_cast({0} AS TIMESTAMP)",
        "{0} BETWEEN '1000-01-01' AND '9999-01-01'",
        "a date written as YYYY-MM-DD HH:MM:SS",
    ),
}


@dataclass(frozen=True)
class Column:
    name: str  # as `column_key` spells it
    kind: Literal["integer", "number", "text", "name", "time"]
    optional: bool = False  # whether a value may be empty, which SQL sees as NULL
    choices: tuple[str, ...] = ()  # if any, the only texts allowed, which SQL sees in lower case
    headings: tuple[str, ...] = ()  # what a file may call it, best first, if not `name`
    may_be_absent: bool = False  # then all its values are NULL
    dates: tuple[str, ...] = ()  # further strptime formats for a time, in which a space stands for any of "-./, "
    only: tuple[str, ...] = ()  # if any, rows are skipped unless the value starts with one of these

    @property
    def spellings(self) -> list[str]:
        return [spelling for name in self.headings or [self.name] for spelling in (name, name.replace("_", ""))]


@dataclass(frozen=True)
class TableFile:
    """A file that has the columns that are wanted of it."""

    path: Path
    columns: tuple[Column, ...]
    header: Header

    def heading(self, column: Column) -> str | None:
        """What the file calls `column`, if it has it."""
        return next((name for name in column.spellings if name in self.header.names), None)


def stamp_of(path: Path) -> tuple[str, int, int]:
    """What stands for a file in a cache key."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def open_table(path: Path, columns: Sequence[Column]) -> TableFile:
    """Read the header, and nothing more, so that a missing column is reported before any long scan."""
    table = TableFile(path, tuple(columns), read_header(path, [name for one in columns for name in one.spellings]))
    required = [column for column in columns if not column.may_be_absent]
    if missing := [column for column in required if not table.heading(column)]:
        names = ", ".join(" or ".join(column.headings) or column.name for column in missing)
        raise InputError(f"{path} has no column {names}. Its header must name {', '.join(c.name for c in required)}.")
    if repeated := [name for name in map(table.heading, columns) if name and table.header.names.count(name) > 1]:
        raise InputError(f"{path} has more than one column {repeated[0]}. Remove or rename all but one.")
    return table


def read_header(path: Path, expected: Sequence[str]) -> Header:
    if path.suffix.lower() == ".parquet":
        with connect() as scanner, explained(path):
            described = scanner.database.execute(f"DESCRIBE FROM {_parquet(path)}").fetchall()
        return Header(tuple(column_key(row[0]) for row in described), "", 0)
    with explained(path), open_text(path) as file:
        header = find_header(file, expected)
    if header is None:
        raise InputError(f"{path} is empty. Download or copy it again.")
    return header


def open_text(path: Path) -> TextIO:
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="")


@dataclass(frozen=True)
class Scanner:
    database: duckdb.DuckDBPyConnection
    progress: Progress

    def read(self, table: TableFile, query: str = "FROM source", **lookups: Mapping[str, np.ndarray]) -> Arrays:
        """The result of `query`, which sees the table's checked columns as `source`, in no particular order.

        Each of `lookups` is a further table, of integer columns, to go on the right of a join, which is the side held
        in memory. A result column with NULLs is a masked array.
        """
        with self._checked(table):
            return self._run(_over_source(table, query, lookups), f"Reading {table.path.name}")

    def stream(self, table: TableFile, query: str) -> Iterator[Arrays]:
        """Like `read`, a batch at a time, for a result that is as long as the file, of numbers and text, none NULL.

        A column of text comes as places in the batch's distinct values, which are under its name plus ".values".
        DuckDB can tell how far along a query is only if it neither joins nor groups, so long scans belong here.
        """
        doing = f"Reading {table.path.name}"
        self.progress(doing, 0.0)
        with self._checked(table):
            for batch in self._batches(_over_source(table, query, {})):
                yield {key: array for name in batch.column_names for key, array in _arrays(name, batch[name])}
                self._report(doing)
        self.progress(doing, 1.0)

    def _batches(self, query: str) -> Iterator[Any]:
        try:  # not with `execute`, which would gather the whole result first
            yield from self.database.sql(query).to_arrow_reader(BATCH_ROWS)
        except OSError as error:  # once rows are flowing, DuckDB's errors arrive as Arrow's
            raise duckdb.InvalidInputException(str(error)) from None

    @contextmanager
    def _checked(self, table: TableFile) -> Iterator[None]:
        with explained(table.path):
            try:
                yield
            except RuntimeError as error:
                if str(error) == "Query interrupted":  # DuckDB's word for Ctrl-C
                    raise KeyboardInterrupt from None
                raise
            except duckdb.InvalidInputException as error:
                if not str(error).split("\n")[0].endswith(BAD_VALUE):
                    raise
                raise InputError(self._first_bad_value(table)) from None

    def _report(self, doing: str) -> None:
        if (percent := self.database.query_progress()) > 0:
            self.progress(doing, min(percent / 100, 0.99))

    def _run(self, query: str, doing: str) -> Arrays:
        self.progress(doing, 0.0)
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(lambda: self.database.execute(query).fetchnumpy())
            try:
                while not wait([result], 0.2).done:
                    self._report(doing)
            except BaseException:  # Ctrl-C must not wait for the end of the file
                self.database.interrupt()
                raise
        arrays = {name: np.asanyarray(values) for name, values in result.result().items()}
        self.progress(doing, 1.0)
        return arrays

    def _first_bad_value(self, table: TableFile) -> str:
        cases = " ".join(
            f"WHEN ({_is_good(column)}) IS NOT TRUE AND {_is_bad(table, column)}"
            f" THEN {{place: {place}, value: raw_{column.name}::VARCHAR}}"
            for place, column in enumerate(table.columns)
        )
        self.database.execute("SET preserve_insertion_order = true")
        numbered = f"SELECT row_number() OVER () AS number, CASE {cases} END AS bad FROM ({_parsed(table)})"
        found = self._run(
            f"SELECT number, bad.place, coalesce(bad.value, '') AS value FROM ({numbered}) WHERE bad NOTNULL LIMIT 1",
            f"Finding the unreadable value in {table.path.name}",
        )
        column, value = table.columns[found["place"][0]], found["value"][0].strip()
        wanted = " or ".join(column.choices) or KINDS[column.kind][2]
        return (
            f"{table.path}, {_place_of(table, int(found['number'][0]))}: {table.heading(column)} is "
            f"{repr(value[:30]) if value else 'empty'}, but must be {wanted}. "
            "Correct it, or use the file as it was first exported or downloaded."
        )


@contextmanager
def connect(cache: Path | None = None, cpus: int | None = None, progress: Progress = silent) -> Iterator[Scanner]:
    """A database that downloads nothing, and spills only to a private folder under `cache`, removed afterwards."""
    if cache is not None:
        cache.mkdir(parents=True, exist_ok=True)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with TemporaryDirectory(prefix="spill-", dir=cache) as spill:
        config: dict = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": spill,
            "threads": min(cpus or allowed, MAX_THREADS),
            "preserve_insertion_order": False,
            # DuckDB takes a CSV file for a small table, and would hold it in memory to join it to a lookup.
            "disabled_optimizers": "join_order,build_side_probe_side",
        }
        with duckdb.connect(config=config) as database:
            with suppress(duckdb.InvalidInputException):  # in Jupyter it measures progress only with ipywidgets
                database.execute("SET enable_progress_bar = true; SET enable_progress_bar_print = false")
            database.execute("SET TimeZone = 'UTC'")  # or zoned Parquet times would follow the machine's clock
            yield Scanner(database, progress)


def _arrays(name: str, column: Any) -> list[tuple[str, np.ndarray]]:
    if column.type != "string":
        return [(name, np.from_dlpack(column))]
    coded = column.dictionary_encode()
    return [(name, np.from_dlpack(coded.indices)), (f"{name}.values", np.array(coded.dictionary.to_pylist(), object))]


def _quoted(path: Path) -> str:
    return "'" + glob.escape(str(path.absolute())).replace("'", "''") + "'"


def _parquet(path: Path) -> str:
    return f"read_parquet({_quoted(path)}, hive_partitioning = false)"


def _raw(table: TableFile) -> str:
    """SQL for the wanted columns as the file has them. They go by position, so no text of the file's enters SQL."""
    names, separator, lines_above = table.header
    if not separator:
        file = _parquet(table.path)
    else:
        as_text = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(names)))
        # Nothing is left to detection, which takes a file whose first quote comes late for one without quotes.
        file = (
            f"read_csv({_quoted(table.path)}, auto_detect = false, hive_partitioning = false, header = true,"
            f" skip = {lines_above}, delim = '{separator}', quote = '\"', escape = '\"',"
            f" compression = '{'gzip' if table.path.suffix.lower() == '.gz' else 'none'}', columns = {{{as_text}}})"
        )
    places = (f"#{names.index(name) + 1}" if name else "NULL::VARCHAR" for name in map(table.heading, table.columns))
    wanted = ", ".join(f"{place} AS raw_{column.name}" for place, column in zip(places, table.columns, strict=True))
    return f"SELECT {wanted} FROM {file}"


def _over_source(table: TableFile, query: str, lookups: Mapping[str, Mapping[str, np.ndarray]]) -> str:
    checked = ", ".join(
        f"CASE WHEN {_is_good(column)} THEN parsed_{column.name}{'::BIGINT' * (column.kind == 'integer')}"
        f" WHEN {_is_bad(table, column)} THEN error('{BAD_VALUE}') END AS \"{column.name}\""
        for column in table.columns
    )
    kept = " OR ".join(f"starts_with(raw_{one.name}, '{start}')" for one in table.columns for start in one.only)
    tables = [f"source AS (SELECT {checked} FROM ({_parsed(table)}) WHERE {kept or 'NOT ' + _is_blank(table)})"]
    for name, columns in lookups.items():
        # As text, because DuckDB imports pandas to take an array, which costs more than most tables do.
        lists = (f"unnest('{array.astype(np.int64).tolist()}'::BIGINT[]) AS {key}" for key, array in columns.items())
        tables.append(f"{name} AS (SELECT {', '.join(lists)})")
    return f"WITH {', '.join(tables)} FROM ({query})"


def _parsed(table: TableFile) -> str:
    def parse(column: Column) -> str:
        value = KINDS[column.kind][0].format(f"raw_{column.name}")
        if column.dates:
            spaced = f"regexp_replace(trim(raw_{column.name}::VARCHAR), '[-./, ]+', ' ', 'g')"
            value = f"coalesce({value}, try_strptime({spaced}, {list(column.dates)}))"
        return f"{'lower' if column.choices else ''}({value}) AS parsed_{column.name}"

    return f"SELECT *, {', '.join(map(parse, table.columns))} FROM ({_raw(table)})"


def _is_good(column: Column) -> str:
    if column.choices:
        return f"parsed_{column.name} IN {column.choices}"
    return KINDS[column.kind][1].format(f"parsed_{column.name}")


def _is_blank(table: TableFile) -> str:
    return "(" + " AND ".join(f"raw_{column.name} IS NULL" for column in table.columns) + ")"


def _is_bad(table: TableFile, column: Column) -> str:
    """SQL for whether it is a mistake that `column` gave no value."""
    if not column.optional:
        return f"NOT {_is_blank(table)}"
    return f"raw_{column.name} NOTNULL AND trim(raw_{column.name}::VARCHAR) NOT IN {EMPTY}"


def _place_of(table: TableFile, row: int) -> str:
    _, separator, lines_above = table.header
    if not separator:
        return f"row {row}"
    with open_text(table.path) as file:  # rows are not lines: a line may be empty, and a quoted value may span several
        reader = csv.reader(islice(file, lines_above, None), delimiter=separator)
        next(islice(filter(None, reader), row, None), None)
        return f"line {lines_above + reader.line_num}"
