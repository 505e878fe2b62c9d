"""From a study to its winner, on validation alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from studies.engine.evaluation.finalists import Finalist, rank_finalists
from studies.engine.evaluation.findings import find
from studies.engine.execution.sources import JobSource
from studies.engine.jobs import Job
from studies.engine.session.session import Session
from studies.engine.storage.record import Run, count_states
from studies.engine.tuning.search import Search


@dataclass(frozen=True)
class Choice:
    search: Search
    finalists: list[Finalist]  # best first
    found: Mapping[str, Any]  # as `findings.find` gives it

    @property
    def winner(self) -> Run:
        return self.finalists[0].trial

    def as_json(self) -> dict[str, Any]:
        """Its part of summary.json."""
        runs, winner, objective = self.search.runs, self.winner, self.search.objective
        return {
            "trials": count_states(runs),
            "epochs_trained": sum(len(run.curve) for run in runs),
            "best": {
                "run": winner.id,
                "params": dict(winner.settings),
                "searched": dict(winner.params),
                "epoch": (winner.best_epoch or 0) + 1,
                "valid": winner.valid,
            },
            "finalists": [
                {
                    "run": one.trial.id,
                    "searched": dict(one.trial.params),
                    "valid": [run.valid[objective] if run.state == "complete" else float("nan") for run in one.reruns],
                }
                for one in self.finalists
            ],
            **self.found,
        }


def choose(session: Session, search: Search, *, confirm: bool = True) -> Choice:
    """Of a search whose trials have ended."""
    options, reruns = search.options, bool(search.study.final_seeds)
    finalists = rank_finalists(session, search, options.finalists if reruns else 1)
    confirms = confirm and options.confirm and reruns
    return Choice(search, finalists, find(search, finalists[0].trial, partial(_confirm, session)) if confirms else {})


def _confirm(session: Session, jobs: Sequence[Job]) -> list[Mapping[str, np.ndarray] | str]:
    """A variant that fails costs its finding, and not the study's result."""
    with session.lock:
        source = JobSource(jobs, session.record)
    session.run("Confirming", source)
    outcomes: list[Mapping[str, np.ndarray] | str] = []
    for run in (session.record.by_key[job.key] for job in jobs):
        if run.state == "complete":
            with np.load(session.folder.predictions(run.id)) as stored:
                outcomes.append(dict(stored))
        else:
            outcomes.append(run.state)
    return outcomes
