"""A dataset in the Medical Event Data Standard, whose codes follow its MIMIC-IV conversion."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ehr_models.data.codes.naming import Coding
from ehr_models.data.files.headers import identifier
from ehr_models.data.files.scan import Scanner, connect
from ehr_models.data.files.tables import TableFile, open_table, read_header
from ehr_models.data.files.values import Column
from ehr_models.data.splits import SET_ASIDE, SPELLINGS
from ehr_models.data.visits.assembly import NO_TIME
from ehr_models.data.visits.events import UNKNOWN_TIME, timelines_from
from ehr_models.data.visits.flags import FLAG, is_abnormal
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.protocol import silent
from ehr_models.storage import Arrays

SPLITS_FILES = ("metadata/subject_splits.parquet", "metadata/patient_splits.parquet")  # its name now, and before
SPLIT_FOLDERS = {"train", "tuning", "held_out"}

PATIENT = Column("patient", "name", headings=("subject_id", "patient_id"))  # as text: hashed ones fill all 64 bits
TIME = Column("time", "time", optional=True)
CODE = Column("code", "name")
VISIT = Column("visit", "text", optional=True, headings=("hadm_id", "visit_id"), may_be_absent=True)
ANY_FLAG = replace(FLAG, may_be_absent=True)
ADMISSION, DISCHARGE, DIAGNOSIS, RESULT = "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE", "DIAGNOSIS//", "LAB//RESULT//"

# The standard keeps all of a subject's events in one file, so each query can be asked of one file at a time.
PEOPLE = f"""
    SELECT 0 AS row, patient, coalesce(min(split_part(code, '//', 2)) FILTER (code NOT LIKE 'MEDS_BIRTH%'), '') AS sex,
           coalesce(epoch_us(min(time) FILTER (code LIKE 'MEDS_BIRTH%')), {UNKNOWN_TIME}) AS born
    FROM source GROUP BY patient"""
# Events that name no visit go by time. Where a patient has as many discharges as admissions, they pair off in order,
# which also serves visits that end as they begin. Otherwise a visit ends with a discharge up to the next admission.
STAYS = f"""
    WITH starts AS (SELECT *, row_number() OVER by_time AS turn, count(*) OVER (PARTITION BY patient) AS turns,
                           lead(admitted) OVER by_time AS following
                    FROM (SELECT patient, coalesce(visit, time::VARCHAR, 'undated') AS visit, min(time) AS admitted
                          FROM source WHERE starts_with(code, '{ADMISSION}') GROUP BY ALL)
                    WINDOW by_time AS (PARTITION BY patient ORDER BY admitted)),
         ends AS (FROM source WHERE starts_with(code, '{DISCHARGE}') AND time NOTNULL),
         own AS (SELECT patient, visit, max(time) AS time FROM ends WHERE visit NOTNULL GROUP BY ALL),
         loose AS (SELECT patient, time, row_number() OVER (PARTITION BY patient ORDER BY time) AS turn,
                          count(*) OVER (PARTITION BY patient) AS turns FROM ends WHERE visit ISNULL),
         stays AS (SELECT starts.patient, starts.visit, admitted, coalesce(
                       own.time, CASE WHEN paired.time BETWEEN admitted AND coalesce(following, 'infinity')
                                      THEN paired.time END,
                       CASE WHEN later.time <= coalesce(following, 'infinity') THEN later.time END) AS discharged
                   FROM starts LEFT JOIN own ON own.patient = starts.patient AND own.visit = starts.visit
                   LEFT JOIN loose paired
                       ON paired.patient = starts.patient AND paired.turn = starts.turn AND paired.turns = starts.turns
                   ASOF LEFT JOIN loose later ON later.patient = starts.patient AND starts.admitted < later.time)"""
VISITS = f"""{STAYS}
    SELECT 0 AS row, patient, visit, coalesce(epoch_us(admitted), {UNKNOWN_TIME}) AS admitted,
           coalesce(epoch_us(discharged), {UNKNOWN_TIME}) AS discharged FROM stays"""
# A diagnosis from the moment at which one visit ends and another begins goes where the file's others are stamped.
DIAGNOSES = f"""{STAYS},
         placed AS (
            SELECT coded.*, latest.visit AS current, latest.admitted, latest.discharged,
                   CASE WHEN former.discharged = coded.time THEN former.visit END AS ending,
                   CASE WHEN date_trunc('day', upcoming.admitted) = coded.time THEN upcoming.visit END AS later_that_day
            FROM (FROM source WHERE starts_with(code, '{DIAGNOSIS}')) coded
            ASOF LEFT JOIN stays latest ON latest.patient = coded.patient AND coded.time >= latest.admitted
            ASOF LEFT JOIN stays former ON former.patient = coded.patient AND coded.time > former.admitted
            ASOF LEFT JOIN stays upcoming ON upcoming.patient = coded.patient AND coded.time < upcoming.admitted),
         habit AS (SELECT count(*) FILTER (time = admitted AND ending ISNULL AND time IS DISTINCT FROM discharged)
                          > count(*) FILTER (time = discharged AND time > admitted) AS at_start FROM placed)
    SELECT patient, split_part(code, '//', -1) AS code, regexp_extract(code, '^{DIAGNOSIS}(.*)//', 1) AS system,
           coalesce(visit, CASE WHEN NOT at_start THEN ending END, CASE WHEN time <= discharged THEN current END,
                    later_that_day, CASE WHEN discharged ISNULL THEN current END, '') AS visit
    FROM placed, habit"""
# A numbered item is one item in any unit. MIMIC numbers what is charted at the bedside from 220000.
LABS = f"""
    SELECT patient, regexp_replace(regexp_replace(code, '^LAB//(RESULT//)?', ''), '^([0-9]+)//.*', '\\1') AS item,
           coalesce(epoch_us(time), {NO_TIME}) AS time, {is_abnormal()} AS abnormal
    FROM source WHERE NOT regexp_matches(code, '^LAB//(SPECIMEN_COLLECTED//|2[23][0-9]{{4}}(//|$))')"""


def shards_of(folder: Path) -> list[Path]:
    """The files under data/. There are none unless `folder` is a MEDS dataset."""
    found = (folder / "data").rglob("*.parquet")
    return sorted(path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts))


class Meds:
    def __init__(self, folder: Path) -> None:
        self.folder, headers = folder, {shard: read_header(shard, ()) for shard in shards_of(folder)}
        # Labels, and tables of splits or of codes, are not events.
        events = [shard for shard, header in headers.items() if {"time", "code"} <= set(header.names)]
        broken = [shard for shard, header in headers.items() if len({"time", "code"} & set(header.names)) == 1]
        columns = [PATIENT, TIME, CODE, VISIT, ANY_FLAG]
        with_subjects = [shard for shard in broken if set(PATIENT.headings) & set(headers[shard].names)]
        self.tables = [open_table(shard, columns, headers[shard]) for shard in (*with_subjects, *events) or headers]
        self.has_labs = any(table.heading(ANY_FLAG) for table in self.tables)
        self.notes = []
        if not self.has_labs:
            self.notes.append("No lab is read, because the events have no column `flag` to say which are abnormal.")
        if others := [str(shard.relative_to(folder)) for shard in headers if shard not in events]:
            self.notes.append(f"{len(others):,} of the files hold no events, and are not read, such as {others[0]}.")

    def read(self, scanner: Scanner, protocol: Protocol, coding: Coding) -> Timelines:
        progress, scanner = scanner.progress, replace(scanner, progress=silent)

        def events(what: str, query: str, codes: Sequence[str], *more: Column) -> Iterator[Arrays]:
            columns = PATIENT, replace(CODE, only=tuple(codes)), *more
            for done, table in enumerate(self.tables):
                progress(f"Reading {what}", done / len(self.tables))
                yield from scanner.stream(replace(table, columns=columns), query)
            progress(f"Reading {what}", 1.0)

        def labs() -> Iterator[Arrays]:
            """Where results are marked as such, other LAB events are vital signs and the like."""
            result = (replace(CODE, only=(RESULT,)),)
            found = (scanner.read(replace(table, columns=result), "FROM source LIMIT 1") for table in self.tables)
            marked = any(len(rows["code"]) for rows in found)
            yield from events("labs", LABS, [RESULT if marked else "LAB//"], TIME, ANY_FLAG)

        visits = list(events("visits", VISITS, [ADMISSION, DISCHARGE], TIME, VISIT))
        if not any(len(batch["patient"]) for batch in visits):
            raise InputError(
                f"{self.folder} has no event whose code starts with {ADMISSION}, so it has no visits. Code its events "
                f"as {ADMISSION}, {DISCHARGE} and {DIAGNOSIS}SYSTEM//CODE, or export plain tables."
            )
        return timelines_from(
            lambda table, row: f"{self.folder}, among its {table}",
            people=events("patients", PEOPLE, ["MEDS_BIRTH", "GENDER//", "SEX//"], replace(TIME, kind="birth")),
            visits=visits,
            diagnoses=events("diagnoses", DIAGNOSES, [ADMISSION, DISCHARGE, DIAGNOSIS], TIME, VISIT),
            labs=labs() if self.has_labs else None,
            protocol=protocol,
            coding=coding,
        )

    def own_splits(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """By a file of splits or, failing that, by the folders that the events are in."""
        files = [path for name in SPLITS_FILES if (path := self.folder / name).exists()]
        listed = [(open_table(path, [PATIENT, Column("split", "name")]), "") for path in files]
        placed = [(table, table.path.relative_to(self.folder / "data").parts[0].lower()) for table in self.tables]
        if not listed and SPLIT_FOLDERS.issubset(split for _, split in placed):
            listed = [(replace(table, columns=(PATIENT,)), split) for table, split in placed]
        return partial(self._splits, listed) if listed else None

    def _splits(self, listed: list[tuple[TableFile, str]], patients: np.ndarray) -> np.ndarray:
        """One who is unlisted, or in a split of another name, is set aside."""
        pairs = set()
        with connect() as scanner:
            for table, split in listed:
                rows = scanner.read(table, "SELECT DISTINCT * FROM source")
                splits = rows.get("split", [split] * len(rows["patient"]))
                pairs |= set(zip(map(identifier, rows["patient"]), map(str.lower, splits), strict=True))
        named = dict(pairs)
        if repeats := len(pairs) - len(named):
            raise InputError(f"{self.folder} gives {repeats:,} of its subjects a second split. Give each one.")
        return np.array([SPELLINGS.get(named.get(str(one), ""), SET_ASIDE) for one in patients.tolist()])
