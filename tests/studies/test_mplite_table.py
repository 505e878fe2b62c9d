import csv
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ehr_models.data import next_visit
from ehr_models.data.synthetic import write_mimic
from ehr_models.errors import InputError
from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.model import MPLite
from studies.engine.storage.record import Record, Run
from studies.mplite.table.published import _table
from studies.mplite_table import Options, run_table
from tests.studies.inline import inline

SMALL = {"backbone": ("gru",), "seeds": 2, "epochs": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return (write_mimic(tmp_path_factory.mktemp("table") / "data", patients=300, labs_per_visit=20),)


def table(out, **flags):
    with inline():
        return run_table(Options(out=out, name="table", **SMALL | flags))


def runs(out, kind="final"):
    return [run for run in Record.in_file(out / "table/optuna.journal").runs if run.kind == kind]


def exported(out, name):
    with (out / "table/exports" / name).open() as file:
        return list(csv.reader(file))


def only(entries, **wanted):
    (entry,) = (entry for entry in entries if entry.items() >= wanted.items())
    return entry


@pytest.mark.slow
def test_a_larger_table_reuses_a_smaller_and_reports_the_heads_apart(tmp_path, data):
    table(tmp_path, data=data, task=("diagnosis",), seeds=1)
    first = {run.key: run.ended for run in runs(tmp_path)}
    summary = table(tmp_path, data=data, head=("plain", "history"), controls=True)
    finished = runs(tmp_path)
    assert len(finished) == 2 * (2 * 4 * 2 + 2)  # tasks * (heads * arms * seeds + baselines)
    assert {run.key: run.ended for run in finished}.items() > first.items()
    assert len(runs(tmp_path, "pretraining")) == 1

    def scores(head, arm):
        wanted = {"head": head, "lab_input": arm}.items()
        return [run.test["auroc"] for run in finished if run.settings.items() >= wanted and "auroc" in run.test]

    for head in ("plain", "history"):
        header, *rows = exported(tmp_path, f"table_data1_sound_{head}.csv")
        assert header[0] == f"synthetic MIMIC-III, sound protocol, {head} head"
        assert header[1:] == ["w-F1", "R@10", "R@20", "HF AUROC", "HF F1"]
        labels = ["gru", "gru +MPLite", "gru raw labs", "gru random encoder", "history baseline", "frequency baseline"]
        assert [row[0] for row in rows] == labels
        ours = 100 * np.array(scores(head, "pretrained"))
        assert rows[1][4] == f"{ours.mean():.2f} ({ours.std(ddof=1):.2f})"
        gain = only(summary["gains"], task="heart_failure", head=head, over="raw labs")["test"]["auroc"]
        assert gain["mean"] == pytest.approx(ours.mean() / 100 - np.mean(scores(head, "raw")))
        assert gain["low"] < gain["mean"] < gain["high"]
        assert (tmp_path / f"table/exports/gains_data1_sound_{head}.pdf").read_bytes().startswith(b"%PDF")
        for name in ("table.md", f"table_data1_sound_{head}.tex"):
            assert all(text in (tmp_path / "table/exports" / name).read_text() for text in (header[0], rows[1][4]))
    assert only(summary["gains"], task="diagnosis", over="plain head")["head"] == "history"

    with pytest.raises(InputError, match="pretrain_epochs was 1 and is now 2"):
        table(tmp_path, data=data, pretrain_epochs=2)


@pytest.mark.slow
def test_arms_are_tuned_on_validation_with_equal_budgets(tmp_path, data, monkeypatch):
    flags = {"data": data, "task": ("heart_failure",), "seeds": 1}
    summary = table(tmp_path, tune=3, **flags)
    for arm in ("none", "pretrained"):
        trials = [run for run in runs(tmp_path, "trial") if run.settings["lab_input"] == arm]
        assert len(trials) == 3
        assert not any(run.test for run in trials)
        assert only(summary["cells"], arm=arm)["settings"] == max(trials, key=lambda run: run.sort_key).settings

    # The later trials are made to look best, yet a smaller budget must not reach them.
    monkeypatch.setattr(Run, "sort_key", property(lambda run: (run.number, 0)))
    assert 0.01 not in {cell["settings"].get("lr") for cell in table(tmp_path, tune=3, **flags)["cells"]}
    smaller = table(tmp_path, tune=1, controls=True, **flags)
    assert {cell["settings"]["lr"] for cell in smaller["cells"] if cell["arm"]} == {0.01}
    assert any("2 tuning budgets" in note for note in smaller["notes"])


@pytest.mark.slow
def test_published_figures_stand_beside_a_full_database(tmp_path, data, monkeypatch):
    def as_if_full(*arguments, load=next_visit.load_next_visit, **flags):
        small = load(*arguments, **flags)
        return replace(small, source="MIMIC-III", synthetic=False, counts={**small.counts, "patients": 46_520})

    monkeypatch.setattr(next_visit, "load_next_visit", as_if_full)
    table(tmp_path, data=data, task=("heart_failure",), head=("plain", "history"), seeds=1, protocol="paper")
    header, *rows = exported(tmp_path, "table_data1_paper_plain.csv")
    assert header[1:] == ["HF AUROC", "HF AUROC published", "HF F1", "HF F1 published"]
    assert [row[2] for row in rows] == ["80.54 (0.60)", "82.01 (0.55)", "", ""]
    assert "published" not in str(exported(tmp_path, "table_data1_paper_history.csv"))


@pytest.mark.slow
def test_both_real_demos_get_tables_without_published_figures(real_data, tmp_path):
    demos = "mimic-iii-clinical-database-demo-1.4", "mimic-iv-clinical-database-demo-2.2"
    summary = table(tmp_path, data=tuple(real_data / demo for demo in demos), head=("history",), seeds=1)
    assert list(summary["cohorts"]) == ["MIMIC-III", "MIMIC-IV"]
    assert all(cell["test"] and not cell["published"] for cell in summary["cells"])
    assert sum("smoke test" in note for note in summary["notes"]) == 2
    assert str(real_data) not in (tmp_path / "table/summary.json").read_text()


@pytest.mark.slow
def test_a_cell_that_diverges_is_shown_as_such(tmp_path, data, monkeypatch):
    def train_epoch(model, epoch, train=MPLite.train_epoch):
        return train(model, epoch) if model.setup.settings["lab_input"] == "none" else {"loss": np.nan}

    monkeypatch.setattr(MPLite, "train_epoch", train_epoch)
    summary = table(tmp_path, data=data, task=("heart_failure",))
    assert exported(tmp_path, "table_data1_sound_plain.csv")[2] == ["gru +MPLite", "diverged", "diverged"]
    assert any("2 of 2 seeds diverged" in note for note in summary["notes"])


@pytest.mark.slow
def test_the_command_runs_on_ray_and_reaches_mlflow(tmp_path, data):
    script = Path(__file__).parents[2] / "studies/mplite_table.py"
    flags = (
        "--backbone",
        "gru",
        "--task",
        "heart_failure",
        "--seeds",
        "1",
        "--tune",
        "2",
        "--epochs",
        "1",
        "--cpus",
        "1",
    )
    done = subprocess.run(
        [sys.executable, script, "--data", *data, "--out", tmp_path, *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "gru +MPLite" in done.stdout
    assert len(json.loads((tmp_path / "mplite-table/summary.json").read_text())["cells"]) == 4
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        kinds = dict(database.execute("SELECT value, count(*) FROM tags WHERE key = 'kind' GROUP BY value"))
    assert kinds == {"study": 1, "pretraining": 1, "trial": 4, "final": 4}
    assert any((tmp_path / "artifacts").rglob("table.md"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"backbone": ("lstm",)}, "one of gru, dipole"),
        ({"seeds": 0}, "--seeds is 0"),
        ({"tune": 0}, "--tune is 0"),
        ({"task": ()}, "need a value"),
        ({"data": (Path("a"), Path("b")), "split_file": Path("split.csv")}, "one data set"),
    ],
)
def test_mistakes_are_named_before_any_work(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, **flags)
    assert not any(tmp_path.iterdir())


def test_the_published_table_is_whole():
    for database in ("MIMIC-III", "MIMIC-IV"):
        assert list(_table()[database]) == list(BACKBONES)
        figures = np.array([[arms["none"], arms["pretrained"]] for arms in _table()[database].values()])
        assert figures.shape == (10, 2, 5, 2)
        assert (figures[:, 1, :, 0] > figures[:, 0, :, 0]).all()  # the paper's claim; it catches a swapped row
