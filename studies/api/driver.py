"""The process in which `studies.run` runs a study. Its argument is a pipe to the caller."""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from ehr_models.errors import InputError
from studies.api.frames import as_files
from studies.engine.command import prepare_process
from studies.engine.errors import StudyFailed
from studies.engine.session.display import Display


class RelayedDisplay(Display):
    """What it is given to show, the caller's display shows."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection

    def __enter__(self) -> "RelayedDisplay":
        return self

    def send(self, method: str, arguments: Any) -> None:
        with suppress(ConnectionError):  # the caller is gone, and the study is stopping
            self.connection.send_bytes(cloudpickle.dumps((method, arguments)))

    def say(self, *parts: Any) -> None:
        self.said += parts
        self.send("say", parts)

    def draw(self, *arguments: Any) -> None:
        self.send("draw", arguments)


def main(connection: Connection) -> None:
    def stop_with_caller() -> None:
        connection.poll(None)  # it sends nothing more, so this is its end
        os.kill(os.getpid(), signal.SIGTERM)

    prepare_process()
    display = RelayedDisplay(connection)
    try:
        request = connection.recv_bytes()
        threading.Thread(target=stop_with_caller, daemon=True).start()
        from studies.engine.plan import show_plan
        from studies.engine.run import run_study

        task, options, describe = cloudpickle.loads(request)
        with as_files(options.data, options.make_cache()) as data:
            (run_study if task == "run" else show_plan)(replace(options, data=data), describe, display)
        display.send("end", None)
    except (InputError, StudyFailed, OSError) as error:
        display.send("end", error)
    except KeyboardInterrupt:
        display.send("end", StudyFailed("The study was stopped by a signal. The same call resumes it."))
    except Exception:
        display.send("end", StudyFailed(f"The study ended on an error:\n\n{traceback.format_exc()}"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
