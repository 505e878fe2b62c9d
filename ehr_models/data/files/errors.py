"""Say why a file cannot be read, without quoting its rows."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ehr_models.errors import InputError, Problems

DAMAGED = "is cut off or damaged. Download or copy it again."
NOT_UTF8 = 'is not UTF-8 text. Save it as "CSV UTF-8" or as Parquet.'


def refuse(where: Path | str, problems: Sequence[str], remedy: str = "") -> None:
    """Raise one error with all the problems, if there are any."""
    if len(problems) == 1:
        raise InputError(
            f"{where}{',' if re.match(r'(line|row) [0-9]', problems[0]) else ':'} {problems[0]} {remedy}".strip()
        )
    if problems:
        raise InputError(f"{where}: {Problems(*problems).error()}\n{remedy}".strip())


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into one message."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} {NOT_UTF8}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, csv.Error):
        raise InputError(f"{path} {DAMAGED}") from None
    except OSError as error:
        if error.strerror is None:  # Arrow's
            raise InputError(f"{path} {DAMAGED}") from None
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def in_our_words(path: Path, error: str) -> InputError:
    """DuckDB's own message quotes the patient's row."""
    first_line = error.split("\n")[0]
    if re.search("Out of Memory|No space left", first_line):
        return InputError(
            f"Memory or disk space ran out while reading {path}. Free space under --out, or lower --cpus."
        )
    if "format specifier" in first_line:
        return InputError(f"The date_format for {path} cannot be understood. Write it for strptime, as in %d/%m/%y.")
    if "state machine" in first_line:
        return InputError(f"{path} mixes kinds of line ending, or has a stray quote. Save it again as CSV.")
    return InputError(f"{path} {DAMAGED}")
