"""Who trains, who validates and who tests. A patient is in one split only."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ehr_models.data.files.errors import refuse
from ehr_models.data.files.headers import identifier
from ehr_models.data.files.problems import places_of_rows
from ehr_models.data.files.tables import open_table
from ehr_models.data.files.values import Column
from ehr_models.errors import InputError

SPLITS = ("train", "valid", "test")
TRAIN, VALID, TEST, UNUSED = 0, 1, 2, -1
SET_ASIDE = -2  # unlike an unused patient, kept out of pretraining too
FEWEST_PATIENTS = 5
# A model keeps names and some quantiles. What fewer training patients share could point to one of them.
FEWEST_SHARING = 5
SPELLINGS = {"train": TRAIN, "training": TRAIN, "valid": VALID, "validation": VALID, "val": VALID, "test": TEST}
SPELLINGS |= {"tuning": VALID, "held_out": TEST}  # as MEDS names them
SPLIT_FILE = [
    Column("patient", "name", headings=("patient", "patient_id", "subject_id")),
    Column("split", "text", choices=tuple(SPELLINGS), remedy="write train, valid or test"),
]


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
    """TRAIN, VALID or TEST for each of `patients`, in the proportions of `shares`, with one at least for each share.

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
    for split in (TEST, VALID) if shares[TEST] else (VALID,):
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
    """The split that a file gives each of `patients`, or UNUSED.

    `patients` is everyone in the data, and may repeat. `required` marks those whom the file must list (by default,
    all). Messages give lines, not identifiers, because they may end up in logs.
    """
    names = [str(patient) for patient in patients.tolist()]
    chosen = _listed(path, set(names))
    splits = np.array([chosen.get(name, UNUSED) for name in names], np.int64)
    unlisted = splits == UNUSED if required is None else (splits == UNUSED) & required
    if unlisted.any():
        raise InputError(
            f"{path} is missing {len(np.unique(patients[unlisted])):,} of the cohort's patients. Give each a split."
        )
    require_all_splits(splits if required is None or not required.any() else splits[required], path)
    return splits


def require_all_splits(splits: np.ndarray, path: Path | str, remedy: str = "") -> None:
    for split, name in enumerate(SPLITS):
        if split not in splits:
            raise InputError(
                f"{path} puts none of the cohort's patients in {name}. Each split needs at least one.{remedy}"
            )


def _listed(path: Path, known: set[str]) -> dict[str, int]:
    from ehr_models.data.files.scan import connect  # a served model reads no file

    table = open_table(path, SPLIT_FILE, remedy="A split file has the columns patient (or subject_id) and split.")
    with connect() as scanner:
        listed = scanner.read(table, "SELECT row, patient, split FROM source ORDER BY row", numbered=True)
    chosen, rows, strangers, repeats = {}, dict[str, int](), [], []
    for row, written, split in zip(*(column.tolist() for column in listed.values()), strict=True):
        patient = written if written in known else identifier(written)
        if patient not in known:
            strangers.append(row)
        elif rows.setdefault(patient, row) == row:
            chosen[patient] = SPELLINGS[split]
        elif chosen[patient] != SPELLINGS[split]:
            repeats.append((row, rows[patient]))
    at, problems = places_of_rows(table, [*strangers[:1], *(repeats[0] if repeats else ())]), []
    if strangers:
        problems.append(f"{at[strangers[0]]}: the data has no such patient ({len(strangers):,} in all). Check --data.")
    if repeats:
        again, first = (at[row] for row in repeats[0])
        problems.append(f"{again}: this patient is on {first} too, in another split ({len(repeats):,} in all).")
    refuse(path, problems, "List each of the data's patients once.")
    return chosen
