"""Read MIMIC's admissions, diagnoses and labs into timelines, with one pass over the labs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ehr_models.data.codes.icd import ICD9
from ehr_models.data.codes.naming import Coding, Diagnoses
from ehr_models.data.files.dates import with_day_order
from ehr_models.data.files.mimic import SUBJECT, Download, places_of_patients, read_patients, require_unique
from ehr_models.data.files.scan import Scanner, connect
from ehr_models.data.files.tables import TableFile
from ehr_models.data.files.values import Column
from ehr_models.data.visits.assembly import NO_TIME, LabRows, assemble, places_in
from ehr_models.data.visits.latest_labs import LARGEST_ITEM
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.ragged import Ragged, offsets_of

FIRST_YEAR = 2013  # MIMIC-IV's earlier admissions may be in MIMIC-III too, so the paper leaves them out

HADM = Column("hadm_id", "integer")
ADMISSIONS = [SUBJECT, HADM, Column("admittime", "time"), Column("dischtime", "time")]
VERSIONS = ("9", "10", "9.0", "10.0")
DIAGNOSES = {
    3: [HADM, Column("icd9_code", "text", optional=True)],
    4: [HADM, Column("icd_code", "text", optional=True), Column("icd_version", "text", choices=VERSIONS)],
}
LABS = [
    SUBJECT,
    Column("itemid", "integer"),
    Column("charttime", "time", optional=True),
    Column("flag", "text", optional=True, choices=("abnormal", "delta", "normal")),
]
REPORTED = Column("storetime", "time", optional=True, may_be_absent=True)  # MIMIC-III has only the time of drawing
STAYS = """SELECT subject_id, hadm_id, admittime, dischtime, count(*) AS rows FROM source
           GROUP BY ALL ORDER BY subject_id, admittime, dischtime, hadm_id"""
ANCHORS = [SUBJECT, Column("anchor_year", "integer"), Column("anchor_year_group", "text")]
ROUGH_YEARS = (
    "MIMIC-IV's years are the earliest that anchor_year_group allows. The true ones may be up to two later, so "
    "neighbouring periods overlap by as much."
)


class Mimic:
    def __init__(self, download: Download) -> None:
        self.download = download
        self.tables = {
            "patients": download.patients_table(),
            "admissions": download.table("admissions", ADMISSIONS),
            "diagnoses": download.table("diagnoses_icd", DIAGNOSES[download.version]),
            "labs": download.table("labevents", [*LABS, REPORTED]),
        }
        if download.version == 4:
            self.tables["anchors"] = download.table("patients", ANCHORS)

    def read(self, scanner: Scanner, protocol: Protocol, coding: Coding) -> Timelines:
        coding = replace(coding, system=coding.system or ICD9)
        return _read(scanner, self.download, with_day_order(scanner, self.tables), protocol, coding)


def _read(
    scanner: Scanner, download: Download, tables: dict[str, TableFile], protocol: Protocol, coding: Coding
) -> Timelines:
    patients = read_patients(scanner, download, tables["patients"])
    subjects = patients["subject_id"]
    admissions = scanner.read(tables["admissions"], STAYS)
    require_unique(admissions["hadm_id"], tables["admissions"], "hadm_id")
    owners = places_of_patients(admissions["subject_id"], patients, tables["admissions"])
    admitted, discharged = (admissions[name].astype("M8[s]") for name in ("admittime", "dischtime"))
    counts = {"patients": len(subjects), "admissions": int(admissions["rows"].sum())}
    if repeats := counts["admissions"] - len(owners):
        counts["repeated_admission_rows"] = repeats

    visits = Ragged(np.arange(len(owners)), offsets_of(np.bincount(owners, minlength=len(subjects))))
    if download.version == 4:
        counts["returning_patients_in_any_year"] = int(np.count_nonzero(visits.lengths > 1))
        years = admitted.astype("M8[Y]").astype(np.int64) + 1970
        visits = visits.keep(years - _year_shifts(scanner, tables["anchors"])[owners] >= FIRST_YEAR)
        counts[f"admissions_since_{FIRST_YEAR}"] = len(visits.values)

    diagnoses = _read_codes(scanner, tables["diagnoses"], download.version, admissions["hadm_id"])
    labs = _lab_rows(scanner, tables["labs"], subjects, protocol)
    # As in the paper, a patient with an admission that has no diagnosis is later left out of the cohort.
    return assemble(
        patients,
        visits,
        admitted,
        discharged,
        diagnoses,
        labs,
        protocol=protocol,
        coding=coding,
        counts=counts,
        join_twins=protocol != "paper",
        as_in_mimic=True,
    )


def year_shifts(download: Download, cache: Path | None) -> np.ndarray:
    """What to take from the years of each patient, in ascending order, to have the earliest that they can truly be."""
    if download.version == 3:
        raise InputError(
            "MIMIC-III shifts each patient's dates by a secret amount, so --split-by time cannot put patients in "
            "order. Leave it out, or use MIMIC-IV."
        )
    table = download.table("patients", ANCHORS)
    with connect(cache) as scanner:
        return _year_shifts(scanner, table)


def _year_shifts(scanner: Scanner, table: TableFile) -> np.ndarray:
    """By how many years at most each patient's dates were moved into the future."""
    shifts = scanner.read(
        table,
        """SELECT min(anchor_year - try_cast(anchor_year_group[:4] AS BIGINT)) AS shift
           FROM source GROUP BY subject_id ORDER BY subject_id""",
    )["shift"]
    if np.ma.is_masked(shifts):
        raise InputError(
            f"{table.path}: anchor_year_group must be a period such as '2014 - 2016', and in "
            f"{np.ma.count_masked(shifts):,} of its rows it is not. Use the file as it was downloaded."
        )
    return shifts


def _read_codes(scanner: Scanner, table: TableFile, version: int, admission_ids: np.ndarray) -> Diagnoses:
    code, system = ("icd9_code", "'9'") if version == 3 else ("icd_code", "icd_version")
    found = scanner.read(
        table, f"SELECT coalesce({code}, '') AS code, {system} AS system, list(hadm_id) AS ids FROM source GROUP BY ALL"
    )
    kinds = np.repeat(np.arange(len(found["code"])), [len(ids) for ids in found["ids"]])
    ids = np.concatenate([np.empty(0, np.int64), *found["ids"]])
    cells, labels = found["code"].tolist(), found["system"].tolist()
    return Diagnoses(cells, labels, kinds, places_in(admission_ids, ids), lambda visit: str(table.path))


def _lab_rows(scanner: Scanner, table: TableFile, subjects: np.ndarray, protocol: Protocol) -> Iterator[LabRows]:
    """A result counts from when it was reported. The paper counts it from when it was drawn."""
    reported = protocol != "paper" and table.heading(REPORTED)
    known = "greatest(charttime, storetime)" if reported else "charttime"
    query = f"""SELECT subject_id, itemid, coalesce(epoch_us({known}), {NO_TIME}) AS time,
                       coalesce(flag = 'abnormal', false)::TINYINT AS abnormal FROM source"""
    for rows in scanner.stream(table if reported else replace(table, columns=table.columns[:-1]), query):
        subject, item, time, abnormal = rows.values()
        if item.min(initial=0) < 0 or item.max(initial=0) > LARGEST_ITEM:
            raise InputError(f"{table.path}: an itemid is not from 0 to {LARGEST_ITEM:,}. Use MIMIC's own numbers.")
        # A patient's rows mostly come together, so one search serves a whole run of them.
        starts = np.flatnonzero(np.diff(subject, prepend=subject[:1] - 1))
        places = places_in(subjects, subject[starts], ascending=True)
        yield LabRows(np.repeat(places, np.diff(starts, append=len(subject))), item, time, abnormal)
