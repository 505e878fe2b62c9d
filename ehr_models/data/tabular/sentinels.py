"""Numbers that seem to stand for "missing", such as -99 among creatinines. Only the user knows, so they are asked."""

import re

import numpy as np

MOST_MARKS = 3  # at one end of a column, as in 777, 888 and 999
NEIGHBOURS = 5  # on each side


def suspected_marks(numbers: np.ndarray) -> dict[float, int]:
    """Each suspect value, with its number of cells.

    >>> suspected_marks(np.array([0.8, -99, 1.1, 0.9, -99, 2.4]))
    {-99.0: 2}
    """
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    # A mark at one end stretches the range that would show a mark at the other, so the lower end is tried twice.
    low = _detached(-values[::-1], counts[::-1], lowest=True)
    high = len(values) - _detached(values[low:], counts[low:], lowest=False)
    low = max(low, _detached(-values[:high][::-1], counts[:high][::-1], lowest=True))
    heaped = (place for place in np.flatnonzero(counts >= 5).tolist() if _is_heaped(values, counts, place))
    return {float(values[at]): int(counts[at]) for at in sorted({*range(low), *range(high, len(values)), *heaped})}


def _detached(values: np.ndarray, counts: np.ndarray, *, lowest: bool) -> int:
    """How many of the last of the rising `values` are marks. With `lowest`, they are the column's negated."""
    for size in range(min(MOST_MARKS, len(values) - 1), 0, -1):
        rest, marks, cells = values[:-size], values[-size:], counts[-size:]
        nines = [_nines(mark) for mark in marks]
        # Zero is too often a true value, such as the dose of those who take none.
        if marks[0] <= 0 or not all(
            n > 1 or (mark % 1 == 0 and k > 2) for mark, k, n in zip(marks, cells, nines, strict=True)
        ):
            continue
        gap, spread = marks[0] - rest[-1], rest[-1] - rest[0]
        if lowest and rest[-1] <= 0 and len(rest) > 1:  # nothing else is negative
            apart = gap > 3 * np.median(np.diff(rest))
        elif nines[0] > 1:
            apart = gap > spread * (0.25 if cells[0] > 2 else 1 if nines[0] > 2 else 2)
        elif marks[-1] == 9:
            apart = len(rest) > 1 and gap >= max(spread, 3)
        else:
            apart = (len(rest) >= 10 or nines[-1] > 1) and gap > 2 * spread and cells.sum() >= 5
        if apart:
            return size
    return 0


def _is_heaped(values: np.ndarray, counts: np.ndarray, place: int) -> bool:
    """Whether a row of nines within the column's range is far commoner than the values around it."""
    if _nines(values[place]) < 2:
        return False
    around = np.r_[counts[max(place - NEIGHBOURS, 0) : place], counts[place + 1 : place + 1 + NEIGHBOURS]]
    return len(around) >= NEIGHBOURS and counts[place] > 5 * around.max() + 3


def _nines(value: float) -> int:
    """The whole digits of a number such as -99 or 999.9, and 0 for any other."""
    found = re.fullmatch(r"(9+)\.(0|9+)", str(abs(value)))
    return len(found[1]) if found else 0
