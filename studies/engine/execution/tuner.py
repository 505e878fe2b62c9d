"""Runs a dispatcher's jobs as Ray Tune trials.

A Tune trial trains one job on a CPU, or a group of them on a GPU, and ends with them. One is suggested for each job
that could start: Ray queues and places them, and an autoscaler sees those that are pending. A trial is told which jobs
are its own only once it is placed, so that the sampler proposes from the latest results.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from studies.engine.errors import StudyFailed
from studies.engine.execution.cluster import cluster_address
from studies.engine.execution.dispatch import Dispatcher
from studies.engine.execution.placement import QUEUED_SECONDS, Placement, unusable_gpu
from studies.engine.execution.ray_internals import cancel_pending
from studies.engine.execution.timeouts import Clock, Deadline
from studies.engine.execution.trainable import Arrival, Trainable, with_data
from studies.engine.jobs import Update

MOST_PENDING = 64  # beyond those that the nodes have room for
IDLE_SECONDS = 10  # that a cluster's workers are kept without work, as between a study's stages
FAILED_STARTS_THAT_END_A_STUDY = 5


@dataclass(kw_only=True)
class _Trial:
    resources: dict[str, int]
    suggested: float
    deadline: Deadline
    reuses_actor: bool
    tune_trial: Any = None
    actor: Any = None  # once it is placed


class _Closed(Exception):
    """Leaves Tune's loop without its closing snapshot of every trial."""


class Tuner:
    """Serves a dispatcher from a background thread, until closed."""

    def __init__(
        self, dispatcher: Dispatcher, lock: threading.Condition, place: Callable[[], Placement], scratch: Path
    ) -> None:
        self.dispatcher, self.lock, self.place = dispatcher, lock, place
        self.options, self.local = dispatcher.options, not cluster_address(dispatcher.options)
        self.placement, self.clock = place(), Clock()
        self.trials: dict[str, _Trial] = {}  # pending or running
        self.actor_freed = False
        self.successor: str | None = None  # the trial that the freed actor is for
        self.tended = self.all_needed = 0.0
        self.failed_starts: set[int] = set()  # by the second, since one lost node fails many at once
        self.shared: dict[int, tuple[Any, ray.ObjectRef]] = {}
        self.error: BaseException | None = None
        self.closing = False
        self.thread = threading.Thread(target=self._fit, args=[scratch], daemon=True)
        self.thread.start()

    def close(self) -> None:
        """Stop at once. Whatever is under way goes on from its checkpoint next time."""
        with self.lock:
            self.closing = True
        for trial in list(self.trials.values()):
            if trial.actor:
                ray.kill(trial.actor)
        self.thread.join(timeout=20)

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if self.closing:
            raise _Closed
        if not self.actor_freed and not self._wants_more():
            return None
        resources, deadline = self.placement.resources, Deadline(self.clock, self.options.trial_timeout)
        self.trials[trial_id] = _Trial(
            resources=resources, suggested=self.clock(), deadline=deadline, reuses_actor=self.actor_freed
        )
        if self.actor_freed or self.local:  # it has no queue to wait in
            deadline.renew(training=False, building=False)
        if self.actor_freed:
            self.successor, self.actor_freed = trial_id, False
        return {"resources": resources, "home": str(Path.home()) if self.local else None}

    def answer(self, trial_id: str, news: list[Any]) -> str:
        """Take a step's result, and say whether the trial goes on."""
        if trial_id not in self.trials:  # its actor has been killed
            return TrialScheduler.CONTINUE
        if news and isinstance(news[0], Arrival):
            self._arrive(trial_id, news.pop())
        return self._guarded(self._exchange, trial_id, news) or TrialScheduler.CONTINUE

    def lose(self, trial_id: str, reason: str) -> None:
        trial = self.trials.pop(trial_id, None)
        if trial and not trial.actor:
            self.failed_starts.add(round(self.clock()))
        if len(self.failed_starts) >= FAILED_STARTS_THAT_END_A_STUDY and not self.dispatcher.packing.groups:
            self.error = self.error or StudyFailed(f"Ray's workers cannot start:\n\n{reason}")
        self._guarded(self.dispatcher.lose, trial_id, reason)

    def tend(self, controller: Any) -> None:
        """About once a second: follow the cluster's nodes, end what hangs, and give back what is not needed."""
        if self.clock() - self.tended < 1:
            return
        self.tended, self.placement = self.clock(), self.place()
        waiting = f"Ray Tune: {self.placement}." if self.trials and not self.placement.room else ""
        self._guarded(self.dispatcher.notices.update, (waiting, self.placement.note))
        for trial_id, trial in list(self.trials.items()):
            if trial.deadline.passed:
                self._guarded(self.dispatcher.time_out, trial_id, trial.deadline.seconds)
            if trial.deadline.passed or (trial.resources != self.placement.resources and not trial.actor):
                self._dismiss(trial_id, controller)
        surplus = 0 if self.local else len(self.trials) - self._wanted()
        if surplus <= 0:
            self.all_needed = self.clock()
        elif self.clock() - self.all_needed > IDLE_SECONDS:
            groups = self.dispatcher.packing.groups
            idle = [name for name in reversed(self.trials) if name not in groups or not groups[name].jobs]
            for trial_id in sorted(idle, key=groups.__contains__)[:surplus]:  # pending ones first
                self._dismiss(trial_id, controller)

    def _wanted(self) -> int:
        with self.lock:
            demand = self.dispatcher.demand
        # The GPUs at hand are all used, but no new one is asked for while --trials-per-gpu leaves room on them.
        packed = math.ceil(demand / ((self.placement.gpus and self.options.trials_per_gpu) or 1))
        return int(min(demand, max(packed, self.placement.room), self.placement.most))

    def _wants_more(self) -> bool:
        most = min(self.placement.most, max(self.placement.room, len(self.dispatcher.packing.groups)) + MOST_PENDING)
        return len(self.trials) < most and len(self.trials) < self._wanted()

    def _arrive(self, trial_id: str, arrival: Arrival) -> None:
        trial = self.trials[trial_id]
        trial.actor = arrival.actor
        self.failed_starts.clear()
        if not trial.reuses_actor:  # its node may be of a new kind
            self.placement = self.place()
        if arrival.gpu_problem:
            self._guarded(lambda: self.dispatcher.notices.add(unusable_gpu(self.options, arrival.gpu_problem)))
        self._guarded(self.dispatcher.packing.open, trial_id, "GPU" in trial.resources)

    def _exchange(self, trial_id: str, updates: list[Update]) -> str:
        trial, group = self.trials[trial_id], self.dispatcher.packing.groups[trial_id]
        had_jobs, orders = bool(group.jobs), self.dispatcher.receive(trial_id, updates)
        if trial.resources != self.placement.resources:
            self._dismiss(trial_id)
        elif had_jobs and not group.jobs:
            # Tune ends an actor that no trial waits for, so another is suggested even before there is a job for it.
            del self.trials[trial_id]
            self.dispatcher.withdraw(trial_id)
            self.actor_freed = True
            return TrialScheduler.STOP
        else:
            self.dispatcher.assign(trial_id, orders, self._gpus_in_reach() if group.on_gpu else 0)
            trial.deadline.renew(training=bool(group.jobs), building=bool(orders.start))
            if orders.start or orders.stop or orders.hand_back:
                orders.start = [with_data(assignment, self._share) for assignment in orders.start]
                trial.actor.order.remote([ray.put(orders)])  # runs before Tune's next step, as it is sent first
        return TrialScheduler.CONTINUE

    def _gpus_in_reach(self) -> int:
        """Those whose trials are still starting count too, or the first to arrive would take every job."""
        pending = [trial for trial in self.trials.values() if not trial.actor and not trial.reuses_actor]
        queued = any(self.clock() - trial.suggested > QUEUED_SECONDS for trial in pending)
        return max(len(self.trials) - len(pending), 0 if queued else self.placement.room)

    def _dismiss(self, trial_id: str, controller: Any = None) -> None:
        """Give back a trial's resources. Stopped in Tune's way, its actor would be kept for reuse."""
        trial = self.trials[trial_id]
        if trial.actor:
            ray.kill(trial.actor)
        elif trial.tune_trial.status == "PENDING" and (trial.deadline.passed or not trial.reuses_actor):
            cancel_pending(controller, trial.tune_trial)
        else:  # it is about to arrive
            return
        del self.trials[trial_id]
        self._guarded(self.dispatcher.withdraw, trial_id)

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call the dispatcher, keeping its error for the main thread. After one, the record is left alone."""
        with self.lock:
            try:
                return None if self.closing or self.error else action(*arguments)
            except Exception as error:
                self.error = error
            finally:
                if self.error or not self.dispatcher.busy:
                    self.lock.notify_all()

    def _share(self, data: Any) -> ray.ObjectRef:
        if id(data) not in self.shared:
            self.shared[id(data)] = data, ray.put(data)
        return self.shared[id(data)][1]

    def _fit(self, scratch: Path) -> None:
        search = tune.TuneConfig(
            search_alg=_Searcher(self),
            scheduler=_Scheduler(self),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        no_checkpoints = tune.CheckpointConfig(checkpoint_at_end=False)
        run = tune.RunConfig(storage_path=str(scratch), verbose=0, checkpoint_config=no_checkpoints)
        try:
            tune.Tuner(Trainable, tune_config=search, run_config=run).fit()
            raise StudyFailed("Ray Tune ended early; see study.log.")
        except Exception as error:
            self.error = self.error or (None if self.closing else error)


class _Adapter:
    """One of Tune's interfaces, answered by the `Tuner`."""

    def __init__(self, tuner: Tuner) -> None:
        super().__init__()
        self.tuner = tuner

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its parts for `Tuner.restore`, which is never used


class _Searcher(_Adapter, Searcher):
    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return self.tuner.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(_Adapter, FIFOScheduler):
    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self.tuner.trials[trial.trial_id].tune_trial = trial

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """A freed actor goes to a new trial. Given to a pending one, it would end that trial's own as it starts up."""
        successor, self.tuner.successor = self.tuner.successor, None
        if successor:
            return self.tuner.trials[successor].tune_trial
        self.tuner.tend(tune_controller)
        return None

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        news = result["news"].copy()
        result["news"].clear()  # Tune keeps each trial's last result
        return self.tuner.answer(trial.trial_id, news)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        reason = "Ray gave no reason; see study.log."
        with suppress(OSError):
            reason = Path(trial.error_file).read_text()
        self.tuner.lose(trial.trial_id, reason)
