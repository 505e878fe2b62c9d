"""An open study: its folder, record, workers, tracking and display, started as they are needed and closed together."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ehr_models.errors import InputError
from ehr_models.protocol import Dataset
from studies.engine.errors import StudyFailed
from studies.engine.execution import cluster
from studies.engine.execution.dispatch import Dispatcher
from studies.engine.execution.sources import JobSource
from studies.engine.jobs import Job
from studies.engine.options import RunOptions
from studies.engine.session.display import Display
from studies.engine.session.identity import tags_of
from studies.engine.session.logs import logging_to
from studies.engine.session.status import snapshot
from studies.engine.storage.folder import Folder, write_json
from studies.engine.storage.needs import Needs
from studies.engine.storage.provenance import provenance
from studies.engine.storage.record import Record, Run
from studies.engine.tracking.mirror import STUDY_STATUSES, Mirror

if TYPE_CHECKING:
    from studies.engine.execution.tuner import Tuner

REFRESH_SECONDS = 1


class Session:
    """Use `opened`, read the data with `display.progress`, `begin`, then `run` sources or `train` jobs."""

    record: Record

    def __init__(self, options: RunOptions, display: Display, closing: ExitStack) -> None:
        self.options, self.display, self.closing = options, display, closing
        self.folder = Folder(options.folder)
        self.lock = threading.Condition()
        self.tuner: Tuner | None = None
        self.running_ray = ExitStack()
        self.on_progress: Callable[[], None] = lambda: None  # called about once a second while jobs train

    def begin(self, identity: Mapping[str, Any], datasets: Sequence[Dataset[Any]], needs: Needs | None = None) -> None:
        """Start or resume the study whose scores `identity` determines."""
        self.needs = needs or Needs()
        manifest = self.folder.claim(identity)
        self.record = self.closing.enter_context(Record.of(self.folder, manifest, self.options.storage))
        self.record.tidy()
        self.record.note_start(provenance() | tags_of(datasets))
        self.dispatcher = Dispatcher(self.record, self.folder, self.options)
        self.mirror = Mirror(self.record, self.folder, self.options.mlflow_uri)
        self.status = snapshot("Starting", self.dispatcher)
        self.closing.push(self._end)
        write_json(self.folder.status, self.status)

    def run(self, title: str, *sources: JobSource) -> None:
        """Train until the sources have no more jobs."""
        with self.lock:
            self.dispatcher.sources = list(sources)
            if not self.dispatcher.busy:
                return
        tuner = self.tuner = self.tuner or self._start_tuner()
        while True:
            with self.lock:
                if tuner.error:
                    raise tuner.error
                busy = self.dispatcher.busy
                status = snapshot(title, self.dispatcher)
            self.display.show(status, done=not busy)
            write_json(self.folder.status, status)
            self.status = status
            self._mention_problems()
            if not busy:
                return
            self.on_progress()
            with self.lock:
                self.lock.wait_for(lambda: tuner.error or not self.dispatcher.busy, REFRESH_SECONDS)

    def train(self, title: str, jobs: Sequence[Job]) -> dict[str, Run]:
        """Run the jobs that the record does not hold as done, and return every job's run by its key."""
        needed = {job.key for job in jobs if not job.optional}
        with self.lock:
            source = JobSource(jobs, self.record)
        self.run(title, source)
        for run in source.runs:
            # A crash says nothing of a setting, so it may not decide a comparison.
            if run.state == "failed" and run.key in needed:
                raise StudyFailed(f"{run.name} failed; the same command tries it again. Its error:\n\n{run.error}")
        return {run.key: run for run in source.runs}

    def note_test_look(self, choice: str) -> None:
        """Count each distinct choice that is scored on test, before it is."""
        with self.lock:
            self.record.study().set_user_attr("test_looks", sorted({*self.test_looks, choice}))

    @property
    def test_looks(self) -> list[str]:
        return self.record.study().user_attrs.get("test_looks", [])

    def release_workers(self) -> None:
        self.running_ray.close()
        self.tuner = None

    def _start_tuner(self) -> "Tuner":
        from studies.engine.execution.tuner import Tuner

        self.display.progress("Starting Ray", 0)
        if not self.options.mlflow_uri:  # a server's login may be in the home folder, which is hidden while Ray starts
            self.mirror.start()
        place, scratch = self.running_ray.enter_context(cluster.connected(self.options, self.needs.trial_bytes))
        placement = place()
        self.display.say_once(placement.note)
        self.display.say(f"Ray Tune: {placement}.")
        jobs = placement.jobs_at_once(self.options, self.needs.weight_bytes)
        self.display.say_once(self.needs.check_disk(self.options, jobs))
        tuner = Tuner(self.dispatcher, self.lock, place, scratch)
        self.running_ray.callback(tuner.close)
        self.mirror.start()
        return tuner

    def _mention_problems(self) -> None:
        with self.lock:
            notices = sorted(self.dispatcher.notices)
        for notice in (*notices, self.dispatcher.checkpoints.problem):
            self.display.say_once(notice)
        if self.mirror.problem and not self.mirror.mentioned:
            self.mirror.mentioned = True
            self.display.say(f"Training goes on, but MLflow cannot be written: {self.mirror.problem}")

    def _end(self, failure: type[BaseException] | None, *details: object) -> None:
        state = "finished" if failure is None else "stopped" if issubclass(failure, KeyboardInterrupt) else "failed"
        self.release_workers()
        if state == "finished":
            self.dispatcher.drop_abandoned()
        self.dispatcher.checkpoints.close()
        for path in self.folder.inventory.set_aside:
            self.display.say(f"A file that you added or edited had the name of a result. It is now {path}.")
        status = snapshot(self.status["stage"], self.dispatcher) | {"state": state, "workers": 0, "training": []}
        self._leave_status(status | {"unsent": True})
        self.display.progress("Writing to MLflow", 0)
        if problem := self.mirror.close(STUDY_STATUSES[state]):
            self.display.say(
                f"MLflow could not be written: {problem}\n"
                "Nothing is lost: the same command, or `ehr-study sync`, sends the runs."
            )
        else:
            self._leave_status(status)

    def _leave_status(self, status: dict[str, Any]) -> None:
        with suppress(OSError):  # the study may be ending because the disk is full
            write_json(self.folder.status, status)


@contextmanager
def opened(options: RunOptions, display: Display | None = None) -> Iterator[Session]:
    options.check()
    if getattr(options, "dry_run", False):
        raise InputError("This command has no dry run. Leave out --dry-run.")
    cluster.prepare_environment(options)
    folder = Folder(options.folder)
    with folder.locked(), display or Display() as shown, logging_to(folder.log), ExitStack() as closing:
        options.make_cache()
        cluster.check(options)
        yield Session(options, shown, closing)
