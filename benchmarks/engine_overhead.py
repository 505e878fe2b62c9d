"""What the engine itself costs: a study of a model that does nothing, with Ray Tune, Optuna and MLflow all on.

    python -m benchmarks.engine_overhead --trials 2000 --epochs 20

Times run from the first trial's end until MLflow has every run. The driver's CPU time covers all its threads.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Dataset, Setup
from studies.engine.options import SearchOptions
from studies.engine.session.session import opened
from studies.engine.space import Range, Space
from studies.engine.storage.record import Run
from studies.engine.study import Study
from studies.engine.tuning.search import Search


class Nothing:
    def __init__(self, setup: Setup[Any]) -> None:
        self.lr = setup.settings["lr"]

    def train_epoch(self, epoch: int) -> dict[str, float]:
        return {"loss": 1.0}

    def score(self, split: Any) -> dict[str, float]:
        return {"auroc": self.lr, "loss": 1.0}

    def weights(self) -> dict[str, Any]:
        return {}


class NoSamples:
    targets = ClassTargets(np.array([0, 1]), ("no", "yes"))


def reading() -> np.ndarray:
    """Wall seconds, the driver's CPU seconds and its resident bytes."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([time.perf_counter(), time.process_time(), pages * os.sysconf("SC_PAGE_SIZE")])


class Measured(Search):
    first: np.ndarray | None = None

    def ended(self, run: Run) -> None:
        super().ended(run)
        if self.first is None:
            self.first = reading()


def main(trials: int = 2000, epochs: int = 20, sampler: Literal["tpe", "random"] = "tpe") -> None:
    split: Any = NoSamples()
    study = Study(
        model="Nothing",
        build=Nothing,  # type: ignore[arg-type]
        data=Dataset(train=split, valid=split, test=split, source="nothing", fingerprint="", counts={}),
        space=Space({"lr": 0.01, "width": 4}, {"lr": Range(1e-4, 0.3, log=True), "width": [4, 8, 16]}),
        epochs=epochs,
    )
    with tempfile.TemporaryDirectory() as out:
        options = SearchOptions(out=Path(out), trials=trials, sampler=sampler, prune=False, gpus=0)
        with opened(options) as session:
            session.begin({}, [])
            session.mirror.start()
            while not session.mirror.connected:  # importing MLflow is no cost of a trial
                time.sleep(0.1)
            search = Measured(study, options, session.record, session.folder)
            session.run("Trials", search)
            trained = reading()
        assert not session.mirror.problem and len(session.mirror.closed) == trials
        (training, _, _), (wall, cpu, growth) = trained - search.first, reading() - search.first
    each = 1000 / ((trials - 1) * epochs)
    print(f"{trials} trials x {epochs} epochs, {sampler}")
    print(f"An epoch: {wall * each:.2f} ms in all, {training * each:.2f} ms until training ended")
    print(f"The driver: {cpu * each:.2f} ms of CPU an epoch, {growth / 1000 / (trials - 1):.0f} KB a trial")


if __name__ == "__main__":
    tyro.cli(main)
