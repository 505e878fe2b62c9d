"""A made-up MIMIC-III download, for demos and benchmarks.

Patients have conditions. A condition brings its own diagnosis codes for some visits in a row, so codes recur. It turns
its own labs abnormal one visit before it is first coded, so labs know something about the next visit that codes do not.

Shapes: P patients, V visits, K conditions.
"""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from ehr_models.data.codes.icd import HEART_FAILURE, ICD9, billable
from ehr_models.data.files.mimic import SYNTHETIC_MARKER
from ehr_models.errors import InputError
from ehr_models.ragged import offsets_of
from ehr_models.storage import digest, replacing

REVISION = 1  # names the demo's folder: raise it with any change to what is written
DEMO: dict[str, Any] = {"patients": 3000, "labs_per_visit": 90}
FULL_SIZE: dict[str, Any] = {
    "patients": 46_520,
    "returning": 7_500,
    "labs_per_visit": 472,
    "codes": 4_950,
    "lab_items": 697,
    "conditions": 200,
}

DAY = 86_400
MOST_VISITS = 42
CODES_PER_CONDITION = 6
CONDITION_LASTS_VISITS = 4
LAB_ROWS_AT_ONCE = 200_000

Fields = dict[str, np.ndarray]  # a table's columns, as byte strings


@dataclass(frozen=True)
class _Visits:
    patient: np.ndarray
    number: np.ndarray  # among the patient's, from 0
    admitted: np.ndarray  # seconds from 1970
    discharged: np.ndarray
    subject_id: np.ndarray
    hadm_id: np.ndarray


def demo_folder(cache: Path) -> Path:
    """The small demo download under `cache`, written on first use."""
    folder = cache / f"synthetic-mimic-{digest(DEMO, REVISION)}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = Path(mkdtemp(prefix=".partial-", dir=cache))
        try:
            write_mimic(partial, **DEMO).rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another run was quicker
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def write_mimic(
    folder: Path,
    *,
    patients: int,
    labs_per_visit: int,
    seed: int = 0,
    shuffle_labs: bool = False,
    returning: int | None = None,
    codes: int = 200,
    lab_items: int = 60,
    conditions: int = 20,
) -> Path:
    """Write four tables into `folder`. `DEMO` and `FULL_SIZE` are sets of arguments.

    Half of the patients return, unless `returning` says how many. With `shuffle_labs` each patient's lab flags follow
    another patient's conditions, and all else stays the same.
    """
    if folder.exists() and any(folder.iterdir()) and not (folder / SYNTHETIC_MARKER).exists():
        raise InputError(f"{folder} holds other files, which synthetic ones could overwrite. Give an empty folder.")
    with replacing(folder / SYNTHETIC_MARKER) as marker:
        marker.write(b"These patients are made up. Results on them say nothing about real ones.\n")
    rng = np.random.default_rng(seed)
    visits = _visits(rng, patients, patients // 2 if returning is None else returning)
    onset_PK = _onsets(rng, patients, conditions)
    donors = rng.permutation(patients)
    _write(folder / "PATIENTS.csv", [_patients(rng, visits)])
    _write(folder / "ADMISSIONS.csv", [_admissions(visits)])
    _write(folder / "DIAGNOSES_ICD.csv", [_diagnoses(rng, visits, onset_PK, codes)])
    lab_onset_PK = onset_PK[donors] if shuffle_labs else onset_PK
    _write(folder / "LABEVENTS.csv", _labs(rng, visits, lab_onset_PK, lab_items, labs_per_visit))
    return folder


def _visits(rng: np.random.Generator, patients: int, returning: int) -> _Visits:
    # Quantiles of a Lomax distribution: two in three who return do so once, and a few dozens of times.
    further = 2.13 * (((np.arange(returning) + 0.5) / returning) ** (-1 / 3) - 1)
    lengths_P = np.ones(patients, np.int64)
    lengths_P[rng.permutation(patients)[:returning]] = np.minimum(2 + further, MOST_VISITS)
    patient = np.repeat(np.arange(patients), lengths_P)
    first = offsets_of(lengths_P)[patient]
    stay, gap = (
        ((least + rng.exponential(mean, len(patient))) * DAY).astype(int) for least, mean in ((1, 8), (3, 200))
    )
    elapsed = offsets_of(stay + gap)
    start_P = np.datetime64("2100-01-01", "s").astype(int) + rng.integers(90 * 365 * DAY, size=patients)
    admitted = start_P[patient] + elapsed[:-1] - elapsed[first]
    number, hadm_id = np.arange(len(patient)) - first, 100_001 + rng.permutation(len(patient))
    return _Visits(patient, number, admitted, admitted + stay, _digits(patient + 1), _digits(hadm_id))


def _onsets(rng: np.random.Generator, patients: int, conditions: int) -> np.ndarray:
    """The visit at which each patient's each condition is first coded, which may be before the first or never."""
    chance_K = 0.8 * _falling(conditions, flatness=8, power=1.2)  # of starting at a given visit
    waits_PK = rng.geometric(chance_K, (patients, conditions))
    return (np.minimum(waits_PK, 100) - CONDITION_LASTS_VISITS + 1).astype(np.int8)


def _patients(rng: np.random.Generator, visits: _Visits) -> Fields:
    first = visits.number == 0
    age = (rng.normal(63, 16, first.sum()).clip(18, 89) * 365.25).astype(int)
    return {
        "SUBJECT_ID": visits.subject_id[first],
        "GENDER": rng.choice([b'"F"', b'"M"'], first.sum()),
        "DOB": _times((visits.admitted[first] // DAY - age) * DAY),
    }


def _admissions(visits: _Visits) -> Fields:
    return {
        "SUBJECT_ID": visits.subject_id,
        "HADM_ID": visits.hadm_id,
        "ADMITTIME": _times(visits.admitted),
        "DISCHTIME": _times(visits.discharged),
    }


def _diagnoses(rng: np.random.Generator, visits: _Visits, onset_PK: np.ndarray, n_codes: int) -> Fields:
    listed = np.array(billable(ICD9))
    failure = np.strings.startswith(listed, HEART_FAILURE[ICD9])
    own = CODES_PER_CONDITION * onset_PK.shape[1]
    # A condition's codes are neighbours in the ICD tree. The first and commonest condition is heart failure.
    others = listed[~failure]
    runs = others[: len(others) // CODES_PER_CONDITION * CODES_PER_CONDITION].reshape(-1, CODES_PER_CONDITION)
    names = np.concatenate([listed[failure][:CODES_PER_CONDITION], rng.permutation(runs).ravel()])[:n_codes]
    names[own:] = rng.permutation(names[own:])

    since_VK = visits.number.astype(np.int8)[:, None] - onset_PK[visits.patient]
    visit, condition = np.nonzero((since_VK >= 0) & (since_VK < CONDITION_LASTS_VISITS))
    which, rank = np.nonzero(rng.random((len(visit), CODES_PER_CONDITION)) < np.linspace(0.9, 0.3, CODES_PER_CONDITION))
    chance_visit = np.repeat(np.arange(len(visits.patient)), 1 + rng.poisson(3, len(visits.patient)))
    chance_code = own + rng.choice(n_codes - own, len(chance_visit), p=_falling(n_codes - own, flatness=10, power=1))
    visit, code = np.divmod(
        np.union1d(
            visit[which] * n_codes + condition[which] * CODES_PER_CONDITION + rank, chance_visit * n_codes + chance_code
        ),
        n_codes,
    )
    return {
        "SUBJECT_ID": visits.subject_id[visit],
        "HADM_ID": visits.hadm_id[visit],
        "SEQ_NUM": _digits(1 + np.arange(len(visit)) - np.searchsorted(visit, visit)),
        "ICD9_CODE": np.array([f'"{name}"' for name in names], "S")[code],
    }


def _labs(
    rng: np.random.Generator, visits: _Visits, onset_PK: np.ndarray, n_items: int, per_visit: int
) -> Iterator[Fields]:
    # Routine tests fill most rows, but every item occurs.
    shares = _falling(n_items, flatness=40, power=2.5)
    lottery = np.repeat(np.arange(n_items), np.ceil(shares * 100_000).astype(int))
    item_ids, values = _digits(50_800 + np.arange(n_items)), (np.arange(1, 1000) / 10).astype("S4")
    quoted_values = np.array([b'"' + value + b'"' for value in values])
    step = max(1, LAB_ROWS_AT_ONCE // per_visit)
    for start in range(0, len(visits.patient), step):
        visit = np.repeat(np.arange(start, min(start + step, len(visits.patient))), per_visit)
        item = lottery[rng.integers(len(lottery), size=len(visit))]
        time = rng.integers(visits.admitted[visit] - DAY, visits.discharged[visit]) // 60 * 60
        since = visits.number[visit] - onset_PK[visits.patient[visit], item % onset_PK.shape[1]]
        abnormal = rng.random(len(visit)) < np.where((since >= -1) & (since < CONDITION_LASTS_VISITS), 0.95, 0.03)
        value = rng.integers(len(values), size=len(visit))
        yield {
            "SUBJECT_ID": visits.subject_id[visit],
            "HADM_ID": np.where(time < visits.admitted[visit], b"", visits.hadm_id[visit]),
            "ITEMID": item_ids[item],
            "CHARTTIME": _times(time),
            "VALUE": quoted_values[value],
            "VALUENUM": values[value],
            "VALUEUOM": np.full(len(visit), b'"mg/dL"'),
            "FLAG": np.where(abnormal, b'"abnormal"', b""),
        }


def _falling(n: int, flatness: float, power: float) -> np.ndarray:
    """Shares that fall with rank, as the frequencies of codes and tests do."""
    weights = (np.arange(n) + float(flatness)) ** -power
    return weights / weights.sum()


def _digits(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(f"S{len(str(numbers.max()))}")


@cache
def _clock() -> np.ndarray:
    two = [b"%02d" % number for number in range(60)]
    return np.array([b" %s:%s:%s" % (hour, minute, second) for hour in two[:24] for minute in two for second in two])


def _times(seconds: np.ndarray) -> np.ndarray:
    days, in_day = np.divmod(seconds, DAY)
    dates = np.arange(days.min(), days.max() + 1).astype("M8[D]").astype("S10")
    return np.strings.add(dates[days - days.min()], _clock()[in_day])


def _write(path: Path, parts: Iterable[Fields]) -> None:
    with replacing(path) as file:
        written = 0
        for part in parts:
            n_rows = len(part["SUBJECT_ID"])
            fields = {"ROW_ID": _digits(written + 1 + np.arange(n_rows))} | part
            if not written:
                file.write(",".join(f'"{name}"' for name in fields).encode() + b"\n")
            # Side by side, byte strings are a CSV file but for the zero bytes that pad them.
            cells = [cell for values in fields.values() for cell in (values, np.full(n_rows, b","))]
            file.write(np.rec.fromarrays([*cells[:-1], np.full(n_rows, b"\n")]).tobytes().translate(None, b"\0"))
            written += n_rows
