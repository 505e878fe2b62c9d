"""The table's cells: what each trains, how it is tuned, and its test scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ehr_models.mplite.baselines import Frequency, History
from ehr_models.mplite.settings import check_settings, paper_settings
from ehr_models.protocol import Settings
from studies.engine import finals
from studies.engine.budget import prediction_bytes
from studies.engine.cells import CellSearch, best_settings
from studies.engine.intervals import Estimate
from studies.engine.needs import Needs, log_bytes
from studies.engine.options import SearchOptions
from studies.engine.search import objective_of
from studies.engine.session import Session
from studies.engine.space import Space
from studies.engine.study import Baseline, Study
from studies.mplite_outlook import footprint
from studies.mplite_search import SPACE

# Only what every arm has, so that equal trials are an equal chance. Sizes stay as published.
TUNED = {key: SPACE[key] for key in ("dropout", "lr", "final_lr", "lr_decay")}
ARM_NAMES = {"none": "no labs", "pretrained": "+MPLite", "raw": "raw labs", "random": "random encoder"}


class Model(NamedTuple):
    """A row of the table. A baseline has neither a head nor an arm."""

    head: str | None
    backbone: str
    arm: str | None

    def paper_settings(self) -> Settings:
        chosen = {"head": self.head, "backbone": self.backbone, "lab_input": self.arm}
        settings = Space(paper_settings(), {}).settings(chosen)
        check_settings(settings)
        return settings

    def __str__(self) -> str:
        return f"{self.backbone}, {ARM_NAMES[self.arm]}, {self.head} head" if self.arm else self.backbone


HISTORY = Model(None, "history baseline", None)
BASELINES = {HISTORY: History, Model(None, "frequency baseline", None): Frequency}


@dataclass(frozen=True)
class Cell:
    source: str
    task: str
    study: Study
    model: Model
    settings: Settings

    def __str__(self) -> str:
        return f"{self.source}, {self.task.replace('_', ' ')}: {self.model}"

    @property
    def training(self) -> Baseline:
        return Baseline(BASELINES[self.model], epochs=1, seeded=False) if self.model in BASELINES else Baseline()


@dataclass(frozen=True)
class Result:
    cell: Cell
    scores: Mapping[str, Estimate]  # empty if every seed diverged
    seeds: int  # that trained to the end
    diverged: int


def baselines(source: str, task: str, study: Study) -> list[Cell]:
    return [Cell(source, task, study, model, {}) for model in BASELINES]


def needs(cells: list[Cell], seeds: int, trials: int) -> Needs:
    """No cell's weights are kept, but each data set's lab encoder is: in the study, the cache and MLflow."""
    # Every backbone has this arm, and no other is much larger.
    sizes = [
        footprint(cell.study.build, cell.study.data.train, [cell.settings])
        for cell in cells
        if cell.model.arm == "pretrained"
    ]
    weight_bytes, trial_bytes = map(max, zip(*sizes, strict=True))
    runs, encoders = len(cells) * (seeds + trials), len({cell.source for cell in cells})
    predictions = seeds * sum(prediction_bytes(cell.study.data.valid, cell.study.data.test) for cell in cells)
    results = 3 * encoders * weight_bytes + predictions + log_bytes(runs, runs * cells[0].study.epochs)
    return Needs(trial_bytes=trial_bytes, weight_bytes=weight_bytes, result_bytes=results, most_jobs=runs)


def tuned(session: Session, cells: list[Cell], trials: int) -> list[Cell]:
    """Each cell with the best on validation of its first `trials` trials. The first is the paper's setting."""
    searches = [
        CellSearch(
            session,
            replace(cell.study, space=Space(cell.settings, TUNED)),
            SearchOptions(trials=trials, seed=session.options.seed),
            name=f"{cell.model} on {cell.study.data.fingerprint}",
            cell=str(cell),
        )
        for cell in cells
    ]
    chosen = best_settings(session, searches, "--tune")
    return [replace(cell, settings=settings) for cell, settings in zip(cells, chosen, strict=True)]


def score_on_test(session: Session, cells: list[Cell], seeds: int) -> list[Result]:
    """Train every cell under the same seeds. The workers are released before the intervals are computed."""
    numbers, jobs = finals.final_seeds(session.options.seed, seeds), []
    for cell in cells:
        objective = objective_of(cell.study, SearchOptions())
        jobs.append(finals.final_jobs(cell.study, str(cell), cell.settings, cell.training, objective, numbers))
    runs = finals.train_all(session, "Cells", [job for own in jobs for job in own])
    session.release_workers()

    results = []
    for done, (cell, own) in enumerate(zip(cells, jobs, strict=True)):
        session.display.progress("Computing intervals", done / len(cells))
        complete = [runs[job.key] for job in own if runs[job.key].state == "complete"]
        scores = finals.estimates_on_test(session, cell.study, complete, seeded=cell.training.seeded)
        results.append(Result(cell, scores, len(complete), len(own) - len(complete)))
    return results


def described(cell: Cell) -> dict[str, Any]:
    return {"data": cell.source, "task": cell.task, **cell.model._asdict()}
