"""Predictions that need no training, and that a network must beat to be worth its cost.

Shapes: N patients, K ranks.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Self

import numpy as np

from ehr_models.data.visits.samples import Histories
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.protocol import Setup
from ehr_models.training import Untrained

Arrays = Mapping[str, np.ndarray]


class Rival(Untrained):
    """Its predictions depend only on the arrays that `fit` gives, so that those can be saved."""

    def __init__(self, setup: Setup[Histories]) -> None:
        self.fitted = self.fit(setup.train, setup.seed)

    @classmethod
    def restored(cls, saved: Arrays) -> Self:
        rival = cls.__new__(cls)
        rival.fitted = saved
        return rival

    def saved(self) -> Arrays:
        return self.fitted

    @abstractmethod
    def fit(self, train: Histories, seed: int) -> Arrays: ...

    @abstractmethod
    def risks(self, split: Histories) -> np.ndarray:
        """Each patient's probability of the outcome."""

    def ranking(self, split: Histories, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Codes, N by K, and their probabilities, which are NaN if it has none."""
        raise NotImplementedError

    def predict(self, split: Histories) -> np.ndarray:
        if isinstance(split.targets, CodeTargets):
            return self.ranking(split, split.targets.depth)[0]
        risk_N = self.risks(split)
        return np.stack([1 - risk_N, risk_N], 1)

    def ranked_codes(self, split: Histories, count: int) -> tuple[list[list[int]], list[list[float]]]:
        rows = list(zip(*self.ranking(split, count), strict=True))
        return [codes[codes >= 0].tolist() for codes, _ in rows], [odds[codes >= 0].tolist() for codes, odds in rows]


class Frequency(Rival):
    """The same answer for everyone: the commonest next-visit codes, or the outcome's prevalence."""

    def fit(self, train: Histories, seed: int) -> Arrays:
        if isinstance(train.targets, ClassTargets):
            return {"rates": train.targets.labels.mean(keepdims=True)}
        n_codes = len(train.vocabulary.codes)
        counts = np.bincount(train.targets.codes.values, minlength=n_codes)[:n_codes]
        return {"commonest": np.argsort(-counts, kind="stable")}

    def risks(self, split: Histories) -> np.ndarray:
        return self.fitted["rates"].repeat(len(split.visits))

    def ranking(self, split: Histories, depth: int) -> tuple[np.ndarray, np.ndarray]:
        codes_NK = np.tile(self.fitted["commonest"][:depth], (len(split.visits), 1))
        return codes_NK, np.full(codes_NK.shape, np.nan)


class History(Frequency):
    """The patient's own past codes first, then the commonest. For an outcome: its rate after such a past."""

    def fit(self, train: Histories, seed: int) -> Arrays:
        if isinstance(train.targets, CodeTargets):
            return super().fit(train, seed)
        past, labels = outcome_history(train), train.targets.labels
        return {"rates": (np.bincount(past, labels, 3) + labels.mean()) / (np.bincount(past, minlength=3) + 1)}

    def risks(self, split: Histories) -> np.ndarray:
        return self.fitted["rates"][outcome_history(split)]

    def ranking(self, split: Histories, depth: int) -> tuple[np.ndarray, np.ndarray]:
        commonest = self.fitted["commonest"]
        rank = dict(zip(commonest.tolist(), range(len(commonest)), strict=True))
        fallback = commonest[:depth].tolist()
        visits = split.codes.tolist()
        rankings = np.full((len(split.visits), depth), -1)
        for ranking, history in zip(rankings, split.visits.tolist(), strict=True):
            # Each mention counts half as much as one in the visit after it.
            weights: dict[int, float] = {}
            for age, visit in enumerate(reversed(history)):
                for code in visits[visit]:
                    weights[code] = weights.get(code, 0) + 0.5**age
            own = sorted(weights, key=lambda code: (-weights[code], rank.get(code, len(rank))))
            ranked = list(dict.fromkeys(own + fallback))[:depth]
            ranking[: len(ranked)] = ranked
        return rankings, np.full(rankings.shape, np.nan)


def outcome_history(split: Histories) -> np.ndarray:
    """0 if the outcome was never coded, 1 if only before the last visit, 2 if at the last visit."""
    outcome = np.flatnonzero(split.outcome_codes)
    coded = split.codes.keep(np.isin(split.codes.values, outcome)).lengths[split.visits.values] > 0
    return (split.visits.keep(coded).lengths > 0).astype(int) + coded[split.visits.offsets[1:] - 1]
