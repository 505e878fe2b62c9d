"""Faults on one machine, with real processes. After each, `Audit` checks what a study guarantees."""

import contextlib
import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.soak import soak
from tests import servers
from tests.studies import faults

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_route():
    with faults.no_route():
        yield


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return faults.undisturbed(tmp_path_factory.mktemp("undisturbed") / "out")


@pytest.fixture
def witness(tmp_path):
    return faults.Witness(tmp_path / "witness")


@pytest.fixture
def grid(tmp_path):
    (tmp_path / "grid.toml").write_text(faults.GRID)
    return "--space", tmp_path / "grid.toml", *faults.EXHAUSTIVE


def held(driver, witness, phase, epoch):
    """Wait until a worker stands at the hold."""
    return driver.until(lambda: witness.seen(phase, epoch, since=driver.began))[0]


def statuses(audit):
    runs = faults.mlflow_runs(faults.mlflow_client(audit.folder.path.parent), audit.folder)
    return {run.data.tags["record_id"]: run.info.status for run in runs}


def status_of(out):
    with faults.ehr_study("status", "--out", out, "--name", "study") as command:
        return command.ends_with(0)


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.exhaustive
def test_kill_9_at_random_moments():
    phases = "caching", "pretraining", "trial", "final"
    assert soak(kills=4, seed=1, phases=phases).total() == 4


def test_signals_a_second_driver_a_second_study_and_damaged_files(tmp_path, witness, grid, expected):
    out, other = tmp_path / "out", faults.Witness(tmp_path / "other")
    audit = faults.Audit(out, witness)

    witness.hold("trial", 4)
    with (
        faults.driver(out, witness, *grid, "--cpus", 1) as first,
        faults.driver(out, other, "--name", "other", "--cpus", 1, "--final-seeds", 0) as neighbour,
    ):
        held(first, witness, "trial", 4)
        with faults.driver(out, witness, *grid) as second:
            assert "already running" in second.ends_with(2)
        assert "study: running on" in status_of(out)
        os.killpg(first.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert "The same command resumes" in first.ends_with(130)
        neighbour.ends_with(0)
    faults.Audit(out, other, name="other").check(6)
    assert statuses(audit)["study"] == statuses(audit)["trial-0"] == "KILLED"
    assert "RUNNING" not in statuses(audit).values()
    assert "study: stopped" in status_of(out)
    audit.note()

    for path in (*audit.folder.checkpoints.iterdir(), *(out / "cache").iterdir()):
        damage(path)
    witness.release()
    witness.hold("final", 4)
    slurm = {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "4096"}
    with faults.driver(out, witness, *grid, environment=slurm) as resumed:
        interrupted = held(resumed, witness, "final", 4)
        for pid in reversed(resumed.family()):  # as Slurm ends a job
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        assert "1 worker, each with 1 CPU" in resumed.ends_with(130)
    assert witness.seen("caching", since=resumed.began)
    assert [one["epoch"] for one in witness.seen("pretraining", since=resumed.began)][:3] == [0, 1, 2]
    assert witness.seen("trial", since=resumed.began)[0]["epoch"] == 0
    assert "RUNNING" not in statuses(audit).values()
    audit.note()

    witness.release()
    with faults.driver(out, witness, *grid, "--cpus", 1) as last:
        last.ends_with(0)
    again = [one["epoch"] for one in witness.seen(since=last.began) if one["job"] == interrupted["job"]]
    assert again == [4, 5, 6, 7, 8]
    audit.check(6)
    assert faults.results(audit.record) == expected
    assert "Failed to fetch" not in audit.folder.log.read_text()


def test_a_killed_worker_and_an_mlflow_server_that_comes_and_goes(tmp_path, witness, grid, expected):
    out, store = tmp_path / "out", tmp_path / "store"
    audit, (port,) = faults.Audit(out, witness), servers.free_ports(1)
    store.mkdir()
    faults.mlflow_client(store).search_experiments()
    client = faults.mlflow_client(store)  # reads behind the server's back

    def finished_in_mlflow():
        runs = faults.mlflow_runs(client, audit.folder)
        return Counter(run.data.tags["kind"] for run in runs if run.info.status == "FINISHED")

    witness.hold("trial", 4)
    witness.hold("final", 4)
    flags = *grid, "--cpus", 1, "--tracking-uri", f"http://127.0.0.1:{port}"
    with faults.driver(out, witness, *flags) as driver:
        victim = held(driver, witness, "trial", 4)
        os.kill(victim["pid"], signal.SIGKILL)
        (witness.path / "hold trial 4").unlink()
        held(driver, witness, "final", 4)  # so training has not waited for the server, which is down
        driver.until(lambda: "Training goes on, but MLflow cannot be written" in driver.output)
        epochs = [one["epoch"] for one in witness.seen("trial") if one["job"] == victim["job"]]
        assert epochs == [0, 1, 2, 3, 4, 4, 5, 6, 7, 8]

        with servers.local(store, port) as server:
            driver.until(lambda: finished_in_mlflow()["finalist"] == 9)
            server.process.send_signal(signal.SIGSTOP)  # it now accepts connections, and never answers
            witness.release()
            assert "does not answer" in driver.ends_with(0)
            assert "MLflow is behind" in status_of(out)
            audit.note()

            server.process.send_signal(signal.SIGCONT)
            with faults.driver(out, witness, *flags) as again:
                assert "Starting Ray" not in again.ends_with(0)
            audit.check(6, server.url)
    assert faults.results(audit.record) == expected
    assert "MLflow is behind" not in status_of(out)


def test_a_model_that_workers_cannot_import_ends_the_study_with_the_reason(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dataclasses, sys, types\n"
        "from tests.studies import toy\n"
        "only_here = sys.modules['only_here'] = types.ModuleType('only_here')\n"
        "only_here.Model = type('Model', (toy.Toy,), {'__module__': 'only_here'})\n"
        "toy.launch(toy.Options, lambda *given: dataclasses.replace(toy.study(*given), build=only_here.Model))\n"
    )
    command = sys.executable, tmp_path / "mine.py", "--out", tmp_path / "out", "--trials", 1, "--cpus", 1
    with faults.started(command, {"PYTHONPATH": str(servers.ROOT)}) as driver:
        assert driver.process.wait(faults.PATIENCE) == 1
        assert "No module named 'only_here'" in driver.output


def test_a_full_disk(tmp_path, witness, grid, expected):
    out = tmp_path / "out"
    out.mkdir()
    mount = f"mount -t tmpfs -o size=16m small '{out}' && echo mounted && exec sleep infinity"
    with faults.started(["unshare", "--mount", "sh", "-c", mount], {}) as holder:
        holder.until(lambda: "mounted" in holder.output)
        small = Path(f"/proc/{holder.process.pid}/root{out}")
        within = "nsenter", f"--target={holder.process.pid}", "--mount", f"--wd={servers.ROOT}"
        with faults.driver(out, witness, *grid, "--name", "large", "--weight-bytes", 10**7, within=within) as large:
            assert "MB more on the disk" in large.ends_with(2)
        witness.hold("finalist", 4)
        with faults.driver(out, witness, *grid, "--cpus", 1, within=within) as driver:
            held(driver, witness, "finalist", 4)
            with (small / "ballast").open("ab", buffering=0) as ballast:
                witness.release()
                witness.hold("final", 4)

                def ended_by_filling():
                    with contextlib.suppress(OSError):
                        ballast.write(bytes(16 << 20))  # again and again, since the study frees space too
                    return driver.process.poll() is not None

                faults.wait_for(ended_by_filling)
            assert "The disk is full" in driver.ends_with(1)
        (small / "ballast").unlink()
        shutil.copytree(small, out, dirs_exist_ok=True)  # the same path, now with room

    audit = faults.Audit(out, witness)
    audit.note()
    assert len(audit.finished) >= 6
    witness.release()
    with faults.driver(out, witness, *grid, "--cpus", 1) as driver:
        driver.ends_with(0)
    audit.check(6)
    assert faults.results(audit.record) == expected
