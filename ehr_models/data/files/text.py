"""What DuckDB does not do for a text file: check its line endings and its checksum, and number its lines."""

import csv
import gzip
import re
import threading
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from ehr_models.data.files.headers import HEADER_WITHIN_LINES, SEPARATORS, Header
from ehr_models.errors import InputError

LONGEST_LINE = 2_000_000  # bytes, as in DuckDB
CHUNK = 2**22
FILLERS = " \n" + SEPARATORS  # all that an empty row has
EMPTY_OR_JOINED = re.compile(rb"\n(?:[ ,;\t|]+[\r\n]|\xef\xbb\xbf)")  # a joined file brings its own byte-order mark


class Survey(NamedTuple):
    size: int  # unpacked
    lines: int
    even: bool  # DuckDB refuses a file with two kinds of line ending, or with an empty row that is too short
    backslashes: bool  # before a quote, which they may escape


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    return (gzip.open if is_packed(path) else open)(path, mode, **options)  # type: ignore[return-value]


def _lines(path: Path) -> Iterator[str]:
    with _open(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise InputError(f"{path}, line {number}, is over {LONGEST_LINE:,} bytes long. Leave long text out.")
            yield line.removeprefix("\ufeff")


def first_lines(path: Path) -> list[str]:
    return list(islice(_lines(path), HEADER_WITHIN_LINES))


def survey(path: Path, most_bytes: int, most_lines: float = float("inf")) -> Survey:
    """Of the file, or of its start if it passes either limit."""
    size = feeds = returns = pairs = 0
    odd_rows = backslashes = False
    last = b"\n"
    with _open(path, "rb") as file:
        while size <= most_bytes and max(feeds, returns) <= most_lines and (chunk := file.read(CHUNK)):
            chunk += file.readline(CHUNK)  # so that no line ending is cut in two
            size, feeds, last = size + len(chunk), feeds + chunk.count(b"\n"), chunk[-1:]
            if b"\r" in chunk:
                returns, pairs = returns + chunk.count(b"\r"), pairs + chunk.count(b"\r\n")
            odd_rows = odd_rows or bool(EMPTY_OR_JOINED.search(b"\n" * (size > len(chunk)) + chunk + b"\n"))
            backslashes = backslashes or (b"\\" in chunk and b'\\"' in chunk)
    kinds = sum(map(bool, (feeds - pairs, returns - pairs, pairs)))
    return Survey(size, feeds + returns - pairs + (last not in b"\r\n"), kinds < 2 and not odd_rows, backslashes)


def copy_evenly(path: Path, copy: Path, lines_above: int) -> None:
    """Line for line, each ended by a line feed, with those above the header left empty."""
    with copy.open("w", encoding="utf-8", newline="") as file:
        file.writelines(
            line if line.strip(FILLERS) and n >= lines_above else "\n" for n, line in enumerate(_lines(path))
        )


def verify_checksum(path: Path, stop: threading.Event) -> None:
    """gzip compares it once all has been unpacked. DuckDB never does."""
    with gzip.open(path) as file:
        while file.read(CHUNK) and not stop.is_set():
            pass


def rows_and_lines(path: Path, header: Header) -> Iterator[tuple[int, int]]:
    """For each row, DuckDB's number for its line, and the line on which it truly starts: a value may span several."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    lines = (line if line.strip(FILLERS) else "\n" for line in islice(_lines(path), header.lines_above, None))
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    next(reader)
    start = reader.line_num + 1
    for number, row in enumerate(reader, header.lines_above + 2):
        if row:
            yield number, header.lines_above + start
        start = reader.line_num + 1
