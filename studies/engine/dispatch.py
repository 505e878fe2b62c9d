"""Hands jobs to packs, and writes what the packs report into the record. It knows nothing of Ray."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ehr_models.errors import InputError
from ehr_models.storage import replacing
from studies.engine import bundle
from studies.engine.checkpoints import Checkpoints
from studies.engine.folder import Folder, durably
from studies.engine.jobs import Assignment, Job, Report, State
from studies.engine.options import RunOptions
from studies.engine.packing import Packing
from studies.engine.record import SUPPORT, Record, Run

LOOK_AHEAD = 32  # jobs that may wait for their shared stage while a worker looks for other work
LOSSES_THAT_FAIL_A_JOB = 3


class Source:
    """Where jobs come from. This one has a fixed list, and skips what the record holds as done."""

    runs: list[Run]
    size: int

    def __init__(self, jobs: Iterable[Job], record: Record) -> None:
        self.pending: deque[Job] = deque()
        self.runs = []
        distinct: dict[str, Job] = {}
        for job in jobs:
            distinct.setdefault(job.key, job)
        for job in distinct.values():
            run = record.by_key.get(job.key)
            self.runs.append(record.begin(job) if run is None or run.state == "failed" else run)
            if self.runs[-1].state == "running":
                self.pending.append(job)
        self.size = len(self.runs)

    @property
    def exhausted(self) -> bool:
        return not self.pending

    def next(self, *, spare: bool) -> Job | None:
        """A job whose run is begun. `spare` means that no worker is idle for want of it."""
        return self.pending.popleft() if self.pending else None

    def judge(self, run: Run) -> bool:
        """Whether to stop the run after its latest epoch."""
        return False

    def keeps(self, run: Run) -> bool:
        """Whether to store the weights that the run sent."""
        return True

    def ended(self, run: Run) -> None:
        pass


@dataclass
class Orders:
    stop: list[str] = field(default_factory=list)
    start: list[Assignment] = field(default_factory=list)


class Dispatcher:
    def __init__(self, record: Record, folder: Folder, options: RunOptions) -> None:
        self.record, self.folder, self.options = record, folder, options
        self.checkpoints = Checkpoints(folder, options.checkpoints, record.runs)
        self.packing = Packing(options.trials_per_gpu, options.fast_gpu)
        self.sources: list[Source] = []
        self.source_of: dict[str, Source] = {}  # of every unfinished job
        self.waiting: list[Job] = []
        self.stages: dict[str, bytes | Run] = {}  # a stage's weights, or its failed run
        self.losses: Counter[str] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self.source_of) or not all(source.exhausted for source in self.sources)

    @property
    def demand(self) -> int:
        """How many workers could be used."""
        unstarted = sum(source.size - sum(run.state != "running" for run in source.runs) for source in self.sources)
        return max(unstarted, len(self.source_of)) if self.busy else 0

    def exchange(self, pack: str, gpu: str | None, reports: list[Report]) -> Orders:
        """Take a pack's reports, and say what it does next."""
        orders, jobs = Orders(), self.packing.jobs(pack, gpu)
        # A pack at most doubles in a round, which leaves work for the others.
        most = max(1, 2 * len(jobs))
        for report in reports:
            if self._receive(pack, jobs[report.key], report):
                orders.stop.append(report.key)
        while len(jobs) < most and (job := self._next_job(pack, spare=bool(jobs))):
            jobs[job.key] = job
            orders.start.append(
                Assignment(
                    job,
                    self.stages[job.needs.key] if job.needs else None,
                    self.checkpoints.load(self.record.by_key[job.key].id),
                    self.options.checkpoint_seconds,
                    self.options.fast_gpu,
                    self.options.fast_cpu,
                )
            )
        return orders

    def lose(self, pack: str, reason: str) -> None:
        """The pack's worker died. Its jobs go on elsewhere, unless they keep killing workers."""
        for job in self.packing.forget(pack):
            self.losses[job.key] += 1
            if self.losses[job.key] < LOSSES_THAT_FAIL_A_JOB:
                self.waiting.insert(0, job)
            else:
                self._end(job, "failed", f"Its worker died {LOSSES_THAT_FAIL_A_JOB} times in a row.\n{reason}")

    def drop_abandoned(self) -> None:
        """End the interrupted runs that nothing needs any more, such as reruns of a former leader."""
        for run in self.record.runs:
            if run.state == "running" and run.search == SUPPORT:
                self._keep_error(run, "It was interrupted, and the study then took another course.")
                self.record.end(run, "failed")
                self.checkpoints.delete(run.id)

    def _receive(self, pack: str, job: Job, report: Report) -> bool:
        """Store a report, and return whether the pack must be told to stop the job."""
        run, source = self.record.by_key[job.key], self.source_of[job.key]
        self.packing.measure(job, report.gpu_share)
        if report.state == "refused":
            raise InputError(report.error)
        # A resumed job repeats the epochs since its checkpoint. The record keeps their first telling.
        fresh = [epoch for number, epoch in report.epochs.items() if number >= len(run.curve)]
        for epoch in fresh:
            self.record.add_epoch(run, epoch)
            self.losses.pop(job.key, None)
        if report.best_epoch is not None:
            run.best_epoch, run.valid = report.best_epoch, report.valid
        behind = bool(fresh) and report.best_epoch is not None and source.judge(run)
        if report.state == "running" and not behind:
            if report.checkpoint:
                self.checkpoints.save(run.id, report.checkpoint)
            return False

        crowded = report.state == "out of memory" and self.packing.thin_out(pack)
        self.packing.release(pack, job)
        if crowded:
            self.waiting.insert(0, job)
        elif report.state == "running":
            self._end(job, "pruned")
        else:
            self._store_results(job, run, report)
            self._end(job, "failed" if report.state == "out of memory" else report.state, report.error)
        return report.state == "running"

    def _store_results(self, job: Job, run: Run, report: Report) -> None:
        """Files come before the record's last word, so that a finished run always has them."""
        if report.weights and self.source_of[job.key].keeps(run):
            with durably(self.folder.weights(run.id)) as file:
                file.write(report.weights)
        if report.weights and job.kind == "pretraining":
            self.stages[job.key] = report.weights
            with replacing(self.options.cache / f"{job.key}.zip") as file:
                file.write(bundle.pack({"curve": run.curve}, weights=report.weights))
        if report.predictions:
            run.test = {} if job.test is None else job.test.targets.scores(report.predictions["test"])
            with durably(self.folder.predictions(run.id)) as file:
                np.savez_compressed(file, allow_pickle=False, **report.predictions)

    def _end(self, job: Job, state: State, error: str = "") -> None:
        run = self.record.by_key[job.key]
        self._keep_error(run, error)
        self.record.end(run, state)
        self.checkpoints.delete(run.id)
        if job.kind == "pretraining" and state != "complete":
            self.stages[job.key] = run
        self.source_of.pop(job.key).ended(run)

    def _keep_error(self, run: Run, error: str) -> None:
        run.error = error
        if error:
            with replacing(self.folder.error(run.id)) as file:
                file.write(error.encode(errors="backslashreplace"))

    def _next_job(self, pack: str, *, spare: bool) -> Job | None:
        """The first waiting job that can start on `pack`, drawing on the sources while there is none."""
        while self.packing.has_room(pack):
            job = next((job for job in self.waiting if job.needs is None or job.needs.key in self.stages), None)
            if job is None:
                if len(self.waiting) >= LOOK_AHEAD or not self._draw(spare or len(self.waiting) >= len(self.packing)):
                    return None
            elif job.needs and isinstance(stage := self.stages[job.needs.key], Run):
                self.waiting.remove(job)
                self._end(job, "failed", f"{stage.name} {stage.state}.\n{stage.error}")
            elif self.packing.fits(pack, job):
                self.waiting.remove(job)
                return job
            else:
                return None
        return None

    def _draw(self, spare: bool) -> bool:
        for source in self.sources:
            if job := source.next(spare=spare):
                if job.needs and job.needs.key not in self.stages and job.needs.key not in self.source_of:
                    self._prepare(job.needs)
                self.source_of[job.key] = source
                self.waiting.append(job)
                return True
        return False

    def _prepare(self, stage: Job) -> None:
        """Take a shared stage from the cache, or queue it."""
        path, run = self.options.cache / f"{stage.key}.zip", self.record.by_key.get(stage.key)
        cached = bundle.unpack(path.read_bytes() if path.exists() else None, "weights")
        if cached and run and run.state == "complete":
            self.stages[stage.key] = cached[1][0]
            return
        if run is None or run.state != "running":
            run = self.record.begin(stage)
        self.source_of[stage.key] = Source([], self.record)
        if cached:
            facts, (weights,) = cached
            for epoch in facts["curve"][len(run.curve) :]:
                self.record.add_epoch(run, epoch)
            self._store_results(stage, run, Report(key=stage.key, weights=weights))
            self._end(stage, "complete")
        else:
            self.waiting.insert(0, stage)
