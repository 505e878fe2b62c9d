"""What checkpoints and MLflow cost a full GPU, rehearsed without one. Needs Linux and root, for a private network.

    python -m benchmarks.packed_trials [--epochs 300]

32 trials share a declared GPU on a real cluster. Each holds 30 MB of state, and its epoch takes 0.3 s. As on a card, an
epoch is queued at once and waited for later, so the trials overlap, and at best train 107 epochs a second.
"""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Dataset, Setup
from studies.engine.command import launch  # noqa: F401, for the script that `main` makes of this file
from studies.engine.options import SearchOptions
from studies.engine.space import Range, Space
from studies.engine.study import Study

TRIALS, EPOCH_SECONDS, STATE_BYTES = 32, 0.3, 30_000_000


class Queued:
    """A loss that is ready once the epoch's time is up."""

    def __init__(self) -> None:
        self.ready = time.monotonic() + EPOCH_SECONDS

    def __float__(self) -> float:
        time.sleep(max(0, self.ready - time.monotonic()))
        return 1.0


class Sleeper:
    def __init__(self, setup: Setup[Any]) -> None:
        self.tensors = {name: torch.rand(STATE_BYTES // 12) for name in ("weights", "first moment", "second moment")}

    def train_epoch(self, epoch: int) -> dict[str, Any]:
        return {"loss": Queued(), "lr": 0.01}

    def score(self, split: Any) -> dict[str, float]:
        return dict.fromkeys(("loss", *split.targets.metrics), 0.5)

    def weights(self) -> dict[str, torch.Tensor]:
        return {"weights": self.tensors["weights"]}

    def state(self) -> dict[str, torch.Tensor]:
        return self.tensors


@dataclass(frozen=True, eq=False)
class TwoSamples:
    patients = np.arange(2)
    targets = ClassTargets(np.arange(2), ("no", "yes"))
    groups = {}  # noqa: RUF012


def study(options: SearchOptions, progress: Any) -> Study:
    split: Any = TwoSamples()
    data = Dataset(train=split, valid=split, test=split, source="nothing", fingerprint="", counts={}, synthetic=True)
    return Study(model="Sleeper", build=Sleeper, data=data, space=Space({"lr": 0.01}, {"lr": Range(0.001, 0.1)}))  # type: ignore[arg-type]


def main(epochs: int = 300) -> None:
    from studies.engine.storage.record import Record
    from tests.studies import clusters

    flags = "--trials", TRIALS, "--trials-per-gpu", TRIALS, "--epochs", epochs, "--sampler", "random", "--no-prune"
    # Nothing listens on port 9, so that run has no MLflow.
    ways = {"Neither": ("--checkpoint-seconds", "inf", "--tracking-uri", "http://127.0.0.1:9"), "Both": ()}
    rates = {}
    with clusters.cluster(store_bytes=10**9) as cluster, tempfile.TemporaryDirectory() as scratch:
        cluster.add_node(cpus=1, gpus=1, store_bytes=10**9)
        script = Path(scratch, "sleepers.py")
        script.write_text(Path(__file__).read_text().partition("def main(")[0] + "launch(SearchOptions, study)\n")
        for name, way in ways.items():
            folder, saved = cluster.home / "runs" / name, set()
            with cluster.submit(script, *flags, "--final-seeds", 0, "--name", name, *way) as job:
                while job.process.poll() is None:
                    saved |= {path.name for path in folder.glob("checkpoints/trial-*")}
                    time.sleep(0.5)
                job.ends_with(0)
            times = [[epoch["time"] for epoch in run.curve] for run in Record.in_file(folder / "optuna.journal").runs]
            rates[name] = TRIALS * (epochs - 1) / (max(map(max, times)) - min(map(min, times)))
            share = rates[name] * EPOCH_SECONDS / TRIALS
            print(f"{name}: {rates[name]:.1f} epochs a second, {share:.0%} of the best; {len(saved)} trials saved")
    print(f"With checkpoints and MLflow the trials keep {rates['Both'] / rates['Neither']:.1%} of their rate.")


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
