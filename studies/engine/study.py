"""What a script asks the engine to study."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ehr_models.protocol import Build, Dataset, Settings, Setup
from ehr_models.storage import digest
from studies.engine.jobs import ALWAYS, Job
from studies.engine.space import Space

# From a `report.evidence.Evidence` to a model's own `report.content.Section`, or to None if it has nothing to show.
View = Callable[[Any], Any]
# Saves settings and weights as a model in a folder, given the predictions for validation where the run kept them.
Export = Callable[[Settings, Path, Path, np.ndarray | None], None]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Training that many trials share. It runs once, and is cached under --out for other studies too."""

    kind: str  # as MLflow's tag and the report name it
    name: str
    build: Callable[[Setup[Any]], Any]  # of a `Model` that need not predict or score
    settings: Settings
    train: Any
    fingerprint: str  # of `train`
    epochs: int
    seed: int = 0

    def job(self) -> Job:
        key = digest(self.name, dict(self.settings), self.fingerprint, self.epochs, self.seed)
        return Job(
            key=f"{self.kind}-{key}",
            kind=self.kind,
            name=self.name,
            build=self.build,
            settings=self.settings,
            seed=self.seed,
            epochs=self.epochs,
            train=self.train,
            keep_weights_above=ALWAYS,
        )


@dataclass(frozen=True)
class Round:
    """A part of a search that tries some settings around the leader of the rounds before it."""

    weight: int  # its share of the trials
    changes: Callable[[Settings], Sequence[Settings]]  # to the leader's searched values, the most telling first


@dataclass(frozen=True)
class Baseline:
    """A model that is scored beside the winner: the winner with `changes`, or another `build`."""

    build: Build | None = None
    changes: Settings = field(default_factory=dict)
    epochs: int | None = None  # default: the study's
    seeded: bool = True  # False if every seed gives the same model
    label: str = ""  # in the report; default: its name
    tuned: bool = False  # whether `changes` get a search of their own, equal to the winner's, for the other settings
    export: Export | None = None  # of a `build`, whose `saved()` gives the arrays that stand for its weights


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What a report says of the task. The first three complete "The label is", "The subject is", "The inputs are"."""

    label: str
    subject: str
    features: str
    left_out: Sequence[str] = ()  # on request
    preparation: str  # sentences on how inputs were encoded, the missing ones too
    undersampled: bool = False
    input_rows: Callable[[Any], Iterable[tuple[str, ...]]]  # of Table 1, from the splits' `report.cohort.cells.Cells`


@dataclass(frozen=True, kw_only=True)
class Study:
    model: str  # as the results name it
    build: Build
    data: Dataset[Any]
    space: Space
    trials: int = 30  # these three stand unless a flag says otherwise
    epochs: int = 20
    final_seeds: int = 5
    first: Sequence[Settings] = ()  # points to try right after the defaults, or at the start of a grid
    rounds: Sequence[Round] = ()  # in place of the default sampler, which takes over when they have no more points
    defaults_from: str = ""  # whose setting the defaults are, such as "paper"
    # How the defaults, trained for so many epochs, differ from that source.
    departures: Callable[[Settings, int], Sequence[str]] | None = None
    baselines: Mapping[str, Baseline] = field(default_factory=dict)
    stage: Callable[[Settings], Stage | None] = lambda settings: None
    facts: Mapping[str, Any] = field(default_factory=dict)  # what else the results depend on, such as the task
    notes: Sequence[str] = ()
    forecast: str = ""  # how long it will take; only the terminal shows it
    trial_bytes: int = 0  # roughly the memory that a trial needs, where that limits how many can run
    weight_bytes: int = 0  # roughly the size of one model's weights, where that could fill a disk
    export_bytes: int = 0  # what a saved model holds beside them, such as a language model
    export: Export | None = None
    row_digests: Mapping[str, np.ndarray] = field(default_factory=dict)  # by split, for `predict` to know rows again
    # From a model and a split, what it predicts with only some of its inputs. The confirmation scores each.
    parts: Callable[[Any, Any], Mapping[str, Any]] | None = None
    views: Sequence[View] = ()  # the report's sections that are particular to this model
    folds: Sequence["Study"] = ()  # the engine's: the same study on each fold's data
    profile: Profile | None = None

    @property
    def default_arm(self) -> str:
        """The name under which the defaults are scored on test."""
        return f"{self.defaults_from or 'default'}_setting"

    @property
    def default_label(self) -> str:
        return f"{self.defaults_from}'s setting" if self.defaults_from and not self.departures else "default setting"

    def export_of(self, baseline: Baseline) -> Export | None:
        return baseline.export if baseline.build and self.export else self.export

    def job(self, settings: Settings, seed: int, *, build: Build | None = None, **details: Any) -> Job:
        """A job that trains and validates on this study's data."""
        stage = None if build else self.stage(settings)
        job = Job(
            build=build or self.build,
            settings=settings,
            seed=seed,
            train=self.data.train,
            valid=self.data.valid,
            needs=stage.job() if stage else None,
            **{"epochs": self.epochs, **details},
        )
        if fold := self.data.design.fold:  # its models are only scored, so it keeps no weights but a stage's
            needs = job.needs and replace(job.needs, name=f"fold {fold}, {job.needs.name}", fold=fold)
            return replace(job, name=f"fold {fold}, {job.name}", fold=fold, needs=needs, keep_weights_above=None)
        return job
