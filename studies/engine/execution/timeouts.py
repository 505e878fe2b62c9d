"""How long a worker may be silent before it counts as hung."""

import math
import time

# Without --trial-timeout. Nothing is known of a job before its first epoch, which on a CPU may take hours.
FIRST_EPOCH_SECONDS = 24 * 3600
LEAST_SECONDS, SLOWDOWN = 30 * 60, 20
LONGEST_TICK = 5  # seconds


class Clock:
    """Seconds that the driver was awake, if it is read often. A study that Slurm or Ctrl-Z suspends has not hung."""

    def __init__(self) -> None:
        self.last_read, self.seconds = time.monotonic(), 0.0

    def __call__(self) -> float:
        before, self.last_read = self.last_read, time.monotonic()
        self.seconds += min(self.last_read - before, LONGEST_TICK)
        return self.seconds


class Deadline:
    """For a Tune trial's next result."""

    def __init__(self, clock: Clock, timeout: float | None) -> None:
        self.clock, self.timeout = clock, timeout
        self.since: float | None = None
        self.seconds, self.slowest = math.inf, 0.0

    def renew(self, *, training: bool, building: bool) -> None:
        now = self.clock()
        self.slowest = max(self.slowest, 0 if self.since is None else now - self.since)
        usual = FIRST_EPOCH_SECONDS if building else max(LEAST_SECONDS, SLOWDOWN * self.slowest)
        self.since, self.seconds = now, self.timeout if training and self.timeout else usual

    @property
    def passed(self) -> bool:
        return self.since is not None and self.clock() - self.since > self.seconds
