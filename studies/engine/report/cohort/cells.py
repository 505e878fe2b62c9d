"""Counts and quartiles by split, with nothing shown that is, or gives away, a cell of under 11 patients.

Shapes: N samples, K kinds of sample, S splits and then all of them, P patients.
"""

from collections.abc import Sequence

import numpy as np

SMALLEST_GROUP = 11
HIDDEN = "hidden"
HIDING = "Hidden: cells of 1 to 10 patients, and those from which a subtraction would give them."
MEDIAN = "median (quartiles)"

Row = tuple[str, ...]  # a section, a name, and a cell for each split and for all


def is_small(count: int | np.integer | np.ndarray) -> np.ndarray:
    return np.logical_and(count > 0, count < SMALLEST_GROUP)


class Cells:
    """Takes values for the samples of all splits, end to end, and gives a cell for each split and one for all."""

    def __init__(self, patients: Sequence[np.ndarray]) -> None:
        self.split_N = np.repeat(np.arange(len(patients)), list(map(len, patients)))
        distinct, self.patient_N = np.unique(np.concatenate(patients), return_inverse=True)
        self.shape_SP = len(patients), len(distinct)
        samples_KS, present_KSP = self._tally(np.zeros_like(self.split_N), 1)
        self.samples_S, self.patients_S = samples_KS[0], present_KSP[0].sum(1)
        self.hidden_S = np.append(_to_hide(present_KSP[0, :-1, None]), is_small(self.patients_S[-1]))

    def totals(self, counts_S: np.ndarray) -> list[str]:
        return [HIDDEN if hidden else f"{count:,}" for count, hidden in zip(counts_S, self.hidden_S, strict=True)]

    def counts(self, kind_N: np.ndarray, n_kinds: int) -> list[list[str]]:
        """A row for each kind. Its splits are hidden all together, or the totals could give one away."""
        samples_KS, present_KSP = self._tally(kind_N.astype(np.int64), n_kinds)
        hidden_KS = np.empty(samples_KS.shape, bool)
        hidden_KS[:, -1] = _to_hide(present_KSP[:, -1:]) | self.hidden_S[-1]
        hidden_KS[:, :-1] = _to_hide(present_KSP, hidden_KS[:, -1] | self.hidden_S.any())[:, None]
        return [
            [
                HIDDEN if hide else f"{n:,} ({n / total:.1%})"
                for n, total, hide in zip(samples, self.samples_S, hidden, strict=True)
            ]
            for samples, hidden in zip(samples_KS, hidden_KS, strict=True)
        ]

    def rows(self, section: str, names: Sequence[str], kind_N: np.ndarray) -> list[Row]:
        return [(section, name, *row) for name, row in zip(names, self.counts(kind_N, len(names)), strict=True)]

    def quartiles(self, values: np.ndarray, samples: np.ndarray | None = None) -> list[str]:
        """Of the values that are not NaN. `samples` has each one's sample, where that is not its place."""
        known = ~np.isnan(values)
        values, samples = values[known], np.flatnonzero(known) if samples is None else samples[known]
        cells = []
        for split in range(self.shape_SP[0] + 1):
            rows = (self.split_N[samples] == split) | (split == self.shape_SP[0])
            if is_small(np.count_nonzero(np.bincount(self.patient_N[samples[rows]]))):
                cells.append(HIDDEN)
            else:
                spread = map(_short, np.percentile(values[rows], [50, 25, 75])) if rows.any() else None
                cells.append("{} ({} to {})".format(*spread) if spread else "")
        return cells

    def _tally(self, kind_N: np.ndarray, n_kinds: int) -> tuple[np.ndarray, np.ndarray]:
        n_splits, n_patients = self.shape_SP
        samples_KS = np.bincount(kind_N * (n_splits + 1) + self.split_N, minlength=n_kinds * (n_splits + 1))
        samples_KS = samples_KS.reshape(n_kinds, -1)
        samples_KS[:, -1] = samples_KS.sum(1)
        present_KSP = np.zeros((n_kinds, n_splits + 1, n_patients), bool)
        present_KSP[kind_N, self.split_N, self.patient_N] = present_KSP[kind_N, -1, self.patient_N] = True
        return samples_KS, present_KSP


def _to_hide(present_KSP: np.ndarray, anyway_K: np.ndarray | bool = False) -> np.ndarray:
    """Of rows whose totals are known: those with a small cell, then the smallest until what is hidden is large."""
    sizes_KS = present_KSP.sum(2)
    hidden_K, sizes_K = np.asarray(is_small(sizes_KS).any(1) | anyway_K), sizes_KS.sum(1)
    for row in np.argsort(sizes_K, kind="stable"):
        if np.count_nonzero(sizes_K[hidden_K]) != 1 and not is_small(present_KSP[hidden_K].any(0).sum(1)).any():
            break
        hidden_K[row] |= sizes_K[row] > 0
    return hidden_K


def _short(number: float) -> str:
    return np.format_float_positional(number, precision=4, fractional=False, trim="-")
