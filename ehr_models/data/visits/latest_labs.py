"""Each patient's latest result of each lab item, from a stream of any length and in any order."""

from collections.abc import Callable

import numpy as np

from ehr_models.errors import InputError
from ehr_models.ragged import Ragged

LARGEST_ITEM = 2**26 - 1
MERGE_AFTER = 2**22  # results, at least


class LatestLabs:
    """Memory grows with the distinct pairs of patient and item, not with the rows.

    A result is one 64-bit number: 31 bits for patient and item, 32 for the seconds before the patient's cut-off, and 1
    that is set if it is normal. Sorted, each pair starts with its latest result and, in a tie, an abnormal one.
    Sorting these is quicker and smaller than DuckDB's grouping, given tens of millions of pairs.
    """

    def __init__(self, n_patients: int) -> None:
        self._n_patients = n_patients
        self._item_bits = 31 - n_patients.bit_length()
        self._items: list[int] = []  # in order of appearance
        self._numbers = np.zeros(LARGEST_ITEM + 1, np.uint32)  # 1 + place in `_items`; untouched pages cost nothing
        self._parts = [np.empty(0, np.uint64)]

    def add(self, patient: np.ndarray, item: np.ndarray, seconds_before: np.ndarray, abnormal: np.ndarray) -> None:
        new = np.unique(item[self._numbers[item] == 0])
        self._numbers[new] = len(self._items) + 1 + np.arange(len(new))
        self._items += new.tolist()
        if len(self._items) >= 2**self._item_bits:
            raise InputError(
                f"With {self._n_patients:,} patients there can be at most {2**self._item_bits - 1:,} lab items. "
                "Leave the rarest out of the lab table."
            )
        pairs = patient.astype(np.uint64) << self._item_bits | self._numbers[item]
        results = pairs << 33 | np.minimum(seconds_before, 2**32 - 1).astype(np.uint64) << 1 | (abnormal == 0)
        self._parts.append(_firsts(results))
        if sum(map(len, self._parts[1:])) > max(len(self._parts[0]), MERGE_AFTER):
            self._merge()

    def finish(self, name: Callable[[int], str] = str) -> tuple[Ragged, Ragged, np.ndarray]:
        """Per patient the items that were measured, and those that were abnormal, as places in the sorted names."""
        self._merge()
        results = self._parts.pop()
        names, places = np.unique(np.array([name(item) for item in self._items], str), return_inverse=True)
        # Number the items by name, because their order of appearance follows the rows'.
        item_mask = np.uint32(2**self._item_bits - 1)
        normal, pairs = results.astype(np.uint8) & 1, (results >> 33).astype(np.uint32)
        del results
        pairs = (pairs & ~item_mask | np.append(0, places).astype(np.uint32)[pairs & item_mask]) << 1 | normal
        pairs.sort()
        offsets = np.searchsorted(pairs, np.arange(self._n_patients + 1, dtype=np.uint32) << self._item_bits + 1)
        measured = Ragged((pairs >> 1 & item_mask).astype(np.min_scalar_type(len(names))), offsets)
        return measured, measured.keep(pairs & 1 == 0), names

    def _merge(self) -> None:
        results = np.concatenate(self._parts)
        self._parts.clear()
        self._parts.append(_firsts(results))


def _firsts(results: np.ndarray) -> np.ndarray:
    results.sort()
    first = np.ones(len(results), bool)
    first[1:] = results[1:] ^ results[:-1] >= 2**33
    return results[first]
