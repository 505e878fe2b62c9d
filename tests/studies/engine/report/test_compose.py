"""The report of a real study."""

import csv
import html
import json
import re
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ehr_models.errors import InputError
from ehr_models.training import Untrained
from studies.commands import compare
from studies.engine.evaluation.finalists import Finalist
from studies.engine.report import compose
from studies.engine.report.trials import trials_frame
from studies.engine.run import run_study
from studies.engine.storage.folder import Folder
from studies.engine.study import Baseline
from tests.studies import toy
from tests.studies.inline import inline
from tests.studies.made_up import trial


class Oracle(Untrained):
    def __init__(self, setup):
        pass

    def predict(self, split):
        return np.eye(2)[split.targets.labels]


def describe(options, progress):
    study = toy.study(options, progress)
    test = replace(study.data.test, patients=np.array([f"MRN-{n}" for n in range(200)]))
    test = replace(test, groups={"sex": np.tile(["female", "male"], 100)})
    baselines = {**study.baselines, "oracle": Baseline(Oracle, epochs=1, seeded=False)}
    return replace(study, data=replace(study.data, test=test), baselines=baselines)


def run(out, name, study=describe, **flags):
    with inline():
        return run_study(toy.Options(out=out, name=name, **flags), study)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    run(out, "first", trials=8)
    return out


def test_the_report_opens_with_the_verdict_and_needs_no_network(out):
    folder = Folder(out / "first")
    page, summary = html.unescape(folder.report.read_text()), json.loads(folder.summary.read_text())
    verdict = page[: page.index("<h2>")]
    assert f"scores AUROC {summary['test']['auroc']['mean']:.3f} on test" in verdict
    assert 'Nothing is claimed over the baseline "coin", which was not shown to learn' in verdict
    assert 'Prefer the baseline "oracle"' in verdict
    assert "test was scored once" in verdict
    assert "SYNTHETIC" in verdict
    assert "SYNTHETIC" in folder.verdict.read_text()
    assert page.count("<h2>") == 17
    assert page.count("<svg") == len(list(folder.exports.glob("*.pdf"))) == 9
    assert not re.search(r'(src|href)="[^#]|<script|@import', page)


def test_nothing_published_names_a_patient(out):
    folder = Folder(out / "first")
    assert b"MRN-7" in (folder.private / "split.csv").read_bytes()
    assert not [path for path in (*folder.published(), folder.verdict) if b"MRN-" in path.read_bytes()]


def test_trials_come_as_a_frame_and_as_csv(out):
    frame = trials_frame(out / "first")
    assert len(frame) == 8
    assert frame.valid_auroc[0] == frame.valid_auroc[frame.state == "complete"].max()
    with (out / "first/exports/trials.csv").open() as file:
        assert [float(row["lr"]) for row in csv.DictReader(file)] == frame.lr.tolist()
    with pytest.raises(InputError, match="holds no study"):
        trials_frame(out)


def test_two_studies_are_compared_pairwise_and_the_second_look_is_counted(out, tmp_path, capsys):
    (tmp_path / "slow.toml").write_text("lr = 1e-5")
    second = run(out, "second", space=tmp_path / "slow.toml")
    assert (
        "other studies under the same --out scored some or all of its patients 1 time"
        in Folder(out / "second").verdict.read_text()
    )
    capsys.readouterr()
    compare.main(["first", str(out / "second"), "--out", str(out), "--format", "csv"])
    auroc = next(csv.DictReader(capsys.readouterr().out.splitlines()))
    first = json.loads(Folder(out / "first").summary.read_text())
    assert float(auroc["first low"]) == pytest.approx(first["test"]["auroc"]["low"])
    assert float(auroc["difference"]) == pytest.approx(first["test"]["auroc"]["mean"] - second["test"]["auroc"]["mean"])
    assert "No clear gain over first: +0.0 points" in compare.compare(compare.Options("first", "first", out))


@pytest.mark.slow
def test_studies_that_cannot_be_paired_are_refused(out, monkeypatch):
    untested = run(out, "untested", trials=1, final_seeds=0)
    assert untested["times_test_was_scored"] == 0
    assert "There is no test score" in Folder(out / "untested").report.read_text()
    monkeypatch.setattr("studies.engine.run.write_report", lambda *arguments: None)
    run(out, "other patients", toy.study, trials=1, split_seed=1)
    run(out, "other answers", trials=1, split_seed=1)
    for name, cause in [
        ("untested", "no test scores"),
        ("other patients", "--split-file"),
        ("other answers", "different answers"),
        ("absent", "holds no study"),
    ]:
        with pytest.raises(InputError, match=cause):
            compare.compare(compare.Options("first", name, out))


@pytest.mark.slow
def test_more_seeds_reuse_finished_work_and_are_no_new_look_at_test(tmp_path, monkeypatch):
    monkeypatch.setattr("studies.engine.run.write_report", lambda *arguments: None)
    one, three = (run(tmp_path, "study", trials=2, final_seeds=seeds) for seeds in (1, 3))
    assert np.isnan(one["gains"]["coin"]["auroc"]["low"])
    assert three["gains"]["coin"]["auroc"]["low"] > 0
    assert three["final_runs"]["winner"][:1] == one["final_runs"]["winner"]
    assert three["times_test_was_scored"] == 1


def test_the_winner_is_chosen_by_its_reruns_not_by_its_luck():
    def finalist(searched, *reruns):
        return Finalist(trial({}, searched), [trial({}, one, "complete" if one else "diverged") for one in reruns])

    assert finalist(0.8, 0.8, 0.8).sort_key > finalist(0.99, 0.9, 0.6).sort_key > finalist(0.99, 0.9, 0).sort_key
    assert finalist(0.8, 0.9, 0).sort_key > finalist(0.99, 0.8, 0).sort_key


def test_live_reports_wait_their_turn_and_leave_the_lock_free(tmp_path, monkeypatch):
    options, now, writes, write = toy.Options(), [0.0], [], compose.write_report
    runs = [trial({"lr": 0.1, "width": 4}, 0.7, "pruned")]
    session = SimpleNamespace(lock=threading.Lock(), record=SimpleNamespace(runs=runs), folder=Folder(tmp_path))

    def slow_write(*arguments):
        write(*arguments)
        writes.append((now[0], session.lock.locked()))
        now[0] += 2

    monkeypatch.setattr(compose, "time", SimpleNamespace(monotonic=lambda: now[0], strftime=str))
    monkeypatch.setattr(compose, "write_report", slow_write)
    refresh = compose.LiveReport(session, SimpleNamespace(study=toy.study(options, None), objective="auroc"))
    while now[0] < 300:
        if now[0] == 40:
            runs.append(trial({"lr": 0.2, "width": 8}, 0.8))
        refresh()
        now[0] += 1
    assert writes == [(30, False), (130, False)]
    assert "The leader is lr=0.2, width=8" in session.folder.report.read_text()
