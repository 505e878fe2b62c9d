"""A rare outcome, from the study's report to the saved model's alarms and its validation elsewhere."""

import csv
import html
import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_score, recall_score

import studies
from ehr_models.data.icu import load_icu
from ehr_models.data.icu_synthetic import write_icu
from ehr_models.errors import InputError
from ehr_models.ipdm.model import IPDM
from ehr_models.ipdm.rivals.baselines import BASELINES
from ehr_models.protocol import Setup, silent
from ehr_models.trained.folder import load_trained
from studies import ipdm_search
from studies.commands.predict import Options, predict
from studies.engine.storage.folder import Folder
from studies.own import search as own
from tests.studies.serving.winners import search

pytestmark = pytest.mark.slow


def stays(count, seed):
    random = np.random.default_rng(seed)
    pulse = random.normal(80, 12, count).round(1)
    return pd.DataFrame(
        {
            "mrn": [f"MRN{seed}X{number}" for number in range(count)],
            "sex": random.choice(["F", "M"], count),
            "pulse": pulse,
            "lactate": np.where(np.arange(count) % 4, random.lognormal(0, 1, count).round(2), np.nan),
            "ward": random.choice(["east", "west"], count),
            "died": (pulse + random.logistic(0, 10, count) > 108) * 1,
        }
    )


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    out = tmp_path_factory.mktemp("rare")
    stays(1500, 0).to_csv(out / "stays.csv", index=False)
    describe = partial(own.study, model=LogisticRegression(), defaults={}, code="")
    flags = {"label": "died", "subject": "mrn", "leave_out": ("ward",), "trials": 1, "epochs": 1}
    return search(own, out, describe=describe, data=out / "stays.csv", **flags)


def exported(done, name):
    with (done.folder.exports / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_reports_threshold_is_stored_and_applied_and_an_older_model_has_none(done, tmp_path):
    threshold, new = done.facts()["threshold"], stays(400, 1)
    assert float(exported(done, "threshold")[0]["threshold"]) == threshold < 0.3
    for rows in (studies.load(done.folder.path).predict(new), load_trained(done.folder.model / "trained").answer(new)):
        assert (rows.prediction == "1").tolist() == (rows.probability_1 >= threshold).tolist()

    older = shutil.copytree(done.folder.model / "trained", tmp_path / "older")
    (older / "facts.json").write_text(json.dumps({k: v for k, v in done.facts().items() if k != "threshold"}))
    before = load_trained(older).answer(new)
    assert (
        (before.prediction == "1").tolist() == (rows.probability_1 > 0.5).tolist() != (rows.prediction == "1").tolist()
    )


def test_the_report_describes_the_patients_and_the_methods(done):
    table = {(row["variable"], row["value"]): row["all"] for row in exported(done, "table_1")}
    assert table["lactate", "missing"] == "375 (25.0%)"
    assert table["outcome", "1"].startswith(f"{stays(1500, 0).died.sum()} (")
    assert "logistic regression" in [row["model"] for row in exported(done, "calibration")]
    methods = (done.folder.exports / "methods.txt").read_text()
    for fact in ("'died'", "(sex, pulse, lactate)", "left out ward", "975 for training", "1 trial.", "1 further seed "):
        assert fact in methods
    assert not [word for word in ("undersampled", "epoch", "between seeds", "leading") if word in methods]
    items = {row["item"]: row["filled in by"] for row in exported(done, "tripod_ai")}
    assert (len(items), items["17"], items["12a"], items["13"]) == (52, "author", "report", "author")


def test_external_validation_scores_new_patients_and_replaces_only_its_own_page(done, tmp_path):
    new, report = stays(600, 2), tmp_path / "validation.html"
    pd.concat([new, stays(1500, 0)[:3]]).rename(columns={"died": "Death"}).to_csv(tmp_path / "new.csv", index=False)

    def validate(**flags):
        files = {"data": tmp_path / "new.csv", "out": tmp_path / "out.csv", "report": report}
        return predict(Options(model=str(done.folder.path), **files, **flags))

    for flags, cause in (({}, "--label"), ({"label": "deaths"}, "Did you mean"), ({"label": "pulse"}, "features")):
        with pytest.raises(InputError, match=cause):
            validate(**flags)
    scores, rows = validate(label="death"), pd.read_csv(tmp_path / "out.csv")
    rows = rows[~rows.patient.isin(pd.read_csv(done.folder.private / "split.csv").query("split != 'test'").patient)]
    assert scores["sensitivity"]["mean"] == pytest.approx(recall_score(rows.observed, rows.prediction))
    assert scores["ppv"]["mean"] == pytest.approx(precision_score(rows.observed, rows.prediction))
    page = html.unescape(report.read_text())
    for part in (f"on {len(rows)} patients", "not an independent validation", "Decision curve", "sex: male", "lactate"):
        assert part in page
    assert "MRN" not in page

    validate(label="death")
    report.write_text(edited := report.read_text().replace("Scores", "Our scores"))
    with pytest.raises(InputError, match="would replace"):
        validate(label="death")
    assert report.read_text() == edited


@pytest.fixture(scope="module")
def icu(tmp_path_factory):
    write_icu(folder := tmp_path_factory.mktemp("icu"), stays=300, mean_hours=200)
    return folder


def test_icu_risks_are_at_the_true_rate(icu, ipdm_flags):
    """The rate of so few test patients is itself uncertain: `benchmarks.icu_risks` has forty times as many."""
    data = load_icu(icu, stride_hours=3)
    train, kept = data.train, data.train.targets.negatives_kept
    weights = np.where(train.targets.labels, 1, 1 / kept)
    rate = np.average(train.targets.labels, weights=weights)
    assert rate == pytest.approx(data.counts["windows_with_death"] / data.counts["windows_with_vitals"], rel=0.1)
    settings = ipdm_search.study(ipdm_search.Options(task="icu_death", data=icu, out=icu, **ipdm_flags), silent).space
    for name, build in {**BASELINES, "IPDM": IPDM}.items():
        chosen = settings.settings({"lr": 3e-3}) if build is IPDM else {"trees": 100}
        (model := build(Setup(settings=chosen, train=train))).train_epoch(0)
        assert model.predict(data.test)[:, 1].mean() == pytest.approx(data.test.targets.labels.mean(), rel=0.5), name
        if name in ("majority", "IPDM"):
            assert np.average(model.predict(train)[:, 1], weights=weights) == pytest.approx(rate, rel=0.01)


def test_a_study_with_uncorrected_runs_and_the_papers_protocol_stay_uncorrected(icu, ipdm_flags, tmp_path):
    def data(**flags):
        options = ipdm_search.Options(task="icu_death", data=icu, stride_hours=16, out=tmp_path, **ipdm_flags, **flags)
        return ipdm_search.study(options, silent).data

    Folder(tmp_path / "stored").write_manifest({"format": 1, "identity": {}})
    new, stored, paper = data(), data(name="stored"), data(protocol="paper")
    assert stored.train.targets.negatives_kept is paper.train.targets.negatives_kept is None
    assert new.fingerprint != stored.fingerprint == load_icu(icu, stride_hours=16, corrected=False).fingerprint
    assert "run high" in " ".join(stored.notes)
