import json
import os
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ehr_models.data.adni_synthetic import write_adni
from ehr_models.data.icu_synthetic import write_icu
from ehr_models.errors import InputError
from ehr_models.trained.folder import load_trained
from studies import ipdm_search, mplite_search
from studies.commands.predict import Options, main, predict
from tests.studies.serving.winners import patient_name, raw_rows, search

pytestmark = pytest.mark.slow


def scored(model, data, tmp_path, **flags):
    metrics = predict(Options(model=str(model), data=data, out=tmp_path / "out.csv", **flags))
    return pd.read_csv(tmp_path / "out.csv", dtype={"code": str}), metrics


def only(patients, source, target):
    target.mkdir()
    for path in source.glob("*.csv"):
        table = pd.read_csv(path, dtype=str)
        table[table.iloc[:, 0].isin(patients)].to_csv(target / path.name, index=False)
    return target


@pytest.mark.parametrize("study", ["mplite", "ipdm"])
def test_the_test_patients_get_the_studys_test_scores(request, tmp_path, study):
    done = request.getfixturevalue(study)
    data = only(done.stored_predictions()[0], done.data if study == "mplite" else done.data.parent, tmp_path / "new")
    _, metrics = scored(done.folder.path, data if study == "mplite" else data / "cohort.csv", tmp_path)
    expected = {name: score["mean"] for name, score in done.summary["test"].items()}
    if study == "ipdm":  # its decisions are taken at the threshold
        at_threshold = pd.read_csv(done.folder.exports / "threshold.csv").rename(columns=str.lower).iloc[0]
        expected |= at_threshold[["sensitivity", "specificity", "ppv", "npv", "f1", "accuracy"]].to_dict()
    assert {name: metrics[name]["mean"] for name in expected} == pytest.approx(expected)
    assert (tmp_path / "out.csv").stat().st_mode & 0o077 == 0
    among_all = scored(done.folder.model, done.data, tmp_path)[1]
    assert [score["mean"] for score in among_all.values()] == pytest.approx([one["mean"] for one in metrics.values()])


def test_last_visits_are_checked_and_next_visits_forecast(mplite, tmp_path):
    single, returning = patient_name(0), patient_name(1)
    model = load_trained(mplite.folder.model / "trained")
    rows, _ = scored(mplite.folder.model, mplite.data, tmp_path)
    assert rows.groupby("predicts").patient.nunique().to_dict() == {"last visit": 72, "next visit": 18}
    assert rows[rows.patient == single].observed.isna().all()
    last = raw_rows(mplite.data, [returning], hold_out=0)[0]["visits"][-1]["codes"]
    assert set(rows[(rows.patient == returning) & (rows.observed == 1)].code) == set(last)
    assert set(rows[rows.code == "0389"].description) == {"Unspecified septicemia"}

    rows, metrics = scored(mplite.folder.model, mplite.data, tmp_path, next_visit=True, top=3)
    assert metrics == {}
    expected = model.answer(pd.DataFrame(raw_rows(mplite.data, rows.patient.unique(), hold_out=0)), top=3)
    np.testing.assert_allclose(rows.probability, expected.probabilities.sum(), atol=1e-6)
    assert rows["rank"].tolist() == [1, 2, 3] * 90


def test_the_history_head_names_a_patients_own_unknown_codes(visits, tmp_path):
    (space := tmp_path / "space.toml").write_text('head = "history"')
    done = search(mplite_search, tmp_path, data=visits, space=space, trials=1)
    patients, stored = done.stored_predictions()
    model = load_trained(done.folder.model / "trained")
    answers = model.answer(pd.DataFrame(raw_rows(visits, patients)))
    assert answers.codes.tolist() == np.array(model.vocabulary.codes)[stored].tolist()

    data = only(patients[:2], visits, tmp_path / "new")
    firsts = pd.read_csv(data / "visits.csv").groupby("patient").visit.first()
    with (data / "diagnoses.csv").open("a") as file:
        file.writelines(
            f"{who},{firsts[who]},{code},9\n" for who, code in zip(patients, ("7100", "0010"), strict=False)
        )
    rows, _ = scored(done.folder.path, data, tmp_path)
    own = rows[rows.code.isin(["7100", "0010"])]
    assert own[["patient", "code"]].to_numpy().tolist() == [[patients[0], "7100"], [patients[1], "0010"]]
    answers = model.answer(pd.DataFrame(raw_rows(data, patients[:2])))
    assert rows.code.tolist() == answers.codes.sum()
    np.testing.assert_allclose(rows.probability, answers.probabilities.sum(), atol=1e-6)

    histories = model.inputs(pd.DataFrame(raw_rows(visits, patients)))[0]
    (codes, chances), ((_, logits),) = model.predictor.ranked_codes(histories, 20), model.predictor._logits(histories)
    np.testing.assert_allclose(chances, np.take_along_axis(logits.sigmoid().numpy(), np.array(codes), 1), atol=1e-6)


def test_icd10_tables_are_mapped_for_an_icd9_model(mplite, tmp_path):
    results = []
    for name, codes in (("nine", ["42823", "4280", "4019"]), ("ten", ["I50.23", "I10"])):
        (folder := tmp_path / name).mkdir()
        (folder / "visits.csv").write_text("patient,visit,admitted\na,1,2020-01-01\n")
        (folder / "diagnoses.csv").write_text("visit,code\n" + "".join(f"1,{code}\n" for code in codes))
        results.append(scored(mplite.folder.path, folder, tmp_path)[0])
    pd.testing.assert_frame_equal(*results)
    assert not results[0].unknown_codes.any()


def test_rows_without_labels_are_scored_and_text_stays_text(ipdm, tmp_path, capsys):
    (tmp_path / "new.csv").write_text(
        "New patients\nMRN;Pulse;Age;Ferritin;Work\n=HYPERLINK(1);140,5;70;;pilot\nb;50;40;;clerk\n"
    )
    rows, metrics = scored(ipdm.folder.path, tmp_path / "new.csv", tmp_path)
    assert metrics == {}
    assert rows[["line", "patient", "unknown_categories"]].to_numpy().tolist() == [
        [3, "'=HYPERLINK(1)", 1],
        [4, "b", 0],
    ]
    assert "1 rows have a category that is new" in capsys.readouterr().out
    assert set(scored(ipdm.folder.path, ipdm.data, tmp_path)[0].observed) == {"live", "'=die"}


@pytest.mark.parametrize("task", ["ad_progression", "icu_death"])
def test_adni_and_icu_data_are_read_as_in_training(tmp_path, ipdm_flags, task):
    if task == "icu_death":
        write_icu(data := tmp_path / "icu", stays=60, mean_hours=8)
        flags = {"stride_hours": 2}
    else:
        write_adni(data := tmp_path / "ADNIMERGE.csv", subjects=150)
        flags = {"features": "easy"}
    done = search(ipdm_search, tmp_path, task=task, data=data, trials=1, **ipdm_flags, **flags)
    patients, stored = done.stored_predictions()
    rows, metrics = scored(done.folder.path, data, tmp_path)
    np.testing.assert_allclose(rows[rows.patient.isin(patients)].filter(like="probability_"), stored, atol=1e-6)
    assert "auroc" in metrics


@pytest.mark.parametrize("task", ["diagnosis", "heart_failure"])
def test_a_model_from_mimic_iii_is_checked_on_mimic_iv(real_data, tmp_path, capsys, task):
    done = search(mplite_search, tmp_path, data=real_data / "mimic-iii-clinical-database-demo-1.4", task=task, trials=1)
    rows, metrics = scored(done.folder.path, real_data / "mimic-iv-clinical-database-demo-2.2", tmp_path)
    assert rows.dropna(subset="observed").patient.nunique() == 34
    assert rows.unknown_codes.any()
    assert "new to the model" in capsys.readouterr().out
    score = metrics["recall_at_20" if task == "diagnosis" else "auroc"]
    assert 0 < score["low"] < score["mean"] < score["high"]
    checked = rows.dropna(subset="observed")
    if task == "heart_failure":
        assert score["mean"] == pytest.approx(roc_auc_score(checked.observed, checked.probability))


def test_a_registered_model_and_a_runs_model_are_found(mplite, runs, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    client = mlflow.MlflowClient(mplite.uri)
    (logged,) = client.search_logged_models(["1"], "tags.study = 'mplite'")
    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=mplite.uri):
        mlflow.register_model(logged.model_uri, "next-visit")
    expected, fair = scored("mplite", mplite.data, tmp_path, studies=runs)
    for uri in ("models:/next-visit/1", logged.model_uri, f"runs:/{logged.source_run_id}/model"):
        rows, metrics = scored(uri, mplite.data, tmp_path, studies=runs)
        pd.testing.assert_frame_equal(rows, expected)
        assert repr(metrics) == repr(fair)
    with pytest.raises(InputError, match="MLflow could not be read"):
        scored("models:/absent/1", mplite.data, tmp_path, studies=runs)
    assert not (tmp_path / "mlflow.db").exists()


def test_no_code_of_a_model_is_run(mplite, tmp_path):
    model = shutil.copytree(mplite.folder.model, tmp_path / "model")
    for path in model.rglob("*.py"):
        path.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    scored(model, mplite.data, tmp_path)
    (model / "trained/weights.safetensors").write_bytes(b"\x80\x04N.")
    with pytest.raises(InputError, match="damaged"):
        scored(model, mplite.data, tmp_path)
    (model / "trained/facts.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="later release"):
        scored(model, mplite.data, tmp_path)
    shutil.rmtree(model / "trained")
    with pytest.raises(InputError, match="would run its code"):
        scored(model, mplite.data, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model", "out", "message"),
    [
        ("absent", "out.csv", "is no model"),
        ("models:/name/1", "out.csv", "There is no"),
        ("absent", "data.csv", "part of --data"),
        ("absent", "runs", "ends in .csv"),
    ],
)
def test_a_mistake_ends_in_one_message(tmp_path, monkeypatch, capsys, model, out, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    (tmp_path / "data.csv").write_text("a\n1\n")
    with pytest.raises(SystemExit, match="2"):
        main([model, "--data", "data.csv", "--out", out])
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]
