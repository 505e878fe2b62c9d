"""The failures that are not bugs."""

from collections.abc import Iterator
from contextlib import contextmanager

MOST_PROBLEMS_SHOWN = 30


class InputError(Exception):
    """A user's mistake. The message names the cause and the remedy, and is all that the user sees."""


class Problems:
    """Gathers a user's mistakes, so that one run reports them all."""

    def __init__(self, *messages: str) -> None:
        self._messages = dict.fromkeys(messages)

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, *messages: str) -> None:
        self._messages |= dict.fromkeys(messages)

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(str(error))

    def error(self) -> InputError:
        count, shown = len(self._messages), list(self._messages)[:MOST_PROBLEMS_SHOWN]
        title = f"There are {count:,} problems" + f", of which these are the first {len(shown)}" * (count > len(shown))
        return InputError(shown[0] if count == 1 else "\n- ".join([f"{title}:", *shown]))


class Diverged(Exception):
    """Training blew up. Raised inside an epoch, it ends the trial at once as diverged."""


class Pruned(Exception):
    """Training is going nowhere. Raised inside an epoch, it ends the trial at once as pruned."""


class SlowPath(UserWarning):
    """Warned while a model is built, it tells the study's user why training will be slower than it could be."""
