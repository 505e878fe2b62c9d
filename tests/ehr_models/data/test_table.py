import numpy as np
import pandas as pd
import pytest

from ehr_models.data.table import load_table
from ehr_models.data.tabular.reading import read_table
from ehr_models.data.tabular.samples import encode
from ehr_models.errors import InputError

N = 150


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.integers(20, 95, N),
            "sex": rng.choice(["F", "M"], N),
            "heart_rate": np.where(rng.random(N) < 0.1, np.nan, rng.normal(80, 9, N).round(1)),
            "unit": rng.choice(["medical", "surgical, cardiac", "None"], N),
            "outcome": np.where(np.arange(N) % 5, "live", "die"),
        }
    )


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "records.csv"
        path.write_bytes((content if isinstance(content, str) else content.to_csv(index=False)).encode())
        return load_table(path, **{"label": "outcome"} | options)

    return load


def parts(data):
    return data.train, data.valid, data.test


def names(data):
    return [feature.name for feature in data.train.features]


def test_records_hold_the_files_values(frame, load):
    data = load(frame)
    assert data.train.targets.classes == ("live", "die")
    assert "'die', the rarer" in data.notes[0]
    assert [(len(part.targets), part.targets.labels.sum()) for part in parts(data)] == [(98, 20), (22, 4), (30, 6)]
    for part in parts(data):
        rows = frame.iloc[part.patients - 1]
        np.testing.assert_array_equal(part.values[:, [0, 2]], rows[["age", "heart_rate"]])
        assert [part.features[3].categories[int(place)] for place in part.values[:, 3]] == list(rows.unit)
        assert list(part.targets.labels) == list(rows.outcome == "die")
        assert list(part.groups["sex"] == "female") == list(rows.sex == "F")
        assert list(part.groups["age"] == "80+") == list(rows.age >= 80)


SAVED = {
    "semicolons, decimal commas": lambda f: f.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda f: f.to_csv(index=False, decimal=","),
    "tabs, NA": lambda f: f.to_csv(index=False, sep="\t", na_rep="NA"),
    "mark, CRLF, errors": lambda f: "\ufeff" + f.to_csv(index=False, lineterminator="\r\n", na_rep="#DIV/0!"),
    "title, empty rows": lambda f: "Outcome,2024\n\n" + f.to_csv(index=False).replace("\n", "\n,,,,\n  \n", 3),
    "header spelling": lambda f: f.rename(columns=lambda n: n.replace("_", " ").upper() + " ").to_csv(index=False),
    "value spelling": lambda f: f.to_csv(index=False).replace(",live", ", Live. ", 2),
    "row numbers": lambda f: f.to_csv(),
    "closing separator": lambda f: f.to_csv(index=False, lineterminator=",\n"),
    "totals": lambda f: f.to_csv(index=False) + "Total,,12000,,\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_spreadsheets_save_it_equals_the_clean_one(frame, load, form):
    assert load(SAVED[form](frame)).fingerprint == load(frame).fingerprint


def test_parquet_equals_csv(frame, load, tmp_path):
    frame["patient"] = np.arange(N) // 2
    frame["admitted"] = pd.date_range("2020", periods=N)
    frame["smoker"] = frame.age % 2 == 0
    frame.astype({"heart_rate": "float32", "unit": "category"}).set_index("patient").to_parquet(tmp_path / "a.parquet")
    stored = load_table(tmp_path / "a.parquet", label="outcome", subject="patient")
    assert stored.fingerprint == load(frame, subject="patient").fingerprint


def test_fingerprint_follows_values_and_seed(frame, load):
    loads = load(frame), load(frame, split_seed=1), load(frame.assign(age=frame.age + (frame.index == 3)))
    assert len({data.fingerprint for data in loads}) == 3


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("stay_id", np.arange(N) * 7919 % 10007),
        ("EncounterID", np.arange(N) * 7919 % 10007),
        ("k", np.arange(N) * 7 + 1000),
        ("k", np.arange(N) * 7 % N),
        ("remark", [f"seen by doctor {i}" if i % 9 else "none" for i in range(N)]),
        ("admitted", [f"{i % 3 + 1}/1/2020" for i in range(N)]),
        ("admitted", np.arange(N) * 7 % 50 + 44000),
    ],
)
def test_identifying_columns_are_left_out_and_named(frame, load, name, values):
    data = load(frame.assign(**{name: values}))
    assert name not in names(data)
    assert any(f"{name!r} is left out" in note for note in data.notes)


def test_measures_that_resemble_identifiers_stay(frame, load):
    frame = frame.sort_values("age").assign(lipid=np.arange(N) % 7, volume=np.arange(N) * 7919 % 10007, never=np.nan)
    data = load(frame.rename(columns={"age": "patient_age"}))
    assert names(data) == ["patient_age", "sex", "heart_rate", "unit", "lipid", "volume"]
    assert any("empty in the training rows" in note and "never" in note for note in data.notes)


@pytest.mark.parametrize(
    ("name", "values", "leave_out"),
    [
        ("PatientID", np.arange(N) % 50, []),
        ("PatientID", np.arange(N) % 50, ["PatientID"]),
        ("who", [f"Person {i % 50}" for i in range(N)], []),
        ("k", np.arange(N) * 5 // 6, []),
    ],
)
def test_repeated_subjects_are_refused_until_named(frame, load, name, values, leave_out):
    frame[name] = values
    with pytest.raises(InputError, match=f"--subject '{name}'"):
        load(frame, leave_out=leave_out)
    data = load(frame, subject=name)
    assert name not in names(data)
    assert sum(len(set(part.patients)) for part in parts(data)) == data.counts["patients"] == len(set(values))


def test_a_subject_that_cuts_across_patients_is_reported(frame, load):
    data = load(frame.assign(stay_id=np.arange(N), patient_id=np.arange(N) % 50), subject="stay_id")
    assert any("same 'patient_id' can be in different splits" in note for note in data.notes)


def test_categories_come_from_training_rows(frame, load):
    frame.loc[load(frame).test.patients[0] - 1, "unit"] = "burns"
    data = load(frame)
    assert "burns" not in data.test.features[3].categories
    assert np.isnan(data.test.values[0, 3])


def test_split_file_positive_and_descriptions(frame, load, tmp_path):
    frame["mrn"] = [f"P{i}" for i in range(N)]
    chosen = pd.DataFrame({"patient": frame.mrn, "split": np.repeat(["test", "valid", "train"], 50)})
    chosen.to_csv(tmp_path / "split.csv", index=False)
    (tmp_path / "words.csv").write_text("Column;Description\nHEART_RATE;pulse, at rest\nweight;kilos\n")
    files = {"split_file": tmp_path / "split.csv", "descriptions": tmp_path / "words.csv"}
    data = load(frame, subject="mrn", positive="LIVE", leave_out=["Sex"], **files)
    assert list(data.test.patients) == list(frame.mrn[:50])
    assert data.test.targets.classes == ("die", "live")
    assert [feature.description for feature in data.test.features] == ["age", "pulse, at rest", "unit"]
    assert "sex" in data.test.groups
    assert any("'weight'" in note for note in data.notes)


def test_new_rows_are_encoded_with_stored_features(frame, load, tmp_path):
    features = load(frame).train.features
    (tmp_path / "new.csv").write_text("Unit;Heart Rate;sex;age\nMEDICAL;71,5;m;40\n3;;F;50\n")
    values = encode(read_table(tmp_path / "new.csv", having="age").columns_for(features), features)
    np.testing.assert_array_equal(values, [[40, 1, 71.5, 0], [50, 0, np.nan, np.nan]])


def with_cell(frame, column, value):
    return frame.assign(**{column: frame[column].astype(object).mask(frame.index == 6, value)})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: with_cell(f, "heart_rate", "high"), {}, "line 8: column 'heart_rate' holds numbers.*'high'"),
        (lambda f: with_cell(f, "heart_rate", "71,5"), {}, "line 8.*'71,5'"),
        (lambda f: with_cell(f, "outcome", "lvie"), {}, "line 8.*'lvie' for only 1"),
        (lambda f: with_cell(f, "age", None), {"subject": "age"}, "line 8: 'age' is empty"),
        (lambda f: f.to_csv(index=False) + "50,F", {}, "line 152 has fewer values"),
        (lambda f: f.to_csv(index=False) + '50,F,1,"open,live', {}, "line 152.*quotation"),
        (lambda f: f.assign(Age=1), {}, "two columns named"),
        (lambda f: f.assign(outcome=None), {}, "0 different values"),
        (lambda f: f[:0], {}, "no rows"),
        (lambda f: "", {}, "is empty"),
        (lambda f: f, {"label": "outcom"}, "Did you mean 'outcome'"),
        (lambda f: f, {"label": "heart_rate"}, "a label needs 2 to 20"),
        (lambda f: f, {"positive": "dead"}, "Give 'die' or 'live'"),
        (lambda f: f, {"label": "unit", "positive": "medical"}, "needs two classes"),
        (lambda f: f, {"subject": "outcome"}, "both name"),
        (lambda f: f, {"leave_out": ["age", "sex", "heart_rate", "unit"]}, "No column is left"),
    ],
)
def test_mistakes_are_named(frame, load, change, options, message):
    with pytest.raises(InputError, match=message):
        load(change(frame), **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.csv", b"outcome\n\xe9", "CSV UTF-8"), ("a.parquet", b"PAR1", "cut off"), ("a.csv", None, "cannot be read")],
)
def test_unreadable_files_are_named(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_table(tmp_path / name, label="outcome")


def test_icu_stays(real_data):
    data = load_table(real_data / "physionet-challenge-2012/icu_stays.csv", label="outcome")
    assert [len(part.targets) for part in parts(data)] == [2600, 600, 800]
    assert sum(part.targets.labels.sum() for part in parts(data)) == 554
    assert len(names(data)) == 16
    assert "stay_id" not in names(data)


def test_paquid(real_data):
    path = real_data / "paquid/paquid.csv"
    with pytest.raises(InputError, match="--subject 'ID'"):
        load_table(path, label="HIER", leave_out=["dem", "agedem"])
    data = load_table(path, label="HIER", subject="ID", leave_out=["dem", "agedem"])  # both look ahead
    assert [len(set(part.patients)) for part in parts(data)] == [325, 75, 100]
    assert data.train.targets.classes == ("0", "1", "2", "3")
    assert names(data) == ["MMSE", "BVRT", "IST", "CESD", "age", "age_init", "CEP", "male"]
    assert set(data.test.groups) == {"sex", "age"}


@pytest.mark.parametrize("missing", ["", "NA", "?", "-", "#DIV/0!"])
def test_rows_without_a_number_to_predict_are_skipped(frame, load, missing):
    costs = frame.assign(outcome=[missing if row < 10 else f"{row % 7}.5" for row in range(N)])
    answers = np.concatenate([part.targets.values for part in parts(load(costs, regression=True))])
    assert sorted(answers) == sorted(row % 7 + 0.5 for row in range(10, N))


def test_a_regression_refuses_a_constant_label_and_a_positive_class(frame, load):
    with pytest.raises(InputError, match="never varies"):
        load(frame.assign(outcome=3.5), regression=True)
    with pytest.raises(InputError, match="no positive class"):
        load(frame, label="age", positive="50", regression=True)
