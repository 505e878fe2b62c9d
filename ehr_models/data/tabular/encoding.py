"""What the training rows say of each feature, and a record as standardised numbers.

Shapes: S samples, F features, D numeric inputs.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ehr_models.data.splits import FEWEST_SHARING
from ehr_models.data.tabular.records import Feature, Records

LEVELS = ("lowest", "low", "medium", "high", "highest")  # one piece each, so that a level never moves later words
MOST_CATEGORIES = 50  # rarer categories of a feature get no numeric input of their own


@dataclass(frozen=True)
class Column:
    feature: Feature
    cuts: tuple[float, ...] = ()  # between the levels
    limits: tuple[float, ...] = ()  # outliers are moved in to these
    centre: float = 0.0
    scale: float = 1.0
    common: tuple[int, ...] = ()  # places in the feature's categories

    def levels(self, values: np.ndarray) -> np.ndarray:
        """A value that ties with several cuts takes the middle level, so that two-valued features stay apart."""
        return (np.searchsorted(self.cuts, values, "left") + np.searchsorted(self.cuts, values, "right")) // 2


def columns_from_json(saved: Iterable[Mapping[str, Any]]) -> tuple[Column, ...]:
    def frozen(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

    return tuple(Column(**frozen({**one, "feature": Feature(**frozen(one["feature"]))})) for one in saved)


@lru_cache(maxsize=8)
def fit_columns(train: Records) -> tuple[Column, ...]:
    patient_S = np.unique(train.patients, return_inverse=True)[1]
    pairs = zip(train.features, train.values.T, strict=True)
    return tuple(_fit(feature, values_S, patient_S) for feature, values_S in pairs)


def _fit(feature: Feature, values_S: np.ndarray, patient_S: np.ndarray) -> Column:
    """The numbers are saved with the model, so none is a patient's extreme or quotes a patient's every digit."""
    known, holders = values_S[~np.isnan(values_S)].astype(float), patient_S[~np.isnan(values_S)]
    if np.count_nonzero(np.bincount(holders)) < FEWEST_SHARING:
        return Column(feature)
    if feature.categories is not None:
        commonest_first = np.argsort(-np.bincount(known.astype(int)), kind="stable")
        return Column(feature, common=tuple(commonest_first[:MOST_CATEGORIES].tolist()))
    ends = -_reached(-known, holders), _reached(known, holders)
    reached = min(ends), max(ends)
    low, high = np.quantile(known, [0.005, 0.995]).clip(*reached).tolist()
    if low == high:  # a rare flag is all outliers
        low, high = (0.0, 1.0) if np.isin(known, (0, 1)).all() else reached
    spread = high - low or math.inf

    def blurred(value: float) -> float:
        if not value or len(np.unique(holders[known == value])) >= FEWEST_SHARING:
            return value
        return round(value, 2 - math.floor(math.log10(min(abs(value), spread))))

    cuts = np.quantile(known, np.arange(1, len(LEVELS)) / len(LEVELS)).clip(*reached).tolist()
    low, high = blurred(low), blurred(high)
    clipped = known.clip(low, high)
    scale = float(clipped.std()) if np.ptp(clipped) else 1.0
    return Column(feature, tuple(sorted(map(blurred, cuts))), (low, high), float(clipped.mean()), scale)


def _reached(values: np.ndarray, holders: np.ndarray) -> float:
    """The highest value that enough patients reach."""
    highest = np.full(holders.max() + 1, -np.inf)
    np.maximum.at(highest, holders, values)
    return float(np.partition(highest, -FEWEST_SHARING)[-FEWEST_SHARING])


def numeric(values_SF: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray:
    """Each number standardised (0 when missing), each category one-hot, and a flag for each missing value."""
    inputs = []
    for column, values_S in zip(columns, values_SF.T, strict=True):
        if column.limits:
            inputs.append(np.nan_to_num((values_S.clip(*column.limits) - column.centre) / column.scale))
        inputs += [values_S == place for place in column.common]
        inputs.append(np.isnan(values_S))
    return np.stack(inputs, 1, dtype=np.float32)
