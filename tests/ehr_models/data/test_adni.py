import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

from ehr_models.data.adni import load_adni
from ehr_models.data.adni_synthetic import demo_file, write_adni
from ehr_models.data.table import load_table
from ehr_models.errors import InputError


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return demo_file(tmp_path_factory.mktemp("cache"))


def parts(data):
    return data.train, data.valid, data.test


def labels_by_subject(data):
    return {int(p): int(y) for part in parts(data) for p, y in zip(part.patients, part.targets.labels, strict=True)}


def write_courses(path, courses, extra=None):
    """Eight subjects for each course, a dictionary of diagnoses by visit code. A subject's tens give its course."""
    rows = [
        {"RID": 10 * course + twin, "VISCODE": code, "DX": dx, "MOCA": 28 if code == "bl" else 20} | (extra or {})
        for course, visits in enumerate(courses, 1)
        for twin in range(8)
        for code, dx in visits.items()
    ]
    pd.DataFrame(rows[::-1]).to_csv(path, index=False)
    return path


STAGES = [{"bl": "CN"}, {"bl": "MCI"}, {"bl": "Dementia"}]


@pytest.mark.parametrize("task", ["ad_diagnosis", "ad_progression"])
def test_the_demo_is_learnable_and_split_by_subject(demo, task):
    data = load_adni(demo.parent, task=task)
    assert data.synthetic
    assert len(data.train.features) == {"ad_diagnosis": 46, "ad_progression": 51}[task]
    assert set(data.test.groups) == {"sex", "age"}
    assert sum(len(set(part.patients)) for part in parts(data)) == len(labels_by_subject(data))
    model = make_pipeline(SimpleImputer(), GaussianNB(var_smoothing=1e-15))
    model.fit(data.train.values, data.train.targets.labels)
    assert data.valid.targets.scores(model.predict_proba(data.valid.values))["auroc"] > 0.75


def test_packaged_sets_nest(demo):
    easy, sel, bio = (
        {feature.name for feature in load_adni(demo, task="ad_progression", features=name).train.features}
        for name in ("easy", "Sel", "bio")
    )
    assert (len(easy), len(sel), len(bio)) == (9, 36, 9)
    assert easy < sel
    assert bio - easy == {"APOE4", "TAU", "PTAU"}


def test_the_scores_that_define_the_diagnosis_are_features_only_on_request(demo, tmp_path):
    def defining(**options):
        data = load_adni(demo, task="ad_diagnosis", **{"features": "sel"} | options)
        found = {one.name for one in data.train.features} & {"CDRSB", "MMSE", "LDELTOTAL", "mPACCdigit", "mPACCtrailsB"}
        assert any("flatter" in note for note in data.notes) == bool(found)
        return found

    (tmp_path / "own.toml").write_text('[sets]\nmine = ["AGE", "CDRSB"]')
    assert (defining(), defining(keep=["mmse"]), len(defining(protocol="paper"))) == (set(), {"MMSE"}, 5)
    assert defining(features=str(tmp_path / "own.toml")) == {"CDRSB"}
    with pytest.raises(InputError, match="--keep takes the scores"):
        defining(keep=["AGE"])


def test_the_older_spelling_gives_the_same_records(demo, tmp_path):
    write_adni(tmp_path / "old.csv", subjects=300, spelling="older")
    assert "NL to MCI" in (tmp_path / "old.csv").read_text()
    old, new = (load_adni(path, task="ad_diagnosis", features="bio") for path in (tmp_path / "old.csv", demo))
    assert old.fingerprint == new.fingerprint
    assert any("lacks" in note and "FBB" in note for note in load_adni(tmp_path / "old.csv", task="ad_diagnosis").notes)


def test_a_generated_file_stays_synthetic_when_saved_again(demo, tmp_path):
    frame = pd.read_csv(demo, usecols=lambda name: not name.lower().endswith("_bl")).sample(frac=1, random_state=0)
    frame.rename(columns=str.lower).to_csv(tmp_path / "mine.csv", sep=";", decimal=",", index=False)
    again, first = (load_adni(path, task="ad_diagnosis", features="easy") for path in (tmp_path / "mine.csv", demo))
    assert again.synthetic
    assert again.fingerprint == first.fingerprint
    assert load_table(tmp_path / "mine.csv", label="DX", subject="RID", leave_out=["ABETA", "TAU", "PTAU"]).synthetic


def test_the_papers_row_split_counts_its_overlap(demo):
    data = load_adni(demo, task="ad_diagnosis", features="easy", protocol="paper")
    overlap = len(set(data.train.patients) & set(data.test.patients))
    assert overlap > 100
    assert any(f"{overlap} of {len(set(data.test.patients))} test subjects" in note for note in data.notes)
    assert len(data.test.targets) == round(data.counts["visits_with_diagnosis"] * 2000 / 10993)


COURSES = [
    ({"bl": "MCI", "m12": "MCI to Dementia"}, 1, None),
    ({"bl": "MCI", "m36": "MCI", "m60": None}, None, None),
    ({"bl": "MCI", "m48": "MCI"}, 0, None),
    ({"bl": "MCI", "m60": "MCI"}, 0, 0),
    ({"bl": "MCI", "m60": "MCI to NL"}, 0, None),
    ({"bl": "MCI", "m96": "MCI", "m108": "Dementia"}, 1, 1),
    ({"bl": "MCI", "y1": "Dementia", "m72": "Dementia to MCI"}, 1, 0),
    ({"bl": "CN", "m12": "MCI", "m60": "Dementia"}, None, None),
]


@pytest.mark.parametrize(("protocol", "column"), [("sound", 1), ("paper", 2)])
def test_progression_rules(tmp_path, protocol, column):
    path = write_courses(tmp_path / "a.csv", [course[0] for course in COURSES])
    data = load_adni(path, task="ad_progression", protocol=protocol)
    found = {subject // 10: label for subject, label in labels_by_subject(data).items()}
    assert [found.get(place) for place in range(1, len(COURSES) + 1)] == [course[column] for course in COURSES]
    assert (data.train.values == 28).all()  # the baseline's
    assert not data.synthetic


def test_censored_values_and_missing_codes(tmp_path):
    cells = {"ABETA": ">1700", "PTAU": "<8", "RAVLT_learning": -4, "FAQ": -4, "PTMARRY": "Unknown"}
    train = load_adni(write_courses(tmp_path / "a.csv", STAGES, cells), task="ad_diagnosis").train
    first = {feature.name: value for feature, value in zip(train.features, train.values[0], strict=True)}
    assert first == {"MOCA": 28, "RAVLT_learning": -4, "ABETA": 1700, "PTAU": 8}
    np.testing.assert_array_equal(train.targets.labels, train.patients // 10 - 1)


def test_own_feature_set(demo, tmp_path):
    (tmp_path / "own.toml").write_text('[sets]\nmine = ["mmse", "FLDSTRENG"]\n[descriptions]\nFLDSTRENG = "scanner"')
    features = load_adni(demo, task="ad_progression", features=str(tmp_path / "own.toml")).train.features
    assert [(f.description, f.categories) for f in features] == [
        ("mental state score", None),
        ("scanner", ("3 Tesla MRI",)),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[sets]\na = ["DX.bl"]', "gives away"),
        ('[sets]\na = ["MMSE", "MSME"]', "no column 'MSME'"),
        ('a = ["MMSE"]', "must hold only"),
        ("[sets", "not TOML"),
        (None, "all, sel, easy, bio"),
    ],
)
def test_bad_feature_sets_are_named(tmp_path, content, message):
    if content:
        (tmp_path / "own.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_adni(write_courses(tmp_path / "a.csv", STAGES), task="ad_diagnosis", features=str(tmp_path / "own.toml"))


@pytest.mark.parametrize(
    ("courses", "cells", "message"),
    [
        ([*STAGES, {"bl": "Other"}], {}, "line 2: DX is 'Other'"),
        (STAGES[:2], {}, "no sample of 'dementia'"),
        (STAGES, {"TAU": "pending"}, "'TAU' holds numbers"),
    ],
)
def test_bad_files_are_named(tmp_path, courses, cells, message):
    with pytest.raises(InputError, match=message):
        load_adni(write_courses(tmp_path / "a.csv", courses, cells), task="ad_diagnosis")


def test_a_folder_must_hold_one_release(tmp_path):
    for name in ("ADNIMERGE_14Jul2023.csv", "ADNIMERGE_DICT.csv"):
        write_courses(tmp_path / name, STAGES)
    assert load_adni(tmp_path, task="ad_diagnosis").counts["patients"] == 24
    write_courses(tmp_path / "adnimerge.CSV", STAGES)
    with pytest.raises(InputError, match="Name the one file"):
        load_adni(tmp_path, task="ad_diagnosis")
