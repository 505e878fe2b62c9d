"""A CSV or Parquet file as a table of text cells."""

import csv
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from ehr_models.data.files.headers import find_header
from ehr_models.data.tabular.columns import TextTable
from ehr_models.errors import InputError

BATCH_ROWS = 20_000  # Python's strings take several times the memory of a column's, so few are alive at once


def read_table(path: Path, having: str) -> TextTable:
    """Read the file with the column `having`. That name tells the header from a title, and shows the separator."""
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return frame_table(path.name, _read_parquet(path))
        cells, separator = _csv_cells(path, having)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Name a CSV or Parquet file.") from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8" or as Parquet.') from error
    return TextTable(path.name, cells, row_word="line", separator=separator)


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """An index that has a name holds data, unless a column repeats it."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def frame_table(name: str, frame: pd.DataFrame) -> TextTable:
    cells = with_index_as_columns(frame).astype("string").fillna("").rename(columns=str)
    return TextTable(name, cells.set_axis(cells.index + 1), row_word="row", decimal=".")


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        with path.open("rb") as file:
            return pd.read_parquet(file, dtype_backend="numpy_nullable")
    except ValueError as error:
        raise InputError(f"{path.name} is not a whole Parquet file ({error}). Export it again.") from error


def _csv_cells(path: Path, having: str) -> tuple[pd.DataFrame, str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        if (found := find_header(file, [having])) is None:
            raise InputError(f"{path.name} is empty. Export it again with its data.")
        _, separator, above = found
        file.seek(0)
        rows = _rows(path.name, islice(file, above, None), separator, above)
        _, header = next(rows)
        while header and not header[-1].strip():
            header.pop()
        fitted = (_fit(path.name, line, row, len(header)) for line, row in rows)
        batches = [
            pd.DataFrame(list(batch.values()), index=list(batch), dtype="string")
            for batch in iter(lambda: dict(islice(fitted, BATCH_ROWS)), {})
        ]
    if not batches:
        raise InputError(f"{path.name} has a header but no rows. Export it again with its data.")
    names = [unicodedata.normalize("NFKC", name).strip() or f"Unnamed: {place}" for place, name in enumerate(header)]
    return pd.concat(batches).set_axis(names, axis=1), separator


def _rows(file: str, lines: Iterable[str], separator: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line that it starts on."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for row in reader:
            if line == above + 1 or any(map(str.strip, row)):
                yield line, row
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: {error}. Check the quotation marks in that row.") from error


def _fit(file: str, line: int, row: list[str], width: int) -> tuple[int, list[str]]:
    if len(row) < width or any(map(str.strip, row[width:])):
        raise InputError(
            f"{file}, line {line} has {len(row)} cells, but the header names {width} columns. "
            "Complete or remove that line, name every column, and quote values that hold the separator."
        )
    return line, row[:width]
