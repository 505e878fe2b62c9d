"""What the report's sections are computed from."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ehr_models.metrics import ERRORS, sign
from studies.engine.report.content import Panel, Series
from studies.engine.report.words import metric_name, number
from studies.engine.storage.record import Run, leaders
from studies.engine.study import Study


@dataclass(frozen=True, kw_only=True)
class Evidence:
    study: Study
    objective: str
    runs: Sequence[Run]  # of every kind
    summary: Mapping[str, Any] = field(default_factory=dict)  # as in summary.json; empty while the study runs
    seconds: Mapping[str, float] = field(default_factory=dict)  # that this command spent on each step

    @cached_property
    def trials(self) -> list[Run]:
        """The main search's trials that have ended, in the order that they were proposed."""
        return [run for run in self.runs if run.search == "search" and run.state != "running"]

    @cached_property
    def scored(self) -> list[Run]:
        """Complete and pruned trials. A pruned trial's score is its best before it was stopped."""
        return [run for run in self.trials if run.state in ("complete", "pruned") and math.isfinite(self.score(run))]

    @cached_property
    def leaders(self) -> list[Run]:
        return leaders(self.trials)

    @cached_property
    def winner(self) -> Run:
        """The chosen trial, or the leader while the study runs."""
        return self.by_id[self.summary["best"]["run"]] if self.summary else self.leaders[0]

    @cached_property
    def by_id(self) -> dict[str, Run]:
        return {run.id: run for run in self.runs}

    @property
    def role(self) -> str:
        """What to call `winner`."""
        return "winner" if self.summary else "leader"

    @property
    def sign(self) -> int:
        """Scores times this are better when higher."""
        return sign(self.objective)

    @property
    def unit(self) -> float:
        """What a change in the score is measured against: an error has the target's unit, and so its own size."""
        return abs(self.score(self.winner)) or 1 if self.objective in ERRORS else 1

    @property
    def score_name(self) -> str:
        return f"validation {metric_name(self.objective)}"

    def score(self, run: Run) -> float:
        return run.valid.get(self.objective, math.nan)

    def grouped(self, name_of: Callable[[Run], str | None]) -> dict[str, list[Run]]:
        """The scored trials that have a name. Groups and their trials come best first."""
        groups = defaultdict(list)
        for run in sorted(self.scored, key=lambda run: run.sort_key, reverse=True):
            if (name := name_of(run)) is not None:
                groups[name].append(run)
        return dict(groups)

    def points(self, placed: Sequence[tuple[float, Run]], *, sideways: bool = False) -> list[Series]:
        """Trials' scores against the places given to them, marked as in every figure."""
        series = []
        for label, style, colour, belongs in (
            ("pruned", "rings", None, lambda run: run.state == "pruned"),
            ("complete", "dots", 0, lambda run: run.state == "complete" and run is not self.winner),
            (self.role, "star", 1, lambda run: run is self.winner),
        ):
            pair = [at for at, run in placed if belongs(run)], [self.score(run) for _, run in placed if belongs(run)]
            series.append(Series(pair[sideways], pair[not sideways], style, label, colour))  # type: ignore[arg-type]
        return series

    def rows_panel(self, groups: Mapping[str, Sequence[Run]]) -> Panel:
        """A row of scores for each group of trials."""
        placed = [(row, run) for row, runs in enumerate(groups.values()) for run in runs]
        return Panel(series=self.points(placed, sideways=True), x_label=self.score_name, y_names=list(groups))

    def lead(self, groups: Mapping[str, Sequence[Run]]) -> str:
        """The two best groups' best scores, in words."""
        first, second = (
            f"{number(self.score(runs[0]))} with {name} (best of {len(runs)})" for name, runs in [*groups.items()][:2]
        )
        return f"the best {self.score_name} is {first}, then {second}"
