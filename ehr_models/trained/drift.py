"""Whether new rows look like the training rows: how often each feature is missing, out of range or unknown.

Shapes: S samples, F features.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ehr_models.data.splits import FEWEST_SHARING
from ehr_models.data.tabular.encoding import Column
from ehr_models.data.tabular.records import Records

LEAST_CHANGE = 0.1  # in a share; a large file shows far smaller ones, which do no harm
FALSE_ALARMS = 0.01  # the chance of any, in a fresh sample of the same population
KINDS = {
    "missing": "is missing in {now} of the rows",
    "outside": "has {now} of its values outside the usual range",
    "unknown": "has a category that the model lacks in {now} of the rows",
}
# Without training's shares, only the limits tell anything: they hold most of the training values.
LIMITS_ALONE = {"outside": (0.2, 50)}


def training_shares(train: Records, columns: Sequence[Column]) -> dict[str, dict[str, tuple[float, int]]]:
    """By feature and kind, a rounded share and the number of patients that it rests on. A few count as none."""
    patient_S, shares = np.unique(train.patients, return_inverse=True)[1], {}
    for column, values_S in zip(columns, train.values.T, strict=True):
        # Records do not tell an empty cell from a rare category, but give the share of the latter.
        unknown = train.unknown_shares.get(column.feature.name, 0.0)
        found = {}
        for kind, (hits_S, among_S) in _tallies(column, values_S, ~np.isnan(values_S)).items():
            if n := round(_effective_size(patient_S[among_S])):
                share = hits_S[among_S].mean() + {"missing": -unknown, "unknown": unknown}.get(kind, 0)
                holders = np.count_nonzero(np.bincount(patient_S[hits_S | (kind == "unknown") & np.isnan(values_S)]))
                few = min(holders, share * n, (1 - share) * n) < FEWEST_SHARING
                found[kind] = float(round(share, 0 if few else 2)) + 0.0, int(float(f"{n:.2g}"))
        shares[column.feature.name] = found
    return shares


def moved(
    columns: Sequence[Column],
    shares: Mapping[str, Any],
    values_SF: np.ndarray,
    given_SF: np.ndarray,
    patients: np.ndarray,
) -> list[str]:
    """A sentence for each share that differs from training's by much, and by more than chance allows."""
    patient_S = np.unique(patients, return_inverse=True)[1]
    return [
        f"{column.feature.name!r} {change}."
        for column, values_S, given_S in zip(columns, values_SF.T, given_SF.T, strict=True)
        for change in _changes(
            _tallies(column, values_S, given_S),
            shares.get(column.feature.name),
            patient_S,
            FALSE_ALARMS / (2 * len(columns)),
        )
    ]


def _tallies(column: Column, values_S: np.ndarray, given_S: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each kind, the rows that are of it, and those that could be."""
    every_S = np.ones_like(given_S)
    tallies = {"missing": (~given_S, every_S)}
    if column.feature.categories is not None:
        tallies["unknown"] = given_S & np.isnan(values_S), every_S
    elif column.limits:
        tallies["outside"] = (values_S < column.limits[0]) | (values_S > column.limits[1]), given_S
    return tallies


def _changes(
    tallies: Mapping[str, tuple[np.ndarray, np.ndarray]],
    stored: Mapping[str, Any] | None,
    patient_S: np.ndarray,
    level: float,
) -> Iterator[str]:
    for kind, (hits_S, among_S) in tallies.items():
        if not among_S.any():
            continue
        now, n = hits_S[among_S].mean(), _effective_size(patient_S[among_S])
        said = KINDS[kind].format(now=f"{now:.0%}")
        if kind in (known := stored or LIMITS_ALONE):
            before, n_before = known[kind]
            change = abs(now - before) if kind == "missing" else now - before
            emptied = kind == "missing" and now == 1 > before
            if (change >= LEAST_CHANGE or emptied) and _chance(now, n, before, n_before) < level:
                yield said + (f", against {before:.0%} in training" if stored else "")
        elif now == 1 and n >= 4 * FEWEST_SHARING and not stored:
            yield said


def _chance(now: float, n: float, before: float, n_before: int) -> float:
    """Of a share so far from training's, which was rounded and is itself uncertain."""
    from scipy.stats import betabinom  # slow to import

    if now < before:
        now, before = 1 - now, 1 - before
    hits = min(n_before, max(FEWEST_SHARING, (before + 0.005) * n_before))
    return float(betabinom.sf(round(now * round(n)) - 1, round(n), hits + 1, n_before - hits + 1))


def _effective_size(patient_S: np.ndarray) -> float:
    """How many independent rows these are worth, if a patient's rows are all alike (Kish)."""
    return len(patient_S) ** 2 / max(1, np.square(np.bincount(patient_S)).sum())
