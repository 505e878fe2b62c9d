"""Which of the scored samples are of patients whom the model was trained or chosen on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ehr_models.data.files.headers import fold, identifier
from studies.engine.storage.split import SPLITS, StoredSplit
from studies.serving.scored import Labelled

MOST_EQUAL_BY_CHANCE = 0.05  # of the test rows, for equal values to show that a row is the study's


@dataclass(frozen=True)
class Seen:
    samples: np.ndarray | None  # None if it cannot be told
    how: str  # they were found, or why they were not


def find_seen(labelled: Labelled, split: StoredSplit | None) -> Seen:
    if split is None:
        return Seen(None, "the study's private/split.csv was not found. Give --studies the folder that holds the study")
    by_content = _by_content(labelled.digests, split)
    if not labelled.named:
        return by_content
    names, patient_S = np.unique(labelled.patients, return_inverse=True)
    used = _spelled([*split.patients["train"], *split.patients["valid"]])
    seen = np.isin(spelled := _spelled(names.tolist()), used)
    how = "by their identifiers"
    if by_content.samples is not None:  # another export may number the same people afresh
        mostly_equal = 2 * np.bincount(patient_S, by_content.samples) > np.bincount(patient_S)
        if (renamed := mostly_equal & ~seen & ~np.isin(spelled, _spelled(split.patients["test"]))).any():
            seen, how = seen | renamed, "by their identifiers or their rows' values"
    return Seen(seen[patient_S], how)


def _by_content(digests: np.ndarray | None, split: StoredSplit) -> Seen:
    if digests is None or not split.rows:
        return Seen(None, "no column names them, and the study's private folder has no record of its rows")
    used = np.concatenate([split.rows["train"], split.rows["valid"]])
    # After cross-validation nobody is left in test.
    apart, others = (
        (split.rows["test"], used) if len(split.rows["test"]) else (split.rows["valid"], split.rows["train"])
    )
    if np.isin(apart, others).mean() <= MOST_EQUAL_BY_CHANCE:
        return Seen(np.isin(digests, used), "by their rows' values")
    if (places := _places_in_own_file(digests, split)) is not None:
        return Seen(np.isin(np.arange(len(digests)), places[: len(used)]), "by their places in the study's own file")
    return Seen(None, "no column names them, and many rows of this table are equal by chance")


def _places_in_own_file(digests: np.ndarray, split: StoredSplit) -> np.ndarray | None:
    """Where the study's rows are, split after split, if the study numbered them and the file begins with them all."""
    numbers = [patient for name in SPLITS for patient in split.patients[name]]
    rows = np.concatenate([split.rows[name] for name in SPLITS])
    if len(digests) < len(rows) or set(numbers) != set(map(str, range(1, len(rows) + 1))):
        return None
    places = np.array(numbers, np.int64) - 1
    return places if (digests[places] == rows).all() else None


def _spelled(patients: Iterable[object]) -> np.ndarray:
    return np.array([identifier(fold(str(patient))) for patient in patients], str)
