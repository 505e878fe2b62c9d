"""From a study to its winner, on validation alone."""

from dataclasses import dataclass
from typing import Any

from studies.engine.evaluation.finalists import Finalist, rank_finalists
from studies.engine.session.session import Session
from studies.engine.storage.record import Run, count_states
from studies.engine.tuning.search import Search


@dataclass(frozen=True)
class Choice:
    search: Search
    finalists: list[Finalist]  # best first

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
        }


def choose(session: Session, search: Search, *, confirm: bool = True) -> Choice:
    """Of a search whose trials have ended."""
    return Choice(search, rank_finalists(session, search, search.options.finalists if search.study.final_seeds else 1))
