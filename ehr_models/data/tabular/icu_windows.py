"""Mean vital signs over sliding windows of ICU stays, from one pass over chartevents. Times are in seconds."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ehr_models.data.files.cache import read_once
from ehr_models.data.files.dates import with_day_order
from ehr_models.data.files.mimic import SUBJECT, Download, places_of_patients, read_patients, require_unique
from ehr_models.data.files.scan import Scanner, connect
from ehr_models.data.files.tables import TableFile
from ehr_models.data.files.values import Column
from ehr_models.data.groups import age_in_years
from ehr_models.protocol import Progress
from ehr_models.storage import Arrays

HOUR = 3600
WINDOW = 4 * HOUR
ADULT_AGE = 18
NEVER = 2**62


class Vital(NamedTuple):
    items: tuple[int, ...]
    low: int
    high: int


# Items and valid ranges are those of the MIMIC-III benchmark of Harutyunyan et al., which the IPDM paper follows.
VITALS = {
    "heart_rate": Vital((211, 220045), 0, 350),
    "systolic_pressure": Vital((51, 442, 455, 6701, 220050, 220179, 225309), 0, 375),
    "diastolic_pressure": Vital((8368, 8440, 8441, 8555, 220051, 220180, 225310), 0, 375),
    "mean_pressure": Vital((52, 456, 6702, 220052, 220181, 225312), 14, 330),
    "respiratory_rate": Vital((614, 615, 618, 220210, 224689, 224690), 0, 300),
    "oxygen_saturation": Vital((646, 834, 220227, 220277), 0, 100),
}


def read_windows(download: Download, stride: int, cache: Path | None, cpus: int | None, progress: Progress) -> Arrays:
    """The download's patients, stays and windows.

    "everyone" lists all patients. "subject", "sex", "age", "start", "death" and "n_windows" have a row for each stay.
    "stay" (a place among those), "step" and each of `VITALS` have one for each window with any vital sign, in order.
    A window holds the `WINDOW` seconds up to and including start + WINDOW + step * stride.
    """
    stay_key = "icustay_id" if download.version == 3 else "stay_id"
    stays = download.table("icustays", [SUBJECT, Column(stay_key, "integer"), *_optional("time", "intime", "outtime")])
    admissions = download.table(
        "admissions",
        [SUBJECT, *_optional("time", "deathtime", "dischtime"), *_optional("integer", "hospital_expire_flag")],
    )
    flags = _optional("integer", "error") if download.version == 3 else []
    events = download.table(
        "chartevents",
        [
            *_optional("integer", stay_key, "itemid"),
            *_optional("time", "charttime"),
            *_optional("number", "valuenum"),
            *flags,
        ],
    )

    tables = {"patients": download.patients_table(), "stays": stays, "admissions": admissions, "events": events}

    def extract() -> Arrays:
        with connect(cache, cpus, progress) as scanner:
            dated = with_day_order(scanner, tables)
            cohort = _read_stays(scanner, download, dated, stay_key, stride)
            return cohort | _average_vitals(scanner, dated["events"], cohort, stay_key, stride, has_errors=bool(flags))

    return read_once(cache, "icu", [table.path for table in tables.values()], {"stride": stride}, extract)


def _optional(kind: Literal["integer", "number", "time"], *names: str) -> list[Column]:
    return [Column(name, kind, optional=True) for name in names]


def _read_stays(
    scanner: Scanner, download: Download, tables: dict[str, TableFile], stay_key: str, stride: int
) -> Arrays:
    table, admissions = tables["stays"], tables["admissions"]
    patients = read_patients(scanner, download, tables["patients"])
    deaths = scanner.read(
        admissions,
        """SELECT subject_id,
                  epoch(min(coalesce(deathtime, CASE WHEN hospital_expire_flag = 1 THEN dischtime END)))::BIGINT AS time
           FROM source GROUP BY subject_id HAVING time NOTNULL""",
    )
    death = np.full(len(patients["subject_id"]), NEVER)
    death[places_of_patients(deaths["subject_id"], patients, admissions)] = deaths["time"]

    stays = scanner.read(
        table,
        f"""SELECT DISTINCT subject_id, {stay_key} AS id, coalesce(epoch(intime), 0)::BIGINT AS start,
                   coalesce(epoch(outtime) - epoch(intime), 0)::BIGINT AS length
            FROM source ORDER BY subject_id, id""",
    )
    require_unique(stays["id"], table, stay_key)
    owners = places_of_patients(stays["subject_id"], patients, table)
    age = age_in_years(patients["born"][owners], stays["start"].astype("M8[s]"))
    lived = np.minimum(stays["length"], death[owners] - stays["start"] - 1)  # a window ends before a death
    return {
        "everyone": patients["subject_id"],
        "id": stays["id"],
        "subject": stays["subject_id"],
        "sex": patients["sex"][owners],
        "age": age,
        "start": stays["start"],
        "death": death[owners],
        "n_windows": np.where(age < ADULT_AGE, 0, np.maximum((lived - WINDOW) // stride + 1, 0)),
    }


def _average_vitals(
    scanner: Scanner, events: TableFile, stays: Arrays, stay_key: str, stride: int, has_errors: bool
) -> Arrays:
    items = np.array([(item, place, v.low, v.high) for place, v in enumerate(VITALS.values()) for item in v.items])
    # Whole thousandths add up to the same in any order, so the means do not depend on the threads.
    means = ", ".join(
        f"coalesce(avg(CASE WHEN vital = {place} THEN thousandths END) / 1000, 'NaN')::FLOAT AS {name}"
        for place, name in enumerate(VITALS)
    )
    windows = scanner.read(
        events,
        f"""WITH measured AS (
                SELECT stay, vital, n_windows, epoch(charttime) - start AS time,
                       round(valuenum * 1000)::INTEGER AS thousandths
                FROM source JOIN items USING (itemid) JOIN stays ON {stay_key} = id
                WHERE valuenum BETWEEN low AND high {"AND coalesce(error, 0) = 0" if has_errors else ""} AND time > 0
            ), spread AS (
                SELECT stay, vital, thousandths, unnest(range(
                    greatest(ceil((time - {WINDOW}) / {stride})::BIGINT, 0),
                    least(ceil(time / {stride})::BIGINT, n_windows))) AS step
                FROM measured
            )
            SELECT stay::INTEGER AS stay, step::INTEGER AS step, {means} FROM spread GROUP BY stay, step""",
        items=dict(zip(("itemid", "vital", "low", "high"), items.T, strict=True)),
        stays={"stay": np.arange(len(stays["id"]))} | {name: stays[name] for name in ("id", "start", "n_windows")},
    )
    order = np.lexsort((windows["step"], windows["stay"]))
    return {name: windows.pop(name)[order] for name in list(windows)}
