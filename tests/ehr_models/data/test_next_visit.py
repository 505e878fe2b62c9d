import csv
import gzip
import random
import subprocess
import sys
from collections import defaultdict

import duckdb
import numpy as np
import pytest

from ehr_models.data.next_visit import STRATIFY_BELOW, Source, load_next_visit, next_visit_data
from ehr_models.data.synthetic import write_mimic
from ehr_models.data.visits.histories import fingerprint_of
from ehr_models.data.visits.sources import read_source
from ehr_models.errors import InputError
from tests.ehr_models.data.mimic_files import Patient, ordinary, write_csv, write_download

PROTOCOLS = ["sound", "paper"]
DEMOS = {3: "mimic-iii-clinical-database-demo-1.4", 4: "mimic-iv-clinical-database-demo-2.2"}


def load(folder, changes, task="diagnosis", version=3, held_out=(), **options):
    """Patients 1 to 3 train, 4 validates and 5 tests. All are ordinary but for `changes`."""
    write_download(folder, {subject: ordinary() for subject in range(1, 6)} | changes, version)
    rows = [(1, "train"), (2, "train"), (3, "train"), (4, "valid"), *((subject, "test") for subject in (5, *held_out))]
    split_file = write_csv(folder / "split.csv", ["patient", "split"], rows)
    return load_next_visit(folder, task=task, split_file=split_file, **options)


def named(rows, names):
    return [[names[number] for number in row] for row in rows.tolist()]


def labs_of(split):
    return named(split.labs, split.vocabulary.labs)


@pytest.mark.parametrize(
    ("protocol", "labs", "days", "pooled_codes"),
    [
        ("sound", ["50011", "50013", "50016"], [50, 0], ["042", "25000", "V4581"]),
        ("paper", ["50011", "50013", "50016", "50017"], [100, 50], ["4280"]),
    ],
)
def test_a_patient_worked_by_hand(tmp_path, protocol, labs, days, pooled_codes):
    visits = [(50, 55, ["V45.81", "042"]), (100, 105, ["4280"]), (0, 5, ["25000", "042", "042", ""])]
    results = [
        *[(-30, 1, "abnormal")],  # outpatient
        *[(2, 2, "abnormal"), (51, 2, "")],  # recovered
        *[(2, 3, ""), (51, 3, "ABNORMAL")],  # worsened
        *[(51, 4, "delta"), (None, 5, "abnormal")],
        *[(52, 6, "abnormal"), (52, 6, "")],  # a tie
        *[(55, 7, "abnormal"), (100, 8, "abnormal")],  # exactly at each cut-off
    ]
    data = load(
        tmp_path, {1: Patient(visits, [(day, 50010 + item, flag) for day, item, flag in results])}, protocol=protocol
    )
    train, codes = data.train, data.pool.vocabulary.codes
    assert codes == ("042", "25000", "4019", "4280", "V4581")
    assert train.visits.tolist() == [[0, 1], [2], [3]]
    assert named(train.codes, codes)[:2] == [["042", "25000"], ["042", "V4581"]]
    assert named(train.targets.codes, codes)[0] == ["4280"]
    assert train.days[:2].tolist() == days
    assert labs_of(train)[0] == labs_of(data.pool)[0] == labs
    assert named(data.pool.codes, codes)[0] == pooled_codes
    assert (train.groups["sex"][0], train.groups["age"][0]) == ("male", "45-64")
    assert data.counts["lab_rows_without_time"] == data.counts["diagnosis_rows_without_code"] == 1
    assert any("work-up" in note for note in data.notes) == (protocol == "paper")


@pytest.mark.parametrize(
    ("protocol", "visits", "cutoff"),
    [
        ("sound", [(0, 5), (100, 105)], 5),
        ("paper", [(0, 5), (100, 105)], 100),
        ("sound", [(0, 50), (20, 30)], 20),  # the target begins before the input ends
        ("paper", [(0, 50), (20, 30)], 20),
        ("sound", [(0, 5)], 5),
        ("paper", [(0, 5)], 0),
    ],
)
def test_labs_at_or_after_the_cutoff_change_nothing(tmp_path, protocol, visits, cutoff):
    def fingerprint(*days):
        labs = [(-9, 50001, "abnormal"), *(row for day in days for row in [(day, 50001, ""), (day, 50007, "abnormal")])]
        patient = Patient([(*visit, ["4019"]) for visit in visits], labs)
        changes = dict.fromkeys([1, 4, 5] if len(visits) > 1 else [6], patient)
        return load(tmp_path, changes, protocol=protocol).fingerprint

    assert fingerprint() == fingerprint(cutoff, cutoff + 1, cutoff + 500) != fingerprint(cutoff - 1 / 86_400)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_held_out_patients_reach_neither_vocabulary_nor_pool(tmp_path, protocol):
    labs = [(-1, 50007, "abnormal")]
    strange = Patient([(0, 5, ["V08", "4019"]), (9, 12, ["042", "V08"])], labs)
    plain = load(tmp_path, {}, protocol=protocol)
    changed = load(
        tmp_path, {4: strange, 5: strange, 6: Patient([(0, 5, ["4019"])], labs)}, held_out=[6], protocol=protocol
    )
    assert changed.pool.fingerprint == plain.pool.fingerprint
    assert fingerprint_of(changed.train) == fingerprint_of(plain.train)
    assert changed.fingerprint != plain.fingerprint
    assert (changed.test.codes.tolist(), changed.test.targets.codes.tolist()) == ([[0, 1]], [[1, 2]])
    assert changed.counts["unseen_codes_in_test"] == 2


def test_each_cohort_rule_is_counted(tmp_path):
    labs = [(1, 50007, "abnormal")]
    others = {
        6: Patient([(0, 5, ["4019"]), (9, 12, [])], labs),
        7: Patient([(0, 5, ["4019"])]),
        8: Patient([(0, 5, ["042"])], labs),
        9: Patient([(0, 5, ["042", "4019"])], labs),
        10: Patient([], labs),
    }
    data = load(tmp_path, others)
    assert list(data.counts.items())[:2] == [("patients", 10), ("admissions", 15)]
    expected = {
        "lab_rows": 9,
        "lab_rows_of_patients_without_admission": 1,
        "returning_patients": 6,
        "returning_patients_fully_coded": 5,
        "single_visit_patients": 3,
        "single_visit_patients_with_code_and_lab": 2,
        "single_visit_patients_with_known_code": 1,
        "pretraining_patients": 4,
    }
    assert {name: data.counts[name] for name in expected} == expected
    assert (labs_of(data.pool)[-1], data.pool.codes.tolist()[-1]) == (["50007"], [0])


def test_mimic_iv_maps_icd10_and_drops_early_admissions(tmp_path):
    changes = {
        1: ordinary(["10:I5084", "10:U071"]),  # neither is in the mappings
        2: ordinary(["10:I10", "10:E8342"]),
        3: Patient([(0, 5, ["042"]), (800, 805, ["E8342"]), (900, 905, ["4280"])], years="2011 - 2013"),
        6: Patient(ordinary().visits, years="2008 - 2010"),
    }
    data = load(tmp_path, changes, "heart_failure", version=4)
    assert data.pool.vocabulary.codes == ("2752", "4019", "4280", "4289", "E8342", "ICD-10:U071")
    assert data.train.targets.labels.tolist() == [1, 0, 1]
    assert data.train.targets.classes == ("no heart failure", "heart failure")
    assert [data.counts[name] for name in ("unmapped_icd10_rows", "admissions_since_2013")] == [2, 10]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("patients.csv", "\n2,", "\n1,", "repeats a subject_id"),
        ("admissions.csv", ",101,", ",100,", "repeats a hadm_id"),
        ("admissions.csv", "\n2,", "\n9,", "patients table lacks in 2"),
        ("diagnoses_icd.csv", "4019", "42", "leading zeros"),
        ("diagnoses_icd.csv", "100,4019", "100,", "too small to split.* 4 of those"),
        ("labevents.csv", "abnormal", "", "flagged 'abnormal'"),
        ("labevents.csv", "abnormal", "H", "line 2: flag is 'H'"),
        ("labevents.csv", "50001", "-1", "itemid"),
        ("labevents.csv", "2150-01-02", "2150-13-02", "line 2: charttime"),
    ],
)
def test_tables_that_make_no_cohort(tmp_path, file, old, new, message):
    path = write_download(tmp_path, {subject: ordinary() for subject in range(1, 6)}) / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_next_visit(tmp_path, task="diagnosis")


@pytest.mark.parametrize("file", ["patients.csv", "admissions.csv", "diagnoses_icd.csv", "labevents.csv"])
def test_a_table_without_rows_gets_a_message(tmp_path, file):
    path = write_download(tmp_path, {subject: ordinary() for subject in range(1, 6)}) / file
    path.write_text(path.read_text().splitlines()[0])
    with pytest.raises(InputError):
        load_next_visit(tmp_path, task="diagnosis")


@pytest.mark.parametrize("size", [40, STRATIFY_BELOW])
def test_labels_shape_only_a_small_cohorts_split(tmp_path, size):
    def cohort(failing, task="heart_failure"):
        write_download(tmp_path, {s: ordinary(["4280" if s in failing else "4019"]) for s in range(1, size + 1)})
        return load_next_visit(tmp_path, task=task)

    healthy = cohort([], "diagnosis")
    held_out = healthy.test.patients.tolist()
    failing = [*held_out, healthy.train.patients[0]]
    failure, diagnosis = cohort(failing), cohort(failing, "diagnosis")
    assert (failure.test.patients.tolist() == held_out) == (size == STRATIFY_BELOW)
    assert failure.valid.targets.labels.any() == (size < STRATIFY_BELOW)
    assert failure.valid.patients.tolist() == diagnosis.valid.patients.tolist()
    assert failure.pool.fingerprint == diagnosis.pool.fingerprint
    assert failure.fingerprint != diagnosis.fingerprint


def test_a_large_cohort_is_sampled_by_the_seed_or_by_a_split_file(tmp_path):
    timelines = read_source(write_download(tmp_path, {s: ordinary() for s in range(1, 51)}), "sound")[0]

    def sample(**options):
        data = next_visit_data(timelines, Source("", (8, 1, 1), 20), outcome=None, protocol="sound", **options)
        assert len(data.pool.labs) == len(data.train.patients)
        return [split.patients.tolist() for split in (data.train, data.valid, data.test)]

    assert list(map(len, sample())) == [16, 2, 2]
    assert set().union(*sample()) != set().union(*sample(split_seed=1))
    file = write_csv(tmp_path / "split.csv", ["patient", "split"], [(7, "train"), (8, "valid"), (9, "test")])
    assert sample(split_file=file) == [[7], [8], [9]]


@pytest.mark.parametrize("ending", ["csv.gz", "parquet"])
def test_row_order_and_file_format_do_not_matter(tmp_path, ending):
    original, other = write_mimic(tmp_path / "a", patients=60, labs_per_visit=200), tmp_path / "b" / "hosp"
    other.mkdir(parents=True)
    for path in original.glob("*.csv"):
        header, *rows = path.read_text().splitlines(keepends=True)
        random.Random(0).shuffle(rows)
        packed = other / f"{path.stem.lower()}.csv.gz"
        packed.write_bytes(gzip.compress("".join([header.lower(), *rows]).encode(), 1))
        if ending == "parquet":
            duckdb.read_csv(str(packed)).to_parquet(str(other / f"{path.stem}.parquet"))
            packed.unlink()
    first, second = (load_next_visit(folder, task="diagnosis") for folder in (original, other.parent))
    assert (first.fingerprint, first.counts) == (second.fingerprint, second.counts)


def test_the_cache_serves_both_tasks_until_a_file_or_the_protocol_changes(tmp_path):
    folder = write_mimic(tmp_path / "data", patients=40, labs_per_visit=50)

    def reads(task="diagnosis", **options):
        steps = []
        data = load_next_visit(folder, task=task, cache=tmp_path / "c", progress=lambda *s: steps.append(s), **options)
        assert data.fingerprint == load_next_visit(folder, task=task, **options).fingerprint
        return bool(steps)

    assert [reads(), reads("heart_failure", split_seed=1), reads(protocol="paper")] == [True, False, True]
    write_mimic(folder, patients=40, labs_per_visit=50, shuffle_labs=True)
    assert reads()


def test_loading_imports_neither_torch_nor_pandas(tmp_path):
    write_download(tmp_path, {subject: ordinary(["10:I10"]) for subject in range(1, 6)}, version=4)
    program = (
        "import pathlib, sys; from ehr_models.data.next_visit import load_next_visit;"
        "load_next_visit(pathlib.Path(sys.argv[1]), task='diagnosis'); print({'torch', 'pandas'} & set(sys.modules))"
    )
    ran = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    assert (ran.stdout, ran.stderr) == ("set()\n", "")


@pytest.mark.parametrize("task", ["diagnosis", "heart_failure"])
@pytest.mark.parametrize("version", DEMOS)
def test_the_real_demos_have_their_published_counts(real_data, version, task):
    expected = {
        3: {"admissions": 129, "diagnosis_rows": 1761, "lab_rows": 76_074, "returning_patients": 14},
        4: {"admissions": 275, "diagnosis_rows": 4506, "lab_rows": 107_727, "returning_patients": 34}
        | {"returning_patients_in_any_year": 48},
    }[version] | {"patients": 100}
    data = load_next_visit(real_data / DEMOS[version], task=task)
    assert {name: data.counts[name] for name in expected} == expected
    assert sum(len(split.targets) for split in (data.train, data.valid, data.test)) == expected["returning_patients"]
    assert "smoke test" in data.notes[-1]
    assert not data.synthetic


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_real_demo_matches_a_plain_reading(real_data, protocol):
    def rows_by(key, name):
        grouped = defaultdict(list)
        with (real_data / DEMOS[3] / name).open(newline="") as file:
            for row in csv.DictReader(file):
                grouped[int(row[key])].append(row)
        return grouped

    stays, labs = rows_by("subject_id", "ADMISSIONS.csv"), rows_by("subject_id", "LABEVENTS.csv")
    diagnoses = rows_by("hadm_id", "DIAGNOSES_ICD.csv")
    train = load_next_visit(real_data / DEMOS[3], task="diagnosis", protocol=protocol).train
    for place, patient in enumerate(train.patients):
        *inputs, target = visits = sorted(stays[patient], key=lambda row: row["admittime"])
        cutoff = target["admittime"] if protocol == "paper" else inputs[-1]["dischtime"]
        ordered = sorted((row["charttime"], row["flag"] == "abnormal", row["itemid"]) for row in labs[patient])
        latest = {item: abnormal for time, abnormal, item in ordered if time < cutoff}
        assert labs_of(train)[place] == sorted(item for item in latest if latest[item])
        codes = [sorted({row["icd9_code"] for row in diagnoses[int(visit["hadm_id"])]}) for visit in visits]
        assert named(train.codes.take(np.array(train.visits.tolist()[place])), train.vocabulary.codes) == codes[:-1]
        assert named(train.targets.codes, train.vocabulary.codes)[place] == codes[-1]
