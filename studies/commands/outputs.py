"""Files that a command writes where its user says."""

import csv
import hashlib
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


def signed(html: bytes) -> bytes:
    """A page with its own checksum, by which `refuse_to_replace_page` knows it while nobody edits it."""
    return html + f"\n<!-- ehr-study {hashlib.sha256(html).hexdigest()} -->\n".encode()


def refuse_to_replace_page(path: Path, flag: str) -> None:
    if path.exists() and (content := path.read_bytes()) and content != signed(content[: -len(signed(b""))]):
        raise InputError(f"{flag} would replace {path}, which this command did not write as it is. Name another file.")
