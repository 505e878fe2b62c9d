"""Tables as hospitals export them: each fault, and the cohort that must come of it."""

import os
import re

import pandas as pd
import pytest

from ehr_models.data.next_visit import load_next_visit
from ehr_models.data.splits import SPLITS
from ehr_models.errors import InputError

N = 30
SICK = set(range(0, N, 3))


@pytest.fixture
def tables():
    """Everyone has two visits, and a high creatinine in the first. `SICK` have heart failure in the second."""
    stays = [("2018-05-17 08:00", "2018-05-21 15:00"), ("2019-09-23 10:00", "2019-09-25 11:00")]
    visits = [(p, 10 * p + n, *stay) for p in range(N) for n, stay in enumerate(stays)]
    codes = [(visit, "I50.9" if visit % 10 and p in SICK else "E11.9") for p, visit, *_ in visits]
    return {
        "visits": pd.DataFrame(visits, columns=["patient", "visit", "admitted", "discharged"]).astype(str),
        "diagnoses": pd.DataFrame(codes, columns=["visit", "code"]).astype(str),
        "labs": pd.DataFrame({"patient": range(N), "item": "creatinine", "time": "2018-05-21 14:00", "flag": "H"}),
    }


@pytest.fixture
def load(tables, tmp_path):
    def load(said=None, cache=None, **changed):
        for name, frame in (tables | changed).items():
            frame.to_csv(tmp_path / f"{name}.csv", index=False)
        (tmp_path / "data.toml").write_text(said or "")
        return load_next_visit(tmp_path / "data.toml" if said else tmp_path, task="heart_failure", cache=cache)

    return load


def sick(data):
    splits = [getattr(data, name) for name in SPLITS]
    return {patient for split in splits for patient in split.patients[split.targets.labels == 1].tolist()}


def with_rows(frame, *rows):
    return pd.concat([frame, pd.DataFrame(rows, columns=frame.columns)])


def with_times(frame, change):
    times = [name for name in ("admitted", "discharged", "time") if name in frame]
    return frame.assign(**{name: change(pd.to_datetime(frame[name])) for name in times})


def test_the_clean_tables(load, tables):
    data = load(visits=tables["visits"].rename(columns={"patient": "Person ID"}).assign(ward="east"))
    assert (sick(data), data.counts["cohort_patients"], data.counts["lab_rows_from_cutoff_on"]) == (SICK, N, 0)
    assert "Columns read from visits: patient (Person ID), visit, admitted, discharged. Ignored: ward." in data.notes


@pytest.mark.parametrize(
    ("table", "rows", "counted"),
    [
        ("visits", [(1, 10, "2018-05-17 08:00", "2018-05-21 15:00")], "repeated_admission_rows"),
        ("visits", [(3, 32, "2019-09-23 10:00", "2019-09-24 10:00")], "twin_admissions"),
        ("visits", [(3, 32, "2020-01-01", ""), (3, 33, "2019-01-01", "")], "admissions_without_diagnosis"),
        ("visits", [(3, 32, "1900-01-01", ""), (3, 33, "", ""), (3, 34, "9999-12-31", "")], "admissions_without_start"),
        ("visits", [("NULL", 32, "2020-01-01", ""), ("Total", "", "", "")], "admissions_without_identifier"),
        ("diagnoses", [("", "I50.9"), ("N/A", "I50.9")], "diagnosis_rows_without_admission"),
        ("diagnoses", [(11, "?"), (11, "n/a")], "diagnosis_rows_without_code"),
        ("labs", [(1, "creatinine", "1900-01-01", "N"), (1, "urea", "", "H")], "lab_rows_without_time"),
        ("labs", [(1, "", "2018-05-18", "H")], "lab_rows_without_item"),
    ],
)
def test_rows_that_change_nothing_are_counted(load, tables, table, rows, counted):
    data = load(**{table: with_rows(tables[table], *rows)})
    assert (data.fingerprint, data.counts[counted]) == (load().fingerprint, len(rows))


def test_thousands_marks_in_identifiers(load, tables):
    def marked(table, mark):
        return tables[table].assign(visit=[f"{int(one) + 5000:,}".replace(",", mark) for one in tables[table].visit])

    assert load(visits=marked("visits", ""), diagnoses=marked("diagnoses", ",")).fingerprint == load().fingerprint
    for marks in (("", "."), (".", "")):
        with pytest.raises(InputError, match="both with a dot and without"):
            load(visits=marked("visits", marks[0]), diagnoses=marked("diagnoses", marks[1]))


def test_a_twin_admission_does_not_put_the_answer_in_the_history(load, tables):
    twins = {name: tables[name][tables[name].visit.str.endswith("1")] for name in ("visits", "diagnoses")}
    both = {name: pd.concat([tables[name], rows.assign(visit=rows.visit + "b")]) for name, rows in twins.items()}
    assert load(**both).fingerprint == load().fingerprint


def test_a_stay_around_the_last_visit_is_not_its_history(load, tables):
    around = with_rows(tables["visits"], (3, 32, "2019-09-20 08:00", "2019-09-30 08:00"))
    data = load(visits=around, diagnoses=with_rows(tables["diagnoses"], (32, "I50.9")))
    assert (data.fingerprint, data.counts["admissions_overlapping_the_last"]) == (load().fingerprint, 1)


@pytest.mark.parametrize(("end", "backwards"), [("9999-12-31", 0), ("2017-01-01", 1), ("", 0)])
def test_an_impossible_discharge_is_missing(load, tables, end, backwards):
    tables["visits"].loc[1, "discharged"] = end
    counts = load().counts
    assert (counts["admissions_without_end"], counts.get("admissions_ending_before_start", 0)) == (1, backwards)


def test_what_was_refuted_or_cancelled_did_not_happen(load, tables):
    void = {
        "diagnoses": with_rows(tables["diagnoses"].assign(verification_status="confirmed"), (11, "I50.9", "Refuted")),
        "labs": with_rows(
            tables["labs"].assign(status=""), (1, "creatinine", "2018-05-21 14:30", "N", "entered-in-error")
        ),
    }
    data = load(**void)
    assert (data.fingerprint, data.counts["void_diagnoses"], data.counts["void_labs"]) == (load().fingerprint, 1, 1)


def test_a_result_counts_from_when_it_was_reported(load, tables):
    cultures = tables["labs"].assign(item="culture", result_time="2018-05-24 09:00")
    data = load(labs=pd.concat([tables["labs"], cultures]))
    assert (data.train.vocabulary.labs, data.counts["lab_rows_from_cutoff_on"]) == (("creatinine",), N)
    assert load(labs=tables["labs"].assign(date="2018-05-21")).fingerprint == load().fingerprint


def test_offsets_count_and_times_without_one_need_a_zone(load, tables):
    def at(zone):
        return lambda times: times.dt.tz_localize("Australia/Brisbane").dt.tz_convert(zone).map(pd.Timestamp.isoformat)

    labs = pd.concat([tables["labs"], tables["labs"].assign(item="late", time="2018-05-21 16:00")])
    clean, in_utc = load(labs=labs).fingerprint, with_times(labs, at("UTC"))
    assert load(visits=with_times(tables["visits"], at("Australia/Brisbane")), labs=in_utc).fingerprint == clean
    with pytest.raises(InputError, match=r"times in labs have a zone.*time_zone"):
        load(labs=in_utc)
    assert load('time_zone = "Australia/Brisbane"', labs=in_utc).fingerprint == clean


def test_unknown_flags_are_named_together_and_can_be_explained(load, tables):
    flags = [">", "<", "POS", "Critical High", "HHH", "NEG", "+", "ok", "N", ""] * (N // 10)
    tables["labs"]["flag"] = flags
    with pytest.raises(
        InputError, match=re.escape("line 6: flag is 'HHH', which is unknown, as are '+', 'ok' (9 such")
    ):
        load()
    train = load('[labs]\nabnormal = ["HHH", "+"]\nnormal = "OK"').train
    assert train.labs.lengths.tolist() == [int(flags[p] not in ("NEG", "ok", "N", "")) for p in train.patients]


def test_two_candidates_for_a_role_are_never_settled_by_order(load, tables):
    visits = tables["visits"].rename(columns={"patient": "person_id", "admitted": "start"}).assign(mrn="7", date="x")
    with pytest.raises(InputError, match=r"(?s)2 problems.*patient: person_id, mrn.*admitted: start, date"):
        load(visits=visits)
    said = '[visits]\npatient = "Person ID"\nadmitted = "start"'
    assert load(said, visits=visits).fingerprint == load().fingerprint
    with pytest.raises(InputError, match="could be code: code, diagnosis"):
        load(diagnoses=tables["diagnoses"].assign(diagnosis="words"))


def test_a_description_says_how_the_files_are_written(load, tables, tmp_path):
    wide = with_times(tables["visits"], lambda times: times.dt.strftime("%m/%d/%y %H.%M"))
    wide = wide.assign(main="none", other=tables["diagnoses"].code, version="0")
    said = """
        missing = "None"
        [visits]
        file = "claims.csv"
        date_format = "%m/%d/%y %H.%M"
        [diagnoses]
        file = "claims.csv"
        code = ["main", "other"]
        systems = {0 = "icd10"}"""
    assert load(said, claims=wide).fingerprint == load().fingerprint
    numbered = tables["diagnoses"].rename(columns={"code": "DIAG_2"}).assign(DIAG_1="")
    assert load(diagnoses=numbered).fingerprint == load().fingerprint


@pytest.mark.parametrize(
    ("said", "message"),
    [
        (
            "[visit]\n[labs]\nflag = 1\nitems = 'x'",
            "(?s)3 problems.*visit is unknown.*labs.flag must be text.*labs.items",
        ),
        ("visits = 'a.csv'", r"visits must be \[visits\]"),
        ("[visits]\ndischarged = 'out'", "no column out"),
        ("[visits]\nfile = 'absent.csv'", "absent.csv cannot be read"),
        ("date_format = '%d.%m.%Y'", "must be written as %d.%m.%Y"),
        ("date_format = '%Q'", "date_format"),
        ('time_zone = "Mars\'; --"', "is no time zone"),
        ("[visits", "is not TOML"),
    ],
)
def test_a_wrong_description(load, said, message):
    with pytest.raises(InputError, match=message):
        load(said)


def test_a_name_of_few_patients_is_kept_only_from_a_public_vocabulary(load, tables):
    first, *others = load().train.patients.tolist()[:5]
    cells = [(first, "seen by Dr Quill"), (first, "A22.1"), *((p, "frail") for p in (first, *others))]
    items = [(first, "Quill's assay"), (first, "2160-0"), *((p, "urea") for p in others)]
    vocabulary = load(
        diagnoses=with_rows(tables["diagnoses"], *((10 * p, cell) for p, cell in cells)),
        labs=with_rows(tables["labs"], *((p, item, "2018-05-18", "H") for p, item in items)),
    ).train.vocabulary
    assert (vocabulary.codes, vocabulary.labs) == (("A221", "E119", "I509", "other:frail"), ("2160-0", "creatinine"))


def test_the_cache_misses_a_file_that_kept_its_size_and_date(load, tmp_path):
    assert sick(load(cache=tmp_path / "cache")) == SICK
    before = (path := tmp_path / "diagnoses.csv").stat()
    path.write_text(path.read_text().replace("\n11,E11.9", "\n11,I50.9"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sick(load_next_visit(tmp_path, task="heart_failure", cache=tmp_path / "cache")) == SICK | {1}


def events(stays=((1, 4), (9, 12)), stamp=1, patients=range(N), subject="subject_id"):
    """MEDS without visit numbers. Diagnoses are stamped at each stay's start (0) or end (1)."""
    rows = []
    for patient in patients:
        own = stays if patient % 2 else ((1, 4), (9, 12))
        for stay in own:
            code = "4280" if stay == own[-1] and patient in SICK else "4019"
            named = "HOSPITAL_ADMISSION//X", "HOSPITAL_DISCHARGE//X", f"DIAGNOSIS//ICD//9//{code}"
            rows += [(patient, day, name, None) for day, name in zip((*stay, stay[stamp]), named, strict=True)]
        rows += [(patient, 0, "LAB//RESULT//50912//mg/dL", "abnormal"), (patient, 0, "LAB//pulse//bpm", None)]
    frame = pd.DataFrame(rows, columns=[subject, "time", "code", "flag"])
    return frame.assign(time=pd.to_datetime(frame.time, unit="D", origin="2020-01-01"))


def load_meds(folder, files):
    for name, frame in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(folder / name)
    return load_next_visit(folder, task="heart_failure")


@pytest.mark.parametrize("stamp", [0, 1])
@pytest.mark.parametrize("stays", [((1, 4), (4, 8)), ((1, 1), (4, 4))])
def test_meds_stays_that_touch_or_last_no_time(tmp_path, stays, stamp):
    data = load_meds(tmp_path, {"data/0.parquet": events(stays, stamp)})
    assert (sick(data), data.counts["cohort_patients"], data.counts["admissions_without_end"]) == (SICK, N, 0)
    assert {data.train.vocabulary.codes[code] for code in data.train.codes.values} == {"4019"}
    assert data.train.vocabulary.labs == ("50912",)


def test_meds_diagnoses_dated_without_the_admissions_time_of_day(tmp_path):
    frame = events(stamp=0)
    frame.loc[frame.code.str.contains("ADMISSION"), "time"] += pd.Timedelta(hours=10)
    data = load_meds(tmp_path, {"data/0.parquet": frame[~frame.code.str.contains("DISCHARGE")]})
    assert (sick(data), data.counts["cohort_patients"]) == (SICK, N)


def test_meds_layouts(tmp_path):
    groups = {"train": range(20), "tuning": range(20, 24), "held_out": range(24, N)}
    listed = pd.DataFrame([(p, name) for name, who in groups.items() for p in who], columns=["patient_id", "split"])
    labels = pd.DataFrame({"subject_id": [1], "prediction_time": pd.Timestamp(2021, 1, 1), "boolean_value": True})
    older = {"data/0.parquet": events(subject="patient_id"), "metadata/patient_splits.parquet": listed}
    in_folders = {f"data/{name}/0.parquet": events(patients=who) for name, who in groups.items()}
    for name, files in (("older", older), ("folders", in_folders | {"data/labels.parquet": labels})):
        data = load_meds(tmp_path / name, files)
        assert [getattr(data, split).patients.tolist() for split in SPLITS] == list(map(list, groups.values()))
    assert "1 of the files hold no events, and are not read, such as data/labels.parquet." in data.notes
