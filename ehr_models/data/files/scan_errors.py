"""Say why a file cannot be read, without quoting what is in it."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from ehr_models.errors import InputError

DAMAGED = "is cut off or damaged. Download or copy it again."
NOT_UTF8 = "is not UTF-8 text. Save it as UTF-8."


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into one message. DuckDB's own quotes the patient's row, so it is not chained."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} {NOT_UTF8}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, csv.Error):
        raise InputError(f"{path} {DAMAGED}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    except (duckdb.ProgrammingError, duckdb.DataError, duckdb.InternalError) as error:
        if not isinstance(error, duckdb.InvalidInputException):  # the query is at fault, not the file
            raise
        raise InputError(_explain(path, str(error))) from None
    except duckdb.Error as error:
        raise InputError(_explain(path, str(error))) from None


def _explain(path: Path, error: str) -> str:
    first_line = error.split("\n")[0]
    where = f"{path}, line {line[1]}," if (line := re.search(r"CSV Error on Line: (\d+)", first_line)) else str(path)
    if "Out of Memory" in first_line or "No space left" in first_line:
        return f"Memory or disk space ran out while reading {path}. Free space under --out, or lower --cpus."
    if "Permission denied" in first_line:
        return f"{path} cannot be read: Permission denied. Check its permissions."
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", error):
        amount = "fewer" if int(counts[2]) < int(counts[1]) else "more"
        return f"{where} has {amount} values than the header's {counts[1]}. Mend the line, or download the file again."
    if "unterminated quote" in error:
        return f"{where} has a quote that does not end its value. Mend the line, or download the file again."
    if "Invalid unicode" in error:
        return f"{where} {NOT_UTF8}"
    if "state machine" in first_line:
        return f"{path} mixes kinds of line ending, or has a stray quote. Save it again as CSV."
    return f"{where} {DAMAGED}"
