"""Labelled table rows: what IPDM and its baselines learn from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ehr_models.metrics import ClassTargets


@dataclass(frozen=True)
class Feature:
    name: str
    description: str  # as a prompt says it: "heart rate"
    categories: tuple[str, ...] | None = None  # those that enough training patients share; None for a number


@dataclass(frozen=True, eq=False, kw_only=True)
class Records:
    patients: np.ndarray
    values: np.ndarray  # samples by features: a number, a place in `categories`, or NaN when missing or unseen
    features: tuple[Feature, ...]
    targets: ClassTargets
    groups: Mapping[str, np.ndarray]
    unknown_shares: Mapping[str, float] = field(default_factory=dict)  # by feature: rows whose category it lacks
