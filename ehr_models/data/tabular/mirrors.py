"""Features that all but determine the label, such as the outcome in other words.

Shapes: S samples, V distinct values, C classes.
"""

import numpy as np

from ehr_models.data.splits import FEWEST_SHARING
from ehr_models.data.tabular.records import Records
from ehr_models.metrics import NumberTargets

MOST_ERRORS = 0.1  # of those that always guessing the commonest class makes
LEAST_CORRELATION = 0.995  # of ranks, with a label that is a number
FEWEST_AMOUNTS = 20
FEW_VALUES = 20  # a column of numbers with no more may hold codes, in no order


def mirrors(train: Records, units: np.ndarray) -> list[str]:
    """The names of such features. The rows of one of the `units` are not independent evidence."""
    unit_S, columns = np.unique(units, return_inverse=True)[1], zip(train.features, train.values.T, strict=True)
    if isinstance(train.targets, NumberTargets):
        amounts_S = train.targets.values
        return [
            one.name for one, values_S in columns if one.categories is None and _follows(values_S, amounts_S, unit_S)
        ]
    labels_S = train.targets.labels
    sizes_C = np.bincount(labels_S)
    others_S = labels_S != sizes_C.argmax()
    if not (n_other_units := len(np.unique(unit_S[others_S]))):
        return []
    # Each choice that a rule makes is charged as one unit's errors, so that luck cannot stop a small table.
    allowed, charge = MOST_ERRORS * others_S.sum(), others_S.sum() / n_other_units
    found = []
    for feature, values_S in columns:
        values_V, value_S = np.unique(values_S, return_inverse=True)  # NaN comes last
        cells_S = value_S * len(sizes_C) + labels_S
        counts_VC = np.bincount(cells_S, minlength=len(values_V) * len(sizes_C)).reshape(len(values_V), -1)
        known_V, errors = ~np.isnan(values_V), np.inf
        if feature.categories is None:
            errors = _errors_by_cuts(counts_VC[known_V]) + _errors_by_value(counts_VC[~known_V]) + 2 * charge
        if feature.categories is None and len(values_V) > FEW_VALUES:
            counts_VC, value_S = np.stack([counts_VC[known_V].sum(0), counts_VC[~known_V].sum(0)]), ~known_V[value_S]
        if errors > allowed and _errors_by_value(counts_VC) + charge <= allowed:
            errors = _errors_by_value(_pooled(counts_VC, value_S, unit_S)) + charge
        if errors <= allowed:
            found.append(feature.name)
    return found


def _errors_by_value(counts_VC: np.ndarray) -> int:
    return int(counts_VC.sum() - counts_VC.max(1).sum())


def _pooled(counts_VC: np.ndarray, value_S: np.ndarray, unit_S: np.ndarray) -> np.ndarray:
    """Values that few units have count as one: each alone would only name its holders."""
    pairs = np.unique(unit_S * len(counts_VC) + value_S)
    rare_V = np.bincount(pairs % len(counts_VC), minlength=len(counts_VC)) < FEWEST_SHARING
    return np.vstack([counts_VC[~rare_V], counts_VC[rare_V].sum(0)])


def _errors_by_cuts(counts_VC: np.ndarray) -> int:
    """Of the best rule that gives each class a range of values. Of two classes, one may lie on both sides."""
    below_CV = np.cumsum(np.vstack([np.zeros(counts_VC.shape[1], np.int64), counts_VC]).T.copy(), 1)
    by_median = np.argsort([np.searchsorted(below_V, below_V[-1] / 2) for below_V in below_CV])
    right_V = np.zeros_like(below_CV[0])
    for below_V in below_CV[[0, 1, 0, 1] if len(below_CV) == 2 else by_median]:
        right_V = below_V + np.maximum.accumulate(right_V - below_V)
    return int(counts_VC.sum() - right_V[-1])


def _follows(values_S: np.ndarray, amounts_S: np.ndarray, unit_S: np.ndarray) -> bool:
    known_S = ~np.isnan(values_S)
    if known_S.mean() < 1 - MOST_ERRORS or np.count_nonzero(np.bincount(unit_S[known_S])) < FEWEST_AMOUNTS:
        return False
    ranks = [_ranks(one[known_S]) for one in (values_S, amounts_S)]
    return all(map(np.ptp, ranks)) and abs(np.corrcoef(ranks)[0, 1]) >= LEAST_CORRELATION


def _ranks(values_S: np.ndarray) -> np.ndarray:
    _, value_S, counts_V = np.unique(values_S, return_inverse=True, return_counts=True)
    return (counts_V.cumsum() - counts_V / 2)[value_S]
