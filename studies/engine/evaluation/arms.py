"""How models are compared: each arm is tuned on validation, trained under shared seeds, and scored on test."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from ehr_models.metrics import CodeTargets
from ehr_models.protocol import Dataset, Settings
from ehr_models.storage import digest
from studies.engine.errors import StudyFailed
from studies.engine.evaluation.intervals import Estimate, Interval, difference, estimates
from studies.engine.jobs import ALWAYS, Job
from studies.engine.options import SearchOptions
from studies.engine.session.session import Session
from studies.engine.storage.answers import predictions_of
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Run, leaders
from studies.engine.study import Baseline, Study
from studies.engine.tuning.search import Search, seed_for

SAVED = "saved."  # starts the names of a baseline's own arrays, among its predictions
UNDEFINED: Interval = dict.fromkeys(("mean", "low", "high"), np.nan)


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One model on one data set."""

    name: str
    study: Study
    objective: str
    settings: Settings = field(default_factory=dict)
    baseline: Baseline = field(default_factory=Baseline)
    search: str = ""  # its search's name in the record, which must change with all that the scores depend on
    draws: Sequence[Dataset[Any]] = ()  # a training set for each seed, in place of the study's
    keeps_model: bool = False
    optional: bool = False  # whether the study goes on without it
    lost: str = ""  # why it cannot be trained

    @property
    def label(self) -> str:
        return self.baseline.label or self.name.replace("_", " ")

    @property
    def seeded(self) -> bool:
        return self.baseline.seeded or len(self.draws) > 1

    def jobs(self, seeds: Sequence[int]) -> list[Job]:
        """A job for each seed, which predicts the test split. Equal models have equal keys, and so train once."""
        build, epochs = self.baseline.build, self.baseline.epochs or self.study.epochs
        settings, jobs = {**({} if build else self.settings), **self.baseline.changes}, []
        for number, seed in enumerate(() if self.lost else seeds if self.seeded else seeds[:1]):
            # The first seed stands for a setting as a model. Choosing one by its test score would flatter it.
            kept = self.keeps_model and number == 0
            study = replace(self.study, data=self.draws[number]) if len(self.draws) > 1 else self.study
            identity = study.data.fingerprint, self.name if build else study.model, settings, epochs, self.objective
            job = study.job(
                settings,
                seed,
                build=build,
                key=f"final-{digest(*identity, seed)}",
                kind="final",
                name=self.label + f", seed {number + 1}" * self.seeded,
                epochs=epochs,
                objective=self.objective,
                test=study.data.test,
                optional=self.optional,
                keep_weights_above=ALWAYS if kept and not build else None,
                probe=_saved if kept and build else None,
            )
            jobs.append(job)
        return jobs


def _saved(model: Any, split: Any) -> dict[str, np.ndarray]:
    """A fitted estimator may quote patients' values, so it is kept with the predictions, which MLflow never gets."""
    return {SAVED + name: array for name, array in model.saved().items()}


ArmT = TypeVar("ArmT", bound=Arm)


@dataclass(frozen=True)
class ArmResult(Generic[ArmT]):
    arm: ArmT
    runs: list[Run]
    folder: Folder
    ranking_runs: list[Run] = field(default_factory=list, kw_only=True)  # further seeds, scored on validation alone

    @property
    def failure(self) -> str:
        """Why the arm has no result, unless it diverged. An error's text may quote patients, so it is not here."""
        errors = (self.folder.error(run.id).relative_to(self.folder.path) for run in self.runs if run.state == "failed")
        return self.arm.lost or next((f"its error is in {path}" for path in errors), "")

    @property
    def complete(self) -> list[Run]:
        """The seeds that did not diverge."""
        return [] if self.failure else [run for run in self.runs if run.state == "complete"]

    def predictions(self, name: str = "test") -> list[np.ndarray]:
        return predictions_of(self.folder, [run.id for run in self.complete], name)

    @cached_property
    def test(self) -> dict[str, Estimate]:
        """By metric. Empty if every seed diverged."""
        split = self.arm.study.data.test
        return (
            estimates(split.targets, split.patients, self.predictions(), seeded=self.arm.seeded)
            if self.complete
            else {}
        )

    @cached_property
    def learned(self) -> bool:
        """Whether it clearly beats chance on validation; where resampling can show nothing, whether it is ahead."""
        train, valid = self.arm.study.data.train, self.arm.study.data.valid
        if not self.complete or (constant := train.targets.constant(valid.targets)) is None:
            return bool(self.complete)

        def scored(predictions: list[np.ndarray]) -> Estimate:
            return estimates(valid.targets, valid.patients, predictions)[valid.targets.metrics[0]].as_trained()

        own, marks = self.predictions("valid"), [[constant]]
        if isinstance(valid.targets, CodeTargets):
            # Weighted F1 rewards variety even in guesses, so it must beat its own answers for other patients too.
            marks.append([np.roll(one, 1 + seed, 0) for seed, one in enumerate(own)])
        ours = scored(own)
        gains = (difference(ours, scored(mark)) for mark in marks)
        perfect = ours.scores_S[0] == ours.limits[ours.sign > 0]
        # An undefined score shows no failure.
        return not any(gain["mean" if perfect or np.isnan(gain["low"]) else "low"] <= 0 for gain in gains)

    def strength(self, metric: str) -> float:
        """Its validation score, by which rivals are ranked."""
        runs = self.ranking_runs or self.complete
        return next((run.valid.get(metric, np.nan) for run in runs if run.state == "complete"), np.nan)

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        return {metric: estimate.summary() for metric, estimate in self.test.items()}

    def score(self, metric: str) -> Interval:
        return self.scores.get(metric, UNDEFINED)

    def gains_over(self, rival: "ArmResult[Any]") -> dict[str, dict[str, float]]:
        return {metric: difference(ours, rival.test[metric]) for metric, ours in self.test.items() if rival.test}


def final_seeds(seed: int, count: int) -> list[int]:
    return [seed_for(seed, "final", number) for number in range(count)]


def tune(session: Session, arms: Sequence[ArmT], trials: int, flag: str) -> list[ArmT]:
    """Each arm with the best settings of its first `trials` trials, which `flag` sets. Equal arms share a search."""
    searches: dict[str, Search] = {}
    shared: dict[str, Any] = {"seed": session.options.seed, "trial_timeout": session.options.trial_timeout}
    with session.lock:
        for arm in arms:
            if arm.search not in searches:
                options = SearchOptions(trials=trials, objective=arm.objective, **shared)
                searches[arm.search] = Search(arm.study, options, session.record, session.folder, arm.search, arm.name)
    session.run("Tuning", *searches.values())
    tuned = []
    for arm in arms:
        # A search may have more trials from an earlier command. They would make the budgets unequal.
        if not (best := leaders(searches[arm.search].runs[:trials])):
            raise StudyFailed(f"No trial of {arm.name} trained to its end. Give a larger {flag}.")
        tuned.append(replace(arm, settings=best[0].settings))
    return tuned


def evaluate(session: Session, title: str, arms: Sequence[ArmT], seeds: int) -> list[ArmResult[ArmT]]:
    shared = final_seeds(session.options.seed, seeds)
    return train(session, title, [(arm, arm.jobs(shared)) for arm in arms])


def train(session: Session, title: str, plans: Sequence[tuple[ArmT, list[Job]]]) -> list[ArmResult[ArmT]]:
    runs = session.train(title, [job for _, jobs in plans for job in jobs])
    return [ArmResult(arm, [runs[job.key] for job in jobs], session.folder) for arm, jobs in plans]


def caveats(results: Iterable[ArmResult[Any]], seeds_flag: str) -> Iterator[str]:
    """What a reader of these scores must know. A sentence may come more than once."""
    for result in results:
        data, seeds, complete = result.arm.study.data, len(result.runs), len(result.complete)
        if not data.valid.targets.can_rank_models:
            yield f"The validation patients of {data.source} lack a class, so models are chosen by loss."
        if result.failure:
            yield f"{result.arm.label} failed, and is left out: {result.failure}. The same command tries it again."
        elif complete < seeds:
            yield f"{result.arm.label}: {seeds - complete} of {seeds} seeds diverged, and are left out."
        if complete == 1 and result.arm.seeded:
            yield f"With one seed, intervals cover patients only and no gain is clear. Raise {seeds_flag}."
        if data.synthetic:
            yield "Scores on synthetic data say nothing about real patients."
