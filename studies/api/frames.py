"""DataFrames go through the same readers as files, and so through the same checks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from ehr_models.data.tabular.reading import with_index_as_columns
from ehr_models.errors import InputError


@contextmanager
def as_files(data: Any, within: Path) -> Iterator[Any]:
    """A DataFrame as a Parquet file, and a dictionary of them as a folder of such, for the time of the call."""
    if not isinstance(data, pd.DataFrame | Mapping):
        yield data
        return
    with TemporaryDirectory(prefix="frames-", dir=within) as folder:
        for name, frame in (data if isinstance(data, Mapping) else {"DataFrame": data}).items():
            if not (isinstance(frame, pd.DataFrame) and str(name).isidentifier() and frame.columns.is_unique):
                raise InputError(f"{name!r} must be a table's name, and its value a DataFrame with distinct columns.")
            frame = with_index_as_columns(frame).rename(columns=str)
            # Parquet has no mixed columns, and gives back only categories of text as categories.
            kinds = {column: kind for column, kind in frame.dtypes.items() if kind in ("object", "category")}
            coded = {column: "category" for column, kind in kinds.items() if kind == "category"}
            frame.astype(dict.fromkeys(kinds, "string")).astype(coded).to_parquet(
                Path(folder, f"{name}.parquet"), index=False
            )
        yield Path(folder) if isinstance(data, Mapping) else Path(folder, "DataFrame.parquet")
