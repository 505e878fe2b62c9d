"""Tables that would flatter or mislead a model, and sound ones that resemble them."""

import numpy as np
import pandas as pd
import pytest

from ehr_models.data.arrays import split_arrays
from ehr_models.data.copies import units_of
from ehr_models.data.table import load_table
from ehr_models.data.tabular.sentinels import suspected_marks
from ehr_models.errors import InputError

N = 240
ROW = np.arange(N)


def stays(n=N, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": random.integers(20, 95, n),
            "sex": random.choice(["F", "M"], n),
            "creatinine": random.lognormal(0, 0.4, n).round(2),
            "pulse": random.normal(80, 9, n).round(1),
            "died": random.permutation(np.arange(n) % 3 == 0).astype(int),
        }
    )


def drawn(low, high, n=N):
    return np.random.default_rng(1).integers(low, high, n)


@pytest.fixture
def load(tmp_path):
    def load(frame, sep=",", **options):
        frame.to_csv(tmp_path / "stays.csv", index=False, sep=sep)
        return load_table(tmp_path / "stays.csv", **{"label": "died"} | options)

    return load


def features(data):
    return {feature.name: feature.categories for feature in data.train.features}


def column(data, name):
    parts = data.train, data.valid, data.test
    return np.concatenate([part.values[:, list(features(data)).index(name)] for part in parts])


def split_of_rows(data):
    parts = enumerate((data.train, data.valid, data.test))
    return pd.concat([pd.Series(split, np.unique(part.patients)) for split, part in parts]).sort_index().to_numpy()


def said(data):
    return " ".join(data.notes)


@pytest.mark.parametrize(("classes", "mark"), [("01", "."), ("01", "-"), (("no", "yes"), "?"), ("-+", "#REF!")])
def test_a_mark_in_the_label_is_no_class(load, classes, mark):
    frame = stays()
    data = load(frame.assign(died=frame.died.map(dict(enumerate(classes))).mask(ROW < 20, mark)))
    assert (data.counts["rows_with_label"], data.train.targets.classes) == (N - 20, tuple(classes))


def test_a_dash_among_words_in_the_label_is_the_users_to_explain(load):
    frame = stays().assign(died=np.array(["no", "yes", "-"])[drawn(0, 3)])
    with pytest.raises(InputError, match="--keep 'died' or --missing 'died=-'"):
        load(frame)
    assert len(load(frame, keep=["died"]).train.targets.classes) == 3
    assert len(load(frame, missing=["died=-"]).train.targets.classes) == 2


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_nbr", drawn(10, 9000, 80)[ROW % 80]),
        ("hn", drawn(10**6, 10**8, 120)[ROW % 120]),
        ("donor_id", ROW % 12),
    ],
)
def test_repeated_people_under_other_names_are_refused(load, name, values):
    frame = stays().assign(**{name: values})
    frame["sex"] = frame.groupby(name).sex.transform("first")
    with pytest.raises(InputError, match=f"--subject '{name}'"):
        load(frame)
    assert name in features(load(frame, keep=[name]))


def test_a_few_numbered_kinds_are_categories(load):
    assert features(load(stays().assign(admission_type_id=drawn(1, 6))))["admission_type_id"] == tuple("12345")


def test_pandas_categories_stay_categories(tmp_path):
    from studies.api.frames import as_files

    with as_files(stays().assign(ward=pd.Categorical(drawn(1, 4))), tmp_path) as path:
        assert features(load_table(path, label="died"))["ward"] == tuple("123")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Home Phone", drawn(2 * 10**9, 10**10)),
        ("zip", drawn(10_000, 99_999, 12)[ROW % 12]),
        ("contact", drawn(2 * 10**9, 10**10)),
        ("unitstayid", drawn(10_000, 99_999)),
        ("csn", drawn(10**5, 3 * 10**6)),
    ],
)
def test_issued_numbers_are_left_out_unless_kept(load, name, values):
    data = load(stays().assign(**{name: values}))
    assert name not in features(data) and f"{name!r} is left out" in said(data)
    assert name in features(load(stays().assign(**{name: values}), keep=[name]))


def test_large_measurements_stay(load):
    measures = {
        "skull_volume": np.random.default_rng(0).normal(1.5e6, 1.6e5, N).round(),
        "platelets": drawn(100, 450) * 1000,
        "amount_paid": drawn(10_000, 30_000),
        "zip_income": drawn(20_000, 90_000),
        "mobile": drawn(0, 2),
    }
    assert measures.keys() <= features(load(stays().assign(**measures))).keys()


@pytest.mark.parametrize("rescale", [lambda age: age / 100, lambda age: (age - 50) / 20, np.log])
def test_a_rescaled_age_gives_no_bands(load, rescale):
    data = load(stays().assign(age=lambda frame: rescale(frame.age)))
    assert set(data.test.groups) == {"sex"} and "no groups by age" in said(data)


def test_two_columns_for_one_role_count_only_if_they_agree(load):
    frame = stays().assign(female=lambda frame: frame.sex.eq("F").astype(int))
    assert "groups by sex come from 'sex' and 'female'" in said(load(frame))
    frame.loc[0, "female"] ^= 1
    data = load(frame)
    assert "sex" not in data.test.groups and "'sex' and 'female' disagree" in said(data)
    data = load(frame, leave_out=["sex"])
    assert "groups by sex come from 'female'" in said(data) and "Left out on request: 'sex'" in said(data)


def test_a_sentinel_stops_the_run_until_it_is_explained(load):
    frame = stays().assign(bed=np.where(ROW % 2, -99, 1.5))
    frame.loc[:71, "creatinine"] = -99
    with pytest.raises(InputError, match="'creatinine' has -99 in 72 cell"):
        load(frame)
    data = load(frame, missing=["Creatinine=-99"], keep=["bed"])
    assert np.isnan(column(data, "creatinine")).sum() == 72 and column(data, "bed").min() == -99
    assert np.isnan(column(load(frame, missing=["-99"]), "bed")).sum() == N / 2


def test_a_mark_for_all_columns_spares_the_subject(load):
    frame = stays().assign(person=ROW // 2, sex=lambda frame: frame.sex.mask(ROW < 30, "Not Asked"))
    data = load(frame, subject="person", missing=["99", "not asked"])
    assert data.counts["patients_with_label"] == N / 2 and features(data)["sex"] == ("F", "M")


@pytest.mark.parametrize(
    ("values", "marks"),
    [
        (drawn(0, 31), [99]),
        (drawn(0, 2), [9]),
        (drawn(40, 200), [-1]),
        (drawn(40, 200), [-9, 777, 999]),
        (drawn(-20, 20), [-999, 999.9]),
        (drawn(18, 90), [300]),
        (drawn(10, 5000), [999]),
    ],
)
def test_marks_are_found_and_true_values_are_not(values, marks):
    assert suspected_marks(values.astype(float)) == {}
    assert suspected_marks(np.r_[values, np.repeat(marks, 12), np.nan]) == dict.fromkeys(marks, 12)


@pytest.mark.parametrize(
    "values",
    [drawn(-1, 5), drawn(90, 100), drawn(0, 2) * 2 - 1, drawn(0, 2) * drawn(500, 600), 2 ** drawn(0, 11), [np.nan]],
)
def test_scales_doses_and_titres_hold_no_mark(values):
    assert suspected_marks(np.array(values, float)) == {}


def test_the_user_settles_the_decimal_mark(load):
    frame = stays()[["age", "died"]].assign(dose=[f"{n},250" for n in drawn(1, 9)])
    with pytest.raises(InputError, match="--decimal"):
        load(frame, sep=";")
    assert [column(load(frame, sep=";", decimal=mark), "dose").min() for mark in ",."] == [1.25, 1250]
    with pytest.raises(InputError, match="Leave --decimal out"):
        load(frame.assign(pulse=70.5), sep=";", decimal=",")


MIRRORS = {
    "words": lambda died: np.where(died, "expired", np.where(ROW % 2, "home", "hospice")),
    "codes": lambda died: np.where(died, 2 + 2 * (ROW % 3), 1 + 2 * (ROW % 4)),
    "threshold": lambda died: drawn(0, 300) + 300 * died + 0.5,
    "band": lambda died: drawn(0, 300) + 300 * died * (-1) ** ROW + 0.5,
    "missingness": lambda died: np.where(died, drawn(0, 300), np.nan),
    "nearly": lambda died: died ^ (ROW % 80 == 0),
}


@pytest.mark.parametrize("kind", MIRRORS)
def test_a_mirror_of_the_label_stops_the_run(load, kind):
    frame = stays().assign(status=lambda frame: MIRRORS[kind](frame.died))
    with pytest.raises(InputError, match=r"^Column 'status' all but determines 'died'"):
        load(frame)
    assert "all but determines the label: 'status'" in said(load(frame, keep=["status"]))
    assert "status" not in features(load(frame, leave_out=["status"]))


def test_mirrors_of_several_classes_and_of_a_number(load):
    frame = stays().assign(stage=lambda frame: pd.cut(frame.pulse, [0, 75, 85, 200], labels=list("bca")))
    with pytest.raises(InputError, match="'pulse' all but determines"):
        load(frame, label="stage")
    with pytest.raises(InputError, match="'pulse' all but determines"):
        load(stays().assign(interval=lambda frame: 60 / frame.pulse), label="interval", regression=True)


def test_only_training_rows_decide_what_is_a_mirror(load):
    frame = stays()
    trains = split_of_rows(load(frame)) == 0
    with pytest.raises(InputError, match="all but determines"):
        load(frame.assign(status=np.where(trains, frame.died, ROW % 2)))


@pytest.mark.parametrize("seed", range(10))
def test_neither_luck_nor_a_strong_predictor_is_a_mirror(load, seed):
    random = np.random.default_rng(seed)
    for n, rows_each in ((15, 1), (15, 12), (200, 1)):
        frame = stays(n, seed).assign(person=np.arange(n))
        load(frame.assign(marker=random.normal(2 * frame.died)).loc[frame.index.repeat(rows_each)], subject="person")


def test_copies_share_a_split(load, tmp_path):
    tripled = pd.concat([stays()] * 3).assign(record_id=np.arange(3 * N))
    data = load(tripled)
    splits = split_of_rows(data).reshape(3, N)
    assert (splits == splits[0]).all() and np.bincount(splits[0]).tolist() == [156, 36, 48]
    assert "480 patients have rows that are copies" in said(data)
    chosen = pd.DataFrame({"patient": np.arange(3 * N) + 1, "split": np.repeat(["train", "valid", "test"], N)})
    chosen.to_csv(tmp_path / "split.csv", index=False)
    assert "split file puts some in different splits" in said(load(tripled, split_file=tmp_path / "split.csv"))


def test_a_copied_row_joins_its_subjects(load):
    frame = stays().assign(person=ROW // 2)
    splits = split_of_rows(load(pd.concat([frame, frame[:80:2].assign(person=ROW[:40] + 500)]), subject="person"))
    assert (splits[:40] == splits[-40:]).all()
    with pytest.raises(InputError, match="Remove the copies"):
        load(pd.concat([frame, frame.assign(person=frame.person + 1)]), subject="person")


@pytest.mark.parametrize("read", [lambda signal: signal, lambda signal: signal > 1.3], ids=["signals", "flags"])
def test_copied_arrays_share_a_split(read):
    inputs, labels = read(np.random.default_rng(0).normal(size=(60, 4, 100))), np.arange(120) % 2
    data = split_arrays(np.r_[inputs, inputs], labels, np.arange(120), source="twice")
    splits = split_of_rows(data)
    assert (splits[:60] == splits[60:]).all()


@pytest.mark.parametrize("seed", range(40))
def test_rows_that_are_equal_by_chance_stay_apart(seed):
    random = np.random.default_rng(seed)
    n, levels = random.choice([60, 400, 3000]), random.integers(2, 7, random.integers(1, 7))
    kinds = (random.random((n, len(levels))) * levels).astype(int)
    symptoms = random.normal(size=(n, 1)) + 0.5 * random.normal(size=(n, 20)) > 0.5
    for values in (kinds, np.c_[kinds, kinds // 2, -kinds], np.eye(6)[kinds], symptoms):
        assert (units_of(values, random.integers(0, 2, n), np.arange(n)) == np.arange(n)).all()


def test_all_problems_are_reported_at_once(load):
    frame = stays().assign(status=lambda frame: frame.died, patient_no=ROW // 2, lactate=np.where(ROW, "1.5", "high"))
    frame.loc[:9, "pulse"] = 999
    with pytest.raises(InputError, match=r"(?s)4 problems.*'pulse'.*'lactate'.*'patient_no'.*'status'"):
        load(frame)
    with pytest.raises(InputError, match=r"(?s)3 problems.*'agee'.*'puls'.*both name 'sex'"):
        load(frame, leave_out=["agee", "sex"], keep=["sex"], missing=["puls=999"])


def test_diabetes_readmissions(real_data, tmp_path):
    frame = pd.read_csv(real_data / "diabetes-130/diabetic_data.csv.gz", nrows=8000, dtype=str, keep_default_na=False)
    frame.to_csv(path := tmp_path / "diabetes.csv", index=False)
    flags = {"label": "readmitted", "keep": ["diag_1", "diag_2", "diag_3"], "missing": ["?"]}
    with pytest.raises(InputError, match=r"^Column 'patient_nbr'"):
        load_table(path, **flags)
    found = features(load_table(path, subject="patient_nbr", **flags))
    assert set(frame) - found.keys() == {"encounter_id", "patient_nbr", "readmitted", "payer_code"}  # empty so early
    assert "428" in found["diag_1"] and "11" in found["discharge_disposition_id"]
