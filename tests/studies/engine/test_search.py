import warnings
from dataclasses import replace

import optuna
import pytest

from ehr_models.errors import InputError, SlowPath
from studies.engine.errors import StudyFailed
from studies.engine.jobs import KINDS
from studies.engine.run import run_study
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record, leaders
from studies.engine.study import Baseline
from tests.studies import toy
from tests.studies.inline import inline


@pytest.fixture
def search(tmp_path):
    """Runs the toy study, and returns its summary and record."""

    def run(space=None, describe=toy.study, **flags):
        path = tmp_path / "space.toml"
        path.write_text(space or "")
        options = toy.Options(out=tmp_path, space=path if space else None, **{"final_seeds": 0} | flags)
        with inline():
            summary = run_study(options, describe)
        return summary, Record.in_file(Folder(options.folder).journal)

    return run


def of_kind(record, kind="trial"):
    return [run for run in record.runs if run.kind == kind]


def test_the_defaults_come_first_and_each_shared_stage_runs_once(search):
    _, record = search(trials=8)
    assert of_kind(record)[0].settings == toy.DEFAULTS
    assert sorted(run.settings["width"] for run in of_kind(record, "pretraining")) == [4, 8]
    _, other = search(trials=8, name="other")
    assert {run.curve[0]["time"] for run in of_kind(other, "pretraining")} == {
        run.curve[0]["time"] for run in of_kind(record, "pretraining")
    }


@pytest.mark.parametrize("sampler", ["grid", "random", "tpe"])
def test_a_finite_space_is_run_once_through(search, sampler):
    space = "lr = [0.001, 0.003, 0.01, 0.03, 0.1]\nwidth = [4, 8]"
    search(space, sampler=sampler, trials=3, epochs=2)
    _, record = search(space, sampler=sampler, trials=50, epochs=2)
    assert sorted((run.settings["lr"], run.settings["width"]) for run in of_kind(record)) == [
        (lr, width) for lr in (0.001, 0.003, 0.01, 0.03, 0.1) for width in (4, 8)
    ]


def test_a_grid_needs_lists(search):
    with pytest.raises(InputError, match="without ranges"):
        search(sampler="grid")


def test_pruning_saves_epochs_and_keeps_the_winner(search):
    space = "lr = [0.1, 0.0001, 0.0002, 0.0003, 0.0005, 0.001, 0.002, 0.003]"
    full, _ = search(space, sampler="grid", epochs=18, prune=False, name="full")
    pruned, record = search(space, sampler="grid", epochs=18, name="pruned")
    assert full["epochs_trained"] == 8 * 18
    assert pruned["epochs_trained"] < full["epochs_trained"] / 2
    assert pruned["best"]["params"] == full["best"]["params"]
    states = [trial.state for trial in record.study("search").trials]
    assert states.count(optuna.trial.TrialState.PRUNED) == pruned["trials"]["pruned"] > 0


def test_divergence_and_errors_end_one_trial_only(search):
    summary, record = search('fault = ["error", "nan", "none"]', sampler="grid", prune=False)
    assert summary["trials"] == {"complete": 1, "pruned": 0, "diverged": 1, "failed": 1}
    assert [len(run.curve) for run in of_kind(record)] == [0, 1, 9]


def test_a_study_whose_trials_all_fail_stops_early_and_can_be_mended(search, tmp_path):
    def broken(options, progress):
        return replace(toy.study(options, progress), build=lambda setup: 1 / 0)

    with pytest.raises(StudyFailed, match="ZeroDivisionError"):
        search(describe=broken, trials=20, prune=False)
    assert len(of_kind(Record.in_file(tmp_path / "study" / "optuna.journal"))) == 3
    summary, _ = search(trials=4, prune=False)
    assert summary["trials"] == {"complete": 4, "pruned": 0, "diverged": 0, "failed": 0}


def test_a_larger_budget_continues_and_only_the_best_weights_are_kept(search, tmp_path):
    _, before = search(trials=4, prune=False)
    _, after = search(trials=8, prune=False)
    assert [run.curve for run in of_kind(after)[:4]] == [run.curve for run in of_kind(before)]
    assert len({run.key for run in of_kind(after)}) == 8
    kept = {path.stem for path in (tmp_path / "study" / "weights").glob("trial-*")}
    assert kept == {run.id for run in leaders(of_kind(after))[:3]}


def test_the_seed_decides_the_search(search):
    first, again, other = (search(trials=3, seed=seed, name=name)[1] for name, seed in (("a", 0), ("b", 0), ("c", 1)))
    scores = [[(run.params, run.valid) for run in of_kind(record)] for record in (first, again, other)]
    assert scores[0] == scores[1] != scores[2]


def test_a_timeout_starts_no_more_trials(search):
    assert sum(search(trials=50, timeout=0)[0]["trials"].values()) == 1


def test_the_objective_can_be_chosen(search):
    summary, record = search(objective="loss", prune=False)
    assert summary["best"]["valid"]["loss"] == min(
        epoch["valid_loss"] for run in of_kind(record) for epoch in run.curve
    )
    with pytest.raises(InputError, match="choose from auroc"):
        search(objective="auc", name="other")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"epochs": 4}, "epochs was 9 and is now 4"),
        ({"split_seed": 1}, "data_fingerprint"),
        ({"space": "lr = 0.5"}, "space lr"),
    ],
)
def test_the_same_name_with_a_difference_is_refused(search, change, named):
    search(trials=1)
    with pytest.raises(InputError, match=named):
        search(trials=1, **change)


def test_only_final_seeds_are_handed_the_test_split(search, monkeypatch):
    from studies.engine.execution.loop import TrainerGroup

    handed, add = set(), TrainerGroup.add

    def watch(pack, assignment):
        handed.add((assignment.job.kind, assignment.job.test is not None))
        add(pack, assignment)

    monkeypatch.setattr(TrainerGroup, "add", watch)
    narrow = {"narrow": Baseline(changes={"width": 1}, tuned=True)}
    flags = {"final_seeds": 2, "prune": False, "trials": 3, "confirm": True}
    search(describe=lambda *arguments: replace(toy.study(*arguments), baselines=narrow), **flags)
    assert handed == {(kind, kind == "final") for kind in ("pretraining", *KINDS)}


def test_a_models_slow_path_is_mentioned_once(search, capsys):
    def build(setup):
        warnings.warn("The kernels do not compile.", SlowPath, stacklevel=1)
        return toy.Toy(setup)

    search(describe=lambda *given: replace(toy.study(*given), build=build), trials=3)
    assert capsys.readouterr().out.count("The kernels do not compile.") == 1
