"""A study's folder. Nothing heavy is imported here, so that `status` is quick."""

import errno
import fcntl
import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ehr_models.errors import InputError
from studies.engine.storage.inventory import Inventory
from studies.engine.storage.migration import READ_OTHERWISE, READING, doubt_about_labels, results_without_inventory

FORMAT = 1
ORIGIN = "origin.json"  # in a model's folder: the study and the run that it came from
HEARTBEAT_SECONDS = 5  # a driver that trains rewrites status.json several times in this long


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.manifest = path / "study.json"
        self.journal = path / "optuna.journal"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.verdict = path / "verdict.md"
        self.exports = path / "exports"  # tables and figures
        self.model = path / "model"
        self.baselines = path / "baselines"  # saved models too, which never go to MLflow
        self.status = path / "status.json"
        self.log = path / "study.log"
        self.checkpoints = path / "checkpoints"
        self.kept_weights = path / "weights"
        # What identifies patients. It never leaves this folder.
        self.private = path / "private"
        self.inventory = Inventory(path)

    @property
    def shared_name(self) -> str:
        """The study's name in a place that many share."""
        return f"ehr-study-{self.read_manifest()['id'] if self.manifest.exists() else 'new'}"

    @property
    def predates_rules(self) -> bool:
        """Whether the study was begun up to 0.3.0. It goes on with the seeds, space and features that it began with."""
        return self.manifest.exists() and "reading" not in self.read_manifest()

    def weights(self, run_id: str) -> Path:
        return self.kept_weights / f"{run_id}.safetensors"

    def predictions(self, run_id: str) -> Path:
        return self.private / "predictions" / f"{run_id}.npz"

    def error(self, run_id: str) -> Path:
        """An error's text may quote a patient's values."""
        return self.private / "errors" / f"{run_id}.txt"

    def published(self) -> list[Path]:
        """The files that go to MLflow with the study's own run."""
        return [self.manifest, *self.inventory.files(self.summary, self.report, self.exports)]

    def model_origin(self, model: Path | None = None) -> dict[str, Any]:
        """Of the winner's folder, or of a baseline's."""
        origin = (model or self.model) / ORIGIN
        return json.loads(origin.read_text()) if self.inventory.files(origin) else {}

    def saved_model(self) -> Path:
        if not (self.model / ORIGIN).exists():
            raise InputError(
                f"The study {self.name!r} has saved no model. Run it again: it saves one, or says why not."
            )
        return self.model

    def model_files(self, model: Path | None = None) -> list[Path]:
        """Those of the saved model, unless one has been edited or deleted."""
        origin, files = self.model_origin(model), self.inventory.files(model or self.model)
        return files if origin and origin.get("files", len(files)) == len(files) else []

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.inventory.write(self.summary, as_json(summary))

    def doubt_about_labels(self) -> str:
        with suppress(OSError, ValueError):
            return doubt_about_labels(json.loads(self.summary.read_text()))
        return ""

    def check_data(self, same: bool) -> None:
        """Say so if the reason that the data is not the study's own may be ours."""
        if not same and self.predates_rules:
            raise InputError(
                f"The data does not read as it did for the study {self.name!r}. {READ_OTHERWISE} "
                "Check the data's flags, or start another study with --name."
            )

    def check(self) -> None:
        """Refuse a folder that is neither a study's, nor free of the names that a study writes."""
        if self.manifest.exists():
            self.read_manifest()
            return
        if self.journal.exists() and self.journal.read_bytes().count(b"\n") > 1:
            raise InputError(f"{self.manifest} is missing. Restore it, or start another study with --name.")
        files = self.summary, self.report, self.verdict, self.status, *[self.log] * (not (self.path / ".lock").exists())
        folders = self.exports, self.model, self.checkpoints, self.kept_weights, self.private
        if taken := [path.name for path in (*files, *folders) if path.exists()]:
            raise InputError(
                f"{self.path} is not a study, and a study would write to its {', '.join(taken)}. "
                "Choose another --name or --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the study's only driver. The system frees the lock however the process ends."""
        self.check()
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        with (self.path / ".lock").open("a") as lock:
            # `status` holds the lock for an instant, so one refusal proves nothing.
            if not any(_take(lock, fcntl.LOCK_EX, after) for after in (0, 0.1, 0.4)) or self._beats_elsewhere():
                raise self._running()
            if not self.inventory.path.exists():
                self.inventory.add(*results_without_inventory(self.path))
            self._remove_partial_files()
            yield

    def check_idle(self) -> None:
        """Refuse as `locked` would, without writing anything."""
        if self.has_driver():
            raise self._running()
        existing = nearest_existing(self.path)
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise InputError(f"{existing} cannot be written to. Choose another --out or --name.")

    def _running(self) -> InputError:
        return InputError(f"The study {self.name!r} is already running. Wait, or choose another --name.")

    def _remove_partial_files(self) -> None:
        from ehr_models.storage import partial_files

        written = self.path, self.baselines, self.exports, self.kept_weights, self.private, *self.private.glob("*/")
        for leftover in (path for folder in written for path in partial_files(folder)):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        for leftover in partial_files(self.path.parent / "cache"):  # a recent one may be another study's
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > 24 * 3600:
                    leftover.unlink()

    def has_driver(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError), (self.path / ".lock").open() as lock:
            if not _take(lock, fcntl.LOCK_SH):
                return True
        status = self.read_status()
        return _running_elsewhere(status) and time.time() - status["time"] < 6 * HEARTBEAT_SECONDS

    def read_status(self) -> dict[str, Any]:
        try:
            return json.loads(self.status.read_text())
        except (FileNotFoundError, ValueError):  # a power cut can leave it empty
            return {}

    def _beats_elsewhere(self) -> bool:
        """Some network file systems keep each machine's locks to itself."""
        before = self.read_status()
        if not _running_elsewhere(before):
            return False
        time.sleep(HEARTBEAT_SECONDS)
        return self.read_status() != before

    def read_manifest(self) -> dict[str, Any]:
        if not self.manifest.exists():
            raise InputError(f"{self.path} holds no study. Check --out and --name.")
        try:
            manifest = json.loads(self.manifest.read_text())
        except ValueError:
            raise InputError(f"{self.manifest} is damaged. Restore it; the study's MLflow run has a copy.") from None
        if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
            raise InputError(f"{self.manifest} is another program's file. Choose another --name or --out.")
        if manifest["format"] > FORMAT:
            raise InputError(f"The study {self.name!r} was stored by a later release. Upgrade ehr-studies to open it.")
        return manifest

    def stored_space(self) -> dict[str, Any]:
        """What the study searches, if it has been started."""
        return self.read_manifest()["identity"].get("space", {}) if self.manifest.exists() else {}

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        with durably(self.manifest) as file:
            file.write(as_json(manifest))

    def claim(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        """The stored manifest if `identity`, all that scores depend on, is this study's. Without one, a new one."""
        identity = json.loads(json.dumps(identity))
        if not self.manifest.exists():
            self.check()
            return {"format": FORMAT, "reading": READING, "id": uuid.uuid4().hex, "identity": identity}
        manifest = self.read_manifest()
        self.check_data(manifest["identity"].get("data_fingerprint") == identity.get("data_fingerprint"))
        if changes := list(_differences(manifest["identity"], identity)):
            raise InputError(
                f"The study {self.name!r} was started differently: {'; '.join(changes)}. "
                "Go back to that to resume it, or start another with --name."
            )
        return manifest


def folders_under(out: Path, name: str | None = None) -> list[Folder]:
    """The studies that have been started there, or the named one."""
    locks, manifests = out.glob("*/.lock"), out.glob("*/study.json")
    folders = [Folder(path) for path in sorted({file.parent for file in (*locks, *manifests)})]
    if chosen := [folder for folder in folders if name in (None, folder.name)]:
        return chosen
    if folders:
        raise InputError(f"{out} holds no study {name!r}; it holds {', '.join(one.name for one in folders)}.")
    raise InputError(f"{out} holds no study. Give --out the folder that the study was given.")


def only_one(folders: list[Folder]) -> Folder:
    if len(folders) > 1:
        names = ", ".join(one.name for one in folders)
        raise InputError(f"{folders[0].path.parent} holds several studies; choose one with --name: {names}.")
    return folders[0]


def nearest_existing(path: Path) -> Path:
    """`path`, or the folder in which making it would begin."""
    return next(one for one in (path, *path.parents) if one.exists())


@contextmanager
def durably(path: Path) -> Iterator[IO[bytes]]:
    """Like `replacing`, for a file that the record relies on: it is on the disk before the record says so."""
    from ehr_models.storage import replacing

    with replacing(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def as_json(content: Any) -> bytes:
    """Strict JSON, in which an undefined number is null."""
    strict = json.loads(json.dumps(content), parse_constant=lambda constant: None)
    return json.dumps(strict, indent=2).encode() + b"\n"


def write_json(path: Path, content: Any) -> None:
    from ehr_models.storage import replacing

    with replacing(path) as file:
        file.write(as_json(content))


def _take(lock: IO[str], kind: int, after: float = 0) -> bool:
    time.sleep(after)
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise InputError(f"The file system of {lock.name} has no locks. Put --out on one that has.") from None
    return True


def _running_elsewhere(status: Mapping[str, Any]) -> bool:
    return status.get("state") == "running" and status["host"] != socket.gethostname()


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**before, **now}:
        old, new = before.get(key, "not set"), now.get(key, "not set")
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{prefix}{key} ")
        elif old != new:
            yield f"{prefix}{key} was {old} and is now {new}"
