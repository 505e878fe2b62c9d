"""How much disk a study needs, judged from the size of one model's weights."""

import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ehr_models.errors import InputError

CHECKPOINT_COPIES = 4  # the weights, Adam's two averages, and the best epoch's weights
KEPT_COPIES = 6  # three leading trials, a final seed each of the winner and the paper's setting, the exported model


def needed(weight_bytes: int, at_once: int, *, local_mlflow: bool) -> tuple[int, int]:
    """Bytes for checkpoints, of which one more is being written, and for results."""
    return (at_once + 1) * CHECKPOINT_COPIES * weight_bytes, KEPT_COPIES * weight_bytes * (1 + local_mlflow)


def describe(checkpoints: int, results: int) -> str:
    return f"Disk: up to {size(checkpoints)} of checkpoints while trials run, and {size(results)} of results."


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"


def require(needs: dict[Path, int]) -> None:
    """Refuse if the folders' disks cannot hold so many bytes, counting the weights and checkpoints already there."""
    lacking: Counter[int] = Counter()
    for folder, count in needs.items():
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        lacking[device] += max(0, count - _used(folder))
        if lacking[device] > free:
            raise InputError(
                f"The study needs about {size(lacking[device])} more on the disk of {existing}, which has {size(free)} "
                "free. Free some, put --checkpoints or --out elsewhere, or run fewer trials at once."
            )


def _used(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # a checkpoint that has just been deleted
            total += path.stat().st_size
    return total
