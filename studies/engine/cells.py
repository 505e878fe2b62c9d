"""Many small searches with equal budgets, as the cells of a table need."""

from collections.abc import Sequence
from dataclasses import replace

from ehr_models.protocol import Settings
from studies.engine.command import StudyFailed
from studies.engine.jobs import Job
from studies.engine.options import SearchOptions
from studies.engine.record import leaders
from studies.engine.search import Search
from studies.engine.session import Session
from studies.engine.study import Study


class CellSearch(Search):
    """Its trials are named after the cell, and keep no weights: only the winner's settings are wanted.

    `name` is its name in the record, so it must change with all that the scores depend on.
    """

    def __init__(self, session: Session, study: Study, options: SearchOptions, *, name: str, cell: str) -> None:
        self.cell = cell
        with session.lock:
            super().__init__(study, options, session.record, session.folder, name)

    def _job(self, settings: Settings, name: str) -> Job:
        return replace(super()._job(settings, f"{self.cell}, {name}"), keep_above=None)


def best_settings(session: Session, searches: Sequence[CellSearch], flag: str) -> list[Settings]:
    """Run the searches, and give each one's best on validation. `flag` is what sets their number of trials."""
    session.run("Tuning", *searches)
    chosen = []
    for search in searches:
        # A cell may have more trials from an earlier command. They would make the budgets unequal.
        if not (best := leaders(search.runs[: search.options.trials])):
            raise StudyFailed(f"No trial of {search.cell} trained to its end. Give a larger {flag}.")
        chosen.append(best[0].settings)
    return chosen
