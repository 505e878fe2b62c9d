"""Studies on this machine under real Ray Tune, as users start them."""

import json
import os
import pty
import shutil
import site
import stat
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from studies.engine.execution import cluster
from studies.engine.execution.ray_internals import container_limits
from tests import servers
from tests.studies import faults


@pytest.fixture
def witness(tmp_path):
    return faults.Witness(tmp_path / "witness")


@pytest.fixture
def short_folder():
    """One that every account may enter, and whose path is as long as RAY_TMPDIR may be."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="t" * (cluster.LONGEST_TMPDIR - len("/tmp/") - 8)) as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def script(tmp_path, *lines):
    """The watched study, after these lines."""
    text = "\n".join(
        [*lines, "from tests.studies import witnessed as study", "study.launch(study.Options, study.study)"]
    )
    (tmp_path / "mine.py").write_text(text)
    return sys.executable, tmp_path / "mine.py", "--out", tmp_path / "out"


def environment(witness):
    return {"WITNESS": str(witness.path), "PYTHONPATH": str(servers.ROOT)}


def test_each_job_is_a_tune_trial_on_a_reused_actor(tmp_path, witness, short_folder):
    witness.hold("final", 0)
    with faults.driver(tmp_path, witness, "--cpus", 1, environment={"RAY_TMPDIR": str(short_folder)}) as driver:
        driver.until(lambda: witness.seen("final"))
        commands = " ".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in driver.family() if faults.alive(pid))
        (scratch,) = short_folder.iterdir()
        assert stat.S_IMODE(scratch.stat().st_mode) == 0o700 and (scratch / "ray/session_latest/sockets").is_dir()
        witness.release()
        driver.ends_with(0)
    assert "raylet" in commands
    assert not any(unused in commands for unused in ("monitor.py", "dashboard/dashboard.py"))
    assert not list(short_folder.iterdir())

    seen = [one for one in witness.seen() if one["job"]]
    runs = [run for run in faults.Audit(tmp_path).record.runs if run.name != "coin"]
    assert {run.kind for run in runs} == {"pretraining", "trial", "finalist", "final"}
    pairs = {(one["tune_trial"], one["job"]) for one in seen}
    assert len(pairs) == len({tune_trial for tune_trial, _ in pairs}) == len(runs)
    assert len({one["pid"] for one in seen}) == 1


def test_ray_finds_no_more_than_the_machine_has():
    cpus, memory = container_limits()
    assert 1 <= cpus <= os.cpu_count() and 10**8 < memory <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_only_one_file_reaches_into_libraries():
    marks = r"unittest|ray\._[a-z]|optuna\._|\._staged|\._trial_id|\._study_id"
    found = ["grep", "-rlE", "--include=*.py", marks, "studies", "ehr_models", "mlflow_server"]
    assert subprocess.check_output(found, cwd=servers.ROOT, text=True).split() == [
        "studies/engine/execution/ray_internals.py"
    ]


@pytest.mark.slow
def test_a_trial_that_hangs_fails_and_status_shows_its_last_epoch(tmp_path, witness):
    (tmp_path / "space.toml").write_text('fault = ["hang", "none"]')
    flags = "--space", tmp_path / "space.toml", *faults.EXHAUSTIVE, "--final-seeds", 0, "--cpus", 1
    with faults.driver(tmp_path, witness, *flags, "--trial-timeout", 4) as driver:

        def status():
            with faults.ehr_study("status", "--out", tmp_path) as command:
                return command.ends_with(0)

        hung = driver.until(lambda: witness.seen("trial", 2))[0]
        driver.until(lambda: "trial 0: fault=hang: epoch 2 of 9, 0:00:0" in status())
        assert "fault=hang reported no epoch for 4 s" in driver.ends_with(0)
    assert not faults.alive(hung["pid"])
    trials = json.loads((tmp_path / "study/summary.json").read_text())["trials"]
    assert trials == {"complete": 1, "pruned": 0, "diverged": 0, "failed": 1}

    for timeout, tries in ((4, 1), (5, 2)):  # a longer limit is another chance
        with faults.driver(tmp_path, witness, *flags, "--trial-timeout", timeout) as driver:
            driver.ends_with(0)
        assert [run.settings["fault"] for run in faults.Audit(tmp_path).record.runs].count("hang") == tries


@pytest.mark.slow
def test_gpus_that_cuda_cannot_start_leave_every_core_to_the_trials(tmp_path, witness):
    command = script(
        tmp_path,
        "import torch",
        "torch.cuda.device_count = lambda: 1",
        "torch.cuda.init = lambda: exec(\"raise RuntimeError('The driver is too old. Update it.')\")",
    )
    with faults.started([*command, "--gpus", 1], environment(witness)) as refused:
        assert "--gpus asks for a GPU, but CUDA cannot start: The driver is too old." in refused.ends_with(2)
    with faults.started([*command, "--trials", 2, "--final-seeds", 0, "--cpus", 2], environment(witness)) as driver:
        shown = driver.ends_with(0)
    assert "because CUDA cannot start: The driver is too old." in shown and "2 workers, each with 1 CPU." in shown


@pytest.mark.slow
def test_packages_that_pip_installed_for_the_user_are_found(tmp_path, witness):
    base = tmp_path / "home/.local"
    packages = base / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    packages.parent.mkdir(parents=True)
    packages.symlink_to(site.getsitepackages()[0])
    python = Path(sys.executable).resolve()  # outside any virtual environment
    command = python, *script(tmp_path)[1:], "--trials", 1, "--final-seeds", 0, "--cpus", 1
    with faults.started(command, environment(witness) | {"HOME": str(base.parent)}) as driver:
        assert "Best setting" in driver.ends_with(0)


def test_a_ray_tmpdir_that_cannot_serve_is_refused_in_one_line(tmp_path, witness, short_folder):
    (longer := Path(f"{short_folder}/x")).mkdir()
    for folder, message in ((longer, "is too long"), (short_folder / "absent", "cannot keep its files")):
        with faults.driver(tmp_path, witness, environment={"RAY_TMPDIR": str(folder)}) as driver:
            (line,) = driver.ends_with(2).splitlines()
        assert message in line and "RAY_TMPDIR" in line


@pytest.mark.slow
def test_a_closed_terminal_stops_a_study_cleanly_and_head_does_not_stop_it(tmp_path, witness):
    command = [*map(str, script(tmp_path)), "--cpus", "1"]
    variables = servers.clean_environment() | environment(witness) | {"PYTHONUNBUFFERED": "1"}
    witness.hold("trial", 4)
    ours, theirs = pty.openpty()
    in_terminal = [shutil.which("setsid"), "--ctty", "env", "--default-signal=HUP", *command]
    with subprocess.Popen(in_terminal, env=variables, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        while not witness.seen("trial", 4):
            os.read(ours, 65536)
        os.close(ours)
        assert process.wait(faults.PATIENCE) == 130
    audit = faults.Audit(tmp_path / "out", witness)
    assert audit.folder.read_status()["state"] == "stopped"
    runs = faults.mlflow_runs(faults.mlflow_client(tmp_path / "out"), audit.folder)
    assert Counter(run.info.status for run in runs) == {"KILLED": 2, "FINISHED": 1}

    witness.release()
    piped = subprocess.run(
        ["bash", "-c", 'set -o pipefail; "$@" | head -1', "bash", *command], env=variables, capture_output=True
    )
    assert (piped.returncode, piped.stderr, len(piped.stdout.splitlines())) == (0, b"", 1)
    audit.check(6)
