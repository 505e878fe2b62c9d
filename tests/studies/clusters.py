"""Real Ray clusters on loopback, within `faults.no_route`. Each node's processes end with its process namespace."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import requests

from tests import servers
from tests.studies import faults

ADDRESS, DASHBOARD = "127.0.0.1:6379", "http://127.0.0.1:8265"
STORE_BYTES = 200_000_000
HEAD_ID = "f" * 51 + "0" * 5  # as Ray's stand-in for a cloud expects
PROVIDERS = {
    1: {"type": "fake_multinode"},
    2: {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
    },
}


class Cluster:
    """A head that offers no CPU, as KubeRay's usually do. Its home folder is `home`."""

    def __init__(self, home, stack):
        self.home, self.stack, self.added = home, stack, 0
        self.witness = faults.Witness(home / "witness")
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
        self.environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "WITNESS": str(self.witness.path),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
        }

    def start(self, *flags, environment=None, store_bytes=STORE_BYTES):
        command = ["unshare", "--pid", "--mount-proc", "--kill-child", "ray", "start", "--block", *flags]
        command.append(f"--object-store-memory={store_bytes}")
        node = self.stack.enter_context(faults.started(command, self.environment | (environment or {}), self.home))
        node.until(lambda: "Ray runtime started" in node.output)
        return node

    def add_node(self, cpus, gpus=0, memory=8 * 10**9, **options):
        self.added += 1
        flags = [f"--address={ADDRESS}", f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--memory={memory}"]
        flags += [f"--temp-dir={self.home}/n{self.added}", "--dashboard-agent-listen-port=0"]
        flags += [f"--min-worker-port={20 + self.added}000", f"--max-worker-port={20 + self.added}999"]
        return self.start(*flags, **options)

    def submit(self, *words):
        return faults.ehr_study("submit", "--address", DASHBOARD, "--", *words, environment=self.environment)

    def submit_watched(self, *flags):
        """The study of `tests.studies.witnessed`, as a user's script."""
        (self.home / "own/tests/studies").mkdir(parents=True, exist_ok=True)
        (self.home / "own/tests/__init__.py").touch()
        shutil.copy(servers.ROOT / "tests/studies/toy.py", self.home / "own/tests/studies")
        return self.submit(shutil.copy(servers.ROOT / "tests/studies/witnessed.py", self.home / "own/mine.py"), *flags)

    def workers(self):
        """The worker nodes that are alive."""
        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        with requests.Session() as session:
            session.trust_env = False
            nodes = session.get(f"{DASHBOARD}/api/v0/nodes", headers=token).json()["data"]["result"]["result"]
        return {node["node_id"] for node in nodes if node["state"] == "ALIVE" and not node["is_head_node"]}


@contextlib.contextmanager
def cluster(*, autoscaler=None, node=None, most=2, store_bytes=STORE_BYTES):
    """With `autoscaler` 1 or 2, that version of Ray's starts up to `most` nodes with the resources `node`."""
    with faults.no_route(), tempfile.TemporaryDirectory(dir="/tmp") as home, contextlib.ExitStack() as stack:
        started, flags, environment = Cluster(Path(home), stack), [], {}
        if autoscaler:
            (started.home / "autoscaler.yaml").write_text(json.dumps(_autoscaling(autoscaler, node, most)))
            flags = ["--autoscaling-config=autoscaler.yaml"]
            environment = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            environment |= {
                "RAY_enable_autoscaler_v2": str(autoscaler - 1),
                "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
            }
            environment |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID}
        started.start("--head", "--num-cpus=0", *flags, environment=environment, store_bytes=store_bytes)
        yield started


def _autoscaling(version, node, most):
    worker = {"resources": node | {"object_store_memory": STORE_BYTES}, "min_workers": 0, "max_workers": most}
    kinds = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}, "worker": worker}
    commands = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"
    return {
        "cluster_name": "test",
        "max_workers": most,
        "idle_timeout_minutes": 0.05,
        "upscaling_speed": 1.0,
        "provider": PROVIDERS[version]
        | dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
        "available_node_types": {name: kind | {"node_config": {}} for name, kind in kinds.items()},
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }
