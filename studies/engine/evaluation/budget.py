"""The most that a search can train, stage by stage, and the room that this takes."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Settings, Split
from studies.engine.evaluation.arms import Arm
from studies.engine.evaluation.finalists import FINALIST_SEEDS
from studies.engine.evaluation.findings import most_runs
from studies.engine.evaluation.rivals import study_of
from studies.engine.evaluation.summary import arms_of
from studies.engine.options import SearchOptions
from studies.engine.space import Range
from studies.engine.storage.needs import Needs, log_bytes
from studies.engine.study import Stage, Study
from studies.engine.tuning.search import KEPT_WEIGHTS, budget_of

TIMED_TRIALS = 200
DRAWS = 300  # points of the space in which to look for shared stages


@dataclass(frozen=True)
class Work:
    name: str
    runs: int
    epochs: int  # of each


@dataclass(frozen=True, kw_only=True)
class Budget:
    stages: Work
    trials: Work
    finalists: Work
    confirmation: Work
    finals: list[Work]
    rivals: list[Work]  # the baselines' searches, and the runs that rank them
    saved: int  # models like the winner

    @classmethod
    def of(cls, study: Study, options: SearchOptions) -> "Budget":
        trials, seeds = budget_of(study, options), study.final_seeds
        arms = arms_of(study, study.space.settings({}), "loss") if seeds else []

        def reruns(trials: int) -> int:
            finalists = min(options.finalists, trials) if seeds else 1
            return finalists * FINALIST_SEEDS * (finalists > 1)

        def epochs(arm: Arm) -> int:
            return arm.baseline.epochs or study.epochs

        rivals, confirms = [], bool(seeds and options.confirm)
        for arm in arms[1:]:
            if own := study_of(arm):
                equal = budget_of(own, replace(options, trials=trials))
                rivals.append(Work(f"{arm.label}, its trials and finalists", equal + reruns(equal), study.epochs))
            if arm.seeded and seeds > 1 and len(arms) > 2:
                rivals.append(Work(f"{arm.label}, to rank it", 1, epochs(arm)))
        return cls(
            stages=_stages(study, trials, arms),
            trials=Work("trials", trials, study.epochs),
            finalists=Work("finalists", reruns(trials), study.epochs),
            confirmation=Work("confirmation", most_runs(len(study.space.dimensions)) * confirms, study.epochs),
            finals=[Work(arm.label, seeds if arm.seeded else 1, epochs(arm)) for arm in arms],
            rivals=rivals,
            saved=sum(arm.keeps_model and not arm.baseline.build for arm in arms),
        )

    @property
    def parts(self) -> list[Work]:
        every = self.stages, self.trials, self.finalists, self.confirmation, *self.rivals, *self.finals
        return [work for work in every if work.runs]

    @property
    def epochs(self) -> int:
        return sum(work.runs * work.epochs for work in self.parts)

    def needs(self, study: Study, options: SearchOptions) -> Needs:
        # The leading trials, a final seed of each saved model, and the stages.
        kept = min(KEPT_WEIGHTS, self.trials.runs) + self.saved + self.stages.runs
        model = (study.weight_bytes + study.export_bytes) * bool(study.export)
        published = (kept * study.weight_bytes + model) * (1 if options.mlflow_uri else 2)
        published += max(0, self.saved - 1) * model  # the baselines' models stay in the folder
        cached = self.stages.runs * study.weight_bytes
        replaced = max(model, study.weight_bytes)  # is on the disk beside its successor for a moment
        finals = sum(work.runs for work in self.finals)
        predictions = finals * prediction_bytes(study.data.valid, study.data.test)
        predictions += self.confirmation.runs * prediction_bytes(study.data.valid)
        # With --timeout, --trials may be only a number that is never reached.
        unreached = max(0, self.trials.runs - TIMED_TRIALS) * (options.timeout is not None)
        logs = log_bytes(sum(work.runs for work in self.parts) - unreached, self.epochs - unreached * study.epochs)
        return Needs(
            trial_bytes=study.trial_bytes,
            weight_bytes=study.weight_bytes,
            result_bytes=published + cached + replaced + predictions + logs,
            most_jobs=max(self.stages.runs + self.trials.runs, self.finalists.runs, finals),
        )


def prediction_bytes(*splits: Split) -> int:
    """Of one run's predictions for these splits, before compression."""
    widths = (
        len(split.targets.classes) if isinstance(split.targets, ClassTargets) else getattr(split.targets, "depth", 1)
        for split in splits
    )
    return sum(8 * len(split.targets) * width for split, width in zip(splits, widths, strict=True))


def _stages(study: Study, trials: int, arms: list[Arm]) -> Work:
    chance, space = random.Random(0), study.space

    def choose(key: str, domain: list[Any] | Range) -> Any:
        if isinstance(domain, list):
            return chance.choice(domain)
        value = chance.uniform(domain.low, domain.high)
        return round(value) if isinstance(domain.low, int) else value

    def stages(points: Iterable[Settings]) -> dict[str, Stage]:
        return {stage.job().key: stage for stage in map(study.stage, points) if stage}

    points = [space.settings(space.draw(choose)) for _ in range(DRAWS)]
    changes = [arm.baseline.changes for arm in arms[1:] if not arm.baseline.build]
    searched, others = stages(points), stages({**point, **change} for point in points for change in changes)
    every = list((searched | others).values())
    runs = min(len(every), trials * (1 + sum(arm.baseline.tuned for arm in arms)) + len(changes))
    return Work(every[0].kind, runs, max(stage.epochs for stage in every)) if every else Work("", 0, 0)
