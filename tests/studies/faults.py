"""For putting real studies through faults: a network with no way out, drivers, and an audit of the guarantees."""

import contextlib
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock
from urllib.parse import quote

from optuna.trial import TrialState

from ehr_models.storage import digest
from studies.engine.execution.stopping import has_plateaued
from studies.engine.run import run_study
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from tests import servers
from tests.studies import toy
from tests.studies.inline import inline

CLONE_NEWNET = 0x40000000
PATIENCE = 300  # seconds; only a broken test waits this long
GRID = "lr = [0.003, 0.02, 0.1]\nwidth = [4, 8]\n"
# Every point runs to its end, so the results do not depend on the order in which trials finish.
EXHAUSTIVE = ("--sampler", "grid", "--no-prune", "--checkpoint-seconds", "0")


def ip(*commands):
    subprocess.run([servers.program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def no_route():
    """Move this thread, and whatever it starts, into a network namespace that has only loopback."""
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else servers.unavailable("needs Linux")
    with Path("/proc/thread-self/ns/net").open() as before:
        if libc.unshare(CLONE_NEWNET):
            servers.unavailable("making a network namespace needs root")
        try:
            ip("link set lo up")
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0


def wait_for(condition, what="the condition", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return found


class Witness:
    """The test's side of `tests.studies.witnessed`."""

    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        (path / "epochs").touch()

    def seen(self, phase=None, epoch=None, since=0):
        lines = [json.loads(line) for line in (self.path / "epochs").read_text().split("\n")[:-1]]
        return [
            one
            for one in lines
            if phase in (None, one["phase"]) and epoch in (None, one["epoch"]) and one["time"] >= since
        ]

    def hold(self, phase, epoch):
        (self.path / f"hold {phase} {epoch}").touch()

    def release(self):
        for hold in self.path.glob("hold *"):
            hold.unlink()


class Driver:
    """A command in a process group of its own, as a shell starts it."""

    def __init__(self, process, log):
        self.process, self.log, self.began = process, log, time.time()

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        def met():
            ended, found = self.process.poll() is not None, condition()
            assert found or not ended, f"it ended with {self.process.returncode}:\n{self.output}"
            return found

        return wait_for(met)

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, f"it ended with {self.process.returncode}:\n{self.output}"
        assert "Traceback" not in self.output
        return self.output

    def family(self):
        found = [self.process.pid]
        for parent in found:
            found += servers.children(parent)
        return found


def alive(pid):
    with contextlib.suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


@contextlib.contextmanager
def started(command, environment, cwd=servers.ROOT):
    clean = {name: value for name, value in servers.clean_environment().items() if not re.match("RAY_[A-Z]", name)}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            # It ends if the test is killed, and hears SIGINT even if the test, run in the background, ignores that.
            ["setpriv", "--pdeathsig=KILL", "env", "--default-signal=INT", *map(str, command)],
            env=clean | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"} | environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield Driver(process, Path(log.name))
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def driver(out, witness, *flags, environment=None, within=()):
    command = [*within, sys.executable, "-m", "tests.studies.witnessed", "--out", out, *flags]
    return started(command, {"WITNESS": str(witness.path)} | (environment or {}))


def ehr_study(*words, environment=None, cwd=servers.ROOT):
    return started([sys.executable, "-m", "studies.cli", *words], environment or {}, cwd)


def job_of(run):
    return digest(run.seed, dict(run.settings))


def results(record):
    """Each finished run's scores, by its key."""
    return {
        run.key: (run.state, run.valid, run.test, [epoch.get("train_loss") for epoch in run.curve])
        for run in record.runs
        if run.state != "running"
    }


def undisturbed(out, **options):
    """The results of the exhaustive study when nothing goes wrong."""
    out.mkdir()
    (out / "grid.toml").write_text(GRID)
    with inline(), mock.patch.dict(os.environ), mock.patch("studies.engine.run.write_report"):
        run_study(toy.Options(out=out, space=out / "grid.toml", sampler="grid", prune=False, **options), toy.study)
    return results(Record.in_file(out / "study/optuna.journal"))


def mlflow_client(uri):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow import MlflowClient

    return MlflowClient(uri if isinstance(uri, str) else f"sqlite:///{quote(str(uri))}/mlflow.db")


def mlflow_runs(client, folder):
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.study_id = '{folder.read_manifest()['id']}'", max_results=5000)


class Audit:
    """Call `note` after each fault, and `check` when the study has finished."""

    def __init__(self, out, *witnesses, name="study"):
        self.folder, self.witnesses = Folder(out / name), witnesses
        self.finished = {}  # each run as it was first seen to be finished, and when

    @property
    def record(self):
        return Record.in_file(self.folder.journal)

    def note(self):
        for run in self.record.runs if self.folder.journal.exists() else []:
            if run.state != "running":
                self.finished.setdefault(run.id, (run, time.time()))

    def check(self, trials, uri=None, record=None):
        record = record or self.record
        runs = {run.id: run for run in record.runs}
        assert {run.state for run in runs.values()} <= {"complete", "pruned"}
        assert sorted(Counter(run.key for run in runs.values() if run.kind == "trial").values()) == [1] * trials
        for study in record.storage.get_all_studies():
            assert not record.storage.get_all_trials(study._study_id, states=[TrialState.RUNNING])
        for before, noted in self.finished.values():
            assert vars(runs[before.id]) == vars(before), f"{before.id} was lost or changed"
            again = [one for witness in self.witnesses for one in witness.seen(since=noted)]
            if before.kind != "pretraining":  # which is repeated, as a new run, if its cache entry is damaged
                assert job_of(before) not in {one["job"] for one in again}, f"{before.id} was trained again"
        assert not list(self.folder.checkpoints.glob("*"))
        self.check_mlflow(runs, mlflow_client(uri or self.folder.path.parent))

    def check_mlflow(self, runs, client):
        remote = mlflow_runs(client, self.folder)
        assert sorted(one.data.tags["record_id"] for one in remote) == sorted(["study", *runs])
        assert {one.info.status for one in remote} == {"FINISHED"}
        for one in remote:
            if run := runs.get(one.data.tags["record_id"]):
                steps = sorted(metric.step for metric in client.get_metric_history(one.info.run_id, "seconds"))
                assert steps == list(range(1, len(run.curve) + 1)), f"{run.id} has the steps {steps}"
                levelled = run.kind in ("trial", "finalist") and has_plateaued(run.curve, run.best_epoch)
                assert run.state == "pruned" or len(steps) == run.epochs or levelled
                assert one.data.tags["trial_state" if run.kind == "trial" else "state"] == run.state
