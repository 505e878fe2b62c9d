"""Starts Ray on this machine without touching the network, or joins a cluster, and decides what a worker takes."""

import fcntl
import gc
import json
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from ehr_models.errors import InputError
from studies.engine.disk import size
from studies.engine.options import RAY_JOB, RunOptions
from studies.engine.upload import script_folder, stage_code

WORKERS_PER_GPU = 4  # so that the device has work while some of them are busy on the host
# Unless its home holds this file, Ray asks cloud metadata addresses where it runs, even with usage stats off.
NO_CLOUD = "ray_bootstrap_config.yaml"
WORKER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Each step frees and takes back the same large blocks. Left to itself, malloc returns them to the system.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


@dataclass(frozen=True)
class Placement:
    """What one worker takes, and how many there may be."""

    cpus: int
    gpus: float
    workers: int  # with `grows`, as many as the cluster has room for now
    grows: bool = False
    memory: int = 0  # reserved on a cluster, whose nodes differ

    def __str__(self) -> str:
        each = f"{self.cpus} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")
        return (
            f"{self.workers} worker{'s' * (self.workers != 1)}{' (more as nodes join)' * self.grows}, each with {each}"
        )

    def jobs_at_once(self, options: RunOptions) -> int:
        """Without --trials-per-gpu, a model large enough to matter for the disk is taken to fill a worker's share."""
        packed = round(self.workers * self.gpus) * (options.trials_per_gpu or 0)
        return packed or self.workers


def cluster_address(options: RunOptions) -> str | None:
    address = options.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def prepare_environment(options: RunOptions) -> None:
    """Ray reads these when it is imported."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_CHDIR_TO_TRIAL_DIR="0",
        RAY_AIR_NEW_OUTPUT="0",
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1",  # it would answer SIGTERM with a stack trace
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_DISABLE_AUTO_INIT="1",
        TUNE_FORCE_TRIAL_CLEANUP_S="5",  # a worker has nothing to save, and its node may be gone
        TUNE_MAX_PENDING_TRIALS_PG="64",
        TUNE_GLOBAL_CHECKPOINT_S="86400",  # Tune's snapshots are never read: the record is Optuna's
    )
    if not cluster_address(options):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # listen on loopback only


def place(options: RunOptions, cpus: int, gpus: int, memory: float, trial_bytes: int) -> Placement:
    for flag, wanted, present in (("cpus", options.cpus, cpus), ("gpus", options.gpus, gpus)):
        if wanted is not None and wanted > present:
            raise InputError(f"--{flag} asks for {wanted}, but {present} can be used. Lower it or leave it out.")
    cpus, gpus = options.cpus or cpus, gpus if options.gpus is None else options.gpus
    if gpus:
        sharing = max(1, min(WORKERS_PER_GPU, cpus // gpus, options.trials_per_gpu or WORKERS_PER_GPU))
        return Placement(1, int(100 / sharing) / 100, min(cpus, gpus * sharing))
    workers = max(1, min(cpus, int(memory // max(trial_bytes, 1))))
    return Placement(cpus // workers, 0, workers)


def local_resources() -> tuple[int, int, float]:
    """The CPUs, GPUs and bytes of memory that this process may use."""
    import torch
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_num_cpus

    # Ray knows a container's limits, but not the cores that a scheduler such as Slurm has assigned.
    assigned = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    slurm_cpus = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    limits = get_num_cpus(override_docker_cpu_warning=True), assigned, slurm_cpus
    cpus = max(1, min(int(limit) for limit in limits if limit))
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or cpus * int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    return cpus, torch.cuda.device_count(), 0.7 * min(get_system_memory(), megabytes << 20 or sys.maxsize)


def place_on_cluster(
    options: RunOptions, nodes: list[dict[str, float]], startable: list[dict[str, float]], trial_bytes: int
) -> Placement:
    """A worker that fits the nodes. `startable` are all that an autoscaler may run, if there is one."""
    possible = max(nodes, startable, key=lambda nodes: _total(nodes, "CPU"))
    possible = [node for node in possible if node.get("CPU", 0) >= 1]
    if not possible:
        raise InputError("No node of the Ray cluster offers a CPU. Start a worker node, then run this again.")
    whole = place(options, _total(possible, "CPU"), _total(possible, "GPU"), sys.maxsize, 0)
    if whole.gpus:
        shape = whole
    else:
        largest = max(node.get("memory", trial_bytes) for node in possible)
        if trial_bytes > largest:
            raise InputError(
                f"A trial needs about {size(trial_bytes)} of memory, but the cluster's largest node offers "
                f"{size(largest)}. Add a larger node, or choose a smaller model."
            )
        # Where memory limits a node's trials, they share out its cores.
        threads = min(
            place(RunOptions(), int(node["CPU"]), 0, node.get("memory", sys.maxsize), trial_bytes).cpus
            for node in possible
            if node.get("memory", trial_bytes) >= trial_bytes
        )
        threads = min(threads, whole.workers)
        shape = Placement(threads, 0, whole.workers // threads, memory=trial_bytes)
    if options.cpus or options.gpus:
        return shape
    takes = {"CPU": shape.cpus, "GPU": shape.gpus, "memory": shape.memory}
    room = sum(min(int(node.get(name, 0) / amount) for name, amount in takes.items() if amount) for node in nodes)
    return replace(shape, workers=room, grows=True)


def plan(options: RunOptions, trial_bytes: int) -> Placement:
    """The placement, without starting anything. Raises InputError for a request that can never be met."""
    if not cluster_address(options):
        return place(options, *local_resources(), trial_bytes)
    try:
        return _join(options, trial_bytes, {})
    finally:
        _shut_down()


@contextmanager
def connected(options: RunOptions, trial_bytes: int) -> Iterator[tuple[Placement, Path]]:
    """Run Ray, and give the placement and a private scratch folder."""
    with _scratch() as scratch:
        try:
            if cluster_address(options):
                yield _join(options, trial_bytes, _runtime_environment(scratch)), scratch
            else:
                yield _start(str(scratch), options, trial_bytes), scratch
        finally:
            _shut_down()


@contextmanager
def _scratch() -> Iterator[Path]:
    """Ray may spill patient data here, so the folders of killed drivers are removed too."""
    root = Path(os.environ.get("RAY_TMPDIR", "/tmp"))  # Ray's socket paths must be short, so TMPDIR is not used
    for marker in root.glob(f"ehr-ray-*/{NO_CLOUD}"):
        with suppress(OSError), marker.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if marker.stat().st_uid == os.getuid():
                shutil.rmtree(marker.parent)
    with (
        tempfile.TemporaryDirectory(prefix="ehr-ray-", dir=root, ignore_cleanup_errors=True) as scratch,
        Path(scratch, "lock").open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        print("{}", file=lock, flush=True)
        Path(lock.name).rename(Path(scratch, NO_CLOUD))
        yield Path(scratch)


def _init(address: str, **settings: Any) -> None:
    import ray

    # Ray would take over SIGTERM, and exit without closing the study.
    with mock.patch("ray._private.utils.set_sigterm_handler"):
        ray.init(address, log_to_driver=False, configure_logging=False, logging_level=logging.INFO, **settings)


def _shut_down() -> None:
    import ray

    # If another thread collects one of Ray's references meanwhile, Ray ends the whole process.
    collecting = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown(wait_for_processes=True)
    finally:
        if collecting:
            gc.enable()


def _start(scratch: str, options: RunOptions, trial_bytes: int) -> Placement:
    cpus, gpus, memory = local_resources()
    placement = place(options, cpus, gpus, memory, trial_bytes)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Processes that a study has no use for: the autoscaler's monitor, the log forwarder and the usage reporter.
    unused = dict.fromkeys(("start_monitor", "start_log_monitor", "start_api_server"), mock.DEFAULT)
    with _environment(WORKER_ENVIRONMENT | {"HOME": scratch}), mock.patch.multiple("ray._private.node.Node", **unused):
        _init(
            "local",
            num_cpus=placement.cpus * placement.workers,
            num_gpus=gpus if options.gpus is None else options.gpus,
            object_store_memory=_object_store_bytes(memory),
            include_dashboard=False,
            _temp_dir=scratch,
        )
    return placement


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, this leaves the other variables in place throughout, for other threads to read."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in changes.keys() - before.keys():
            del os.environ[name]


def _object_store_bytes(memory: float) -> int | None:
    """Ray sizes its store by the machine, which under Slurm is far more than the job may use."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return int(min(0.4 * memory, 0.9 * shutil.disk_usage("/dev/shm").free))


def _runtime_environment(scratch: Path) -> dict[str, Any]:
    """What workers need beyond what a Ray job has given them already."""
    given = json.loads(os.environ.get(RAY_JOB, "{}")).get("runtime_env", {})
    variables = {name: value for name, value in WORKER_ENVIRONMENT.items() if name not in given.get("env_vars", {})}
    if given.get("working_dir"):
        return {"env_vars": variables}
    return {"env_vars": variables, "working_dir": str(stage_code(scratch / "code", script_folder()))}


def _join(options: RunOptions, trial_bytes: int, runtime_env: dict[str, Any]) -> Placement:
    import ray

    address = str(cluster_address(options))
    if "://" in address:
        raise InputError(
            f"A study cannot join {address} directly. Use `ehr-study submit` with the dashboard's address, or run it "
            "on one of the cluster's nodes with --address auto."
        )
    try:
        if address != "auto":  # Ray would keep trying for minutes
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 6379), timeout=10).close()
        _init(address, runtime_env=runtime_env)
    except (OSError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Check the address and the token."
        ) from None
    autoscaler = ray._private.state.state.get_cluster_config()
    startable = [
        dict(group.resources)
        for group in (autoscaler.node_group_configs if autoscaler else [])
        for _ in range(group.max_count if 0 <= group.max_count < 10_000 else 10_000)
    ]
    return place_on_cluster(
        options, [node["Resources"] for node in ray.nodes() if node["Alive"]], startable, trial_bytes
    )


def _total(nodes: list[dict[str, float]], resource: str) -> int:
    return int(sum(node.get(resource, 0) for node in nodes))
