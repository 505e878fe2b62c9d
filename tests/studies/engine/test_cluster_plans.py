"""What is decided before anything runs: placement, disk, uploads and refusals."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ehr_models.errors import InputError
from ehr_models.nn.devices import cuda_problem
from studies.commands import status, submit
from studies.engine.execution.placement import Machine, Nodes, on_cluster, on_machine
from studies.engine.options import RAY_JOB, RunOptions
from studies.engine.run import run_study
from studies.engine.storage import needs
from tests import servers
from tests.studies import faults, toy

GB = 10**9
HEAD = {"memory": 8 * GB}
SMALL, LARGE = {"CPU": 4, "memory": 8 * GB}, {"CPU": 32, "memory": 64 * GB}
WITH_GPUS = {"CPU": 16, "GPU": 2, "memory": 64 * GB}


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    ("options", "nodes", "trial_bytes", "expected"),
    [
        ({}, [HEAD, SMALL, LARGE], 0, "36 workers (more as nodes join), each with 1 CPU"),
        ({"cpus": 6}, [HEAD, SMALL, LARGE], 0, "6 workers, each with 1 CPU"),
        ({}, [SMALL, LARGE], 20 * GB, "3 workers (more as nodes join), each with 10 CPU and 20.4 GB"),
        ({}, [SMALL] * 8, 5 * GB, "8 workers (more as nodes join), each with 4 CPU and 5.4 GB"),
        ({}, [SMALL, WITH_GPUS], 0, "2 workers (more as nodes join), each with 1 CPU and 1 GPU"),
        ({"gpus": 0}, [SMALL, WITH_GPUS], 0, "20 workers (more as nodes join), each with 1 CPU"),
        ({"gpus": 1}, [WITH_GPUS], 0, "1 worker, each with 1 CPU and 1 GPU"),
        ({}, [HEAD], 5 * GB, "no node has room for a worker with 1 CPU, so"),
        ({"gpus": 4}, [HEAD, SMALL], 0, "no node has room for a worker with 1 CPU and 1 GPU, so"),
        ({}, [SMALL] * 8, 9 * GB, "no node has room for a worker with 1 CPU and 9.4 GB, so"),
    ],
)
def test_a_worker_fits_the_clusters_nodes(options, nodes, trial_bytes, expected):
    assert str(on_cluster(RunOptions(**options), nodes, trial_bytes)).partition(" trials wait")[0] == expected


@pytest.mark.parametrize(
    ("machine", "trial_bytes", "expected"),
    [
        (Machine(16, 0, 64 * GB), GB, "16 workers, each with 1 CPU"),
        (Machine(16, 0, 8 * GB), GB, "4 workers, each with 4 CPU"),
        (Machine(16, 4, 64 * GB), GB, "4 workers, each with 1 CPU and 1 GPU"),
    ],
)
def test_a_worker_fits_the_machine(machine, trial_bytes, expected):
    assert str(on_machine(RunOptions(), machine, trial_bytes)) == expected


@pytest.mark.parametrize(
    ("options", "former", "trial_bytes", "wanted", "settled_for"),
    [
        ({}, WITH_GPUS, 0, "1 CPU and 1 GPU", "1 CPU"),
        ({"gpus": 1}, WITH_GPUS, 0, "1 CPU and 1 GPU", "1 CPU and 1 GPU"),
        ({}, LARGE, 20 * GB, "10 CPU and 20.4 GB", "4 CPU and 8.0 GB"),
    ],
)
def test_a_study_makes_do_with_the_nodes_that_it_has_until_a_better_comes(
    options, former, trial_bytes, wanted, settled_for
):
    nodes, small = Nodes(RunOptions(**options), trial_bytes), {"small": SMALL}
    history = (small | {"former": former}, 0), (small, 10), (small, 69), (small, 71), (small | {"new": former}, 300)
    assert [nodes.placement(*moment).each for moment in history] == [wanted, wanted, wanted, settled_for, wanted]


def test_a_trial_larger_than_the_machine_is_refused():
    with pytest.raises(InputError, match=r"9.0 GB of memory, but 8.0 GB can be used"):
        on_machine(RunOptions(), Machine(16, 0, 8 * GB), 9 * GB)


def test_a_card_older_than_pytorchs_kernels_is_not_used(monkeypatch):
    cards = {
        "init": lambda: None,
        "device_count": lambda: 1,
        "get_arch_list": lambda: ["sm_75", "sm_90a", "compute_120"],
    }
    for name, answer in cards.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    for capability, problem in (
        ((7, 0), "This build of PyTorch has no kernels for a card of compute capability 7.0."),
        ((8, 6), ""),
    ):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card, capability=capability: capability)
        assert cuda_problem() == problem


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 10**6}, "--cpus asks for"),
        ({"address": "http://127.0.0.1:8265"}, "ehr-study submit"),
        ({"address": "127.0.0.1:no"}, "Cannot join the Ray cluster"),
        ({"tracking_uri": "https://ada:hunter2@127.0.0.1"}, "holds a password"),
        ({"storage": "postgresql://ada:hunter2/@@127.0.0.1/records"}, "holds a password"),
        ({"storage": "postgresql://127.0.0.1/records?user=ada&password=hunter2"}, "holds a password"),
        ({"storage": "sqlite:///records.db"}, "must look like postgresql"),
        ({"checkpoints": "s3://key:hunter2@bucket"}, "holds a password"),
        ({"checkpoints": "gs://bucket"}, "must be a folder"),
    ],
)
def test_an_impossible_request_is_refused_before_the_data_is_read(tmp_path, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        run_study(toy.Options(out=tmp_path, **options), lambda *arguments: pytest.fail("the data was read"))
    assert "hunter2" not in str(refusal.value)


def test_slurms_memory_limits_the_workers():
    os.environ.update(SLURM_CPUS_PER_TASK="1", SLURM_MEM_PER_CPU="1000")
    machine = Machine.here(RunOptions())
    assert (machine.cpus, machine.memory) == (1, 1000 << 20)


def test_needs_on_one_disk_add_up(tmp_path):
    most = int(0.6 * shutil.disk_usage(tmp_path).free)
    needs.require({tmp_path / "weights": most})
    with pytest.raises(InputError, match=r"needs about .* more on the disk"):
        needs.require({tmp_path / "weights": most, tmp_path / "checkpoints": most})


def test_in_a_ray_job_results_go_to_the_home_folder(tmp_path):
    os.environ.update({RAY_JOB: "{}", "HOME": str(tmp_path)})
    assert RunOptions().folder == RunOptions(out=Path("~/runs")).folder == tmp_path / "runs/study"
    assert RunOptions(out=Path("/data/runs")).out == Path("/data/runs")


def test_only_code_and_the_space_are_uploaded_and_flags_stay_text(tmp_path, monkeypatch):
    for name in ("helper.py", "models/__init__.py", "models/rows.csv", "labs.parquet", "runs/a/report.html", ".env"):
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).touch()
    monkeypatch.chdir(tmp_path / "mine")
    Path("my study.py").write_text("import os, sys; print(os.getcwd(), os.environ['KEY'], *sys.argv[1:], sep='|')")
    Path("wide.toml").touch()
    (tmp_path / "keys").write_text("KEY=secret")
    code, name = tmp_path / "code", "it's $(false); `false` *"
    entrypoint = submit.prepare(["my study.py", "--name", name, "--space=wide.toml"], code, "keys")

    uploaded = {str(path.relative_to(code)) for path in code.rglob("*") if path.is_file()}
    own = {path for path in uploaded if not path.startswith(("studies/", "ehr_models/", "mlflow_server/"))}
    assert own == {"my study.py", "helper.py", "models/__init__.py", "space.toml", "source.json"}
    packages = "studies", "ehr_models", "mlflow_server"
    ours = [path for package in packages for path in (servers.ROOT / package).rglob("*.*") if path.suffix != ".pyc"]
    assert {str(path.relative_to(servers.ROOT)) for path in ours if path.suffix != ".typed"} == uploaded - own

    environment = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    shown = subprocess.check_output(entrypoint, shell=True, cwd=code, env=environment, text=True)
    assert shown == f"{tmp_path}|secret|--name|{name}|--space|{code}/space.toml\n"


@pytest.mark.parametrize(
    ("address", "words", "message"),
    [
        ("http://127.0.0.1:8265", [], "Give one of"),
        ("127.0.0.1:6379", ["mplite-search"], "the cluster's dashboard"),
        ("http://127.0.0.1:8265", ["mplite"], "neither a script nor"),
        ("http://127.0.0.1:8265", ["mplite-search", "--space", "patients.csv"], "must be a .toml"),
        ("http://127.0.0.1:8265", ["mplite-search", "--tracking-uri=http://ada:hunter2@127.0.0.1"], "holds a password"),
    ],
)
def test_submit_refuses_before_it_connects(address, words, message):
    with pytest.raises(InputError, match=message):
        submit.submit(submit.Options(address=address), words)


def test_status_imports_nothing_heavy_and_names_what_is_there(tmp_path):
    shutil.copytree(servers.ROOT / "tests/fixtures/format-1", tmp_path / "first")
    command = [sys.executable, "-X", "importtime", "-m", "studies.cli", "status", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=servers.ROOT)
    assert "first: stopped" in result.stdout
    assert not {"numpy", "torch", "ray", "optuna", "mlflow"} & set(result.stderr.split())
    with pytest.raises(InputError, match="holds no study 'second'; it holds first"):
        status.show(status.Options(out=tmp_path, name="second"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_fetched_model_loads_with_no_network(tmp_path, model):
    cache = {"HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "studies.cli", "fetch", model]
    fetched = subprocess.run(command, env=os.environ | cache, capture_output=True, text=True, cwd=servers.ROOT)
    if "could not be loaded" in fetched.stderr:
        servers.unavailable("the Hugging Face hub cannot be reached")
    assert f"Kept in {tmp_path}" in fetched.stdout
    with faults.no_route(), faults.ehr_study("fetch", model, environment=cache | {"HF_HUB_OFFLINE": "1"}) as offline:
        offline.ends_with(0)
