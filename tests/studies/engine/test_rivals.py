"""A search's rivals: how they are tuned, ranked and counted, and what is claimed over them."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import optuna
import pytest

from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.ragged import Ragged
from ehr_models.training import Untrained
from studies.engine.evaluation.arms import Arm, ArmResult
from studies.engine.evaluation.budget import Budget
from studies.engine.report.verdict import comparisons
from studies.engine.run import run_study
from studies.engine.storage.folder import Folder
from studies.engine.storage.looks import looks_elsewhere
from studies.engine.storage.record import Record
from studies.engine.storage.split import save_split
from studies.engine.study import Baseline
from tests.studies import toy
from tests.studies.inline import inline
from tests.studies.made_up import trial


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("studies.engine.run.write_report", lambda *arguments: None)


def rule(on_valid, on_test):
    """A baseline that sees so many of the inputs."""

    class Rule(Untrained):
        def __init__(self, setup):
            pass

        def predict(self, split):
            seen = on_valid if split.patients[0] == 1000 else on_test
            risk = 1 / (1 + np.exp(-split.inputs[:, -seen:] @ np.arange(6)[-seen:]))
            return np.stack([1 - risk, risk], 1)

    return Baseline(Rule, epochs=1, seeded=False)


def run(out, change=lambda study: study, **flags):
    def describe(options, progress):
        return change(toy.study(options, progress))

    with inline():
        summary = run_study(toy.Options(out=out, name="s", **{"trials": 3, "finalists": 2} | flags), describe)
    return summary, Record.in_file(out / "s/optuna.journal").runs


def against(**baselines):
    return lambda study: replace(study, baselines=baselines)


def test_a_tuned_baseline_gets_an_equal_search_that_the_budget_counts(tmp_path):
    change = against(narrow=Baseline(changes={"width": 1}, tuned=True), inherits=Baseline(changes={"width": 2}))
    summary, runs = run(tmp_path, change, trials=4, prune=False)
    theirs = [run for run in runs if run.search.startswith("narrow")]
    assert len(theirs) == sum(summary["trials"].values()) == sum(run.kind == "trial" for run in runs) == 4
    assert {(run.settings["width"], *run.params) for run in theirs} == {(1, "lr")}
    assert Counter(run.settings["width"] == 1 for run in runs if run.kind == "finalist") == {True: 6, False: 6}
    finals = {name: next(run for run in runs if run.id == ids[0]) for name, ids in summary["final_runs"].items()}
    assert finals["narrow"].settings == summary["tuned_baselines"]["narrow"] in [run.settings for run in theirs]
    assert finals["inherits"].settings == finals["winner"].settings | {"width": 2}
    assert not [run for run in runs if run.test and run.kind != "final"]

    options = toy.Options(trials=4, finalists=2)
    budget = Budget.of(change(toy.study(options, None)), options)
    planned = sum(work.runs for work in budget.parts if work is not budget.stages)
    assert 0 <= planned - sum(run.kind != "pretraining" for run in runs) <= 3  # the defaults may be the winner
    assert len(run(tmp_path, change, trials=4, prune=False)[1]) == len(runs)


def test_the_verdict_leads_with_the_strongest_on_validation_not_on_test(tmp_path):
    summary, _ = run(tmp_path, against(lucky=rule(1, 6), steady=rule(6, 1), coin=Baseline(toy.Coin, seeded=False)))
    assert summary["baselines"]["lucky"]["auroc"]["mean"] > summary["baselines"]["steady"]["auroc"]["mean"]
    assert '"steady" (the strongest rival on validation)' in comparisons(summary)[0]
    assert sum(1 - claim["level"] for claim in summary["claims"].values()) == pytest.approx(0.05)
    assert summary["claims"]["lucky"]["low"] < summary["gains"]["lucky"]["auroc"]["low"]
    assert summary["gains"]["coin"]["auroc"]["low"] > 0
    assert "coin" not in summary["claims"] and not summary["learned"]["coin"]


def test_a_winner_that_did_not_learn_has_no_gain_however_it_does_on_test(tmp_path):
    class Knowing(Untrained):
        def __init__(self, setup):
            pass

        def predict(self, split):
            return np.eye(2)[split.targets.labels ^ (split.patients[0] != 1000)]

    def change(study):
        valid = study.data.valid
        valid = replace(valid, targets=ClassTargets(np.arange(200) % 2, valid.targets.classes))
        return replace(study, data=replace(study.data, valid=valid), baselines={"it": Baseline(Knowing, seeded=False)})

    summary, _ = run(tmp_path, change, trials=1, final_seeds=5)
    assert summary["claims"]["it"]["low"] > 0 and summary["claims"]["it"]["claim"] == "no clear gain"
    assert comparisons(summary)[0].startswith("The winner was not shown to learn")
    assert "Clear gain" not in " ".join(comparisons(summary))


@pytest.mark.parametrize("knows", [False, True])
def test_varied_guesses_of_codes_beat_a_constant_but_have_not_learned(tmp_path, knows):
    random = np.random.default_rng(0)
    answers, guesses = (random.random((300, 40)).argsort(1) for _ in range(2))
    split = SimpleNamespace(patients=np.arange(300), targets=CodeTargets(Ragged.from_rows(answers[:, :5])))
    arm = Arm(name="it", study=SimpleNamespace(data=SimpleNamespace(train=split, valid=split)), objective="")
    assert (
        split.targets.scores(guesses)["weighted_f1"]
        > 2 * split.targets.scores(split.targets.constant(split.targets))["weighted_f1"]
    )
    with mock.patch.object(ArmResult, "predictions", return_value=[answers if knows else guesses]):
        assert ArmResult(arm, [trial({}, 0.5)], Folder(tmp_path)).learned == knows


def test_a_perfect_score_on_few_events_has_learned(tmp_path):
    labels = (np.arange(100) < 4).astype(int)
    split = SimpleNamespace(patients=np.arange(100), targets=ClassTargets(labels, ("no", "yes")))
    arm = Arm(name="it", study=SimpleNamespace(data=SimpleNamespace(train=split, valid=split)), objective="")
    with mock.patch.object(ArmResult, "predictions", return_value=[np.eye(2)[labels]]):
        assert ArmResult(arm, [trial({}, 0.5)], Folder(tmp_path)).learned


def test_a_rivals_search_ends_when_the_users_grid_does(tmp_path):
    sampler = optuna.samplers.GridSampler({"lr": [0.01, 0.1], "width": [4, 8]}, seed=0)
    change = against(narrow=Baseline(changes={"width": 1}, tuned=True))
    summary, runs = run(tmp_path, change, trials=4, sampler=sampler)
    rates = [run.settings["lr"] for run in runs if run.search.startswith("narrow")]
    assert {0.01, 0.1} <= set(rates) and len(rates) <= 4
    assert summary["baselines"]["narrow"]


def test_a_rival_gets_a_sampler_that_has_seen_no_other_search(tmp_path):
    sampler = optuna.samplers.TPESampler(multivariate=True)  # refuses a second study
    summary, _ = run(tmp_path, against(narrow=Baseline(changes={"width": 1}, tuned=True)), sampler=sampler)
    assert summary["baselines"]["narrow"]


def test_a_baseline_that_fails_is_reported_and_tried_again(tmp_path):
    broken = [True]

    def flaky(setup):
        if broken:
            raise InputError("patient 1007 is odd")
        return toy.Coin(setup)

    change = against(flaky=Baseline(flaky, seeded=False), faulty=Baseline(changes={"fault": "error"}, tuned=True))
    summary, before = run(tmp_path, change)
    assert summary["failed"] == ["flaky", "faulty"] and summary["test"]["auroc"]["mean"] > 0.8
    assert 'No comparison with the baseline "flaky", which failed.' in comparisons(summary)
    assert "1007 is odd" not in json.dumps(summary)
    assert "1007 is odd" in Folder(tmp_path / "s").error(summary["final_runs"]["flaky"][0]).read_text()

    broken.clear()
    summary, after = run(tmp_path, change)
    assert summary["failed"] == ["faulty"] and summary["baselines"]["flaky"]
    assert {run.name.partition(",")[0] for run in after[len(before) :]} == {"flaky", "faulty"}


def test_looks_are_counted_by_shared_patients_whatever_the_state_of_other_studies(tmp_path):
    data = toy.study(toy.Options(), None).data

    def other(name, test, summary=None):
        folder = Folder(tmp_path / name)
        save_split(folder, replace(data, test=test))
        folder.manifest.write_text("{}")
        facts = {"data": data.source, "synthetic": True, "data_fingerprint": name, "times_test_was_scored": 2}
        folder.summary.write_text(summary or json.dumps(facts))
        return folder

    other("fewer columns", data.test)
    other("another split", replace(data.test, patients=data.test.patients + 150))
    other("other patients", data.valid)
    other("cut short", data.test, '{"data": ')
    other("not ours", data.test, "[1]")
    (other("damaged split", data.test).private / "split.csv").write_bytes(b"\xff\xfe\x00")
    assert looks_elsewhere(Folder(tmp_path / "ours"), data) == 4
