"""Where Optuna keeps a study's record: a journal in the study's folder, or PostgreSQL."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import TrialState

from ehr_models.errors import InputError
from studies.engine.errors import StudyFailed

ENDED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)


class Journal(BaseJournalBackend):
    """Optuna's journal file, for the one writer that the study's lock allows.

    Optuna's own backend has a lock file that outlives a killed driver, and reopens, syncs and rereads the journal for
    each line, which is slow on a network file system. Without `writing`, changes stay in memory.
    """

    def __init__(self, path: Path, *, writing: bool) -> None:
        content = path.read_bytes()
        whole = content.rfind(b"\n") + 1  # a kill or a power cut may have left a line unfinished
        self.unread = deque(content[:whole].splitlines())
        self.path = path
        self.file = path.open("ab", buffering=0) if writing else None
        if self.file:
            self.file.truncate(whole)

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        while self.unread:
            try:
                yield json.loads(self.unread.popleft())
            except ValueError:
                raise InputError(
                    f"Line {log_number_from + 1} of {self.path} is damaged. Restore the file from a backup, or delete "
                    "that line and all after it: what they held is then trained again."
                ) from None
            log_number_from += 1

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = [json.dumps(log, separators=(",", ":")).encode() + b"\n" for log in logs]
        if self.file:
            content, written = b"".join(lines), 0
            try:
                while written < len(content):
                    written += self.file.write(content[written:])
            except BaseException:  # such as a full disk: no later line may follow half of this one
                self.file.truncate(self.file.seek(0, os.SEEK_END) - written)
                raise
            # Lost epochs are trained again, so only a study's start and a trial's end must reach the disk at once.
            if any(log.get("state") in ENDED or "study_name" in log for log in logs):
                os.fsync(self.file.fileno())
        self.unread += lines


@contextmanager
def journal(path: Path) -> Iterator[optuna.storages.BaseStorage]:
    backend = Journal(path, writing=True)
    assert backend.file
    with backend.file:
        yield optuna.storages.JournalStorage(backend)


@contextmanager
def postgres(address: str) -> Iterator[optuna.storages.BaseStorage]:
    """The database at `address`, which holds no password. Losing it, now or later, ends in one message."""
    from sqlalchemy.exc import DBAPIError

    url = "postgresql+psycopg://" + address.partition("://")[2]
    try:
        storage = optuna.storages.RDBStorage(url, {"pool_pre_ping": True, "connect_args": {"connect_timeout": 10}})
    except ImportError:
        raise InputError("--storage needs psycopg: pip install 'ehr-studies[cluster]'") from None
    except (DBAPIError, ValueError) as error:
        raise InputError(f"PostgreSQL: {_reason(error)}. Check --storage, and PGPASSWORD or ~/.pgpass.") from None
    try:
        yield storage
    except (DBAPIError, optuna.exceptions.StorageInternalError) as error:
        reason = _reason(error if isinstance(error, DBAPIError) else error.__cause__)
        raise StudyFailed(f"PostgreSQL: {reason}. Once it is back, the same command resumes the study.") from None
    finally:
        storage.engine.dispose()


def _reason(error: BaseException | None) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]
