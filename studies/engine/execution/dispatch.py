"""Hands jobs to Tune's trials, and writes what they report into the record. It knows nothing of Ray."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ehr_models.errors import InputError
from ehr_models.storage import replacing
from studies.engine.execution.packing import Group, Packing
from studies.engine.execution.sources import JobSource
from studies.engine.jobs import Assignment, Job, State, Update
from studies.engine.options import RunOptions
from studies.engine.storage.checkpoints import Checkpoints
from studies.engine.storage.folder import Folder, durably
from studies.engine.storage.record import SUPPORT, Record, Run
from studies.engine.storage.stages import load_stage, save_stage

LOOK_AHEAD = 32  # jobs that may wait for their shared stage while a worker looks for other work
# Counted since the job's last new epoch. It has its last try alone, so that no neighbour's fault can fail it.
MISHAPS_THAT_FAIL_A_JOB = 3


@dataclass
class Orders:
    stop: list[str] = field(default_factory=list)
    hand_back: list[str] = field(default_factory=list)  # with a checkpoint, to go on elsewhere
    start: list[Assignment] = field(default_factory=list)


class Dispatcher:
    def __init__(self, record: Record, folder: Folder, options: RunOptions) -> None:
        self.record, self.folder, self.options = record, folder, options
        self.checkpoints = Checkpoints(folder, options.checkpoints, record.runs)
        self.packing = Packing(options)
        self.sources: list[JobSource] = []
        self.source_of: dict[str, JobSource] = {}  # of every unfinished job that has been drawn
        self.waiting: list[Job] = []
        self.stages: dict[str, bytes | Run] = {}  # a stage's weights, or its failed run
        self.mishaps: Counter[str] = Counter()
        self.notices: set[str] = set()  # for the user

    @property
    def busy(self) -> bool:
        return bool(self.source_of) or any(source.remaining for source in self.sources)

    @property
    def demand(self) -> int:
        """How many jobs could be training now, if each had a worker."""
        return self._trainable(spare=bool(self.waiting) and self._blocked() >= len(self.packing.groups) > 0)

    @property
    def training(self) -> list[Run]:
        return [self.record.by_key[key] for group in self.packing.groups.values() for key in group.jobs]

    def receive(self, name: str, updates: list[Update]) -> Orders:
        """Take the updates of a Tune trial's jobs, and say which of them must stop."""
        group = self.packing.groups[name]
        crowd = len(group.jobs)
        return Orders(stop=[update.key for update in updates if self._receive(group, update, crowd)])

    def assign(self, name: str, orders: Orders, gpus: int = 0) -> None:
        """Add to a Tune trial's `orders` what it starts. On one of several `gpus` it keeps to an even share."""
        group = self.packing.groups[name]
        share = max(1, math.ceil(self._trainable(spare=True) / gpus)) if gpus else 1
        orders.hand_back = [job.key for job in self.packing.surplus(group, share)]
        suspects_wait = any(job.key in self.packing.alone for job in self.waiting)
        if suspects_wait and group.on_gpu and len(group.jobs) == 1 and self.packing.alone.isdisjoint(group.jobs):
            orders.hand_back = list(group.jobs)  # it has had its epoch alone, and now the next has its turn
        while len(group.jobs) < share and (job := self._next_job(group)):
            group.jobs[job.key] = job
            run = self.source_of[job.key].begin(job)
            pretrained = job.needs and self.stages[job.needs.key]
            orders.start.append(Assignment.of(job, self.options, pretrained, self.checkpoints.load(run.id)))

    def withdraw(self, name: str) -> None:
        """The Tune trial has ended. Any jobs that it still had go on elsewhere."""
        self.waiting[:0] = self.packing.close(name)

    def lose(self, name: str, reason: str) -> None:
        """The Tune trial's worker died. Its jobs go on elsewhere, unless they keep killing workers."""
        for job in self.packing.close(name):
            if self.mishaps[job.key] + 1 < MISHAPS_THAT_FAIL_A_JOB:
                self._retry(job)
            else:
                self._end(job, "failed", f"Its worker died {MISHAPS_THAT_FAIL_A_JOB} times in a row.\n{reason}")

    def time_out(self, name: str, seconds: float) -> None:
        """The Tune trial has hung. Which of several jobs is to blame shows only when each trains alone."""
        jobs = self.packing.close(name)
        if len(jobs) == 1:
            silence = f"{jobs[0].name} reported no epoch for {seconds:.0f} s. If it was slow, raise --trial-timeout."
            self.notices.add(f"Failed: {silence}")
            self._end(jobs[0], "failed", silence, seconds)
        else:
            self.packing.alone.update(job.key for job in jobs)
            self.waiting[:0] = jobs

    def drop_abandoned(self) -> None:
        """End the interrupted runs that nothing needs any more, such as reruns of a former leader."""
        for run in self.record.runs:
            if run.state == "running" and run.search == SUPPORT:
                self.record.end(run, "cancelled")
                self.checkpoints.delete(run.id)

    def _receive(self, group: Group, update: Update, crowd: int) -> bool:
        """Store an update, and return whether the worker must be told to stop the job."""
        job, run = group.jobs[update.key], self.record.by_key[update.key]
        self.packing.measure(job, update.gpu_share)
        self.notices.update(update.notices)
        if update.state == "refused" and not job.optional:
            raise InputError(update.error)
        # A resumed job repeats the epochs since its checkpoint. The record keeps their first telling.
        fresh = [epoch for number, epoch in update.epochs.items() if number >= len(run.curve)]
        for epoch in fresh:
            self.record.add_epoch(run, epoch)
            self.mishaps.pop(job.key, None)
            self.packing.alone.discard(job.key)
        if update.best_epoch is not None:
            run.best_epoch, run.valid = update.best_epoch, update.valid
        behind = bool(fresh) and update.best_epoch is not None and self.source_of[job.key].judge(run)
        if update.checkpoint and not behind:
            self.checkpoints.save(run.id, update.checkpoint)
        if update.state == "running" and not behind:
            return False

        del group.jobs[job.key]
        if update.state == "running":
            self._end(job, "pruned")
        elif update.state == "handed back":
            self.waiting.insert(0, job)
        elif update.state == "out of memory" and crowd > 1:
            self.packing.thin_out(crowd)
            self._retry(job)
        else:
            self._store_results(job, run, update)
            self._end(job, "failed" if update.state in ("out of memory", "refused") else update.state, update.error)
        return update.state == "running"

    def _retry(self, job: Job) -> None:
        self.mishaps[job.key] += 1
        if self.mishaps[job.key] + 1 >= MISHAPS_THAT_FAIL_A_JOB:
            self.packing.alone.add(job.key)
        self.waiting.insert(0, job)

    def _store_results(self, job: Job, run: Run, update: Update) -> None:
        """Files come before the record's last word, so that a finished run always has them."""
        if update.weights and self.source_of[job.key].keeps(run):
            with durably(self.folder.weights(run.id)) as file:
                file.write(update.weights)
        if update.weights and job.is_stage:
            self.stages[job.key] = update.weights
            save_stage(self.options.cache, job, run.curve, update.weights)
        if update.predictions:
            run.test = {} if job.test is None else job.test.targets.scores(update.predictions["test"])
            with durably(self.folder.predictions(run.id)) as file:
                np.savez_compressed(file, allow_pickle=False, **update.predictions)

    def _end(self, job: Job, state: State, error: str = "", timeout: float | None = None) -> None:
        source = self.source_of.pop(job.key)
        self.packing.alone.discard(job.key)
        run = source.begin(job)
        run.error, run.timeout = error, timeout
        if error:
            with replacing(self.folder.error(run.id)) as file:
                file.write(error.encode(errors="backslashreplace"))
        self.record.end(run, state)
        self.checkpoints.delete(run.id)
        if job.is_stage and state != "complete":
            self.stages[job.key] = run
        source.ended(run)

    def _is_ready(self, job: Job) -> bool:
        return job.needs is None or job.needs.key in self.stages

    def _blocked(self) -> int:
        return sum(not self._is_ready(job) for job in self.waiting)

    def _trainable(self, *, spare: bool) -> int:
        blocked = self._blocked()
        undrawn = sum(source.offered if spare else source.remaining for source in self.sources)
        return len(self.source_of) - blocked + undrawn * (blocked < LOOK_AHEAD)

    def _next_job(self, group: Group) -> Job | None:
        """The first waiting job that can start in `group`, drawing on the sources while there is none."""
        while self.packing.has_room(group):
            ready = filter(self._is_ready, self.waiting)
            job = min(ready, key=lambda job: job.key not in self.packing.alone, default=None)
            if job is None:
                spare = bool(group.jobs) or len(self.waiting) >= len(self.packing.groups)
                if len(self.waiting) >= LOOK_AHEAD or not self._draw(spare):
                    return None
            elif job.needs and isinstance(stage := self.stages[job.needs.key], Run):
                self.waiting.remove(job)
                self._end(job, "failed", f"{stage.name} {stage.state}.\n{stage.error}", stage.timeout)
            elif self.packing.fits(group, job):
                self.waiting.remove(job)
                return job
            else:
                return None
        return None

    def _draw(self, spare: bool) -> bool:
        """`spare` means that no worker is idle for want of the job."""
        for source in self.sources:
            if source.offered if spare else source.remaining:
                job = source.next()
                if job.needs and job.needs.key not in self.stages and job.needs.key not in self.source_of:
                    self._prepare(job.needs)
                self.source_of[job.key] = source
                self.waiting.append(job)
                return True
        return False

    def _prepare(self, stage: Job) -> None:
        """Take a shared stage from the cache, or queue it."""
        cached, run = load_stage(self.options.cache, stage), self.record.by_key.get(stage.key)
        if cached and run and run.state == "complete":
            self.stages[stage.key] = cached[1]
            return
        source = self.source_of[stage.key] = JobSource([], self.record)
        if cached:
            run, (curve, weights) = source.begin(stage), cached
            for epoch in curve[len(run.curve) :]:
                self.record.add_epoch(run, epoch)
            self._store_results(stage, run, Update(key=stage.key, weights=weights))
            self._end(stage, "complete")
        else:
            self.waiting.insert(0, stage)
