"""Starts Ray on this machine without touching the network, or joins a cluster."""

import fcntl
import gc
import json
import logging
import os
import secrets
import shutil
import site
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ehr_models.errors import InputError
from studies.engine.execution.placement import WORKERS_SHARE, Machine, Node, Nodes, Placement, on_machine
from studies.engine.execution.ray_internals import quiet_start
from studies.engine.execution.upload import script_folder, stage_code
from studies.engine.options import RAY_JOB, RunOptions

# Unless its home holds this file, Ray asks cloud metadata addresses where it runs, even with usage stats off.
NO_CLOUD = "ray_bootstrap_config.yaml"
# A socket's path may have 107 bytes, and Ray's lie this far below RAY_TMPDIR.
LONGEST_TMPDIR = 107 - len("/ehr-12345678/ray/session_2000-01-01_00-00-00_123456_1234567/sockets/plasma_store")
WORKER_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Each step frees and takes back the same large blocks. Left to itself, malloc returns them to the system.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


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
        TUNE_MAX_PENDING_TRIALS_PG="1000000",  # the searcher sets the limit
        TUNE_GLOBAL_CHECKPOINT_S="86400",  # Tune's snapshots are never read: the record is Optuna's
    )
    if not cluster_address(options):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # listen on loopback only


def check(options: RunOptions) -> None:
    """Refuse an impossible request before the data is read."""
    _scratch_root(options)
    if cluster_address(options) or options.cpus or options.gpus:
        plan(options, 0)


def plan(options: RunOptions, trial_bytes: int) -> Placement:
    """The placement, without starting anything. Raises InputError for a request that can never be met."""
    if not cluster_address(options):
        return on_machine(options, Machine.here(options), trial_bytes)
    try:
        _join(options, {})
        return _following_nodes(options, trial_bytes)()
    finally:
        _shut_down()


@contextmanager
def connected(options: RunOptions, trial_bytes: int) -> Iterator[tuple[Callable[[], Placement], Path]]:
    """Run Ray, and give a function for the placement as it now stands, and a private scratch folder."""
    with _scratch(_scratch_root(options)) as scratch:
        try:
            if cluster_address(options):
                _join(options, _runtime_environment(scratch))
                protect_spilled_objects()
                yield _following_nodes(options, trial_bytes), scratch
            else:
                placement = _start(scratch, options, trial_bytes)
                yield lambda: placement, scratch
        finally:
            _shut_down()


def own_node() -> dict[str, Any]:
    import ray

    node_id = ray.get_runtime_context().get_node_id()
    return next(node for node in ray.nodes() if node["NodeID"] == node_id)


def protect_spilled_objects() -> None:
    """A node that someone else started spills patient data into a folder that every account can read."""
    node = own_node()
    spilled = Path(node["ObjectStoreSocketName"]).parents[1] / f"ray_spilled_objects_{node['NodeID']}"
    with suppress(OSError):
        if spilled.parent.stat().st_uid == os.getuid():  # or Ray, run by another user, could no longer spill
            spilled.mkdir(mode=0o700, exist_ok=True)
            spilled.chmod(0o700)


def _scratch_root(options: RunOptions) -> Path:
    root = Path(os.environ.get("RAY_TMPDIR") or "/tmp").absolute()  # TMPDIR is often too long, so it is not used
    if not (root.is_dir() and os.access(root, os.W_OK)):
        raise InputError(f"Ray cannot keep its files in {root}. Set RAY_TMPDIR to a folder that you may write to.")
    if len(os.fsencode(root)) > LONGEST_TMPDIR and not cluster_address(options):
        raise InputError(
            f"RAY_TMPDIR is too long for Ray's sockets: {root}. Give a path of at most {LONGEST_TMPDIR} characters, "
            "such as a link to that folder."
        )
    return root


@contextmanager
def _scratch(root: Path) -> Iterator[Path]:
    """Ray may spill patient data here, so the folders of killed drivers are removed too."""
    for marker in root.glob(f"ehr-*/{NO_CLOUD}"):
        with suppress(OSError), marker.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if marker.stat().st_uid == os.getuid() and lock.read() == _marking(marker.parent):
                shutil.rmtree(marker.parent)
    with (
        tempfile.TemporaryDirectory(prefix="ehr-", dir=root, ignore_cleanup_errors=True) as scratch,
        Path(scratch, "lock").open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(_marking(Path(scratch)), end="", file=lock, flush=True)
        Path(lock.name).rename(Path(scratch, NO_CLOUD))
        yield Path(scratch)


def _marking(scratch: Path) -> str:
    return f"{{}}  # {scratch.name} is a study's scratch folder\n"


def _init(address: str, **settings: Any) -> None:
    import ray

    with quiet_start():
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


def _start(scratch: Path, options: RunOptions, trial_bytes: int) -> Placement:
    machine = Machine.here(options)
    placement = on_machine(options, machine, trial_bytes)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Packages from `pip install --user` are found through the home folder, unless their place is named.
    with _environment(WORKER_ENVIRONMENT | {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}):
        _init(
            "local",
            num_cpus=placement.cpus * placement.room,
            num_gpus=placement.gpus * placement.room,
            object_store_memory=_object_store_bytes(machine.memory),
            include_dashboard=False,
            _temp_dir=str(scratch / "ray"),  # Ray opens this folder to everyone, so it lies within a private one
        )
    return placement


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """The other variables stay in place throughout, for other threads to read."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in changes.keys() - before.keys():
            del os.environ[name]


def _object_store_bytes(memory: int) -> int | None:
    """Ray sizes its store by the machine, which under Slurm is far more than the job may use."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return int(0.9 * min((1 - WORKERS_SHARE) * memory, shutil.disk_usage("/dev/shm").free))


def _runtime_environment(scratch: Path) -> dict[str, Any]:
    """What workers need beyond what a Ray job has given them already."""
    given = json.loads(os.environ.get(RAY_JOB, "{}")).get("runtime_env", {})
    variables = {name: value for name, value in WORKER_ENVIRONMENT.items() if name not in given.get("env_vars", {})}
    if given.get("working_dir"):
        return {"env_vars": variables}
    return {"env_vars": variables, "working_dir": str(stage_code(scratch / "code", script_folder()))}


def _join(options: RunOptions, runtime_env: dict[str, Any]) -> None:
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


def _following_nodes(options: RunOptions, trial_bytes: int) -> Callable[[], Placement]:
    import ray

    def alive() -> dict[str, Node]:
        return {node["NodeID"]: {"memory": 0} | node["Resources"] for node in ray.nodes() if node["Alive"]}

    nodes = Nodes(options, trial_bytes)
    return lambda: nodes.placement(alive(), time.monotonic())
