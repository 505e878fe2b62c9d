"""Predictions that need no training, and that a network must beat to be worth its cost."""

import numpy as np

from ehr_models.data.visits.samples import Histories
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.protocol import Setup
from ehr_models.training import Untrained


class Frequency(Untrained):
    """The same answer for everyone: the commonest next-visit codes, or the outcome's prevalence."""

    def __init__(self, setup: Setup[Histories]) -> None:
        self.train = setup.train

    @property
    def labels(self) -> np.ndarray:
        assert isinstance(self.train.targets, ClassTargets)
        return self.train.targets.labels

    def commonest(self) -> np.ndarray:
        assert isinstance(self.train.targets, CodeTargets)
        n_codes = len(self.train.vocabulary.codes)
        counts = np.bincount(self.train.targets.codes.values, minlength=n_codes)[:n_codes]
        return np.argsort(-counts, kind="stable")

    def predict(self, split: Histories) -> np.ndarray:
        if isinstance(split.targets, CodeTargets):
            answer = self.commonest()[: split.targets.depth]
        else:
            answer = np.bincount(self.labels, minlength=2) / len(self.labels)
        return np.tile(answer, (len(split.targets), 1))


class History(Frequency):
    """The patient's own past codes first, then the commonest. For an outcome: its rate after such a past."""

    def predict(self, split: Histories) -> np.ndarray:
        if isinstance(split.targets, CodeTargets):
            return self._rankings(split, split.targets.depth)
        past, labels = self._outcome_history(self.train), self.labels
        rates = (np.bincount(past, labels, 3) + labels.mean()) / (np.bincount(past, minlength=3) + 1)
        risk = rates[self._outcome_history(split)]
        return np.stack([1 - risk, risk], 1)

    def _rankings(self, split: Histories, depth: int) -> np.ndarray:
        commonest = self.commonest()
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
        return rankings

    def _outcome_history(self, split: Histories) -> np.ndarray:
        """0 if the outcome was never coded, 1 if only before the last visit, 2 if at the last visit."""
        outcome = np.flatnonzero(self.train.outcome_codes)
        coded = split.codes.keep(np.isin(split.codes.values, outcome)).lengths[split.visits.values] > 0
        return (split.visits.keep(coded).lengths > 0).astype(int) + coded[split.visits.offsets[1:] - 1]
