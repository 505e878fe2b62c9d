"""Runs a study in a process of its own, so the caller's signals, logging, environment and Ray are left alone."""

import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from ehr_models.errors import InputError
from studies.api.recipes import Recipe
from studies.api.result import Result
from studies.engine.errors import StudyFailed
from studies.engine.execution.upload import CODE_FOLDER, script_folder
from studies.engine.session.display import Display
from studies.engine.tuning.samplers import pickled


def run(study: Recipe, **flags: Any) -> Result:
    """Run or resume `study`. Keywords are flags; `sampler` and `pruner` may be any of Optuna's."""
    recipe = _in_driver("run", study, flags)
    return Result(recipe.options.folder, recipe.classes)


def dry_run(study: Recipe, **flags: Any) -> None:
    """Make `run`'s checks, and show its space, budget and placement."""
    _in_driver("plan", study, flags)


def _in_driver(task: str, study: Recipe, flags: dict[str, Any]) -> Recipe:
    if not isinstance(study, Recipe):
        raise InputError("The study must come from mplite_study, ipdm_study or model_study.")
    if CODE_FOLDER in os.environ:
        raise InputError(
            'A module of your model starts a study as it is imported. Put that under `if __name__ == "__main__":`.'
        )
    recipe = study.with_flags(**flags)
    recipe.options.check()
    # The driver and the workers import what the caller can.
    variables = {
        "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
        CODE_FOLDER: str(script_folder() or ""),
    }
    with Display() as display:
        request = pickled((task, recipe.options, recipe.describing()))
        ours, theirs = Pipe()
        command = [sys.executable, "-P", "-m", "studies.api.driver", str(theirs.fileno())]
        # In a session of its own, or an interrupt would reach Ray before the study had stopped.
        with (
            ours,
            subprocess.Popen(
                command, env=os.environ | variables, pass_fds=[theirs.fileno()], start_new_session=True
            ) as driver,
        ):
            theirs.close()
            _follow(driver, lambda: ours.send_bytes(request), ours, display)
    return recipe


def _follow(
    driver: subprocess.Popen[bytes], start: Callable[[], None], connection: Connection, display: Display
) -> None:
    """Show what the driver says until it ends, and raise its error. An interrupt stops it; a second kills it."""
    try:
        start()
        error = _relay(connection, display)
    except KeyboardInterrupt:
        driver.terminate()
        try:
            _relay(connection, display)
        except KeyboardInterrupt:
            driver.kill()
        display.say("Stopped. The same call resumes the study.")
        raise
    if error:
        raise error from None


def _relay(connection: Connection, display: Display) -> BaseException | None:
    while True:
        try:
            method, arguments = cloudpickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return StudyFailed("The study's process was killed, perhaps for want of memory. The same call resumes it.")
        if method == "end":
            return arguments
        getattr(display, method)(*arguments)
