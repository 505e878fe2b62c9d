"""A real Ray cluster. Each node has its own network, process and mount namespaces, and there is no route outside."""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from studies.engine.storage.record import Record
from tests import servers
from tests.studies import faults

pytestmark = pytest.mark.slow
SERVICES, HEAD = "10.77.0.1", "10.77.0.2"
DASHBOARD = f"http://{HEAD}:8265"


class Cluster:
    """Each node sees its own folder as `root`, and none of the others'. Workers cannot see this checkout's code."""

    def __init__(self, root):
        self.root, self.nodes = root, 0
        self.token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment = self.token | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.root),
            "RAY_TMPDIR": str(self.root),
            "WITNESS": str(self.root / "witness"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        }
        faults.ip("link add name lan type bridge", f"addr add {SERVICES}/24 dev lan", "link set lan up")

    @contextlib.contextmanager
    def node(self, name, *flags):
        self.nodes += 1
        home, address, ip = self.root / name, f"10.77.0.{self.nodes + 1}", servers.program("ip")
        faults.Witness(home / "witness")
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
        start = ["ray", "start", "--block", f"--node-ip-address={address}", "--object-store-memory=100000000", *flags]
        hidden = (shlex.quote(str(servers.ROOT / package)) for package in ("studies", "ehr_models", "tests"))
        script = [
            "echo unplugged",
            f"until {ip} link set cable up; do sleep 0.05; done",
            f"{ip} link set lo up && {ip} addr add {address}/24 dev cable",
            *(f"mount -t tmpfs hidden {package}" for package in hidden if name != "head"),
            f"mount --bind {home} {self.root} && cd {self.root}",
            f"exec {shlex.join(start)}",
        ]
        namespaces = "unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"
        with faults.started([*namespaces, "sh", "-ec", "\n".join(script)], self.environment) as node:
            node.until(lambda: "unplugged" in node.output)
            faults.ip(
                f"link add name port{self.nodes} type veth peer name cable netns {node.process.pid}",
                f"link set port{self.nodes} master lan up",
            )
            family = node.family()
            try:
                yield node
            finally:
                node.process.kill()
                faults.wait_for(lambda: not any(map(faults.alive, family)))

    def worker(self, name):
        return self.node(name, f"--address={HEAD}:6379", "--num-cpus=2", "--num-gpus=1")

    def submit(self, *words, environment=None):
        environment = self.token | {"HOME": str(self.root / "laptop")} | (environment or {})
        return faults.ehr_study(
            "submit", "--address", DASHBOARD, *words, environment=environment, cwd=self.root / "laptop"
        )


def running(node):
    node.until(lambda: "Ray runtime started" in node.output)


def write_laptop(folder):
    """A user's own study with a module of theirs, a space, and data that must stay."""
    (folder / "tests/studies").mkdir(parents=True)
    (folder / "tests/__init__.py").touch()
    shutil.copy(servers.ROOT / "tests/studies/toy.py", folder / "tests/studies")
    shutil.copy(servers.ROOT / "tests/studies/witnessed.py", folder / "mine.py")
    (folder / "grid.toml").write_text(faults.GRID)
    (folder / "patients.csv").write_text("patient\n1\n")


def files_of(client, run_id, within=None):
    for entry in client.list_artifacts(run_id, within):
        yield from files_of(client, run_id, entry.path) if entry.is_dir else [entry.path]


def test_a_job_on_three_nodes_outlives_a_stop_and_a_lost_node(tmp_path):
    expected = faults.undisturbed(tmp_path / "undisturbed", finalists=1)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(faults.no_route())
        root = Path(enter(tempfile.TemporaryDirectory(dir="/tmp")))  # short, for Ray's sockets
        cluster = Cluster(root)
        head = enter(cluster.node("head", "--head", "--num-cpus=0", f"--dashboard-host={HEAD}"))
        database, bucket = enter(servers.postgres(SERVICES)), enter(servers.s3(SERVICES))
        running(head)
        first = enter(cluster.worker("first"))
        server = enter(servers.team(database, bucket, SERVICES))
        running(first)

        write_laptop(root / "laptop")
        (root / "head/data.txt").write_text("1")
        passwords = server.environment | database.environment | bucket.environment
        (root / "head/passwords").write_text("".join(f"{key}={shlex.quote(one)}\n" for key, one in passwords.items()))
        records = database.create("records")
        study = [
            *("--env-file", "passwords", "--", "mine.py", "--data", "data.txt", "--space", "grid.toml"),
            *(*faults.EXHAUSTIVE, "--finalists", 1, "--trials-per-gpu", 4, "--storage", records.url),
            *("--checkpoints", f"{bucket.url}/checkpoints"),
        ]
        on_first, on_late = faults.Witness(root / "first/witness"), faults.Witness(root / "late/witness")
        audit = faults.Audit(root / "head/runs", on_first, on_late)

        def checkpoints():
            return [name for name in bucket.objects() if re.fullmatch(r"checkpoints/.*/trial-\d+\.zip", name)]

        with cluster.submit(*study, environment={"RAY_AUTH_TOKEN": "wrong"}) as refused:
            assert "refused the token" in refused.ends_with(2)

        on_first.hold("trial", 2)
        with cluster.submit("--detach", *study) as detached:
            job = re.search(r"Submitted (\w+)", detached.ends_with(0))[1]
        with cluster.submit("--follow", job) as follower:
            follower.until(lambda: on_first.seen("trial", 2) and checkpoints())
            with cluster.submit("--stop", job) as stopper:
                assert "has stopped" in stopper.ends_with(0)
            assert "1 worker (more as nodes join), each with 1 CPU and 1 GPU" in follower.ends_with(1)
        enter(mock.patch.dict(os.environ, passwords))
        client = faults.mlflow_client(server.url)
        assert {run.info.status for run in faults.mlflow_runs(client, audit.folder)} == {"FINISHED", "KILLED"}

        def packed():
            """The first node's trials, none of which can finish there."""
            return {one["job"] for one in on_first.seen("trial", since=submitted.began)}

        on_first.release()
        on_first.hold("trial", 5)
        on_late.hold("final", 0)
        with cluster.submit(*study) as submitted:
            lost = submitted.until(lambda: len(packed()) > 2 and on_first.seen("trial", 5))
            late = enter(cluster.worker("late"))
            submitted.until(lambda: on_late.seen("trial"))
            first.process.kill()
            submitted.until(lambda: on_late.seen("final"))
            for private in ("data.txt", "runs", "head"):
                assert not Path(f"/proc/{servers.children(late.process.pid)[0]}/root{root}", private).exists()
            on_late.release()
            output = submitted.ends_with(0)
        with cluster.submit("--", "status") as status:
            assert "study: finished" in status.ends_with(0)
        assert "in place of a GPU, because CUDA cannot start" in output

        # The lost node's trials went on from their checkpoints, to the scores of an undisturbed study.
        for one in lost:
            assert [seen["epoch"] for seen in on_late.seen("trial") if seen["job"] == one["job"]] == [5, 6, 7, 8]
        with Record.of(audit.folder, audit.folder.read_manifest()) as record:
            assert faults.results(record) == expected
            audit.check(6, server.url, record)
        assert not checkpoints()

        # The worker of a declared GPU trained several trials at once, but no more than was asked.
        assert {one["gpu"] for one in (*on_first.seen(), *on_late.seen())} == {"0"}
        assert len(packed()) in (3, 4)

        remote = {run.data.tags["record_id"]: run for run in faults.mlflow_runs(client, audit.folder)}
        published = {str(path.relative_to(audit.folder.path)) for path in audit.folder.published()}
        assert {"summary.json", "study.json"} <= published == set(files_of(client, remote["study"].info.run_id))
        winner = json.loads(audit.folder.summary.read_text())["best"]["run"]
        kept = list(audit.folder.kept_weights.iterdir())
        assert audit.folder.weights(winner) in kept
        for path in kept:
            copy = client.download_artifacts(remote[path.stem].info.run_id, f"weights/{path.name}", str(tmp_path))
            assert Path(copy).read_bytes() == path.read_bytes()

        assert list(root.glob("first/ray/**/mine.py")) and not list(root.glob("*/ray/**/patients.csv"))
        hidden = server.admin_password, database.password, bucket.secret_key
        search = ["grep", "-rlF", *(f"--regexp={secret}" for secret in hidden), root]
        assert subprocess.run(search, capture_output=True, text=True).stdout.split() == [str(root / "head/passwords")]
        assert not any(secret in output + str([run.data for run in remote.values()]) for secret in hidden)

        # The head's own copy of the code reaches the workers too: from Ray's own command, and from --address.
        write_laptop(root / "head/own")
        brief = root / "own/mine.py", "--trials", 1, "--final-seeds", 0, "--cpus", 1, "--gpus", 0
        on_head = "nsenter", f"--target={servers.children(head.process.pid)[0]}", "--net", "--mount", "--pid", "--wd"
        plain = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", DASHBOARD, "--", "python", *brief]
        direct = [*on_head, sys.executable, *brief, "--name", "direct", "--address", f"{HEAD}:6379"]
        with (
            faults.started([*plain, "--name", "plain"], cluster.environment) as plain,
            faults.started(direct, cluster.environment) as direct,
        ):
            plain.ends_with(0)
            direct.ends_with(0)
        for name in ("plain", "direct"):
            assert json.loads((root / "head/runs" / name / "summary.json").read_text())["trials"]["complete"] == 1
