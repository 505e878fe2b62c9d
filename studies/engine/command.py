"""Runs a study script as a command: its flags, its messages and its exit status."""

import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import tyro

from ehr_models.errors import InputError
from ehr_models.protocol import Progress
from studies.engine.options import SearchOptions

if TYPE_CHECKING:
    from studies.engine.study import Study

Options = TypeVar("Options")
Searching = TypeVar("Searching", bound=SearchOptions)


class StudyFailed(Exception):
    """Training cannot go on, for a reason that the message shows."""


def command(options: type[Options], main: Callable[[Options], object], argv: Sequence[str] | None = None) -> None:
    """Call `main` with the flags. Exit status: 2 for a mistake in the input, 1 for a failure, 130 if interrupted."""
    atexit.register(gc.freeze)  # or Python spends a second collecting the libraries as it exits
    gc.set_threshold(50_000)  # at the usual 700, collecting takes a fifth of the time of importing them
    parsed = tyro.cli(options, args=argv)
    # Libraries read these as they load.
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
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


def _leave(status: int, message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)
