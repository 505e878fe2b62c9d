"""Where a dispatcher's jobs come from."""

from collections import deque
from collections.abc import Iterable

from studies.engine.jobs import Job
from studies.engine.storage.record import Record, Run


class JobSource:
    """This one has a fixed list, and skips what the record holds as done."""

    record: Record
    runs: list[Run]  # of the jobs that have begun
    size: int

    def __init__(self, jobs: Iterable[Job], record: Record) -> None:
        self.record, self.runs = record, []
        self.pending: deque[Job] = deque()
        distinct: dict[str, Job] = {}
        for job in jobs:
            distinct.setdefault(job.key, job)
        for job in distinct.values():
            run = record.by_key.get(job.key)
            if run and run.state not in ("failed", "cancelled"):
                self.runs.append(run)
            if not run or run.state in ("running", "failed", "cancelled"):
                self.pending.append(job)
        self.size = len(distinct)

    @property
    def remaining(self) -> int:
        """How many jobs `next` has yet to give."""
        return len(self.pending)

    @property
    def offered(self) -> int:
        """How many of those it would give now, though no worker is idle for want of one."""
        return self.remaining

    def next(self) -> Job:
        return self.pending.popleft()

    def begin(self, job: Job) -> Run:
        """The job's run. It enters the record only now, so that a job which never began has none."""
        run = self.record.by_key.get(job.key)
        if run is None or run.state != "running":
            self.runs.append(run := self.record.begin(job))
        return run

    def judge(self, run: Run) -> bool:
        """Whether to stop the run after its latest epoch."""
        return False

    def keeps(self, run: Run) -> bool:
        """Whether to store the weights that the run sent."""
        return True

    def ended(self, run: Run) -> None:
        pass
