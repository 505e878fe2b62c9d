"""A dataset in the Medical Event Data Standard, whose codes follow its MIMIC-IV conversion."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ehr_models.data.files.scan import Column, connect, open_table, stamp_of
from ehr_models.data.splits import SET_ASIDE, SPELLINGS
from ehr_models.data.visits.assembly import NO_TIME
from ehr_models.data.visits.events import FLAG, IS_ABNORMAL, UNKNOWN_TIME, timelines_from
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.protocol import Progress, silent
from ehr_models.storage import Arrays, cached

REVISION = 2  # part of the cache key: raise it with any change to what is read
SPLITS_FILE = "metadata/subject_splits.parquet"

PATIENT = Column("patient", "name", headings=("subject_id", "patient_id"))  # as text: hashed ones fill all 64 bits
TIME = Column("time", "time", optional=True)
VISIT = Column("visit", "name", optional=True, headings=("hadm_id", "visit_id"), may_be_absent=True)
ADMISSION, DISCHARGE, DIAGNOSIS = "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE", "DIAGNOSIS//"

# The standard keeps all of a subject's events in one file, so each query can be asked of one file at a time.
PEOPLE = f"""
    SELECT patient, coalesce(min(split_part(code, '//', 2)) FILTER (code NOT LIKE 'MEDS_BIRTH%'), '') AS sex,
           coalesce(epoch_us(min(time) FILTER (code LIKE 'MEDS_BIRTH%')), {UNKNOWN_TIME}) AS born
    FROM source GROUP BY patient"""
# Events that name no visit go by time: a visit ends with the next discharge, and has the diagnoses until then.
STAYS = f"""
    WITH starts AS (SELECT patient, coalesce(visit, time::VARCHAR) AS visit, min(time) AS admitted FROM source
                    WHERE starts_with(code, '{ADMISSION}') AND time NOTNULL GROUP BY ALL),
         ends AS (SELECT patient, visit, max(time) AS time FROM source WHERE starts_with(code, '{DISCHARGE}')
                  GROUP BY patient, visit, CASE WHEN visit ISNULL THEN source.time END),
         stays AS (SELECT starts.*, coalesce(own.time, later.time) AS discharged FROM starts
                   LEFT JOIN ends own ON own.patient = starts.patient AND own.visit = starts.visit
                   ASOF LEFT JOIN (FROM ends WHERE visit ISNULL) later
                       ON later.patient = starts.patient AND starts.admitted < later.time)"""
VISITS = f"""{STAYS}
    SELECT patient, visit, epoch_us(admitted) AS admitted, coalesce(epoch_us(discharged), {UNKNOWN_TIME}) AS discharged
    FROM stays"""
DIAGNOSES = f"""{STAYS}
    SELECT coded.patient,
           coalesce(coded.visit, CASE WHEN coded.time > discharged THEN '' ELSE stays.visit END, '') AS visit,
           split_part(code, '//', -1) AS code, regexp_extract(code, '^{DIAGNOSIS}(.*)//', 1) AS system
    FROM (FROM source WHERE starts_with(code, '{DIAGNOSIS}')) coded
    ASOF LEFT JOIN stays ON stays.patient = coded.patient AND coded.time >= admitted"""
# A numbered item is one item in any unit. A specimen's collection has no result yet.
LABS = f"""
    SELECT patient, regexp_replace(regexp_replace(code, '^LAB//(RESULT//)?', ''), '^([0-9]+)//.*', '\\1') AS item,
           coalesce(epoch_us(time), {NO_TIME}) AS time, {IS_ABNORMAL} AS abnormal
    FROM source WHERE NOT starts_with(code, 'LAB//SPECIMEN_COLLECTED//')"""


def shards_of(folder: Path) -> list[Path]:
    """The files of events. There are none unless `folder` is a MEDS dataset."""
    found = (folder / "data").rglob("*.parquet")
    return sorted(path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts))


def read_meds(folder: Path, protocol: Protocol, cache: Path | None, cpus: int | None, progress: Progress) -> Timelines:
    shards = shards_of(folder)

    def read() -> Arrays:
        code, flag = Column("code", "name"), replace(FLAG, may_be_absent=True)
        tables = [open_table(shard, [PATIENT, TIME, code, VISIT, flag]) for shard in shards]

        def events(what: str, query: str, codes: Sequence[str], *more: Column) -> Iterator[Arrays]:
            columns = PATIENT, TIME, replace(code, only=tuple(codes)), *more
            for done, table in enumerate(tables):
                progress(f"Reading {what}", done / len(tables))
                yield from scanner.stream(replace(table, columns=columns), query)
            progress(f"Reading {what}", 1.0)

        flagged = any(table.heading(flag) for table in tables)
        with connect(cache, cpus, silent) as scanner:
            visits = list(events("visits", VISITS, [ADMISSION, DISCHARGE], VISIT))
            if not any(len(batch["patient"]) for batch in visits):
                raise InputError(
                    f"{folder} has no event whose code starts with {ADMISSION}, so it has no visits. Code its events "
                    f"as {ADMISSION}, {DISCHARGE} and {DIAGNOSIS}SYSTEM//CODE, or export plain tables."
                )
            return timelines_from(
                folder,
                people=events("patients", PEOPLE, ["MEDS_BIRTH", "GENDER//", "SEX//"]),
                visits=visits,
                diagnoses=events("diagnoses", DIAGNOSES, [ADMISSION, DISCHARGE, DIAGNOSIS], VISIT),
                labs=events("labs", LABS, ["LAB//"], flag) if flagged else None,
                protocol=protocol,
            ).to_arrays()

    key = {"files": list(map(stamp_of, shards)), "protocol": protocol, "revision": REVISION}
    return Timelines.from_arrays(cached(cache, "meds-timelines", key, read))


def read_meds_splits(path: Path, patients: np.ndarray) -> np.ndarray:
    """Each patient's split. One who is unlisted, or in a split of another name, is set aside."""
    with connect() as scanner:
        rows = scanner.read(open_table(path, [PATIENT, Column("split", "name")]), "SELECT DISTINCT * FROM source")
    named = dict(zip(rows["patient"], rows["split"], strict=True))
    if repeats := len(rows["patient"]) - len(named):
        raise InputError(f"{path} gives a subject a second split in {repeats:,} of its rows. Keep one row for each.")
    return np.array([SPELLINGS.get(named.get(str(one), "").lower(), SET_ASIDE) for one in patients.tolist()])
