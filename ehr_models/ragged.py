"""Lists of different lengths, stored end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`.

    >>> Ragged.from_rows([[4, 7], [], [9]]).take(np.array([2, 0])).tolist()
    [[9], [4, 7]]
    """

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[int]]) -> "Ragged":
        rows = list(rows)
        lengths = np.fromiter(map(len, rows), np.int64)
        return cls(np.fromiter(chain.from_iterable(rows), np.int64), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """The row of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        return Ragged(self.values[np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)], offsets)

    def keep(self, wanted: np.ndarray) -> "Ragged":
        """The same rows with only the values that `wanted` marks."""
        return Ragged(self.values[wanted], offsets_of(wanted)[self.offsets])

    def tolist(self) -> list[list[int]]:
        return [self.values[start:end].tolist() for start, end in zip(self.offsets, self.offsets[1:], strict=False)]


def distinct_per_row(owners: np.ndarray, values: np.ndarray, n_rows: int) -> Ragged:
    """Pairs of a row and a value, in any order, as each row's distinct values, ascending.

    >>> distinct_per_row(np.array([2, 0, 2, 2]), np.array([7, 1, 3, 7]), 3).tolist()
    [[1], [], [3, 7]]
    """
    pairs = np.sort(owners.astype(np.int64) << 32 | values)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return Ragged(pairs & 0xFFFFFFFF, offsets_of(np.bincount(pairs >> 32, minlength=n_rows)))
