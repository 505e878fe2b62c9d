"""Chooses a search's winner: its leading trials are trained again, and compared on validation."""

from dataclasses import dataclass

import numpy as np

from ehr_models.storage import digest
from studies.engine.errors import StudyFailed
from studies.engine.session.session import Session
from studies.engine.storage.record import Run, leaders
from studies.engine.tuning.search import Search, seed_for

FINALIST_SEEDS = 3


@dataclass(frozen=True)
class Finalist:
    trial: Run
    reruns: list[Run]

    @property
    def sort_key(self) -> tuple[float, ...]:
        """How many fresh seeds trained to the end, then their mean. Luck helped to select the trial's own score."""
        keys = [run.sort_key for run in self.reruns if run.state == "complete"]
        return len(keys), *np.mean(keys or [self.trial.sort_key], 0)


def rank_finalists(session: Session, search: Search, count: int) -> list[Finalist]:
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
                name=f"{search.arm}, " * bool(search.arm) + f"{trial.label} again, seed {number + 1}",
                objective=search.objective,
                ends_on_plateau=search.options.prune,
            )
            for number in range(FINALIST_SEEDS if len(best) > 1 else 0)
        ]
        for trial in best
    ]
    runs = session.train("Finalists", [job for reruns in jobs for job in reruns])
    finalists = [Finalist(trial, [runs[job.key] for job in reruns]) for trial, reruns in zip(best, jobs, strict=True)]
    return sorted(finalists, key=lambda finalist: finalist.sort_key, reverse=True)
