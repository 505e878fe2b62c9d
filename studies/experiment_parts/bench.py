"""Where a task's experiments train: each model is tuned on validation, then scored on test over fresh seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ehr_models.data.records import Records
from ehr_models.protocol import Dataset, Settings
from ehr_models.storage import digest
from studies.engine import finals
from studies.engine.cells import CellSearch, best_settings
from studies.engine.intervals import Estimate
from studies.engine.jobs import Job
from studies.engine.options import SearchOptions
from studies.engine.record import Run
from studies.engine.search import objective_of
from studies.engine.session import Session
from studies.engine.space import Space
from studies.engine.study import Baseline, Study
from studies.experiment_parts.models import RIVALS, Model, embedded_ipdm
from studies.ipdm_outlook import Outlook

if TYPE_CHECKING:
    from studies.ipdm_experiments import Options

BATCH_SIZES, FEWEST_STEPS = (4, 32), 20  # a small training set takes small batches, so that an epoch has steps
Probe = Callable[[Any, Records], Mapping[str, np.ndarray]]


class NotRun(Exception):
    """The experiment does not apply, for the reason that the message gives."""


@dataclass(frozen=True)
class Condition:
    """What a model trains on. With several `draws` of the data, the first tunes and each seed has its own."""

    label: str
    draws: Sequence[Dataset[Records]]
    epochs_factor: int = 1

    @property
    def data(self) -> Dataset[Records]:
        return self.draws[0]


@dataclass(frozen=True)
class Result:
    model: Model
    condition: Condition
    settings: Settings
    runs: list[Run]  # the seeds that trained to the end
    test: Mapping[str, Estimate]  # empty if there is none


@dataclass(kw_only=True)
class Bench:
    session: Session
    options: "Options"  # with every default filled in
    task: str
    usual: Condition
    text: Model
    feature_sets: dict[str, Condition]  # ADNI's; other data has none
    language_models: dict[str, Model | None]  # None for one that cannot be loaded
    outlooks: list[Outlook]  # IPDM's own language model first
    results: dict[tuple[str, str], Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def models(self) -> list[Model]:
        known = {"ipdm": embedded_ipdm(self.text, self.outlooks[0].size), "ipdm_text": self.text, **RIVALS}
        return [known[name] for name in dict.fromkeys(self.options.model)]

    @property
    def objective(self) -> str:
        return objective_of(self.study(self.text, self.usual), SearchOptions(objective=self.options.objective))

    @property
    def metric(self) -> str:
        """What findings speak of."""
        return "auroc" if self.objective == "loss" else self.objective

    def study(self, model: Model, condition: Condition) -> Study:
        start, epochs = model.start, 1
        if model.has_epochs:
            batch_size = int(np.clip(len(condition.data.train.targets) // FEWEST_STEPS, *BATCH_SIZES))
            start, epochs = {**start, "batch_size": batch_size}, (self.options.epochs or 1) * condition.epochs_factor
        name = getattr(model.build, "__name__", model.label)
        space = Space(start, model.searched)
        return Study(model=name, build=model.build, data=condition.data, space=space, epochs=epochs)

    def tuned(self, arms: Sequence[tuple[Model, Condition]]) -> list[Settings]:
        """Every arm has the same number of trials. Equal arms share one search, whichever experiment asks."""
        options = SearchOptions(trials=self.options.trials, seed=self.options.seed, objective=self.options.objective)
        names, searches = [], {}
        for model, condition in arms:
            study = self.study(model, condition)
            facts = study.data.fingerprint, study.space.defaults, study.space.as_json(), study.epochs, self.objective
            names.append(name := f"{study.model} {digest(*facts)}")
            if name not in searches:
                searches[name] = CellSearch(self.session, study, options, name=name, cell=self.name(model, condition))
        best = dict(zip(searches, best_settings(self.session, [*searches.values()], "--trials"), strict=True))
        return [best[name] for name in names]

    def score(self, arms: Sequence[tuple[Model, Condition]]) -> list[Result]:
        chosen = self.tuned(arms)
        jobs = [self.final_jobs(*arm, settings) for arm, settings in zip(arms, chosen, strict=True)]
        trained = self.train(jobs)
        return [self.result(*arm, settings, runs) for arm, settings, runs in zip(arms, chosen, trained, strict=True)]

    def probe(self, model: Model, conditions: Sequence[Condition], probe: Probe, *identity: Any) -> list[list[Run]]:
        """Each condition's seeds of the tuned model, with what `probe` finds on test."""
        chosen = zip(conditions, self.tuned([(model, condition) for condition in conditions]), strict=True)
        return self.train([probed(self.final_jobs(model, *choice), probe, *identity) for choice in chosen])

    def final_jobs(self, model: Model, condition: Condition, settings: Settings) -> list[Job]:
        study, name, draws = self.study(model, condition), self.name(model, condition), condition.draws
        seeds = finals.final_seeds(self.options.seed, self.options.seeds or 1)
        training = Baseline(seeded=model.seeded or len(draws) > 1)
        jobs = [
            finals.final_jobs(replace(study, data=data), name, settings, training, self.objective, seeds)
            for data in draws
        ]
        return jobs[0] if len(draws) == 1 else [own[number] for number, own in enumerate(jobs)]

    def train(self, jobs: Sequence[Sequence[Job]]) -> list[list[Run]]:
        """Each group's runs that trained to the end."""
        runs = finals.train_all(self.session, "Seeds", [job for own in jobs for job in own])
        for own in jobs:
            if lost := sum(runs[job.key].state != "complete" for job in own):
                self.notes.append(
                    f"{own[0].name.rpartition(', ')[0]}: {lost} of {len(own)} seeds diverged, and are left out."
                )
        return [[runs[job.key] for job in own if runs[job.key].state == "complete"] for own in jobs]

    def result(self, model: Model, condition: Condition, settings: Settings, runs: list[Run]) -> Result:
        if (key := (model.label, condition.label)) not in self.results:
            seeded = model.seeded or len(condition.draws) > 1
            test = finals.estimates_on_test(self.session, self.study(model, condition), runs, seeded=seeded)
            self.results[key] = Result(model, condition, settings, runs, test)
        return self.results[key]

    def arrays(self, runs: Sequence[Run], name: str) -> list[np.ndarray]:
        return finals.predictions_of(self.session.folder, [run.id for run in runs], name)

    def name(self, model: Model, condition: Condition) -> str:
        return f"{self.task}, {condition.label}: {model.label}"


def probed(jobs: Sequence[Job], probe: Probe, *identity: Any, **changes: Any) -> list[Job]:
    """`jobs` that also keep what `probe` finds. `identity` is all that this depends on."""
    return [replace(job, key=f"{job.kind}-{digest(job.key, *identity)}", probe=probe, **changes) for job in jobs]
