"""Runs a study script as a command: its flags, its messages and its exit status."""

import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import tyro

from ehr_models.errors import InputError
from ehr_models.protocol import Progress
from studies.engine.errors import StudyFailed
from studies.engine.options import SearchOptions

if TYPE_CHECKING:
    from studies.engine.study import Study

Options = TypeVar("Options")
Searching = TypeVar("Searching", bound=SearchOptions)
ENDINGS = (signal.SIGTERM, signal.SIGHUP)


class _Unbreakable:
    """A stream whose reader may leave, as `head` and a closed terminal do, without ending the command."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self.stream.flush()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


def command(options: type[Options], main: Callable[[Options], object], argv: Sequence[str] | None = None) -> None:
    """Call `main` with the flags. Exit status: 2 for a mistake in the input, 1 for a failure, 130 if interrupted."""
    with redirect_stdout(_Unbreakable(sys.stdout)), redirect_stderr(_Unbreakable(sys.stderr)):
        try:
            parsed = tyro.cli(options, args=argv)
            prepare_process()
            _explaining(main, parsed)
        finally:
            sys.stdout.flush()


def prepare_process() -> None:
    """For a process that does nothing but run a command."""
    atexit.register(gc.freeze)  # or Python spends a second collecting the libraries as it exits
    gc.set_threshold(50_000)  # at the usual 700, collecting takes a fifth of the time of importing them
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1")  # read as the libraries load
    for ending in ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as `nohup` leaves SIGHUP
            signal.signal(ending, _stop)


def _explaining(main: Callable[[Options], object], parsed: Options) -> None:
    try:
        main(parsed)
    except InputError as error:
        _leave(2, f"error: {error}")
    except StudyFailed as error:
        _leave(1, f"error: {error}")
    except KeyboardInterrupt:
        _leave(130, "Stopped. The same command resumes the study.")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _leave(1, "error: The disk is full. Free some space; the same command then resumes the study.")
        if error.filename is None:
            raise
        _leave(2, f"error: {error.filename}: {error.strerror}. Check the path and its permissions.")


def launch(
    options: type[Searching], describe: Callable[[Searching, Progress], "Study"], argv: Sequence[str] | None = None
) -> None:
    """Run the search that `describe` makes of the flags, as a command."""

    def main(parsed: Searching) -> None:
        if parsed.dry_run:
            from studies.engine.plan import show_plan

            show_plan(parsed, describe)
        else:
            from studies.engine.run import run_study

            run_study(parsed, describe)

    command(options, main, argv)


def _stop(number: int, frame: object) -> None:
    """As Ctrl-C does. A closing terminal and its shell each send a signal, and the second must not spoil the stop."""
    for ending in ENDINGS:
        signal.signal(ending, lambda number, frame: None)
    raise KeyboardInterrupt


def _leave(status: int, message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)
