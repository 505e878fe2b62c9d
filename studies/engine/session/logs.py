"""Sends the libraries' chatter to a study's log file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    import optuna
    import ray  # it adds its handlers when imported

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    handler = logging.FileHandler(path)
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
