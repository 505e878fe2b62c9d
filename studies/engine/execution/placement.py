"""What a Tune trial asks Ray for, and how many may run at once."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ehr_models.errors import InputError
from ehr_models.nn.devices import cuda_problem
from studies.engine.execution.packing import MEMORY_MARGIN, USABLE_MEMORY, most_per_gpu
from studies.engine.execution.ray_internals import container_limits
from studies.engine.options import RunOptions
from studies.engine.storage.needs import CHECKPOINT_COPIES, size

WORKER_BYTES = 400_000_000  # of a process that has loaded Ray and PyTorch
WORKERS_SHARE = 0.7  # of a machine's memory, as Ray counts it; the rest is for the driver and the object store
QUEUED_SECONDS = 60  # after which what a trial waits for is taken to be out of reach
Node = Mapping[str, float]  # its resources, by Ray's names


@dataclass(frozen=True, kw_only=True)
class Placement:
    cpus: int = 1
    # A GPU is never shared out in fractions, with which Ray would fill one card before it used the next.
    gpus: int = 0
    memory: int = 0
    room: int  # for how many workers the machine or the cluster's nodes have room now
    most: float  # how many there may be, once nodes have joined
    gpu_bytes: int = 141 * 10**9  # a cluster does not say, so this is a large card's
    note: str = ""

    @property
    def resources(self) -> dict[str, int]:
        amounts = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory}
        return {name: amount for name, amount in amounts.items() if amount}

    def on(self, nodes: Collection[Node]) -> "Placement":
        fitting = (min(node.get(name, 0) // amount for name, amount in self.resources.items()) for node in nodes)
        return replace(self, room=int(min(self.most, sum(fitting))))

    def jobs_at_once(self, options: RunOptions, weight_bytes: int) -> int:
        """On the workers that there is room for now, or on the first to come."""
        if not self.gpus:
            return max(1, self.room)
        # A job on a GPU holds at least what its checkpoint does.
        fitting = USABLE_MEMORY * self.gpu_bytes // (MEMORY_MARGIN * CHECKPOINT_COPIES * weight_bytes or 1)
        return max(1, self.room) * (options.trials_per_gpu or int(min(most_per_gpu(options), max(1, fitting))))

    @property
    def each(self) -> str:
        return " and ".join([f"{self.cpus} CPU", *["1 GPU"] * self.gpus, *[size(self.memory)] * bool(self.memory)])

    def __str__(self) -> str:
        each = self.each
        if not self.room:
            return f"no node has room for a worker with {each}, so trials wait for the autoscaler or for a node to join"
        grows = " (more as nodes join)" * (self.most > self.room)
        return f"{self.room} worker{'s' * (self.room != 1)}{grows}, each with {each}"


@dataclass(frozen=True)
class Machine:
    """What this process may use."""

    cpus: int
    gpus: int
    memory: int
    gpu_bytes: int = 0  # of the largest
    gpu_problem: str = ""

    @classmethod
    def here(cls, options: RunOptions) -> "Machine":
        import torch

        # Ray knows a container's limits, but not the cores that a scheduler such as Slurm has assigned.
        cpus, memory = container_limits()
        assigned = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        slurm_cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
        cpus = max(1, min(int(limit) for limit in (cpus, assigned, slurm_cpus) if limit))
        megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or cpus * int(os.environ.get("SLURM_MEM_PER_CPU", 0))
        gpus = 0 if options.gpus == 0 else torch.cuda.device_count()  # which counts cards that CUDA cannot start
        problem = cuda_problem() if gpus else ""
        cards = [torch.cuda.get_device_properties(card).total_memory for card in range(0 if problem else gpus)]
        return cls(cpus, len(cards), min(memory, megabytes << 20 or memory), max(cards, default=0), problem)


def unusable_gpu(options: RunOptions, problem: str) -> str:
    """What to tell the user, unless --gpus asked for it."""
    if options.gpus:
        raise InputError(f"--gpus asks for a GPU, but CUDA cannot start: {problem} Mend that, or give --gpus 0.")
    return f"Trials run on CPUs in place of a GPU, because CUDA cannot start: {problem}"


def on_machine(options: RunOptions, machine: Machine, trial_bytes: int) -> Placement:
    note = unusable_gpu(options, machine.gpu_problem) if machine.gpu_problem else ""
    for flag, wanted, present in (("cpus", options.cpus, machine.cpus), ("gpus", options.gpus, machine.gpus)):
        if wanted is not None and wanted > present:
            raise InputError(f"--{flag} asks for {wanted}, but {present} can be used. Lower it or leave it out.")
    cpus, gpus = options.cpus or machine.cpus, machine.gpus if options.gpus is None else options.gpus
    if gpus:
        return Placement(gpus=1, room=min(cpus, gpus), most=min(cpus, gpus), gpu_bytes=machine.gpu_bytes)
    if trial_bytes > machine.memory:
        raise InputError(
            f"A trial needs about {size(trial_bytes)} of memory, but {size(machine.memory)} can be used here. "
            "Ask for more, or choose a smaller model."
        )
    workers = _workers(cpus, WORKERS_SHARE * machine.memory, trial_bytes)
    return Placement(cpus=cpus // workers, room=workers, most=workers, note=note)


def on_cluster(options: RunOptions, nodes: Collection[Node], trial_bytes: int) -> Placement:
    """A worker that suits `nodes`. There may be none yet, and Ray cannot say what an autoscaler would start."""
    nodes, most_cpus = [node for node in nodes if node.get("CPU", 0) >= 1], options.cpus or math.inf
    if options.gpus or (options.gpus is None and any(node.get("GPU") for node in nodes)):
        return Placement(gpus=1, room=0, most=min(options.gpus or math.inf, most_cpus)).on(nodes)
    needed = trial_bytes + WORKER_BYTES
    shares = [
        int(node["CPU"]) // _workers(int(node["CPU"]), node["memory"], trial_bytes)
        for node in nodes
        if node["memory"] >= needed
    ]
    cpus = int(min(min(shares, default=1), most_cpus))
    # Memory is reserved only where it runs out before the cores do: an autoscaler's node types need not declare any.
    scarce = any(node["memory"] < node["CPU"] * needed for node in nodes)
    most = options.cpus // cpus if options.cpus else math.inf
    return Placement(cpus=cpus, memory=needed * scarce, room=0, most=most).on(nodes)


class Nodes:
    """Follows a cluster. Nodes that have left still decide a worker's shape, as an autoscaler can start their like."""

    def __init__(self, options: RunOptions, trial_bytes: int) -> None:
        self.options, self.trial_bytes = options, trial_bytes
        self.seen: dict[str, Node] = {}
        self.roomless_since = math.inf

    def placement(self, alive: Mapping[str, Node], now: float) -> Placement:
        self.seen |= alive
        wanted = on_cluster(self.options, self.seen.values(), self.trial_bytes).on(alive.values())
        memories = [node["memory"] for node in alive.values() if node.get("CPU", 0) >= 1]
        self.roomless_since = math.inf if wanted.room or not memories else min(self.roomless_since, now)
        if now - self.roomless_since < QUEUED_SECONDS:
            return wanted
        possible = on_cluster(self.options, alive.values(), int(min(self.trial_bytes, max(memories) - WORKER_BYTES)))
        note = f"No node has come for a worker with {wanted.each}, so each has {possible.each} until one does."
        return replace(possible, note=note) if possible.room else wanted


def _workers(cpus: int, memory: float, trial_bytes: int) -> int:
    """Where memory limits how many trials run at once, they share out the cores."""
    return max(1, min(cpus, int(memory // max(1, trial_bytes + WORKER_BYTES))))
