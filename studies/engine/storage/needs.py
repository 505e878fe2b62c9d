"""How much memory and disk a study needs, at most."""

import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ehr_models.errors import InputError
from studies.engine.options import RunOptions
from studies.engine.storage.folder import Folder, nearest_existing

CHECKPOINT_COPIES = 4  # the weights, Adam's two averages, and the best epoch's weights
# In the record and MLflow's store; and that store's empty tables, the report, the exports and a model's code.
EPOCH_BYTES, RUN_BYTES, STUDY_BYTES = 8_000, 40_000, 8_000_000


@dataclass(frozen=True, kw_only=True)
class Needs:
    """In bytes. Zero means unknown."""

    trial_bytes: int = 0  # of memory, for one job
    weight_bytes: int = 0  # of one model
    result_bytes: int = 0  # of disk, under --out
    most_jobs: int = 0  # a count: how many could ever train at once

    def check_disk(self, options: RunOptions, room: int) -> str:
        """Say what the study needs where there is `room` for so many jobs at once, or refuse if it does not fit."""
        if not self.weight_bytes:
            return ""
        at_once = min(room, self.most_jobs or room)
        checkpoints = (at_once + 1) * CHECKPOINT_COPIES * self.weight_bytes  # one more is being written
        folder, place = Folder(options.folder), options.checkpoints
        wanted = {folder.path: self.result_bytes}
        if not place:
            wanted[folder.path] += checkpoints
        elif not place.startswith("s3://"):
            wanted[Path(place, folder.shared_name).expanduser()] = checkpoints
        # A resumed study has used part of its room, and a local MLflow holds a copy of its weights and model.
        copied = () if options.mlflow_uri else (folder.kept_weights, folder.model)
        wanted[folder.path] -= sum(map(_used, copied))
        require(wanted)
        results = f", and {size(self.result_bytes)} of results" * bool(self.result_bytes)
        return f"Disk: up to {size(checkpoints)} of checkpoints ({at_once} at once){results}."


def log_bytes(runs: int, epochs: int) -> int:
    return STUDY_BYTES + runs * RUN_BYTES + epochs * EPOCH_BYTES


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"


def require(wanted: dict[Path, int]) -> None:
    """Refuse if the folders' disks cannot hold so many bytes, counting what the folders hold already."""
    lacking: Counter[int] = Counter()
    for folder, count in wanted.items():
        existing = nearest_existing(folder)
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        lacking[device] += max(0, count - _used(folder))
        if lacking[device] > free:
            raise InputError(
                f"The study needs about {size(lacking[device])} more on the disk of {existing}, which has {size(free)} "
                "free. Free some, put --checkpoints or --out elsewhere, or run fewer trials at once."
            )


def _used(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a checkpoint that has just been deleted
            total += path.stat().st_size
    return total
