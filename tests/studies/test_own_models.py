"""The scripts in docs/own-models.md, run as a user would run them."""

import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ehr_models.data.synthetic import write_mimic
from studies.engine.storage.record import Record

PAGE = (Path(__file__).parents[2] / "docs/own-models.md").read_text()
SCRIPTS = {name: script for script, name in re.findall(r'```python\n("""(\w+\.py):.*?)```', PAGE, re.DOTALL)}


def run_twice(folder, name, *flags):
    """The summary of a study that a second run resumed, and so did not train again."""
    (folder / name).write_text(SCRIPTS[name])
    budget = "--trials", "2", "--epochs", "4", "--finalists", "1", "--final-seeds", "1", "--cpus", "1"
    outputs, curves = [], []
    for _ in range(2):
        done = subprocess.run(
            [sys.executable, name, "--name", "own", *budget, *flags], cwd=folder, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        outputs.append(done.stdout)
        curves.append({run.id: run.curve for run in Record.in_file(folder / "runs/own/optuna.journal").runs})
    assert ["Ray Tune" in output for output in outputs] == [True, False]
    assert curves[0] == curves[1]
    with closing(sqlite3.connect(folder / "runs/mlflow.db")) as mlflow:
        assert mlflow.execute("SELECT status FROM runs").fetchall() == [("FINISHED",)] * (len(curves[0]) + 1)
    summary = json.loads((folder / "runs/own/summary.json").read_text())
    assert summary["model"] in (folder / "runs/own/report.html").read_text()
    assert summary["trials"]["complete"] + summary["trials"]["pruned"] == 2
    return summary


@pytest.mark.slow
def test_a_backbone_of_ones_own(tmp_path):
    write_mimic(tmp_path / "mimic", patients=1000, labs_per_visit=10)
    summary = run_twice(tmp_path, "fading.py", "--data", "mimic", "--pretrain-epochs", "2")
    assert summary["best"]["params"]["backbone"] == "fading"
    assert "half_life" in summary["best"]["searched"]
    assert summary["test"]["weighted_f1"]["mean"] > summary["baselines"]["frequency"]["weighted_f1"]["mean"]


@pytest.mark.slow
def test_an_unrelated_model(tmp_path):
    labels = np.arange(400) // 2 % 2
    signals = np.random.default_rng(0).normal(size=(400, 2, 40))
    signals[:, 0] += 2 * labels[:, None] * np.sin(np.arange(40))
    np.savez(tmp_path / "recordings.npz", signals=signals, labels=labels, patients=np.arange(400) // 2)
    summary = run_twice(tmp_path, "recordings.py")
    assert summary["best"]["searched"].keys() == {"lr", "filters"}
    assert summary["test"]["auroc"]["mean"] > 0.9
