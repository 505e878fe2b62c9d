"""Files that a command writes where its user says."""

import csv
from collections.abc import Callable
from pathlib import Path

from ehr_models.errors import InputError


def refuse_to_replace(path: Path, flag: str, is_ours: Callable[[list[str]], bool]) -> None:
    """A command may replace only a CSV file whose header shows that the same command wrote it."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        header = next(csv.reader([file.readline(100_000)]))
    if not is_ours(header):
        raise InputError(f"{flag} would replace {path}, which this command did not write. Name another file.")
