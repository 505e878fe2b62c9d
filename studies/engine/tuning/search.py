"""Proposes a study's trials, and judges them as they train."""

import itertools
import math
import pickle
import time
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from ehr_models.errors import InputError
from ehr_models.metrics import sign
from ehr_models.protocol import Settings
from ehr_models.storage import digest
from studies.engine.errors import StudyFailed
from studies.engine.execution.sources import JobSource
from studies.engine.jobs import ALWAYS, Job, SortKey
from studies.engine.options import SearchOptions
from studies.engine.space import LARGEST_GRID, Range
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record, Run, leaders
from studies.engine.study import Study
from studies.engine.tuning.rounds import due_points
from studies.engine.tuning.samplers import pickled

RANDOM_START = 6  # trials before TPE models the results
KEPT_WEIGHTS = 3
EXHAUSTIVE_SAMPLERS = optuna.samplers.GridSampler, optuna.samplers.BruteForceSampler  # they take no point from outside
FAILURES_THAT_END_A_STUDY = 3


def objective_of(study: Study, chosen: str | None = None) -> str:
    targets = study.data.valid.targets
    if chosen not in (None, "loss", *targets.metrics):
        raise InputError(
            f"--objective {chosen} is not a metric here; choose from {', '.join(targets.metrics)} or loss."
        )
    return (chosen or targets.metrics[0]) if targets.can_rank_models else "loss"


def budget_of(study: Study, options: SearchOptions) -> int:
    """How many trials the search will run. Raises InputError if the space cannot be searched."""
    grid = study.space.grid()
    if options.sampler != "grid":
        return min(options.trials or study.trials, len(grid) if grid else LARGEST_GRID)
    if grid is None:
        raise InputError(
            f"--sampler grid needs a list of values for every setting, and at most {LARGEST_GRID:,} points. "
            "Give a --space file without ranges."
        )
    return min(options.trials or len(grid), len(grid))


def seed_for(*parts: Any) -> int:
    return int(digest(*parts), 16) % 2**31


class Search(JobSource):
    def __init__(
        self, study: Study, options: SearchOptions, record: Record, folder: Folder, name: str = "search", arm: str = ""
    ) -> None:
        """An `arm`'s trials are named after it, and keep no weights: only its best settings are wanted."""
        self.study, self.options, self.record, self.folder = study, options, record, folder
        self.name, self.arm, self.shares_seed = name, arm, not folder.predates_rules
        # A user's sampler and pruner may remember what they see, and a study has several searches.
        self.sampler, pruner = pickle.loads(pickled((options.sampler, options.pruner)))
        self.objective = objective_of(study, options.objective)
        self.size = budget_of(study, options)
        self.deadline = math.inf if options.timeout is None else time.monotonic() + options.timeout
        self.optuna = record.study(name, "maximize" if sign(self.objective) > 0 else "minimize")
        # Trials are compared after a ninth and after a third of their epochs; the best third go on.
        halving = optuna.pruners.SuccessiveHalvingPruner(math.ceil(study.epochs / 9), reduction_factor=3)
        self.optuna.pruner = (pruner or halving) if options.prune else optuna.pruners.NopPruner()
        self.optuna.stop = self._stop  # type: ignore[method-assign]

        self.runs = [run for run in record.runs if run.search == name and record.by_key[run.key] is run]
        self.numbers = itertools.count(sum(run.search == name for run in record.runs))
        too_slow = [run for run in self.runs if run.timeout and run.timeout < (options.trial_timeout or 0)]
        self.runs = [run for run in self.runs if run not in too_slow]
        if not any(run.state in ("complete", "pruned", "diverged") for run in self.runs):
            self.runs = [run for run in self.runs if run.state != "failed"]  # their cause may have been mended
        self.tried = {run.key: run for run in self.runs}
        self.interrupted = deque(run for run in self.runs if run.state == "running")
        self.size = max(self.size, len(self.runs))

        grid, default = study.space.grid() or [], study.space.default_point()
        if options.sampler != "grid":
            grid = [grid[place] for place in np.random.default_rng(options.seed).permutation(len(grid))]
        self.grid = deque(grid)
        first = [*([default] if default and options.sampler != "grid" else []), *study.first]
        self.opening = deque([] if isinstance(options.sampler, EXHAUSTIVE_SAMPLERS) else first)
        self._due: tuple[object, list[Settings] | None] = None, None
        self.opening.extendleft(run.params for run in too_slow)

    @property
    def remaining(self) -> int:
        late = bool(self.runs) and time.monotonic() >= self.deadline
        room, due = 0 if late else max(0, self.size - len(self.runs)), self._due_in_round()
        return len(self.interrupted) + (room if due is None else min(room, len(due)))

    @property
    def offered(self) -> int:
        """Over a third of the trials at once would leave a sampler little to learn from, or overrun --timeout."""
        planned = self.options.sampler in ("random", "grid") or self._due_in_round() is not None
        if not self.remaining or (planned and self.deadline == math.inf):
            return self.remaining
        room = math.ceil(self.size / 3) - sum(run.state == "running" for run in self.runs)
        at_random = RANDOM_START - len(self.runs) if self.deadline == math.inf else 0
        return min(self.remaining, len(self.interrupted) + max(0, room, at_random))

    def next(self) -> Job:
        if self.interrupted:
            run = self.interrupted.popleft()
            return self._job(run.settings, run.label, run.params)
        trial, settings = self._ask()
        job = self._job(settings, f"trial {next(self.numbers)}", trial.params)
        self.tried[job.key] = self.record.begin(job, trial)
        self.runs.append(self.tried[job.key])
        return job

    def judge(self, run: Run) -> bool:
        # The first trial, the defaults where the space has them, is the mark to beat, so it is never pruned.
        return self.record.falls_behind(run) and run is not self.runs[0]

    def keeps(self, run: Run) -> bool:
        return run.sort_key > self._bar()

    def ended(self, run: Run) -> None:
        if run.state == "complete":
            for loser in leaders(self.runs)[KEPT_WEIGHTS : KEPT_WEIGHTS + 1]:
                self.folder.weights(loser.id).unlink(missing_ok=True)
        elif run.state == "failed":
            states = [one.state for one in self.runs if one.state != "running" or one.curve]
            if set(states) == {"failed"} and len(states) >= min(FAILURES_THAT_END_A_STUDY, self.size):
                raise StudyFailed(f"All {len(states)} trials so far have failed. The last one's error:\n\n{run.error}")

    def _ask(self) -> tuple[optuna.Trial, dict[str, Any]]:
        """A point that has not been tried."""
        repeats = 0
        while True:
            self._enqueue(self.opening)
            self._enqueue(deque(self._due_in_round() or ()))
            has_more = isinstance(self.sampler, EXHAUSTIVE_SAMPLERS) and len(self.runs) < self.size
            sampler = "random" if repeats and not has_more else self.sampler
            if sampler in ("random", "grid"):
                self._enqueue(self.grid)
            self.optuna.sampler = self._sampler(sampler)
            trial = self.optuna.ask()
            settings = self.study.space.settings(self.study.space.draw(partial(suggest, trial)))
            earlier = self.tried.get(self._key(settings))
            if earlier is None:
                return trial, settings
            repeats += 1
            # Told its known score, the sampler learns that the point is spent.
            if earlier.state == "complete":
                self.optuna.tell(trial, earlier.valid[self.objective])
            else:
                self.optuna.tell(trial, state=TrialState.PRUNED)

    def _due_in_round(self) -> list[Settings] | None:
        """The untried points of the round under way, which the next waits for. None once the rounds are over."""
        if self.study.rounds and self.options.sampler == "tpe":
            state = len(self.runs), sum(run.state == "running" for run in self.runs)
            if self._due[0] != state:
                self._due = state, due_points(self.study, self.size, lambda point: self.tried.get(self._key(point)))
        return self._due[1]

    def _sampler(self, chosen: Any) -> optuna.samplers.BaseSampler:
        # Seeded by the trial's number, so that a resumed search does not start its sequence again.
        seed = seed_for(self.options.seed, len(self.optuna.get_trials(deepcopy=False)))
        if chosen == "tpe":
            return optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_START)
        return optuna.samplers.RandomSampler(seed) if isinstance(chosen, str) else chosen

    def _stop(self) -> None:
        """A sampler that has tried all its points calls `Study.stop`, which Optuna allows only within `optimize`."""
        self.size = len(self.runs)

    def _enqueue(self, points: deque[Any]) -> None:
        """Make the first untried one of `points` the next trial, unless one is waiting."""
        while points and not self.optuna.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            params = points.popleft()
            if self._key(self.study.space.settings(params)) not in self.tried:
                self.optuna.enqueue_trial(dict(params))

    def _key(self, settings: Settings) -> str:
        return f"trial-{digest(self.name, dict(settings))}"

    def _bar(self) -> SortKey:
        best = leaders(self.runs)
        return best[KEPT_WEIGHTS - 1].sort_key if len(best) >= KEPT_WEIGHTS else ALWAYS

    def _job(self, settings: Settings, label: str, params: Settings) -> Job:
        return self.study.job(
            settings,
            # With one seed and batch order for all, trials differ by their settings alone.
            seed_for(self.options.seed, "trial" if self.shares_seed else dict(settings)),
            key=self._key(settings),
            kind="trial",
            name=f"{self.arm}, " * bool(self.arm) + f"{label}: {describe(params)}"[:200],
            label=label,
            objective=self.objective,
            prunable=self.options.prune,
            ends_on_plateau=self.options.prune,
            keep_weights_above=None if self.arm else self._bar(),
        )


def describe(params: Settings) -> str:
    shown = (f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in params.items())
    return " ".join(shown) or "defaults"


def suggest(trial: optuna.Trial, key: str, domain: list[Any] | Range) -> Any:
    if isinstance(domain, list):
        return trial.suggest_categorical(key, domain)
    if isinstance(domain.low, int):
        return trial.suggest_int(key, domain.low, int(domain.high), log=domain.log)
    return trial.suggest_float(key, domain.low, domain.high, log=domain.log)
