"""A folder of plain tables: visits and diagnoses, and perhaps labs and patients."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ehr_models.data.codes.naming import Coding
from ehr_models.data.files.dates import with_day_order
from ehr_models.data.files.mimic import FORMATS, files_in
from ehr_models.data.files.problems import places_of_rows
from ehr_models.data.files.scan import Scanner
from ehr_models.data.files.values import literal, literals
from ehr_models.data.visits.assembly import NO_TIME
from ehr_models.data.visits.description import Description, read_description
from ehr_models.data.visits.events import UNKNOWN_TIME, timelines_from
from ehr_models.data.visits.flags import is_abnormal
from ehr_models.data.visits.plain_columns import ROLE_NAMES, ROLES, SEVERAL, PlainTable, open_plain_table
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.storage import Arrays

REQUIRED = ("visits", "diagnoses")
# Statuses of a row that says that something did not happen.
VOID = ("refuted", "ruled out", "rule out", "excluded", "entered in error", "cancelled", "canceled", "deleted", "void")
ONLY_THE_DAY = ("date", "lab_date", "labdate")
DAY = 86_400 * 10**6
LOCAL, ZONED = 1, 2


def holds_plain_tables(path: Path) -> bool:
    return _is_description(path) or any(name.partition(".")[0] in REQUIRED for name in files_in(path))


class PlainTables:
    def __init__(self, path: Path) -> None:
        """`path` is the folder, or a description."""
        self.description = read_description(path, ROLE_NAMES, SEVERAL) if _is_description(path) else Description(path)
        self.tables = {
            name: open_plain_table(name, file, self.description.of(name))
            for name in ROLES
            if (file := self._find(name))
        }

    def read(self, scanner: Scanner, protocol: Protocol, coding: Coding) -> Timelines:
        files = with_day_order(scanner, {name: table.file for name, table in self.tables.items()})
        counts: dict[str, int] = {}
        clocks: dict[int, str] = {}

        def stream(name: str, query: str) -> Iterator[Arrays]:
            for rows in scanner.stream(files[name], query, numbered=name in ("visits", "patients")):
                self._check_zones(clocks, name, rows.pop("zones", np.zeros(0, np.int8)))
                if (void := rows.pop("void").astype(bool)).any():
                    counts[f"void_{name}"] = counts.get(f"void_{name}", 0) + int(void.sum())
                    rows = {key: one if key.endswith(".values") else one[~void] for key, one in rows.items()}
                yield rows

        def locate(name: str, row: int | None) -> str:
            return str(files[name].path) + ("" if row is None else f", {places_of_rows(files[name], [row])[row]}")

        streams = {name: stream(name, _query(table)) for name, table in self.tables.items()}
        timelines = timelines_from(
            locate,
            people=streams.get("patients", ()),
            visits=streams["visits"],
            diagnoses=streams["diagnoses"],
            labs=streams.get("labs"),
            protocol=protocol,
            coding=replace(coding, zeros_kept=self.description.of("diagnoses").get("zeros_kept", False)),
        )
        return replace(timelines, counts={**timelines.counts, **counts})

    def _check_zones(self, clocks: dict[int, str], name: str, zones: np.ndarray) -> None:
        found = np.bitwise_or.reduce(zones)
        clocks |= {kind: clocks.get(kind, name) for kind in (LOCAL, ZONED) if found & kind}
        if len(clocks) > 1 and not self.description.time_zone:
            raise InputError(
                f"{self.description.folder}: times in {clocks[ZONED]} have a zone, and some in {clocks[LOCAL]} have "
                'none, so they cannot be put in order. Give the local one in a description: time_zone = "Europe/Paris".'
            )

    def _find(self, name: str) -> Path | None:
        folder = self.description.folder
        if file := self.description.of(name).get("file"):
            return folder / file
        files = files_in(folder)
        found = [files[name + ending] for ending in FORMATS if name + ending in files]
        if len({path.name.lower().removesuffix(".gz") for path in found}) > 1:
            raise InputError(f"{folder} has both {found[0].name} and {found[-1].name}. Remove all but one.")
        if found:
            return found[0]
        if other := next((path for known, path in files.items() if known.partition(".")[0] == name), None):
            raise InputError(f"{other} is of a kind that cannot be read. Save it as {name}.csv or {name}.parquet.")
        if name in REQUIRED or name in self.description.said:
            raise InputError(f"{folder} has no {name} table. Put {name}.csv or {name}.parquet there.")
        return None


def _is_description(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _query(table: PlainTable) -> str:
    """A date without a time of day stands for the day's end, and for a lab its last second.

    So a result is never taken for earlier than it was, and one from the day of discharge still counts. Of a lab's
    several times, such as those of drawing and of reporting, the latest counts.
    """

    def late(time: str, by: int) -> str:
        return f'epoch_us("{time}") + CASE WHEN {time}_has_clock THEN 0 ELSE {by} END'

    def zones(*times: str) -> str:
        kinds = (f'CASE WHEN "{one}" ISNULL THEN 0 WHEN {one}_has_zone THEN {ZONED} ELSE {LOCAL} END' for one in times)
        return f"({' | '.join(kinds)})::TINYINT AS zones"

    if table.name == "visits":
        columns = f"""row, coalesce(visit, '') AS visit, coalesce(epoch_us(admitted), {UNKNOWN_TIME}) AS admitted,
            coalesce({late("discharged", DAY)}, {UNKNOWN_TIME}) AS discharged, {zones("admitted", "discharged")}"""
    elif table.name == "diagnoses":
        codes = [f"coalesce({code}, '')" for code in table.sharing("code")]
        filled = f"list_filter([{', '.join(codes)}], lambda code: code <> '')"
        cells = codes[0] if len(codes) == 1 else f"unnest(CASE WHEN len({filled}) > 0 THEN {filled} ELSE [''] END)"
        columns = f"""coalesce(visit, '') AS visit, {cells} AS code, {_system(table.said)} AS "system\""""
    elif table.name == "labs":
        times = table.sharing("time")
        # A column that only repeats the day of a timed one must not make the result late.
        days = [one.name for one in table.file.columns if one.name in times and one.headings[0] in ONLY_THE_DAY]
        groups = [[late(time, DAY - 10**6) for time in times if (time in days) == last] for last in (False, True)]
        latest = ", ".join(f"greatest({', '.join(group)})" for group in groups if group)
        columns = f"""coalesce(item, '') AS item, coalesce({latest}, {NO_TIME}) AS "time", {zones(*times)},
            {is_abnormal(table.abnormal)} AS abnormal"""
    else:
        born = "coalesce(born, try(make_timestamp(birth_year, 1, 1, 0, 0, 0)))"
        columns = f"row, coalesce(sex, '') AS sex, coalesce(epoch_us({born}), {UNKNOWN_TIME}) AS born"
    void = [f"translate(lower({one}), '-_', '  ') IN ({literals(VOID)})" for one in table.sharing("status")]
    is_void = f"coalesce({' OR '.join(void) or 'false'}, false)::TINYINT"
    # A line of totals has no visit, and must not become a patient.
    patient = "CASE WHEN visit NOTNULL THEN patient END" if table.name == "visits" else "patient"
    return f"SELECT coalesce({patient}, '') AS patient, {columns}, {is_void} AS void FROM source"


def _system(said: Mapping) -> str:
    meanings = "".join(
        f'WHEN lower("system") = {literal(label.lower())} THEN {literal(meaning)} '
        for label, meaning in said.get("systems", {}).items()
    )
    return f"""CASE {meanings} WHEN "system" NOTNULL THEN "system" ELSE {literal(said.get("code_system", ""))} END"""
