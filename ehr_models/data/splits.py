"""Who trains, who validates and who tests. A patient is in one split only."""

import csv
import hashlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ehr_models.data.files.headers import identifier
from ehr_models.data.files.scan import open_text, read_header
from ehr_models.data.files.scan_errors import explained
from ehr_models.errors import InputError

SPLITS = ("train", "valid", "test")
TRAIN, VALID, TEST, UNUSED = 0, 1, 2, -1
SET_ASIDE = -2  # unlike an unused patient, kept out of pretraining too
FEWEST_PATIENTS = 5
SPELLINGS = {"train": TRAIN, "training": TRAIN, "valid": VALID, "validation": VALID, "val": VALID, "test": TEST}
SPELLINGS |= {"tuning": VALID, "held_out": TEST}  # as MEDS names them


def shuffled(patients: np.ndarray, seed: int, purpose: str = "split") -> np.ndarray:
    """An order of `patients` that follows from the seed and their identifiers alone, in every release of NumPy."""
    tickets = b"".join(
        hashlib.blake2b(f"{purpose} {seed} {patient}".encode(), digest_size=8).digest() for patient in patients.tolist()
    )
    return np.argsort(np.frombuffer(tickets, "<u8"), kind="stable")


def by_rarity(labels: np.ndarray) -> np.ndarray:
    """Strata in which a rarer class is higher."""
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]


def queues_by_stratum(
    distinct: np.ndarray, places: np.ndarray, strata: np.ndarray | None, seed: int, purpose: str = "split"
) -> list[np.ndarray]:
    """Each stratum's patients, `shuffled`, as places in `distinct`. Rows have `places`; a patient's highest counts."""
    stratum = np.zeros(len(distinct), np.int64)
    if strata is not None:
        np.maximum.at(stratum, places, np.unique(strata, return_inverse=True)[1])
    order = shuffled(distinct, seed, purpose)
    return [order[stratum[order] == one] for one in np.unique(stratum)]


def split_patients(
    patients: np.ndarray, shares: Sequence[float], seed: int, strata: np.ndarray | None = None
) -> np.ndarray:
    """TRAIN, VALID or TEST for each of `patients`, in the proportions of `shares`, with no split empty.

    A patient may be listed many times, and is then in the highest of its `strata`.

    >>> np.bincount(split_patients(np.arange(7493), (6000, 493, 1000), seed=0)).tolist()
    [6000, 493, 1000]
    """
    distinct, places = np.unique(patients, return_inverse=True)
    if len(distinct) < FEWEST_PATIENTS:
        raise InputError(
            f"The cohort is too small to split into training, validation and test patients: it has {len(distinct)} "
            f"and needs at least {FEWEST_PATIENTS}. Use data with more patients."
        )
    queues = queues_by_stratum(distinct, places, strata, seed)
    splits = np.full(len(distinct), TRAIN)
    for split in (TEST, VALID):
        size = max(1, round(len(distinct) * shares[split] / sum(shares)))
        for place, seats in enumerate(_apportion(size, [len(queue) for queue in queues])):
            splits[queues[place][:seats]] = split
            queues[place] = queues[place][seats:]
    return splits[places]


def _apportion(seats: int, sizes: list[int]) -> np.ndarray:
    """Huntington-Hill: in proportion, but each stratum gets one seat before any gets two, and keeps a member."""
    claims = []
    for size in sizes:
        held = np.arange(size)
        claims.append(np.where(held < size - 1, size / np.sqrt(held * (held + 1) + 1e-18), 0))
    winners = np.argsort(-np.concatenate(claims), kind="stable")[:seats]
    return np.bincount(np.repeat(np.arange(len(sizes)), sizes)[winners], minlength=len(sizes))


def read_split_file(path: Path, patients: np.ndarray, required: np.ndarray | None = None) -> np.ndarray:
    """The split that a CSV file gives each of `patients`, or UNUSED.

    `patients` is everyone in the data, and may repeat. `required` marks those whom the file must list (by default,
    all). Messages give lines, not identifiers, because they may end up in logs.
    """
    names = [str(patient) for patient in patients.tolist()]
    known, chosen, lines = set(names), {}, dict[str, int]()
    for line, patient, split in _rows(path):
        if patient not in known:
            patient = identifier(patient)
        if split not in SPELLINGS:
            raise InputError(f"{path}, line {line}: the split is {split[:30]!r}. Write train, valid or test.")
        if patient not in known:
            raise InputError(f"{path}, line {line}: the data has no such patient. Remove the line, or check --data.")
        if patient in lines:
            raise InputError(f"{path}, line {line}: this patient is on line {lines[patient]} too. List each once.")
        chosen[patient], lines[patient] = SPELLINGS[split], line
    splits = np.array([chosen.get(name, UNUSED) for name in names], np.int64)
    unlisted = splits == UNUSED if required is None else (splits == UNUSED) & required
    if unlisted.any():
        raise InputError(
            f"{path} is missing {len(np.unique(patients[unlisted])):,} of the cohort's patients. Give each a split."
        )
    require_all_splits(splits if required is None or not required.any() else splits[required], path)
    return splits


def require_all_splits(splits: np.ndarray, path: Path, remedy: str = "") -> None:
    for split, name in enumerate(SPLITS):
        if split not in splits:
            raise InputError(
                f"{path} puts none of the cohort's patients in {name}. Each split needs at least one.{remedy}"
            )


def _rows(path: Path) -> list[tuple[int, str, str]]:
    names = ("patient", "patient_id", "subject_id")
    header, separator, lines_above = read_header(path, [*names, "split"])
    patient = next((name for name in names if name in header), None)
    if not separator or patient is None or "split" not in header:
        raise InputError(f"{path} must be a CSV file with the columns patient (or subject_id) and split.")
    with explained(path), open_text(path) as file:
        reader = csv.DictReader(islice(file, lines_above + 1, None), header, restval="", delimiter=separator)
        rows = [(lines_above + 1 + reader.line_num, row[patient].strip(), row["split"].strip()) for row in reader]
    return [(line, name, split.lower()) for line, name, split in rows if name or split]
