"""The splits of cross-validation, and splits by time. Neither lets a test patient's label choose who is where."""

from collections.abc import Sequence

import numpy as np

from ehr_models.data.splits import TEST, TRAIN, UNUSED, VALID, by_rarity, shuffled, split_patients
from ehr_models.errors import InputError
from ehr_models.protocol import Design

FEWEST_IN_FOLD = 2
SHIFTED_BEYOND = np.timedelta64(3660, "D")  # from today


def split_fold(
    patients: np.ndarray, shares: Sequence[float], seed: int, design: Design, labels: np.ndarray | None = None
) -> np.ndarray:
    """The split of each of `patients`, who may repeat. Folds follow from the seed and the identifiers alone.

    Those outside the design's fold train and validate, stratified by their own `labels`.

    >>> [np.bincount(split_fold(np.arange(50), (3, 1, 1), 0, Design(folds=5, fold=n))).tolist() for n in (0, 1)]
    [[38, 12], [30, 10, 10]]
    """
    distinct, places = np.unique(patients, return_inverse=True)
    if len(distinct) < FEWEST_IN_FOLD * design.folds:
        raise InputError(
            f"--folds {design.folds} needs {FEWEST_IN_FOLD * design.folds} patients, and the cohort has "
            f"{len(distinct)}. Give fewer --folds."
        )
    folds = np.argsort(shuffled(distinct, seed, "fold")) % design.folds + 1
    splits, rest = np.full(len(patients), TEST), folds[places] != design.fold
    strata = None if labels is None else by_rarity(labels[rest].astype(np.int64))
    splits[rest] = split_patients(patients[rest], (shares[TRAIN], shares[VALID], 0), seed, strata)
    return splits


def split_by_time(
    patients: np.ndarray, dates: np.ndarray, shares: Sequence[float], among: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Each row's split, by its patient's first date. Other patients' rows from the test period are UNUSED.

    The periods come as near to `shares` of the patients `among` the rows as they can with no date in two of them.

    >>> years = np.array(["2001", "2004", "2002", "2003", "2004"], "M8[Y]")
    >>> split_by_time(np.array([1, 1, 2, 3, 4]), years, (2, 1, 1)).tolist()
    [0, -1, 0, 1, 2]
    """
    if dates.max() > np.datetime64("today") + SHIFTED_BEYOND:
        raise InputError(
            "Some dates lie far in the future, as they do where each patient's were shifted for privacy. Those cannot "
            "put patients in order. Give the true dates, or leave out --split-by time."
        )
    order = np.argsort(dates, kind="stable")
    _, earliest, places = np.unique(patients[order], return_index=True, return_inverse=True)
    firsts, owners = dates[order][earliest], places[np.argsort(order)]
    starts, sizes = np.unique(firsts[np.unique(owners[among])], return_counts=True)
    if len(starts) < 3:
        raise InputError(
            f"--split-by time needs patients from three different dates, and these are from {len(starts)}. "
            "Give finer dates, or leave it out."
        )
    from_here = np.cumsum(sizes[::-1])[::-1] / sizes.sum()
    test = 2 + _nearest(from_here[2:], shares[TEST] / sum(shares))
    valid = 1 + _nearest(from_here[1:test] - from_here[test], shares[VALID] / sum(shares))
    splits = np.searchsorted(starts[[valid, test]], firsts[owners], "right")
    return np.where((splits != TEST) & (dates >= starts[test]), UNUSED, splits)


def time_note(dates: np.ndarray, splits: np.ndarray, placed_by: str) -> str:
    """It gives only years: a period's first day is some patient's own."""

    def period(split: int) -> str:
        years = dates[splits == split].astype("M8[Y]")
        return " to ".join(dict.fromkeys(map(str, (years.min(), years.max()))))

    note = (
        f"The split is by time, and a patient is placed by {placed_by}. Training samples are from {period(TRAIN)}, "
        f"validation samples from {period(VALID)} and test samples from {period(TEST)}."
    )
    if late := np.mean(splits == UNUSED):
        share = f"{late:.0%}" if late >= 0.01 else "under 1%"
        note += f" Earlier patients' samples from the test period, {share} of all, are left out."
    return note


def _nearest(shares: np.ndarray, wanted: float) -> int:
    """By ratio, so that a sliver is never preferred to a period that is somewhat too large."""
    return int(np.abs(np.log(shares / wanted)).argmin())
