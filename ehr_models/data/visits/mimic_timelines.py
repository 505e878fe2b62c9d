"""Read MIMIC's admissions, diagnoses and labs into timelines, with one pass over the labs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ehr_models.data.codes.systems import unify
from ehr_models.data.files.mimic import SUBJECT, Download, places_of_patients, read_patients, require_unique
from ehr_models.data.files.scan import Column, Scanner, TableFile, connect, stamp_of
from ehr_models.data.visits.assembly import NO_TIME, Diagnoses, LabRows, assemble, places_in
from ehr_models.data.visits.latest_labs import LARGEST_ITEM
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.protocol import Progress, silent
from ehr_models.ragged import Ragged, offsets_of
from ehr_models.storage import Arrays, cached

REVISION = 4  # part of the cache key: raise it with any change to what is read
FIRST_YEAR = 2013  # MIMIC-IV's earlier admissions may be in MIMIC-III too, so the paper leaves them out

HADM = Column("hadm_id", "integer")
ADMISSIONS = [SUBJECT, HADM, Column("admittime", "time"), Column("dischtime", "time")]
DIAGNOSES = {
    3: [HADM, Column("icd9_code", "text", optional=True)],
    4: [HADM, Column("icd_code", "text", optional=True), Column("icd_version", "integer")],
}
LABS = [
    SUBJECT,
    Column("itemid", "integer"),
    Column("charttime", "time", optional=True),
    Column("flag", "text", optional=True, choices=("abnormal", "delta", "normal")),
]
ANCHORS = [SUBJECT, Column("anchor_year", "integer"), Column("anchor_year_group", "text")]


def read_timelines(
    download: Download,
    protocol: Protocol,
    cache: Path | None = None,
    cpus: int | None = None,
    progress: Progress = silent,
) -> Timelines:
    tables = {
        "patients": download.patients_table(),
        "admissions": download.table("admissions", ADMISSIONS),
        "diagnoses": download.table("diagnoses_icd", DIAGNOSES[download.version]),
        "labs": download.table("labevents", LABS),
    }
    if download.version == 4:
        tables["anchors"] = download.table("patients", ANCHORS)

    def read() -> Arrays:
        with connect(cache, cpus, progress) as scanner:
            return _read(scanner, download, tables, protocol).to_arrays()

    key = {"files": [stamp_of(table.path) for table in tables.values()], "protocol": protocol, "revision": REVISION}
    return Timelines.from_arrays(cached(cache, "timelines", key, read))


def _read(scanner: Scanner, download: Download, tables: dict[str, TableFile], protocol: Protocol) -> Timelines:
    patients = read_patients(scanner, download)
    subjects = patients["subject_id"]
    admissions = scanner.read(tables["admissions"], "FROM source ORDER BY subject_id, admittime, dischtime, hadm_id")
    require_unique(admissions["hadm_id"], tables["admissions"], "hadm_id")
    owners = places_of_patients(admissions["subject_id"], patients, tables["admissions"])
    admitted, discharged = (admissions[name].astype("M8[s]") for name in ("admittime", "dischtime"))
    counts = {"patients": len(subjects), "admissions": len(owners)}

    visits = Ragged(np.arange(len(owners)), offsets_of(np.bincount(owners, minlength=len(subjects))))
    if download.version == 4:
        counts["returning_patients_in_any_year"] = int(np.count_nonzero(visits.lengths > 1))
        years = admitted.astype("M8[Y]").astype(np.int64) + 1970
        visits = visits.keep(years - _year_shifts(scanner, tables["anchors"])[owners] >= FIRST_YEAR)
        counts[f"admissions_since_{FIRST_YEAR}"] = len(visits.values)

    diagnoses = _read_codes(scanner, tables["diagnoses"], download.version, admissions["hadm_id"])
    labs = _lab_rows(scanner, tables["labs"], subjects)
    return assemble(patients, visits, admitted, discharged, diagnoses, labs, protocol=protocol, counts=counts)


def _year_shifts(scanner: Scanner, table: TableFile) -> np.ndarray:
    """By how many years at most each patient's dates were moved into the future."""
    shifts = scanner.read(
        table, "SELECT anchor_year - try_cast(anchor_year_group[:4] AS BIGINT) AS shift FROM source ORDER BY subject_id"
    )["shift"]
    if np.ma.is_masked(shifts):
        raise InputError(
            f"{table.path}: anchor_year_group must be a period such as '2014 - 2016', and in "
            f"{np.ma.count_masked(shifts):,} of its rows it is not. Use the file as it was downloaded."
        )
    return shifts


def _read_codes(scanner: Scanner, table: TableFile, version: int, admission_ids: np.ndarray) -> Diagnoses:
    code, system = ("icd9_code", "9") if version == 3 else ("icd_code", "icd_version")
    found = scanner.read(
        table, f"SELECT coalesce({code}, '') AS code, {system} AS system, list(hadm_id) AS ids FROM source GROUP BY ALL"
    )
    if odd := set(found["system"].tolist()) - {9, 10}:
        raise InputError(f"{table.path}: icd_version is {min(odd)} in some rows, but must be 9 or 10. Correct them.")
    standard, system = unify(found["code"].tolist(), found["system"].astype(str).tolist(), table.path, icd9=True)
    kinds = np.repeat(np.arange(len(standard)), [len(ids) for ids in found["ids"]])
    ids = np.concatenate([np.empty(0, np.int64), *found["ids"]])
    return Diagnoses(found["code"], standard, system, kinds, places_in(admission_ids, ids))


LAB_ROWS = f"""SELECT subject_id, itemid, coalesce(epoch_us(charttime), {NO_TIME}) AS time,
                      coalesce(flag = 'abnormal', false)::TINYINT AS abnormal FROM source"""


def _lab_rows(scanner: Scanner, table: TableFile, subjects: np.ndarray) -> Iterator[LabRows]:
    for rows in scanner.stream(table, LAB_ROWS):
        subject, item, time, abnormal = rows.values()
        if item.min(initial=0) < 0 or item.max(initial=0) > LARGEST_ITEM:
            raise InputError(f"{table.path}: an itemid is not from 0 to {LARGEST_ITEM:,}. Use MIMIC's own numbers.")
        # A patient's rows mostly come together, so one search serves a whole run of them.
        starts = np.flatnonzero(np.diff(subject, prepend=subject[:1] - 1))
        places = places_in(subjects, subject[starts], ascending=True)
        yield LabRows(np.repeat(places, np.diff(starts, append=len(subject))), item, time, abnormal)
