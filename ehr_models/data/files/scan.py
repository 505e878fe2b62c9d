"""The one reader: stream a CSV or Parquet file through DuckDB, in bounded memory, checking every value that is used."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import duckdb
import numpy as np

from ehr_models.data.files.errors import explained, in_our_words, refuse
from ehr_models.data.files.problems import problems_in
from ehr_models.data.files.queries import BAD_VALUE, Queries, quoted
from ehr_models.data.files.tables import TableFile
from ehr_models.data.files.text import Survey, copy_evenly, first_lines, is_packed, survey, verify_checksum
from ehr_models.data.files.values import literal
from ehr_models.errors import InputError
from ehr_models.protocol import Progress, silent
from ehr_models.storage import Arrays

MEMORY_LIMIT = "1GB"  # beyond it DuckDB spills to disk
MAX_THREADS = 8  # each needs buffers of its own within that limit
BATCH_ROWS = 2**17
SURVEYED_BYTES = 2**24  # further into a file, nobody edits by hand

Result = TypeVar("Result")


@dataclass(frozen=True)
class Scanner:
    database: duckdb.DuckDBPyConnection
    progress: Progress
    scratch: Path
    verify: Callable[[Path], None]
    _prepared: dict[Path, Queries] = field(default_factory=dict)

    def read(
        self,
        table: TableFile,
        query: str = "FROM source",
        *,
        numbered: bool = False,
        **lookups: Mapping[str, np.ndarray],
    ) -> Arrays:
        """The result of `query`, which sees the table's checked columns as `source`, in no particular order.

        If `numbered`, `source` has a column `row` for `places_of_rows`. Each of `lookups` is a further table, of
        integer columns, to go on the right of a join, which is the side held in memory. A result column with NULLs is
        a masked array.
        """
        with self._checked(table) as queries:
            sql = queries.over_source(query, lookups, numbered)
            found = self._run(lambda: self.database.execute(sql).fetchnumpy(), f"Reading {table.path.name}")
        return {name: np.asanyarray(values) for name, values in found.items()}

    def peek(self, table: TableFile, query: str) -> Arrays:
        """Like `read`, passing over broken lines, which a later scan will name beside the file's other problems."""
        with self._checked(table) as queries:
            sql = replace(queries, options=", ignore_errors = true").over_source(query)
            return self._run(lambda: self.database.execute(sql).fetchnumpy(), f"Reading {table.path.name}")

    def stream(self, table: TableFile, query: str, *, numbered: bool = False) -> Iterator[Arrays]:
        """Like `read`, a batch at a time, for a result that is as long as the file, of numbers and text, none NULL.

        A column of text comes as places in the batch's distinct values, which are under its name plus ".values".
        DuckDB can tell how far along a query is only if it neither joins nor groups, so long scans belong here.
        """
        doing = f"Reading {table.path.name}"
        self.progress(doing, 0.0)
        with self._checked(table) as queries:
            for batch in self._batches(queries.over_source(query, numbered=numbered)):
                yield {key: array for name in batch.column_names for key, array in _arrays(name, batch[name])}
                self._report(doing)
        self.progress(doing, 1.0)

    def cells(self, table: TableFile, surveyed: Survey) -> list[Any]:
        """Every column of a text file, unchecked and in order, as Arrow's batches."""
        self.database.execute("SET preserve_insertion_order = true")
        with self._checked(table, surveyed) as queries:
            return list(self._batches(f"FROM {queries.file}"))

    def _batches(self, query: str) -> Iterator[Any]:
        try:  # not with `execute`, which would gather the whole result first
            yield from self.database.sql(query).to_arrow_reader(BATCH_ROWS)
        except OSError as error:  # once rows are flowing, DuckDB's errors arrive as Arrow's
            raise duckdb.InvalidInputException(str(error)) from None

    @contextmanager
    def _checked(self, table: TableFile, surveyed: Survey | None = None) -> Iterator[Queries]:
        with explained(table.path), _translated(table.path):
            if table.path not in self._prepared:
                self._prepared[table.path] = self._prepare(table, surveyed)
            queries = replace(self._prepared[table.path], table=table)
            try:
                yield queries
            except duckdb.InvalidInputException as error:
                if any(sign in str(error).split("\n")[0] for sign in (BAD_VALUE, "CSV Error on Line")):
                    self._refuse(queries)
                raise

    def _prepare(self, table: TableFile, surveyed: Survey | None) -> Queries:
        path, header = table.path, table.header
        if not header.separator:
            return Queries(table, path)
        if surveyed is None:
            self.verify(path)
            surveyed = survey(path, SURVEYED_BYTES)
        # DuckDB reads quotes in the lines that it skips, and can lose the whole file to one.
        if not surveyed.even or (header.lines_above and '"' in "".join(first_lines(path)[: header.lines_above])):
            copy_evenly(path, path := self.scratch / f"{len(self._prepared)}.csv", header.lines_above)
        return Queries(table, path, self._sniffed_escape(table, path) if surveyed.backslashes else '"')

    def _sniffed_escape(self, table: TableFile, path: Path) -> str:
        """Spark and MySQL write a quote within a value after a backslash."""
        known = f"delim = '{table.header.separator}', skip = {table.header.lines_above}, quote = '\"'"
        with suppress(duckdb.InvalidInputException):  # the scan will say what is wrong
            sniffed = self.database.execute(
                f"SELECT Escape FROM sniff_csv({quoted(path)}, {known}, all_varchar = true)"
            )
            if sniffed.fetchall() == [("\\",)]:
                return "\\"
        return '"'

    def _refuse(self, queries: Queries) -> None:
        def run(query: str) -> list[tuple]:
            doing = f"Finding what is wrong in {queries.table.path.name}"
            return self._run(lambda: self.database.execute(query).fetchall(), doing)

        self.database.execute("SET preserve_insertion_order = true")
        remedy = "Correct the file, or use it as it was first exported or downloaded."
        try:
            refuse(queries.table.path, problems_in(queries, run), remedy)
        except InputError as error:
            raise error from None  # DuckDB's error quotes a row

    def _report(self, doing: str) -> None:
        if (percent := self.database.query_progress()) > 0:
            self.progress(doing, min(percent / 100, 0.99))

    def _run(self, work: Callable[[], Result], doing: str) -> Result:
        self.progress(doing, 0.0)
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work)
            try:
                while not wait([result], 0.2).done:
                    self._report(doing)
            except BaseException:  # Ctrl-C must not wait for the end of the file
                self.database.interrupt()
                raise
        self.progress(doing, 1.0)
        return result.result()


@contextmanager
def connect(
    cache: Path | None = None, cpus: int | None = None, progress: Progress = silent, time_zone: str = "UTC"
) -> Iterator[Scanner]:
    """A database that downloads nothing, and spills only to a private folder under `cache`, removed afterwards.

    What was read is sound only once this has closed, which waits for the checksums of packed files.
    """
    if cache is not None:
        cache.mkdir(parents=True, exist_ok=True)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with TemporaryDirectory(prefix="spill-", dir=cache) as spill, _checksums(progress) as verify:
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
            try:
                database.execute(f"SET TimeZone = {literal(time_zone)}")  # or times would follow the machine's clock
            except duckdb.Error:
                raise InputError(f"{time_zone!r} is no time zone. Give one such as Europe/Paris, or UTC.") from None
            yield Scanner(database, progress, Path(spill), verify)


@contextmanager
def _checksums(progress: Progress) -> Iterator[Callable[[Path], None]]:
    """Each is computed beside the file's scan. Damage also explains an error that came of it."""
    checks: dict[Path, Future] = {}
    stop = threading.Event()

    def start(path: Path) -> None:
        if is_packed(path):
            checks[path] = pool.submit(verify_checksum, path, stop)

    def finish() -> None:
        for path, check in checks.items():
            if not check.done():
                progress(f"Checking {path.name}", 0.0)
            with explained(path):
                check.result()

    with ThreadPoolExecutor(2) as pool:
        try:
            try:
                yield start
            except InputError:
                finish()
                raise
            finish()
        finally:
            stop.set()


@contextmanager
def _translated(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB's word for Ctrl-C
            raise KeyboardInterrupt from None
        raise
    except duckdb.Error as error:
        ours = isinstance(error, duckdb.ProgrammingError | duckdb.DataError | duckdb.InternalError)
        if ours and not isinstance(error, duckdb.InvalidInputException):  # the query is at fault, not the file
            raise
        raise in_our_words(path, str(error)) from None


def _arrays(name: str, column: Any) -> list[tuple[str, np.ndarray]]:
    if column.type != "string":
        return [(name, np.from_dlpack(column))]
    coded = column.dictionary_encode()
    return [(name, np.from_dlpack(coded.indices)), (f"{name}.values", np.array(coded.dictionary.to_pylist(), object))]
