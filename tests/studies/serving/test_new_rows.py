"""What `predict` makes of a table: the marks of training, the study's own rows, and data that has changed."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import studies
from ehr_models.trained.folder import load_trained
from studies.commands.predict import Options, predict
from studies.engine.storage.split import StoredSplit
from studies.own import search as own
from studies.serving.scored import Labelled
from studies.serving.seen import find_seen
from tests.studies.serving.winners import search

pytestmark = pytest.mark.slow


def stays(n, seed):
    random = np.random.default_rng(seed)
    grams = random.integers(1000, 4000, n)
    return pd.DataFrame(
        {
            "creatinine": [f"{one // 1000},{one % 1000:03}" for one in grams],
            "pulse": np.where(random.random(n) < 0.2, -99, random.integers(50, 150, n)),
            "died": (grams + random.normal(0, 700, n) > 2800).astype(int),
        }
    )


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    out = tmp_path_factory.mktemp("own")
    stays(300, 0).to_csv(out / "stays.csv", sep=";", index=False)
    script = SimpleNamespace(
        Options=own.Options, study=partial(own.study, model=LogisticRegression(), defaults={}, code="")
    )
    flags = {"label": "died", "missing": ("pulse=-99",), "decimal": ",", "space": {"C": [1.0]}}
    return search(script, out, name="own", data=out / "stays.csv", trials=1, epochs=1, **flags)


def scored(model, frame, tmp_path, **flags):
    frame.to_csv(tmp_path / "new.csv", sep=";", index=False)
    return predict(Options(model=str(model), data=tmp_path / "new.csv", out=tmp_path / "out.csv", **flags))


def test_training_predict_and_the_served_model_read_by_the_same_marks(done, tmp_path):
    rows, stored = done.stored_predictions()
    written = stays(300, 0).iloc[rows - 1]
    scored(done.folder.path, written, tmp_path)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").probability_1, stored[:, 1], atol=1e-6)
    model = load_trained(done.folder.model / "trained")
    for frame in (written, written.assign(creatinine=written.creatinine.str.replace(",", ".").astype(float))):
        np.testing.assert_allclose(model.answer(frame).probability_1, stored[:, 1], atol=1e-6)


def test_the_studys_rows_are_known_by_their_values_wherever_the_model_lies(done, tmp_path, capsys):
    model, shuffled = (
        shutil.copytree(done.folder.model, tmp_path / "copy"),
        stays(300, 0).sample(frac=1, random_state=0),
    )
    metrics = scored(model, shuffled, tmp_path, studies=done.folder.path.parent)
    assert metrics["auroc"]["mean"] == pytest.approx(done.summary["test"]["auroc"]["mean"])
    assert "240 samples of its training and validation patients" in capsys.readouterr().out
    scored(model, shuffled, tmp_path, studies=tmp_path)
    assert "split.csv was not found" in capsys.readouterr().out
    assert scored(done.folder.path, stays(300, 0).drop(done.stored_predictions()[0] - 1), tmp_path) == {}
    with pytest.warns(UserWarning, match="240 of the 300 samples"):
        assert list(studies.load(done.folder.path).predict(shuffled).index) == list(shuffled.index)


def test_a_changed_column_is_named_even_by_a_model_without_shares(done, tmp_path, capsys):
    scored(done.folder.path, stays(80, 1), tmp_path)
    assert "differs" not in capsys.readouterr().out
    changed = stays(80, 1).assign(creatinine=np.arange(80) + 90)
    with pytest.warns(UserWarning, match="'creatinine' has 100% of its values outside the usual range, against"):
        studies.load(done.folder.path).predict(changed)
    model, facts = shutil.copytree(done.folder.model, tmp_path / "earlier"), done.facts()
    earlier = {key: facts[key] for key in facts.keys() - {"shares", "missing", "decimal"}}
    (model / "trained/facts.json").write_text(json.dumps(earlier))
    scored(model, changed, tmp_path)
    assert "'creatinine' has 100% of its values outside the usual range." in capsys.readouterr().out


def seen_among(digests, split, patients=None):
    who = np.arange(len(digests)) if patients is None else np.array(patients)
    labelled = Labelled(patients=who, targets=None, predictions=None, named=bool(patients), digests=np.array(digests))
    samples = find_seen(labelled, split).samples
    return samples if samples is None else samples.tolist()


def test_rows_that_are_equal_by_chance_are_known_only_in_the_studys_own_file():
    rows = {"train": np.array([7, 8]), "valid": np.array([7]), "test": np.array([8])}
    split = StoredSplit({"train": ["1", "4"], "valid": ["3"], "test": ["2"]}, rows)
    assert seen_among([7, 8, 7, 8, 7], split) == [True, False, True, True, False]
    assert seen_among([8, 8, 7, 8, 7], split) is None


def test_patients_are_known_however_they_are_spelled_or_renumbered():
    rows = {"train": np.array([1, 2]), "valid": np.array([3]), "test": np.array([4])}
    split = StoredSplit({"train": ["7", "Ab"], "valid": ["9"], "test": ["10"]}, rows)
    assert seen_among([0, 0, 3, 4, 0], split, ["007", "AB", "x", "10", "y"]) == [True, True, True, False, False]
