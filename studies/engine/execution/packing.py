"""Which jobs each Tune trial carries, and whether another fits: one on a CPU, and on a GPU what its memory allows."""

from dataclasses import dataclass, field

from studies.engine.jobs import Job
from studies.engine.options import RunOptions

MOST_PER_GPU = 32
USABLE_MEMORY = 0.8
# A graph's private memory and the allocator's spare blocks come on top of the tensors themselves.
MEMORY_MARGIN = 2


@dataclass(eq=False)
class Group:
    on_gpu: bool
    jobs: dict[str, Job] = field(default_factory=dict)


def most_per_gpu(options: RunOptions) -> int:
    """Without their own streams, jobs would only take turns."""
    return options.trials_per_gpu or (MOST_PER_GPU if options.fast_gpu else 1)


class Packing:
    def __init__(self, options: RunOptions) -> None:
        self.groups: dict[str, Group] = {}
        self.by_memory = options.trials_per_gpu is None
        self.limit = most_per_gpu(options)  # lowered when a GPU runs out of memory
        self.shares: dict[object, float] = {}  # the largest share of a GPU's memory seen, by kind of model
        self.alone: set[str] = set()  # jobs that may be the cause of their neighbours' trouble

    def open(self, name: str, on_gpu: bool) -> None:
        self.groups[name] = Group(on_gpu)

    def close(self, name: str) -> list[Job]:
        return list(self.groups.pop(name, Group(False)).jobs.values())

    def measure(self, job: Job, share: float | None) -> None:
        if share is not None:
            self.shares[job.build] = max(MEMORY_MARGIN * share, self.shares.get(job.build, 0))

    def has_room(self, group: Group) -> bool:
        return len(group.jobs) < (self.limit if group.on_gpu else 1) and self.alone.isdisjoint(group.jobs)

    def fits(self, group: Group, job: Job) -> bool:
        if not group.jobs:
            return True
        # A kind of model counts as over half the room until its first epoch is measured.
        memory = sum(self.shares.get(one.build, 0.6 * USABLE_MEMORY) for one in (*group.jobs.values(), job))
        return job.key not in self.alone and (memory <= USABLE_MEMORY or not self.by_memory)

    def thin_out(self, crowd: int) -> None:
        """So many jobs ran a GPU out of memory."""
        self.limit = max(1, min(self.limit, crowd * 3 // 4))

    def surplus(self, group: Group, share: int) -> list[Job]:
        """The jobs beyond a GPU's `share`, if another has under half of that, as when its node has just joined."""
        surplus = list(group.jobs.values())[share:]  # the latest, which have the most epochs left
        light = (other for other in self.groups.values() if other.on_gpu and 2 * len(other.jobs) < share)
        return surplus if surplus and any(self.has_room(one) and self.fits(one, surplus[0]) for one in light) else []
