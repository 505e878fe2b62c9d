import json
from dataclasses import replace
from unittest import mock

import numpy as np
import optuna
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import studies
from benchmarks.fold_intervals import coverage
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import silent
from studies import ipdm_search, mplite_search
from studies.commands import compare, predict, rerun
from studies.engine import run as engine
from studies.engine.evaluation import folds
from studies.engine.evaluation.claims import joint_gains
from studies.engine.evaluation.intervals import estimates
from studies.engine.plan import show_plan
from studies.engine.storage.answers import load_answers, predictions_of
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from tests.ehr_models.data.test_designs import rows
from tests.ehr_models.ipdm.miniature import SMALL, save_model
from tests.studies import toy
from tests.studies.inline import inline
from tests.studies.serving.winners import write_table, write_visits

BUDGET = {"folds": 2, "trials": 2, "epochs": 1, "finalists": 1, "final_seeds": 1, "confirm": False}


def search(options, describe):
    """With no report or model and few baselines, which take most of the time."""

    def unsaved(*arguments):
        study = describe(*arguments)
        baselines = {name: one for name, one in study.baselines.items() if name in ("logistic_regression", "majority")}
        return replace(study, export=None, baselines=baselines)

    with inline(), mock.patch.object(engine, "write_report"):
        return engine.run_study(options, unsaved)


def runs_of(options):
    with Record.reading(Folder(options.folder)) as record:
        return record.runs


def fitted_and_chosen(options, describe):
    """All that the last fold did, and its test scores."""
    summary, folder = search(options, describe), Folder(options.folder)
    runs = [run for run in runs_of(options) if run.fold == 2]
    finals = [run.id for run in runs if run.kind == "final"]
    assert len(runs) > len(finals) > 0
    return summary["folds"][1]["test"], {
        "patients": load_answers(folder, 2)[0].tolist(),
        "runs": [(run.name, run.settings, run.seed, run.valid, run.curve[-1].get("train_loss")) for run in runs],
        "winner": summary["folds"][1]["best"]["params"],
        "predictions": [one.tolist() for one in predictions_of(folder, finals)],
    }


def test_a_folds_test_labels_change_nothing_in_mplite(tmp_path):
    data = write_visits(tmp_path / "visits", patients=60)
    options = mplite_search.Options(out=tmp_path / "a", data=data, task="heart_failure", **BUDGET)
    score, before = fitted_and_chosen(options, mplite_search.study)

    visits, diagnoses = (pd.read_csv(data / f"{name}.csv", dtype=str) for name in ("visits", "diagnoses"))
    last = visits[visits.patient.isin(before["patients"])].groupby("patient").visit.last()
    answers = diagnoses.visit.isin(last)
    diagnoses.loc[answers, "code"] = np.where(diagnoses.visit[answers].isin(last[::3]), "4281", "2859")  # new codes
    diagnoses.to_csv(data / "diagnoses.csv", index=False)
    changed, after = fitted_and_chosen(replace(options, out=tmp_path / "b"), mplite_search.study)
    assert changed["auroc"]["mean"] != score["auroc"]["mean"]
    assert any("Lab encoder" in name for name, *_ in before["runs"])
    np.testing.assert_equal(after, before)


def test_a_folds_test_labels_change_nothing_in_ipdm(tmp_path):
    data, plm = write_table(tmp_path / "data" / "table.csv", patients=50), save_model(tmp_path / "plm", **SMALL)
    flags = {"data": data, "label": "outcome", "subject": "mrn", "positive": "live", "plm": plm, "keep": ("ferritin",)}
    options = ipdm_search.Options(out=tmp_path / "a", **flags, **BUDGET)
    score, before = fitted_and_chosen(options, ipdm_search.study)
    table = pd.read_csv(data)
    tested = table.mrn.isin(before["patients"])
    table.loc[tested, "outcome"] = table.outcome[tested].map({"live": "=die", "=die": "live"})
    table.to_csv(data, index=False)
    changed, after = fitted_and_chosen(replace(options, out=tmp_path / "b"), ipdm_search.study)
    assert changed["auroc"]["mean"] == pytest.approx(1 - score["auroc"]["mean"])
    np.testing.assert_equal(after, before)


class Remembering(optuna.samplers.RandomSampler):
    def __init__(self):
        super().__init__(seed=0)
        self.searches = set()

    def before_trial(self, study, trial):
        self.searches.add(study.study_name)
        assert len(self.searches) == 1


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """A study that was interrupted in its second fold, and resumed."""
    out, frame = tmp_path_factory.mktemp("folds"), rows(300)
    frame.assign(a=frame.a + (frame.outcome == "die")).to_csv(out / "table.csv", index=False)
    recipe = studies.model_study(LogisticRegression(), data=out / "table.csv", label="outcome", subject="patient_id")
    recipe = recipe.with_flags(out=out, space={"C": [1e-3, 0.1, 1.0]}, sampler=Remembering(), **BUDGET).with_flags(
        final_seeds=2
    )
    options, describe, choose = recipe.options, recipe.describing(), folds.choose

    def interrupted(session, search, **keywords):
        if search.name == "fold 2":
            raise KeyboardInterrupt
        return choose(session, search, **keywords)

    with mock.patch.object(folds, "choose", interrupted), pytest.raises(KeyboardInterrupt):
        search(options, describe)
    with inline():
        return options, describe, engine.run_study(options, describe)


def test_scores_are_the_mean_of_each_folds_own(done):
    options, _, summary = done
    folder, scores = Folder(options.folder), []
    for number, fold in enumerate(summary["folds"], 1):
        for risks in predictions_of(folder, fold["final_runs"]["winner"]):
            scores.append(roc_auc_score(load_answers(folder, number)[1].labels, risks[:, 1]))
    assert [fold["test_patients"] for fold in summary["folds"]] == [75, 75]
    assert summary["test"]["auroc"]["mean"] == pytest.approx(np.mean(scores))
    assert summary["baselines"]["majority"]["auroc"]["mean"] == 0.5  # the folds' different rates would not pool to it
    assert summary["gains"]["majority"]["auroc"]["low"] > 0
    assert summary["times_test_was_scored"] == 1
    assert all(words in folder.report.read_text() for words in ("fold 2", "over 2 held-out folds", "Decision curve"))


def test_resuming_trains_nothing_twice_and_other_folds_are_refused(done, capsys):
    options, describe, _ = done
    runs = runs_of(options)
    assert len({run.key for run in runs}) == len(runs)
    assert [run.fold for run in runs if run.kind == "trial"] == [0, 0, 1, 1, 2, 2]
    assert len(studies.load(options.folder).trials) == 2
    assert not any(Folder(options.folder).weights(run.id).exists() for run in runs if run.fold)
    with pytest.raises(InputError, match="folds was 2 and is now 3"):
        search(replace(options, folds=3), describe)
    show_plan(options, describe)
    shown = capsys.readouterr().out
    assert "In each of 2 folds" in shown
    assert len(runs) <= int(shown.partition("Budget: at most ")[2].split()[0]) < 2 * len(runs)


def test_folds_too_small_to_hide_a_patient_are_refused(done):
    options, describe, _ = done
    with pytest.raises(InputError, match="under 11 test patients"):
        engine.read_study(replace(options, folds=20), describe, silent)


def test_with_folds_the_rivals_share_the_risk_evenly():
    rival = estimates(ClassTargets(np.arange(40) % 2, ("no", "yes")), np.arange(40), [np.full((40, 2), 0.5)])["auroc"]
    assert [gain["level"] for gain in joint_gains(rival, [rival] * 2, even=True)] == [0.975] * 2


def test_the_saved_model_has_seen_everyone(done, tmp_path, capsys):
    options, _, summary = done
    origin = json.loads((options.folder / "model/origin.json").read_text())
    (saved,) = (run for run in runs_of(options) if run.id == origin["record_id"])
    assert (saved.fold, saved.kind, saved.settings) == (0, "final", summary["best"]["params"])
    pd.read_csv(options.data).drop(columns="patient_id").to_csv(tmp_path / "unnamed.csv", index=False)
    for data in (options.data, tmp_path / "unnamed.csv"):
        assert not predict.predict(predict.Options(model=str(options.folder), data=data, out=tmp_path / "out.csv"))
        assert "No patient with an answer is new" in capsys.readouterr().out


def test_compare_pairs_the_folds(done):
    options, _, summary = done
    table = compare.compare(compare.Options(options.name, options.name, options.out, "csv"))
    assert f"{summary['test']['auroc']['mean']:.3f}"[:4] in table.splitlines()[1]


def test_a_folds_run_is_rerun_on_that_fold(done):
    options, describe, _ = done
    run = next(run for run in runs_of(options) if run.fold == 2)
    with mock.patch("studies.engine.storage.invocation.load_invocation") as load:
        load.return_value = mock.Mock(options=options, describe=describe, started_in=options.out)
        assert rerun.rerun(rerun.Options(run_id=run.id, out=options.out)) == run.valid


def test_a_fold_that_lacks_a_class_is_left_out_of_the_scores_that_need_it():
    def fold(labels):
        risks = np.linspace(0.1, 0.9, len(labels))
        targets = ClassTargets(np.array(labels), ("no", "yes"))
        return estimates(targets, np.arange(len(labels)), [np.stack([1 - risks, risks], 1)])

    pooled = folds.pool([fold([0, 0, 1, 1]), fold([1, 1, 0, 0] * 3), fold([0] * 4)])
    assert pooled["auroc"].scores_S == pytest.approx((4 * 1 + 12 / 3) / 16)
    assert pooled["accuracy"].patients == 20


def test_intervals_hold_where_there_is_nothing_to_learn():
    held, width = coverage(effect=0, patients=120, folds=3, repeats=100)
    assert held >= 0.93
    assert width < 0.4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"folds": 3, "split_by": "time"}, "--folds and --split-by time"),
        ({"folds": 3, "split_file": "split.csv"}, "--folds and --split-file"),
        ({"split_by": "time", "split_file": "split.csv"}, "--split-by time and --split-file"),
        ({"split_by": "time", "protocol": "paper"}, "--split-by time and --protocol paper"),
        ({"folds": 3, "final_seeds": 0}, "--final-seeds 0"),
        ({"folds": 1}, "at least 2"),
        ({"fold": 1}, "Did you mean folds"),
        ({"date": "seen"}, "without --split-by time"),
    ],
)
def test_flags_that_clash_are_named(flags, message):
    with pytest.raises(InputError, match=message):
        studies.ipdm_study(**flags).options.check()


@pytest.mark.parametrize("flags", [{"folds": 2}, {"split_by": "time"}])
def test_a_script_that_ignores_the_design_is_refused(flags):
    with pytest.raises(InputError, match="already split"):
        engine.read_study(toy.Options(**flags), toy.study, silent)
