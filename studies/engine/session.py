"""An open study: its folder, record, workers, tracking and display, started as they are needed and closed together."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from ehr_models.errors import InputError
from studies.engine import cluster
from studies.engine.dispatch import Dispatcher
from studies.engine.display import Display
from studies.engine.folder import Folder, write_json
from studies.engine.jobs import Job
from studies.engine.needs import Needs
from studies.engine.options import RunOptions
from studies.engine.provenance import provenance
from studies.engine.record import Record, Run
from studies.engine.sources import Source
from studies.engine.status import snapshot
from studies.engine.tracking import STUDY_STATUSES, Mirror

if TYPE_CHECKING:
    from studies.engine.tuner import Tuner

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
        self.told_of_mlflow = False
        self.on_progress: Callable[[], None] = lambda: None  # called about once a second while jobs train

    def begin(self, identity: Mapping[str, Any], tags: Mapping[str, str], needs: Needs | None = None) -> None:
        """Start or resume the study whose scores `identity` determines. `tags` go on each of its MLflow runs."""
        self.needs, self.tracking_uri = needs or Needs(), self.options.mlflow_uri
        manifest = self.folder.claim(identity)
        self.record = self.closing.enter_context(Record.of(self.folder, manifest, self.options.storage))
        self.record.tidy()
        self.record.note_start(provenance() | dict(tags))
        self.dispatcher = Dispatcher(self.record, self.folder, self.options)
        self.mirror = Mirror(self.record, self.folder, self.tracking_uri)
        self.status = snapshot("Starting", self.dispatcher)
        self.closing.push(self._end)
        write_json(self.folder.status, self.status)

    def run(self, title: str, *sources: Source) -> None:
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

    def train(self, title: str, jobs: Iterable[Job]) -> dict[str, Run]:
        """Run the jobs that the record does not hold as done, and return every job's run by its key."""
        with self.lock:
            source = Source(jobs, self.record)
        self.run(title, source)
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
        from studies.engine.tuner import Tuner

        self.display.progress("Starting Ray", 0)
        if not self.tracking_uri:  # a server's login may be in the home folder, which is hidden while Ray starts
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
        if self.mirror.problem and not self.told_of_mlflow:
            self.told_of_mlflow = True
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
def opened(options: RunOptions) -> Iterator[Session]:
    options.check()
    if getattr(options, "dry_run", False):
        raise InputError("This command has no dry run. Leave out --dry-run.")
    cluster.prepare_environment(options)
    folder = Folder(options.folder)
    with folder.locked(), Display() as display, _logging_to(folder), ExitStack() as closing:
        options.cache.mkdir(mode=0o700, exist_ok=True)
        cluster.check(options)
        yield Session(options, display, closing)


@contextmanager
def _logging_to(folder: Folder) -> Iterator[None]:
    """Send the libraries' chatter to the study's log file."""
    import optuna
    import ray  # it adds its handlers when imported

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    handler = logging.FileHandler(folder.log)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("", ray.__name__, "optuna")]
    before = [logger.handlers for logger in loggers]
    for logger in loggers:
        logger.handlers = [handler]
    logging.captureWarnings(True)
    try:
        with redirect_stdout(handler.stream), redirect_stderr(handler.stream):  # Tune prints as well as logs
            yield
    finally:
        logging.captureWarnings(False)
        for logger, handlers in zip(loggers, before, strict=True):
            logger.handlers = handlers
        handler.close()
