"""A CSV or Parquet file as a table of text cells."""

import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from ehr_models.data.files.errors import explained
from ehr_models.data.files.tables import TableFile, is_parquet, read_header
from ehr_models.data.files.text import rows_and_lines, survey
from ehr_models.data.tabular.columns import TextTable
from ehr_models.errors import InputError

# A table is held in memory.
MOST_ROWS, MOST_CELLS, MOST_BYTES = 10_000_000, 200_000_000, 2 * 2**30


def read_table(path: Path, having: str) -> TextTable:
    """Read the file with the column `having`. That name tells the header from a title, and shows the separator."""
    table = TableFile(path, (), read_header(path, [having]))
    with explained(path):
        if is_parquet(path):
            return frame_table(path.name, _read_parquet(table))
        return TextTable(path.name, _csv_cells(table), row_word="line", separator=table.header.separator)


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """An index that has a name holds data, unless a column repeats it."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def frame_table(name: str, frame: pd.DataFrame) -> TextTable:
    cells = with_index_as_columns(frame).astype("string").fillna("").rename(columns=str)
    categorical = frozenset(map(str, frame.select_dtypes("category")))
    return TextTable(name, cells.set_axis(cells.index + 1), row_word="row", decimal=".", categorical=categorical)


def _read_parquet(table: TableFile) -> pd.DataFrame:
    try:
        with table.path.open("rb") as file:
            about = parquet.read_metadata(file)
            size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
            _check_size(table, about.num_rows, size)
            return pd.read_parquet(file, dtype_backend="numpy_nullable")
    except ValueError:
        raise InputError(f"{table.path.name} is not a whole Parquet file. Export it again.") from None


def _csv_cells(table: TableFile) -> pd.DataFrame:
    from ehr_models.data.files.scan import connect  # a served model reads no file

    path, header = table.path, table.header
    surveyed = survey(path, MOST_BYTES, _most_rows(table) + header.lines_above + 1)  # it meets gzip's checksum too
    _check_size(table, surveyed.lines - header.lines_above - 1, surveyed.size)
    with connect(cpus=1 if len(header.written) > 1000 else None) as scanner:  # each thread has a buffer a column
        batches = scanner.cells(table, surveyed)
    cells = pa.Table.from_batches(batches).columns if batches else []
    columns = [column.fill_null("") for column in cells]
    lines = np.arange(header.lines_above + 2, surveyed.lines + 1)
    if columns and len(columns[0]) != len(lines):
        lines = np.array([line for _, line in rows_and_lines(path, header)])
    if not columns or not (kept := _holding_data(columns, header.written)).any():
        raise InputError(f"{path.name} has a header but no rows. Export it again with its data.")
    if len(kept) != len(lines):  # quotes after backslashes have confused the count
        lines = np.arange(len(kept)) + header.lines_above + 2
    frame = pa.table(columns, list(map(str, range(len(columns))))).filter(kept)
    names = [unicodedata.normalize("NFKC", one).strip() or f"Unnamed: {n}" for n, one in enumerate(header.written)]
    return frame.to_pandas(types_mapper=lambda _: pd.StringDtype()).set_axis(names, axis=1).set_axis(lines[kept])


def _holding_data(columns: list[pa.ChunkedArray], names: tuple[str, ...]) -> np.ndarray:
    """The rows that are neither empty nor the header again."""
    empty = header = np.ones(len(columns[0]), bool)
    for column, name in zip(columns, names, strict=True):
        if not (empty.any() or header.any()):
            break
        text = pc.utf8_trim_whitespace(column)
        empty, header = empty & pc.equal(text, "").to_numpy(), header & pc.equal(text, name.strip()).to_numpy()
    return ~empty & ~header


def _most_rows(table: TableFile) -> int:
    return min(MOST_ROWS, MOST_CELLS // len(table.header.written))


def _check_size(table: TableFile, rows: int, size: int) -> None:
    if rows > _most_rows(table) or size > MOST_BYTES:
        raise InputError(
            f"{table.path.name} is too large. A table may have {MOST_ROWS:,} rows, {MOST_CELLS:,} cells and "
            f"{MOST_BYTES / 2**30:g} GiB unpacked. Remove columns, or take a sample of the patients."
        )
