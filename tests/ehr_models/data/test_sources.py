import re
from datetime import datetime
from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ehr_models.data.next_visit import load_next_visit
from ehr_models.data.splits import SPLITS
from ehr_models.data.visits.sources import read_source
from ehr_models.errors import InputError
from tests.ehr_models.data.mimic_files import Patient, ordinary, write_csv, write_download
from tests.ehr_models.data.own_files import PATIENTS, as_meds, as_plain_tables, tables


def load(folder, task="diagnosis", **options):
    return load_next_visit(folder, task=task, split_file=folder / "split.csv", **options)


def rewrite(folder, change, pattern="*.csv"):
    for path in folder.glob(pattern):
        path.write_text(change(path.read_text()))
    return folder


def dates(form):
    return partial(re.sub, r"\d{4}-\d\d-\d\d( \d\d:\d\d)?", lambda date: f"{datetime.fromisoformat(date[0]):{form}}")


def samples(timelines):
    """Everyone with a visit, in plain values."""
    codes = [timelines.code_names[row].tolist() for row in timelines.codes.tolist()]
    labs = [
        [timelines.lab_names[row].tolist() for row in one.tolist()] for one in (timelines.labs, timelines.abnormal_labs)
    ]
    return {
        patient: ([(timelines.admitted[v], timelines.discharged[v], codes[v]) for v in visits], *own)
        for patient, visits, *own in zip(timelines.patients.tolist(), timelines.visits.tolist(), *labs, strict=True)
        if visits
    }


@pytest.mark.slow
@pytest.mark.parametrize("convert", [as_plain_tables, as_meds])
@pytest.mark.parametrize(
    ("demo", "protocol", "task"),
    [
        ("mimic-iii-clinical-database-demo-1.4", "paper", "heart_failure"),
        ("mimic-iv-clinical-database-demo-2.2", "sound", "diagnosis"),
    ],
)
def test_the_real_demos_give_the_same_samples_in_every_format(real_data, tmp_path, demo, protocol, task, convert):
    folder = convert(real_data / demo, tmp_path / "own")
    original = load_next_visit(real_data / demo, task=task, protocol=protocol)
    rows = [(patient, name) for name in SPLITS for patient in getattr(original, name).patients]
    write_csv(folder / "split.csv", ["patient", "split"], rows)
    converted = load(folder, task, protocol=protocol)
    assert converted.fingerprint == original.fingerprint
    assert converted.counts["lab_rows"] == original.counts["lab_rows"]


DAYS = st.integers(0, 6)
VISIT = st.tuples(DAYS, st.integers(0, 1), st.lists(st.sampled_from(["042", "4280", "V08"]), min_size=1, max_size=2))
LAB = st.tuples(st.none() | DAYS, st.integers(1, 2), st.sampled_from(["", "abnormal"]))


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(st.lists(st.tuples(st.lists(VISIT, min_size=1, max_size=3), st.lists(LAB, max_size=8)), min_size=8, max_size=8))
def test_touching_visits_and_ties_read_as_in_mimic(tmp_path_factory, people):
    folder = tmp_path_factory.mktemp("formats")
    patients = {
        subject: Patient([(start, start + length, codes) for start, length, codes in visits], labs)
        for subject, (visits, labs) in enumerate(people, 1)
    }
    download = write_download(folder / "mimic", patients | {9: ordinary()})
    expected = samples(read_source(download, "sound")[0])
    for convert in (as_plain_tables, as_meds):
        assert samples(read_source(convert(download, folder / convert.__name__), "sound")[0]) == expected


def test_plain_tables_worked_by_hand(tmp_path):
    data = load(tables(tmp_path), "heart_failure", cache=tmp_path / "cache")
    assert data.train.patients.tolist() == PATIENTS[:6]
    assert (data.train.vocabulary.codes, data.train.vocabulary.labs) == (("4280", "V4581"), ("na", "urea"))
    assert (data.train.labs.tolist(), data.train.targets.labels.tolist()) == ([[0]] * 6, [1] * 5 + [0])
    assert [groups["sex"][0] + groups["age"][0] for groups in (data.valid.groups, data.test.groups)] == [
        "female65-79",
        "unknownunknown",
    ]
    again = load(tmp_path, "heart_failure", cache=tmp_path / "cache", progress=pytest.fail)
    assert (again.fingerprint, again.counts, again.train.vocabulary.system) == (data.fingerprint, data.counts, "ICD-9")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeffAn export\n\n" + text.replace(",", ";").replace("patient", "Patient ID") + "\n",
        lambda text: text.replace("visit,", "EncounterID,").replace(",1,", ",01,", 1).replace(",2,", ",2.0,", 1),
        lambda text: text.replace("Urea", "UREA.", 1).replace(",1,", ",\N{FULLWIDTH DIGIT ONE},", 1),
        dates("%d.%m.%Y %H:%M"),
        dates("%m/%d/%Y %I:%M %p"),
        dates("%d-%b-%Y %H:%M:%S"),
    ],
)
def test_ways_of_saving_plain_tables_read_alike(tmp_path, change):
    def read():
        timelines = read_source(tmp_path, "sound")[0]
        return samples(timelines), timelines.born.tolist()

    clean = tables(tmp_path) and read()
    assert rewrite(tmp_path, change) and read() == clean


@pytest.mark.parametrize(
    ("visits", "seen"),
    [
        ([("2020-01-14", "2020-01-20"), ("2020-03-15", "2020-03-16")], True),
        ([("2020-01-20", ""), ("2020-03-15", "")], True),
        ([("2020-01-14", "2020-01-20"), ("2020-01-20", "2020-01-22")], False),
        ([("2020-01-14 08:00", "2020-01-20 10:00"), ("2020-01-20 18:00", "2020-01-22 10:00")], False),
    ],
)
def test_a_lab_with_only_a_date_is_never_taken_for_earlier_than_it_was(tmp_path, visits, seen):
    write_csv(
        tmp_path / "visits.csv",
        ["patient", "visit", "start", "end"],
        [(1, n, *v) for n, v in enumerate(visits)] + [(1, 2, "2019-01-01", "")],
    )
    write_csv(tmp_path / "diagnoses.csv", ["visit", "code"], [(0, "042"), (1, "042"), (2, "042")])
    write_csv(
        tmp_path / "labs.csv",
        ["patient", "item", "date", "flag"],
        [(1, "a", "2020-01-20", 1), (1, "b", "2020-01-21", 1)],
    )
    assert read_source(tmp_path, "sound")[0].lab_names.tolist() == ["a"] * seen


@pytest.mark.parametrize(
    ("codes", "system", "names", "named"),
    [
        (("i50.23", "E11.9"), ("", ""), ("E119", "I5023"), "ICD-10"),
        (("I50.23", "250.00"), ("ICD-10-CM", "9"), ("25000", "4280", "42823"), "ICD-9"),
        (("I50.23", "428251008"), ("10", "snomed"), ("I5023", "SNOMED:428251008"), "ICD-10"),
        (("G58..", "g58.."), ("Read", "Read"), ("G58..",), "other"),
        (("428251008", "heart failure"), ("", ""), ("428251008",), "other"),
    ],
)
def test_code_systems(tmp_path, codes, system, names, named):
    vocabulary = load(tables(tmp_path, codes, system=system)).train.vocabulary
    assert (vocabulary.codes, vocabulary.system) == (names, named)
    if named == "other":
        with pytest.raises(InputError, match=r"not ICD.*--outcome"):
            load(tmp_path, "heart_failure")
    data = load(tmp_path, outcome=[codes[0]]) if named == "other" else load(tmp_path, "heart_failure")
    assert data.train.targets.labels.tolist() == [1] * 5 + [0]


def test_any_prefix_can_be_the_outcome(tmp_path):
    data = load(tables(tmp_path), outcome=["v45.8", "250"])
    assert data.train.targets.labels.tolist() == [0] * 5 + [1]
    assert (data.train.outcome, data.train.targets.classes[1]) == (("250", "V458"), "code 250 or V458")
    assert "No code in the data starts with 250." in data.notes
    assert load(tmp_path, outcome=["250,V458"]).fingerprint == data.fingerprint
    for prefixes, message in ((["I21"], "No training patient has code I21"), (["."], "empty prefix")):
        with pytest.raises(InputError, match=message):
            load(tmp_path, outcome=prefixes)


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.csv", dates("%m/01/%Y"), "day or the month first"),
        ("visits.csv", dates("%d/%m/%y"), "line 2: admitted is '14/01/20'"),
        ("visits.csv", lambda text: text.replace("admitted", "when"), "no column admitted or"),
        (
            "visits.csv",
            lambda text: text.replace("P-b,2", "P-b,1"),
            r"visits\.csv, line 5: this row repeats a patient's visit",
        ),
        ("visits.csv", lambda text: text.replace("P-b", "1.23457E+11"), "rounded the patient"),
        ("patients.csv", lambda text: text.replace("P-b,F", "P-a,M"), "line 3: this row repeats a patient"),
        ("diagnoses.csv", lambda text: text.replace("patient", "other"), "give each diagnosis its patient"),
        ("diagnoses.csv", lambda text: text.replace("428.0", "38.9"), "saved as numbers"),
        (
            "diagnoses.csv",
            lambda text: text.replace("V45.81", "I10").replace("1,I10", "1,E8801"),
            "E8801 is a code of both",
        ),
        ("labs.csv", lambda text: text.replace(",H", ",odd"), "line 2: flag is 'odd'"),
    ],
)
def test_plain_tables_that_are_wrong_or_ambiguous(tmp_path, pattern, change, message):
    with pytest.raises(InputError, match=message) as raised:
        load(rewrite(tables(tmp_path), change, pattern))
    assert "P-" not in str(raised.value)


def test_a_folder_says_what_it_lacks(tmp_path):
    with pytest.raises(InputError, match=r"MIMIC.*visits\.csv.*MEDS"):
        load(tmp_path)
    data = load(tables(tmp_path, labs=False))
    assert (data.train.vocabulary.labs, data.notes[0]) == ((), "There is no labs table.")
    (tmp_path / "Labs.xlsx").touch()
    with pytest.raises(InputError, match=r"Save it as labs\.csv"):
        load(tmp_path)


def test_meds_follows_its_own_splits_and_sets_the_rest_aside(tmp_path):
    single = Patient([(0, 5, ["4019"])], [(1, 50007, "abnormal")])
    download = write_download(
        tmp_path / "mimic", {s: ordinary() for s in range(1, 8)} | dict.fromkeys([8, 9, 10], single)
    )
    names = ["train", "held_out", "tuning", "train", "train", "prospective", None, "train", "held_out", "prospective"]
    folder = as_meds(download, tmp_path / "meds", splits=[one for one in enumerate(names, 1) if one[1]])
    data = load_next_visit(folder, task="diagnosis", split_seed=3)
    assert [getattr(data, name).patients.tolist() for name in SPLITS] == [[1, 4, 5], [3], [2]]
    assert data.counts["pretraining_patients"] == 4
    assert "sets 2 of the cohort aside" in data.notes[0]
    write_csv(folder / "split.csv", ["patient", "split"], [(s, SPLITS[s % 3]) for s in range(1, 8)])
    assert load(folder).test.patients.tolist() == [2, 5]


def test_meds_with_only_the_standard_columns_goes_by_time_and_has_no_labs(tmp_path):
    patients = {
        1: Patient([(0, 5, ["042"]), (9, 12, ["4280"]), (20, 21, ["V08"])], [(1, 7, "abnormal")]),
        2: ordinary(),
    }
    download = write_download(tmp_path / "mimic", patients)
    expected = samples(read_source(download, "sound")[0])
    bare, source = read_source(as_meds(download, tmp_path / "bare", drop=["hadm_id", "flag"]), "sound")
    assert samples(bare) == {patient: (visits, [], []) for patient, (visits, _, _) in expected.items()}
    assert "no column `flag`" in source.notes[0]
    older = read_source(as_meds(download, tmp_path / "older", newer=False), "sound")[0]
    assert samples(older) == expected
    assert (older.sex.tolist(), older.born[0]) == (["male", "female"], np.datetime64("2100-06-01"))
