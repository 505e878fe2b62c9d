"""When a trial has nothing more to show. `benchmarks/search_efficiency.py` measures what the rule saves and loses."""

import math
from collections.abc import Sequence

from studies.engine.jobs import Epoch

LEAST_PATIENCE = 3  # epochs
PATIENCE = 0.5  # of the epochs that the trial took to its last record, so a slow learner is given longer


def has_plateaued(curve: Sequence[Epoch], best_epoch: int) -> bool:
    """Whether neither the objective nor the validation loss has set a record for long."""
    losses = [epoch.get("valid_loss", math.inf) for epoch in curve]
    progressed = 1 + max(best_epoch, losses.index(min(losses)))
    return len(curve) - progressed >= max(LEAST_PATIENCE, PATIENCE * progressed)
