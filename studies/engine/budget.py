"""The most that a search can train, stage by stage, and the room that this takes."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Settings, Split
from studies.engine.finals import FINALIST_SEEDS, PAPER, WINNER
from studies.engine.needs import Needs, log_bytes
from studies.engine.options import SearchOptions
from studies.engine.search import KEPT_WEIGHTS, budget_of
from studies.engine.space import Range
from studies.engine.study import Baseline, Study

DRAWS = 300  # points of the space in which to look for shared stages


@dataclass(frozen=True)
class Work:
    name: str
    runs: int
    epochs: int  # of each


@dataclass(frozen=True, kw_only=True)
class Budget:
    pretraining: Work
    trials: Work
    finalists: Work
    finals: list[Work]

    @classmethod
    def of(cls, study: Study, options: SearchOptions) -> "Budget":
        trials, seeds = budget_of(study, options), study.final_seeds
        finalists = min(options.finalists, trials) if seeds else 1
        models = {WINNER: Baseline(), PAPER: Baseline(), **study.baselines} if seeds else {}
        return cls(
            pretraining=_pretraining(study, trials, models),
            trials=Work("trials", trials, study.epochs),
            finalists=Work("finalists", finalists * FINALIST_SEEDS * (finalists > 1), study.epochs),
            finals=[Work(name, seeds if one.seeded else 1, one.epochs or study.epochs) for name, one in models.items()],
        )

    @property
    def parts(self) -> list[Work]:
        return [work for work in (self.pretraining, self.trials, self.finalists, *self.finals) if work.runs]

    @property
    def epochs(self) -> int:
        return sum(work.runs * work.epochs for work in self.parts)

    def needs(self, study: Study, options: SearchOptions) -> Needs:
        # The leading trials, a final seed each of the winner and the paper's setting, and the stages.
        kept = min(KEPT_WEIGHTS, self.trials.runs) + 2 * bool(self.finals) + self.pretraining.runs
        model = (study.weight_bytes + study.export_bytes) * bool(study.export)
        published = (kept * study.weight_bytes + model) * (1 if options.mlflow_uri else 2)
        cached = self.pretraining.runs * study.weight_bytes
        replaced = max(model, study.weight_bytes)  # is on the disk beside its successor for a moment
        finals = sum(work.runs for work in self.finals)
        predictions = finals * prediction_bytes(study.data.valid, study.data.test)
        logs = log_bytes(sum(work.runs for work in self.parts), self.epochs)
        return Needs(
            trial_bytes=study.trial_bytes,
            weight_bytes=study.weight_bytes,
            result_bytes=published + cached + replaced + predictions + logs,
            most_jobs=max(self.pretraining.runs + self.trials.runs, self.finalists.runs, finals),
        )


def prediction_bytes(*splits: Split) -> int:
    """Of one run's predictions for these splits, before compression."""
    widths = (
        len(split.targets.classes) if isinstance(split.targets, ClassTargets) else getattr(split.targets, "depth", 1)
        for split in splits
    )
    return sum(8 * len(split.targets) * width for split, width in zip(splits, widths, strict=True))


def _pretraining(study: Study, trials: int, models: dict[str, Baseline]) -> Work:
    chance, space = random.Random(0), study.space

    def choose(key: str, domain: list[Any] | Range) -> Any:
        if isinstance(domain, list):
            return chance.choice(domain)
        value = chance.uniform(domain.low, domain.high)
        return round(value) if isinstance(domain.low, int) else value

    def stages(points: Iterable[Settings]) -> dict[str, int]:
        return {stage.job().key: stage.epochs for stage in map(study.stage, points) if stage}

    points = [space.settings(space.draw(choose)) for _ in range(DRAWS)]
    searched = stages(points)
    rivals = [space.paper_settings(point) for point in points if models]
    rivals += [{**point, **model.changes} for point in points for model in models.values() if not model.build]
    of_rivals = stages(rivals)
    runs = min(len(searched), trials) + min(len(of_rivals.keys() - searched.keys()), len(models))
    if len(searched) > trials:  # the paper's setting may need one that no trial did
        runs += bool(models)
    return Work("pretraining", runs, max((searched | of_rivals).values(), default=0))
