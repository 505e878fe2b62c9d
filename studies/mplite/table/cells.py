"""The table's cells: an arm for each data set, task and row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ehr_models.mplite.baselines import Frequency, History
from ehr_models.mplite.settings import check_settings, paper_settings
from ehr_models.protocol import Settings
from studies.engine.evaluation.arms import Arm
from studies.engine.evaluation.budget import prediction_bytes
from studies.engine.space import Space
from studies.engine.storage.needs import Needs, log_bytes
from studies.engine.study import Baseline, Study
from studies.engine.tuning.search import objective_of
from studies.mplite.costs import footprint

ARM_NAMES = {"none": "no labs", "pretrained": "+MPLite", "raw": "raw labs", "random": "random encoder"}


class Row(NamedTuple):
    """A baseline has neither a head nor an arm."""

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


HISTORY = Row(None, "history baseline", None)
BASELINES = {HISTORY: History, Row(None, "frequency baseline", None): Frequency}


@dataclass(frozen=True, kw_only=True)
class Cell(Arm):
    source: str
    task: str
    row: Row

    @classmethod
    def of(cls, source: str, task: str, study: Study, row: Row, searched: Mapping[str, Any] = {}) -> "Cell":
        """At the paper's setting, which is also the first trial if `searched` is tuned."""
        settings = row.paper_settings() if row.arm else {}
        return cls(
            name=f"{source}, {task.replace('_', ' ')}: {row}",
            study=replace(study, space=Space(settings, searched)),
            objective=objective_of(study),
            settings=settings,
            baseline=Baseline() if row.arm else Baseline(BASELINES[row], epochs=1, seeded=False),
            search=f"{row} on {study.data.fingerprint}",
            source=source,
            task=task,
            row=row,
        )

    def as_json(self) -> dict[str, Any]:
        return {"data": self.source, "task": self.task, **self.row._asdict()}


def needs(cells: list[Cell], seeds: int, trials: int) -> Needs:
    """No cell's weights are kept, but each data set's lab encoder is: in the study, the cache and MLflow."""
    largest = (cell for cell in cells if cell.row.arm == "pretrained")
    sizes = [footprint(cell.study.build, cell.study.data.train, [cell.settings]) for cell in largest]
    weight_bytes, trial_bytes = map(max, zip(*sizes, strict=True))
    runs, encoders = len(cells) * (seeds + trials), len({cell.source for cell in cells})
    predictions = seeds * sum(prediction_bytes(cell.study.data.valid, cell.study.data.test) for cell in cells)
    results = 3 * encoders * weight_bytes + predictions + log_bytes(runs, runs * cells[0].study.epochs)
    return Needs(trial_bytes=trial_bytes, weight_bytes=weight_bytes, result_bytes=results, most_jobs=runs)
