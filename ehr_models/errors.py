"""The failures that are not bugs."""


class InputError(Exception):
    """A user's mistake. The message names the cause and the remedy, and is all that the user sees."""


class Diverged(Exception):
    """Training blew up. Raised inside an epoch, it ends the trial at once as diverged."""


class Pruned(Exception):
    """Training is going nowhere. Raised inside an epoch, it ends the trial at once as pruned."""


class SlowPath(UserWarning):
    """Warned while a model is built, it tells the study's user why training will be slower than it could be."""
