"""Where unfinished runs keep their state: the study's folder, another folder, or an S3 bucket.

Only the driver touches it, so workers need neither a shared disk nor keys. It is written from a background thread,
so that one trial's gigabytes do not hold up the others.
"""

import logging
import os
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from pyarrow import fs

from ehr_models.errors import InputError
from ehr_models.storage import partial_files
from studies.engine.storage.folder import Folder, durably
from studies.engine.storage.record import Run

PROBE = ".probe.0.partial"
log = logging.getLogger(__name__)


class _Store:
    """The folder `name` on a disk or in a bucket."""

    def __init__(self, place: str, name: str) -> None:
        self.files: fs.FileSystem
        if place.startswith("s3://"):
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
            self.root: PurePosixPath | Path = PurePosixPath(place.removeprefix("s3://"), name)
            # Not from the address, since pyarrow would then ask Amazon for the bucket's region.
            self.files = fs.S3FileSystem(
                endpoint_override=os.environ.get("AWS_ENDPOINT_URL"),
                region=os.environ.get("AWS_REGION", "us-east-1"),
                tls_ca_file_path=os.environ.get("AWS_CA_BUNDLE"),
                connect_timeout=5,
                request_timeout=30,
            )
        else:
            self.root, self.files = (folder := Path(place, name).expanduser().absolute()), fs.LocalFileSystem()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for leftover in partial_files(folder):
                leftover.unlink()
        self.write(PROBE, b"")
        self.delete(PROBE)

    def names(self) -> set[str]:
        return {
            one.base_name for one in self.files.get_file_info(fs.FileSelector(str(self.root), allow_not_found=True))
        }

    def read(self, name: str) -> bytes:
        with self.files.open_input_stream(str(self.root / name)) as stream:
            return stream.read()

    def write(self, name: str, content: bytes) -> None:
        # Unsynced gigabytes on a disk would make the system throttle every writer, the record included.
        path = self.root / name
        with durably(path) if isinstance(path, Path) else self.files.open_output_stream(str(path)) as file:
            file.write(content)

    def delete(self, name: str) -> None:
        self.files.delete_file(str(self.root / name))


@contextmanager
def _refusing(place: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not place:
            raise
        raise InputError(
            f"--checkpoints {place} cannot be written: {error}. Give a folder that you may write to, or a bucket "
            "that exists, with AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY set."
        ) from None


def check(place: str | None) -> None:
    """Refuse a --checkpoints that a study would refuse."""
    if place:
        with _refusing(place):
            store = _Store(place, f"ehr-study-dry-run-{uuid.uuid4().hex}")
            store.files.delete_dir(str(store.root))


class Checkpoints:
    def __init__(self, folder: Folder, place: str | None, runs: Collection[Run]) -> None:
        """Open the checkpoints of the study's `runs` under `place`, and delete those of the runs that have ended."""
        with _refusing(place):
            self.store = (
                _Store(place, folder.shared_name) if place else _Store(str(folder.path), folder.checkpoints.name)
            )
            names = self.store.names()
            self.stored = names & {_name(run.id) for run in runs if run.state == "running"}
            for name in names & {_name(run.id) for run in runs} - self.stored:
                self.store.delete(name)
        self.pending: dict[str, bytes | None] = {}  # each run's latest checkpoint, or None to delete it
        self.changed = threading.Condition()
        self.closing = False
        self.problem = ""
        self.thread = threading.Thread(target=self._write_behind, daemon=True)
        self.thread.start()

    def load(self, run_id: str) -> bytes | None:
        """None if there is none to be had. The run then trains from its first epoch."""
        name = _name(run_id)
        with self.changed:
            if name in self.pending or name not in self.stored:
                return self.pending.get(name)
        with suppress(OSError):
            return self.store.read(name)
        return None

    def save(self, run_id: str, content: bytes | None) -> None:
        with self.changed:
            self.pending[_name(run_id)] = content
            self.changed.notify()

    def delete(self, run_id: str) -> None:
        self.save(run_id, None)

    def close(self) -> None:
        with self.changed:
            self.closing = True
            self.changed.notify()
        self.thread.join()

    def _write_behind(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.pending or self.closing)
                if not self.pending:
                    return
                name, content = next(iter(self.pending.items()))
            try:
                if content is not None:
                    self.store.write(name, content)
                    self.stored.add(name)
                elif name in self.stored:
                    self.stored.remove(name)
                    self.store.delete(name)
            except OSError as error:
                log.warning("The checkpoint %s could not be stored or deleted: %s", name, error)
                self.problem = "A checkpoint could not be stored (see study.log), so an interruption would cost more."
                if self.closing:
                    return
            with self.changed:
                # A newer one goes to the back of the queue, so that every run has its turn.
                if (latest := self.pending.pop(name)) is not content:
                    self.pending[name] = latest


def _name(run_id: str) -> str:
    return f"{run_id}.zip"
