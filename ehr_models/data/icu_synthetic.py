"""Invented ICU stays in the format of MIMIC-IV. Vital signs drift as a death comes near."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from ehr_models.data.files.mimic import SYNTHETIC_MARKER
from ehr_models.data.tabular.icu_windows import HOUR
from ehr_models.storage import replacing

DEMO_STAYS, DEMO_HOURS = 300, 16
DEATH_SHARE = 0.2
ROWS_PER_BATCH = 1_000_000
# Item, usual value, change by the time of death, noise.
SIGNS = np.array(
    [
        (220045, 84, 24, 11),
        (220179, 121, -28, 15),
        (220180, 65, -12, 10),
        (220181, 79, -17, 11),
        (220210, 19, 7, 4),
        (220277, 97, -6, 2),
    ]
)
OTHER_ITEMS = (221000, 224000)  # a range with no vital sign


def write_icu(folder: Path, *, stays: int, mean_hours: float, rows: int = 0, seed: int = 0) -> None:
    """Each stay has six vital signs an hour. Other items fill chartevents up to `rows`, a batch at a time."""
    rng = np.random.default_rng(seed)
    hours = np.ceil(3 + rng.exponential(mean_hours - 3.5, stays)).astype(np.int64)
    start = np.datetime64("2150-01-01", "s") + rng.integers(0, 365 * 24 * 60, stays) * 60
    frame = pd.DataFrame(
        {
            "subject_id": 10_000_000 + np.arange(stays),
            "hadm_id": 20_000_000 + np.arange(stays),
            "stay_id": 30_000_000 + np.arange(stays),
            "intime": start,
            "outtime": start + hours * HOUR,
            "hours": hours,
            "dies": rng.random(stays) < DEATH_SHARE,
        }
    )
    tables = {
        "hosp/patients.csv": frame[["subject_id"]].assign(
            gender=rng.choice(["F", "M"], stays),
            anchor_age=rng.integers(18, 92, stays),
            anchor_year=2150,
            anchor_year_group=np.resize([f"{year} - {year + 2}" for year in range(2008, 2021, 3)], stays),
        ),
        "hosp/admissions.csv": frame[["subject_id", "hadm_id"]].assign(
            admittime=frame.intime,
            dischtime=frame.outtime,
            deathtime=frame.outtime.where(frame.dies),
            hospital_expire_flag=frame.dies.astype(int),
        ),
        "icu/icustays.csv": frame[["subject_id", "hadm_id", "stay_id", "intime", "outtime"]],
    }
    with replacing(folder / SYNTHETIC_MARKER) as file:
        file.write(b"These patients are generated. None is real.\n")
    for name, table in tables.items():
        with replacing(folder / name) as file:
            table.to_csv(file, index=False)

    rows = max(rows, len(SIGNS) * hours.sum())
    rows_so_far = hours.cumsum() * rows // hours.sum()
    frame["rows"] = np.diff(rows_so_far, prepend=0)
    with replacing(folder / "icu/chartevents.csv") as file:
        for place, (_, batch) in enumerate(frame.groupby(rows_so_far // ROWS_PER_BATCH)):
            csv.write_csv(_events(rng, batch), file, csv.WriteOptions(include_header=place == 0))


def demo_folder(cache: Path) -> Path:
    """A small generated download under `cache`, written once."""
    folder = cache / "synthetic-icu"
    if not (folder / "icu/chartevents.csv").exists():  # it is written last
        write_icu(folder, stays=DEMO_STAYS, mean_hours=DEMO_HOURS)
    return folder


def _events(rng: np.random.Generator, stays: pd.DataFrame) -> pa.Table:
    sizes = stays["rows"].to_numpy()
    owner = np.repeat(np.arange(len(stays)), sizes)
    stay = {name: stays[name].to_numpy()[owner] for name in stays}
    place = np.arange(len(owner)) - (sizes.cumsum() - sizes)[owner]
    # Each hour takes an equal run of its stay's rows, and the vital signs open the run.
    hour = place * stay["hours"] // stay["rows"]
    in_hour = place + (-hour * stay["rows"]) // stay["hours"]
    sign = in_hour % len(SIGNS)
    item, usual, change, noise = SIGNS[sign].T

    nearness = stay["dies"] * np.exp((hour - stay["hours"]) / 30)
    own_level = rng.normal(size=(len(stays), len(SIGNS)))[owner, sign]
    value = (usual + change * nearness + noise * (own_level + rng.normal(size=len(owner))) * 0.8).round()
    value = pa.array(np.where(item == 220277, value.clip(max=100), value).astype(np.int64))
    time = pa.array(stay["intime"] + (hour * HOUR + HOUR // 2).astype("m8[s]"))
    return pa.table(
        {
            **{name: stay[name] for name in ("subject_id", "hadm_id", "stay_id")},
            "caregiver_id": rng.integers(10_000, 99_999, len(owner)),
            "charttime": time,
            "storetime": time,
            "itemid": np.where(in_hour < len(SIGNS), item, rng.integers(*OTHER_ITEMS, len(owner))),
            "value": value,
            "valuenum": value,
            "valueuom": pa.repeat("units", len(owner)),
            "warning": np.zeros(len(owner), np.int8),
        }
    )
