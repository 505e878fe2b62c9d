"""The learning curves of an exhaustive MPLite grid, for replaying searches on."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import full_size_mimic, measure, write_space
from ehr_models.data.next_visit import load_next_visit
from studies.engine.storage.record import Record, Run

GRID: dict[str, object] = {
    "lr": [3e-4, 2e-3, 1e-2, 3e-2],
    "lr_decay": ["step", "exponential", "cosine"],
    "dropout": [0.1, 0.4],
    "backbone_size": [64, 128],
}
PRETRAIN_EPOCHS = 5


@dataclass(frozen=True)
class Curves:
    trials: list[Run]
    objective: str
    seed_sd: float  # of the two best points' scores over fresh seeds

    @classmethod
    def read(cls, study: Path) -> "Curves":
        summary = json.loads((study / "summary.json").read_text())
        variance = statistics.mean(statistics.variance(one["valid"]) for one in summary["finalists"])
        runs = Record.in_file(study / "optuna.journal").runs
        return cls([run for run in runs if run.kind == "trial"], summary["objective"], variance**0.5)

    @property
    def best(self) -> float:
        return max(run.valid[self.objective] for run in self.trials if run.state == "complete")


def grid_flags(out: Path, task: str, seed: int, training_patients: int) -> list[object]:
    """The flags of a search over GRID. Validation keeps its full size when fewer patients train."""
    data, split = out / f"mimic-{seed}", out / f"split-{seed}-{training_patients}.csv"
    if not split.exists():
        if not data.exists():
            full_size_mimic(data, seed)
        cohort = load_next_visit(data, task="diagnosis", cache=out / "cache")
        train = cohort.train.patients
        spare = [*cohort.test.patients, *train[training_patients:]]
        parts = {"train": train[:training_patients], "valid": cohort.valid.patients, "test": spare}
        split.write_text("patient,split\n" + "".join(f"{one},{name}\n" for name in parts for one in parts[name]))
    return [
        *("studies/mplite_search.py", "--data", data, "--split-file", split, "--task", task, "--out", out, "--gpus", 0),
        *("--space", write_space(out / "grid.toml", GRID), "--pretrain-epochs", PRETRAIN_EPOCHS),
    ]


def exhaustive(out: Path, task: str, seed: int, training_patients: int) -> Curves:
    """Trains the grid, unless `out` has it."""
    name = f"grid-{task}-{seed}-{training_patients}"
    if not (out / name / "summary.json").exists():
        whole = "--sampler", "grid", "--no-prune", "--finalists", 2, "--final-seeds", 1, "--no-confirm", "--name", name
        measure(*grid_flags(out, task, seed, training_patients), *whole)
    return Curves.read(out / name)
