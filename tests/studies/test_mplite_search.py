import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from ehr_models.data.synthetic import DEMO, write_mimic
from studies import mplite_search
from studies.engine.run import run_study
from studies.engine.storage.record import Record
from tests.studies.inline import inline

ROOT = Path(__file__).parents[2]


def search(out, **flags):
    with inline():
        return run_study(mplite_search.Options(out=out, **flags), mplite_search.study)


def command(*arguments, before=()):
    return subprocess.run(
        [*before, sys.executable, ROOT / "studies/mplite_search.py", *map(str, arguments)],
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["diagnosis", "heart_failure"])
@pytest.mark.parametrize(
    ("folder", "counts"),
    [
        ("mimic-iii-clinical-database-demo-1.4", {"admissions": 129, "returning_patients": 14, "lab_rows": 76_074}),
        ("mimic-iv-clinical-database-demo-2.2", {"admissions": 275, "returning_patients": 34, "lab_rows": 107_727}),
    ],
)
def test_the_real_demos_run(real_data, tmp_path, folder, counts, task):
    summary = search(tmp_path, data=real_data / folder, task=task, trials=3, epochs=3, final_seeds=2, pretrain_epochs=2)
    assert summary["cohort"].items() >= ({"patients": 100} | counts).items()
    assert summary["trials"]["complete"] + summary["trials"]["pruned"] == 3
    assert {"without_mplite", "history", "frequency"} <= summary["baselines"].keys()
    assert any("smoke test" in note for note in summary["notes"])
    assert not summary["synthetic"]


@pytest.mark.slow
def test_labs_help_on_the_demo_unless_shuffled(tmp_path):
    gains = {}
    for shuffled in (False, True):
        data = write_mimic(tmp_path / f"data-{shuffled}", **DEMO, shuffle_labs=shuffled)
        budget = {"trials": 1, "epochs": 8, "pretrain_epochs": 15, "final_seeds": 3, "confirm": False}
        summary = search(tmp_path, name=str(shuffled), data=data, **budget)
        gains[shuffled] = summary["gains"]["without_mplite"]["weighted_f1"]
        assert summary["synthetic"]
    assert gains[False]["low"] > 0.02
    assert gains[True]["mean"] < 0.005


@pytest.mark.slow
def test_test_patients_labels_and_labs_change_no_trial(tmp_path):
    data = write_mimic(tmp_path / "data", patients=500, labs_per_visit=20)
    flags = {"data": data, "trials": 3, "epochs": 3, "pretrain_epochs": 2, "final_seeds": 1, "finalists": 1}
    before = search(tmp_path / "before", name="study", **flags)

    split = pd.read_csv(tmp_path / "before/study/private/split.csv", dtype=str)
    for table, changes in (
        ("DIAGNOSES_ICD", {"ICD9_CODE": "E9999"}),
        ("LABEVENTS", {"FLAG": "abnormal", "ITEMID": "7"}),
    ):
        rows = pd.read_csv(data / f"{table}.csv", dtype=str)
        rows.loc[rows.SUBJECT_ID.isin(split.patient[split.split == "test"]), list(changes)] = list(changes.values())
        rows.to_csv(data / f"{table}.csv", index=False)
    after = search(tmp_path / "after", name="study", **flags)

    def curves(out):
        runs = Record.in_file(tmp_path / out / "study/optuna.journal").runs
        return [
            [(epoch["train_loss"], epoch.get("valid_weighted_f1")) for epoch in run.curve]
            for run in runs
            if run.kind != "final"
        ]

    assert curves("before") == curves("after")
    assert before["test"]["weighted_f1"]["mean"] > after["test"]["weighted_f1"]["mean"]


@pytest.mark.slow
def test_the_command_fills_mlflow_and_stays_on_loopback(tmp_path):
    from mlflow import MlflowClient

    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg", "-o", trace]
    # MLflow's telemetry turns itself off under CI and pytest, which would hide it.
    unhidden = ["env", "-u", "CI", "-u", "PYTEST_CURRENT_TEST", "-u", "MLFLOW_DISABLE_TELEMETRY"]
    done = command(
        "--out", tmp_path, "--name", "s", "--trials", 3, "--epochs", 3, "--final-seeds", 1, before=[*unhidden, *strace]
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "SYNTHETIC" in done.stdout
    assert "ehr-study ui" in done.stdout

    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses or "::ffff:127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs([one.experiment_id for one in client.search_experiments()])
    by_id = {run.data.tags["record_id"]: run for run in runs}
    record, summary = (
        Record.in_file(tmp_path / "s/optuna.journal"),
        json.loads((tmp_path / "s/summary.json").read_text()),
    )
    assert len(runs) == len(by_id) == len(record.runs) + 1
    assert {run.info.status for run in runs} == {"FINISHED"}
    best = by_id[summary["best"]["run"]]
    assert (
        best.data.tags.items() >= {"trial_state": "complete", "mlflow.parentRunId": by_id["study"].info.run_id}.items()
    )
    assert best.data.tags.keys() >= {"data_fingerprint", "version.torch", "mlflow.source.git.commit"}
    assert best.data.params.keys() >= {"hidden_size", "dropout", "lr_decay", "seed"}
    assert best.data.metrics["best_valid_weighted_f1"] == summary["best"]["valid"]["weighted_f1"]
    assert [point.step for point in client.get_metric_history(best.info.run_id, "valid_loss")] == [1, 2, 3]
    encoder = by_id[next(run.id for run in record.runs if run.kind == "pretraining")]
    for run in (best, encoder):
        assert {one.path for one in client.list_artifacts(run.info.run_id)} == {"settings.json", "weights"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data", "no-such-folder"], "no-such-folder"),
        (["--space", "none.toml"], "none.toml"),
        (["--trials", "0"], "at least 1"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, flags, cause):
    done = command("--out", tmp_path, *flags)
    assert done.returncode == 2
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert "Ray" not in done.stdout


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("way", ["--no-fast-gpu", "--fast-gpu"])
def test_trials_share_a_gpu_under_ray_and_agree_with_the_cpu(tmp_path, way):
    (tmp_path / "space.toml").write_text("dropout = 0.0\nlr = [3e-4, 5e-4, 1e-3, 2e-3]\nbackbone_size = [32, 64]")
    scores = {}
    for gpus in (0, 1):
        flags = [
            "--space",
            tmp_path / "space.toml",
            "--sampler",
            "grid",
            "--no-prune",
            "--epochs",
            4,
            "--final-seeds",
            1,
        ]
        done = command("--out", tmp_path / str(gpus), "--name", "s", "--gpus", gpus, "--cpus", 2, way, *flags)
        assert done.returncode == 0, done.stderr
        assert ("1 GPU" in done.stdout) == bool(gpus)
        runs = Record.in_file(tmp_path / str(gpus) / "s/optuna.journal").runs
        scores[gpus] = {run.key: run.valid["loss"] for run in runs if run.kind == "trial"}
    assert scores[1] == pytest.approx(scores[0], rel=2e-3)
