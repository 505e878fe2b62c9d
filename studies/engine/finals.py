"""From the search's leaders to test scores: choose on validation, freeze the choice, then look at test."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ehr_models.protocol import Settings
from ehr_models.storage import digest
from studies.engine.command import StudyFailed
from studies.engine.folder import Folder
from studies.engine.intervals import Estimate, estimates
from studies.engine.jobs import ALWAYS, Job
from studies.engine.record import Run, leaders
from studies.engine.search import Search, seed_for
from studies.engine.session import Session
from studies.engine.study import Baseline, Study

FINALIST_SEEDS = 3
WINNER, PAPER = "winner", "paper_setting"


@dataclass(frozen=True)
class Finalist:
    trial: Run
    reruns: list[Run]

    @property
    def merit(self) -> tuple[float, ...]:
        """How many fresh seeds trained to the end, then their mean. Luck helped to select the trial's own score."""
        merits = [run.merit for run in self.reruns if run.state == "complete"]
        return len(merits), *np.mean(merits or [self.trial.merit], 0)


def race(session: Session, search: Search, count: int) -> list[Finalist]:
    """The leading trials, best first by their mean validation score over fresh seeds."""
    best = leaders(search.runs)[:count]
    if not best:
        raise StudyFailed("No trial trained to its end. Lower the learning rates, or give more --trials.")
    jobs = [
        [
            search.study.job(
                trial.settings,
                seed_for(search.options.seed, "finalist", number),
                key=f"finalist-{digest(trial.key, number)}",
                kind="finalist",
                name=f"{trial.name.partition(':')[0]} again, seed {number + 1}",
                objective=search.objective,
                ends_on_plateau=search.options.prune,
            )
            for number in range(FINALIST_SEEDS if len(best) > 1 else 0)
        ]
        for trial in best
    ]
    runs = train_all(session, "Finalists", [job for reruns in jobs for job in reruns])
    finalists = [Finalist(trial, [runs[job.key] for job in reruns]) for trial, reruns in zip(best, jobs, strict=True)]
    return sorted(finalists, key=lambda finalist: finalist.merit, reverse=True)


def final_jobs(
    study: Study, name: str, settings: Settings, model: Baseline, objective: str, seeds: list[int]
) -> list[Job]:
    """Jobs that train `model` and predict the test split. Their keys ignore `name`, so equal models train once."""
    settings = {**({} if model.build else settings), **model.changes}
    epochs = model.epochs or study.epochs
    identity = study.data.fingerprint, name if model.build else study.model, settings, epochs, objective
    return [
        study.job(
            settings,
            seed,
            build=model.build,
            key=f"final-{digest(*identity, seed)}",
            kind="final",
            name=f"{name.replace('_', ' ')}, seed {number + 1}" if model.seeded else name.replace("_", " "),
            epochs=epochs,
            objective=objective,
            test=study.data.test,
            # The first seed stands for a setting as a model. Choosing one by its test score would flatter it.
            keep_above=ALWAYS if name in (WINNER, PAPER) and number == 0 else None,
        )
        for number, seed in enumerate(seeds if model.seeded else seeds[:1])
    ]


def final_seeds(seed: int, count: int) -> list[int]:
    return [seed_for(seed, "final", number) for number in range(count)]


def contenders(search: Search, winner: Run) -> dict[str, Baseline]:
    """The models that are scored on test."""
    study = search.study
    return {WINNER: Baseline(), PAPER: Baseline(changes=study.space.paper_settings(winner.settings)), **study.baselines}


def score_on_test(session: Session, search: Search, winner: Run, seeds: int) -> dict[str, list[Run]]:
    """Train every contender over fresh seeds, and return its runs."""
    session.note_test_look(winner.key)
    jobs = {
        name: final_jobs(
            search.study,
            name,
            {} if name == PAPER else winner.settings,
            model,
            search.objective,
            final_seeds(search.options.seed, seeds),
        )
        for name, model in contenders(search, winner).items()
    }
    runs = train_all(session, "Final seeds", [job for model in jobs.values() for job in model])
    return {name: [runs[job.key] for job in model] for name, model in jobs.items()}


def estimates_on_test(
    session: Session, study: Study, runs: list[Run], *, seeded: bool = True
) -> Mapping[str, Estimate]:
    """A model's test metrics over its seeds that trained to the end; empty if none did."""
    predictions = predictions_of(session.folder, [run.id for run in runs if run.state == "complete"])
    test = study.data.test
    return estimates(test.targets, test.patients, predictions, seeded=seeded) if predictions else {}


def predictions_of(folder: Folder, run_ids: Iterable[str], split: str = "test") -> list[np.ndarray]:
    predictions = []
    for run_id in run_ids:
        with np.load(folder.predictions(run_id)) as stored:
            predictions.append(stored[split])
    return predictions


def train_all(session: Session, title: str, jobs: list[Job]) -> dict[str, Run]:
    """A crash says nothing of a setting, so it may neither decide the race nor thin out a test score."""
    runs = session.train(title, jobs)
    for run in runs.values():
        if run.state == "failed":
            raise StudyFailed(f"{run.name} failed; the same command tries it again. Its error:\n\n{run.error}")
    return runs
