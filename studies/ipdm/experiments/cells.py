"""A task's experiments are made of cells: an arm for each method and condition."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ehr_models.data.tabular.records import Records
from ehr_models.protocol import Dataset
from ehr_models.storage import digest
from studies.engine.evaluation import arms
from studies.engine.evaluation.arms import Arm, ArmResult
from studies.engine.evaluation.intervals import Interval
from studies.engine.jobs import Job
from studies.engine.session.session import Session
from studies.engine.space import Space
from studies.engine.study import Baseline, Study
from studies.engine.tuning.search import objective_of
from studies.ipdm.costs import Costs
from studies.ipdm.experiments.methods import RIVALS, Method, embedded_ipdm
from studies.ipdm.experiments.options import Options

BATCH_SIZES, FEWEST_STEPS = (4, 32), 20  # a small training set takes small batches, so that an epoch has steps
PAPER_METRICS = ("accuracy", "f1", "sensitivity", "specificity")
Probe = Callable[[Any, Records], Mapping[str, np.ndarray]]


class NotRun(Exception):
    """The experiment does not apply, for the reason that the message gives."""


@dataclass(frozen=True)
class Condition:
    """What a method trains on. With several `draws` of the data, the first tunes and each seed has its own."""

    label: str
    draws: Sequence[Dataset[Records]]
    epochs_factor: int = 1

    @property
    def data(self) -> Dataset[Records]:
        return self.draws[0]


@dataclass(frozen=True, kw_only=True)
class Cell(Arm):
    method: Method
    condition: Condition


@dataclass(kw_only=True)
class Comparisons:
    """One task's data and methods, and what has been trained of them."""

    session: Session
    options: Options  # with every default filled in
    name: str  # of the task
    usual: Condition
    text: Method
    feature_sets: dict[str, Condition]  # ADNI's; other data has none
    language_models: dict[str, Method | None]  # None for one that cannot be loaded
    costs: list[Costs]  # IPDM's own language model first
    notes: list[str]
    results: dict[str, ArmResult[Cell]] = field(default_factory=dict)  # of the cells that were scored on test

    @property
    def methods(self) -> list[Method]:
        known = {"ipdm": embedded_ipdm(self.text, self.costs[0].size), "ipdm_text": self.text, **RIVALS}
        return [known[name] for name in dict.fromkeys(self.options.model)]

    @property
    def objective(self) -> str:
        return self.cell(self.text, self.usual).objective

    @property
    def metric(self) -> str:
        """What findings speak of."""
        return "auroc" if self.objective == "loss" else self.objective

    def cell(self, method: Method, condition: Condition) -> Cell:
        start, epochs = method.start, 1
        if "lr" in start:  # it trains in epochs
            batch_size = int(np.clip(len(condition.data.train.targets) // FEWEST_STEPS, *BATCH_SIZES))
            start, epochs = {**start, "batch_size": batch_size}, (self.options.epochs or 1) * condition.epochs_factor
        model, space = getattr(method.build, "__name__", method.label), Space(start, method.searched)
        study = Study(model=model, build=method.build, data=condition.data, space=space, epochs=epochs)
        objective = objective_of(study, self.options.objective)
        return Cell(
            name=f"{self.name}, {condition.label}: {method.label}",
            study=study,
            objective=objective,
            settings=start,
            baseline=Baseline(seeded=method.seeded),
            search=f"{model} {digest(study.data.fingerprint, space.defaults, space.as_json(), epochs, objective)}",
            draws=condition.draws,
            method=method,
            condition=condition,
        )

    def tuned(self, methods: Sequence[Method], conditions: Sequence[Condition]) -> list[Cell]:
        cells = [self.cell(method, condition) for method in methods for condition in conditions]
        return arms.tune(self.session, cells, self.options.trials or 1, "--trials")

    def jobs(self, cell: Cell) -> list[Job]:
        return cell.jobs(arms.final_seeds(self.options.seed, self.options.seeds or 1))

    def train(self, plans: Sequence[tuple[Cell, list[Job]]]) -> list[ArmResult[Cell]]:
        results = arms.train(self.session, "Seeds", plans)
        self.notes += arms.caveats(results, "--seeds")
        return results

    def score(self, methods: Sequence[Method], conditions: Sequence[Condition] = ()) -> list[ArmResult[Cell]]:
        """Each method in each condition, by default the usual one."""
        results = self.train([(cell, self.jobs(cell)) for cell in self.tuned(methods, conditions or [self.usual])])
        return [self.results.setdefault(result.arm.name, result) for result in results]

    def probe(
        self, method: Method, conditions: Sequence[Condition], probe: Probe, *identity: Any
    ) -> list[ArmResult[Cell]]:
        """The tuned method in each condition, with what `probe` finds on test among its predictions."""
        cells = self.tuned([method], conditions)
        return self.train([(cell, probed(self.jobs(cell), probe, *identity)) for cell in cells])


def probed(jobs: Sequence[Job], probe: Probe, *identity: Any, **changes: Any) -> list[Job]:
    """`jobs` that also keep what `probe` finds. `identity` is all that this depends on."""
    return [replace(job, key=f"{job.kind}-{digest(job.key, *identity)}", probe=probe, **changes) for job in jobs]


def best(scores: Mapping[str, Interval]) -> str:
    return max(scores, key=lambda name: -math.inf if math.isnan(scores[name]["mean"]) else scores[name]["mean"])
