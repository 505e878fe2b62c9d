"""Answers, and how predictions are scored against them.

Every metric takes sample weights for R resamples at once, so that one piece of code serves a plain score and its
bootstrap, where scikit-learn's would take 400 calls. An undefined metric is NaN.

Shapes: R resamples, N samples, P patients, C classes or codes, K ranks or thresholds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ehr_models.ragged import Ragged

RECALL_DEPTHS = (10, 20)
# From each sample's bin and the number of bins, the weight in each bin: R by that number.
Totals = Callable[[np.ndarray, int], np.ndarray]


ERRORS = ("loss", "rmse", "mae")  # lower is better, and they have the target's unit


def sign(metric: str) -> int:
    """A score times this is better when higher."""
    return -1 if metric in ERRORS else 1


def at_true_rate(predictions: np.ndarray, negatives_kept: float | None) -> np.ndarray:
    """Undo undersampling. Keeping that share of the negative samples divided every odds by it.

    >>> at_true_rate(np.array([[0.5, 0.5]]), 0.25).tolist()
    [[0.8, 0.2]]
    """
    if negatives_kept is None:
        return predictions
    weighted = predictions * [1, negatives_kept]
    return weighted / weighted.sum(1, keepdims=True)


class Targets(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The names of the scores. The first is the usual objective."""

    def take(self, rows: np.ndarray) -> "Targets":
        raise NotImplementedError

    def constant(self, others: "Targets") -> np.ndarray | None:
        """The predictions for `others` of a model that knows only these answers, and says the same of everyone."""
        return None

    def limits(self, metric: str) -> tuple[float, float]:
        return 0, 1

    @property
    def can_rank_models(self) -> bool:
        """False when the answers leave metrics undefined, as one class alone does."""
        return True

    @abstractmethod
    def resampled_scores(self, predictions: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]: ...

    def by_patient(
        self, predictions: np.ndarray, weights_RP: np.ndarray, patient_N: np.ndarray
    ) -> dict[str, np.ndarray]:
        """`resampled_scores` where each sample has its patient's weight."""
        return self.resampled_scores(predictions, weights_RP.take(patient_N, 1))

    def scores(self, predictions: np.ndarray) -> dict[str, float]:
        resampled = self.resampled_scores(predictions, np.ones((1, len(self))))
        return {name: float(values_R[0]) for name, values_R in resampled.items()}


@dataclass(frozen=True, eq=False)
class ClassTargets(Targets):
    """One class per sample. Predictions are probabilities, N by C.

    With two classes the second is the positive one. With more, scores are macro averages of one class against the rest.
    A row of zeros is no answer, and counts as a wrong one.
    """

    labels: np.ndarray
    classes: tuple[str, ...]
    negatives_kept: float | None = None  # their share, where models are to correct for undersampling

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "ClassTargets":
        return ClassTargets(self.labels[rows], self.classes, self.negatives_kept)

    @property
    def values(self) -> np.ndarray:
        return self.labels

    @property
    def shares(self) -> np.ndarray:
        """Of each class. They are smoothed, so that a class with no sample stays possible."""
        counts_C = np.bincount(self.labels, minlength=len(self.classes)) + 0.5
        return counts_C / counts_C.sum()

    def constant(self, others: Targets) -> np.ndarray:
        return np.tile(self.shares, (len(others), 1))

    def loss(self, predictions: np.ndarray) -> float:
        """The log loss."""
        return float(-np.log(predictions[np.arange(len(self)), self.labels].clip(1e-15)).mean())

    @property
    def metrics(self) -> tuple[str, ...]:
        return "auroc", "auprc", "f1", "accuracy", "sensitivity", "specificity"

    @property
    def can_rank_models(self) -> bool:
        return len(np.unique(self.labels)) == len(self.classes)

    def resampled_scores(self, predictions: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
        return self._scores(
            predictions, lambda bins_N, count: np.stack([np.bincount(bins_N, one, count) for one in weights_RN])
        )

    def by_patient(
        self, predictions: np.ndarray, weights_RP: np.ndarray, patient_N: np.ndarray
    ) -> dict[str, np.ndarray]:
        """A patient may have hundreds of samples, so their weights are never written out."""
        from scipy.sparse import csr_array

        def totals(bins_N: np.ndarray, count: int) -> np.ndarray:
            counts = csr_array((np.ones(len(self)), (bins_N, patient_N)), shape=(count, weights_RP.shape[1]))
            return (counts @ weights_RP.T).T

        return self._scores(predictions, totals)

    def _scores(self, predictions: np.ndarray, totals: Totals) -> dict[str, np.ndarray]:
        count = len(self.classes)
        chosen_N = np.where(predictions.any(1), predictions.argmax(1), (self.labels + 1) % count)
        confusion_RCC = totals(self.labels.astype(np.int64) * count + chosen_N, count**2).reshape(-1, count, count)
        per_class = [
            _ranking_scores(self.labels == positive, predictions[:, positive], totals)
            | _decision_scores(confusion_RCC, positive)
            for positive in ([1] if count == 2 else range(count))
        ]
        scores = {name: np.mean([one[name] for one in per_class], 0) for name in per_class[0]}
        scores["accuracy"] = _ratio(np.trace(confusion_RCC, 0, 1, 2), confusion_RCC.sum((1, 2)))
        return {name: scores[name] for name in self.metrics}


@dataclass(frozen=True, eq=False)
class CodeTargets(Targets):
    """A set of codes per sample. Predictions are code numbers, best first, N by at most `depth`; -1 is no code.

    Codes that no model can predict stay among the answers, so they count as misses.
    """

    codes: Ragged

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: np.ndarray) -> "CodeTargets":
        return CodeTargets(self.codes.take(rows))

    def constant(self, others: Targets) -> np.ndarray:
        assert isinstance(others, CodeTargets)
        return np.tile(np.argsort(-np.bincount(self.codes.values), kind="stable")[: others.depth], (len(others), 1))

    @property
    def metrics(self) -> tuple[str, ...]:
        return "weighted_f1", *(f"recall_at_{k}{form}" for form in ("", "_capped") for k in RECALL_DEPTHS)

    @cached_property
    def depth(self) -> int:
        """How far down a ranking the metrics look."""
        return max(*RECALL_DEPTHS, int(self.codes.lengths.max(initial=0)))

    @cached_property
    def _truth_NC(self) -> np.ndarray:
        # The spare last column stays false: it stands for -1 and for every code that is nobody's answer.
        truth_NC = np.zeros((len(self), self.codes.values.max(initial=0) + 2), bool)
        truth_NC[self.codes.owners, self.codes.values] = True
        return truth_NC

    def resampled_scores(self, predictions: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
        n_columns = self._truth_NC.shape[1]
        ranking_NK = np.minimum(predictions, n_columns - 1) % n_columns
        hit_NK = np.take_along_axis(self._truth_NC, ranking_NK, 1)
        n_true_N = self.codes.lengths

        def count_RC(samples: np.ndarray, codes: np.ndarray) -> np.ndarray:
            return np.stack([np.bincount(codes, weights_N[samples], n_columns) for weights_N in weights_RN])

        # A sample with n true codes predicts its top n.
        chosen_NK = np.arange(ranking_NK.shape[1]) < n_true_N[:, None]
        true_RC = count_RC(self.codes.owners, self.codes.values)
        chosen_RC, hits_RC = (count_RC(mask.nonzero()[0], ranking_NK[mask]) for mask in (chosen_NK, chosen_NK & hit_NK))
        f1_RC = np.nan_to_num(_ratio(2 * hits_RC, true_RC + chosen_RC))
        scores = {"weighted_f1": _ratio((f1_RC * true_RC).sum(1), true_RC.sum(1))}
        for k in RECALL_DEPTHS:
            for form, possible_N in (("", n_true_N), ("_capped", np.minimum(k, n_true_N))):
                recall_N = hit_NK[:, :k].sum(1) / np.maximum(possible_N, 1)
                scores[f"recall_at_{k}{form}"] = _ratio(weights_RN @ recall_N, weights_RN @ (n_true_N > 0))
        return {name: scores[name] for name in self.metrics}


@dataclass(frozen=True, eq=False)
class NumberTargets(Targets):
    """One number per sample. Predictions are numbers too, N of them.

    >>> NumberTargets(np.array([1.0, 2.0, 6.0])).scores(np.array([1.0, 5.0, 6.0]))["mae"]
    1.0
    """

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray) -> "NumberTargets":
        return NumberTargets(self.values[rows])

    def constant(self, others: Targets) -> np.ndarray:
        return np.full(len(others), self.values.mean())

    def loss(self, predictions: np.ndarray) -> float:
        return float(np.mean((predictions - self.values) ** 2))

    @property
    def metrics(self) -> tuple[str, ...]:
        return "rmse", "mae", "r2"

    def limits(self, metric: str) -> tuple[float, float]:
        return (-np.inf, 1) if metric == "r2" else (0, np.inf)

    def resampled_scores(self, predictions: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
        shares_RN = weights_RN / weights_RN.sum(1, keepdims=True)
        errors_N, centred_N = predictions - self.values, self.values - self.values.mean()
        squared_R, variance_R = shares_RN @ errors_N**2, shares_RN @ centred_N**2 - (shares_RN @ centred_N) ** 2
        return {
            "rmse": np.sqrt(squared_R),
            "mae": shares_RN @ np.abs(errors_N),
            "r2": 1 - _ratio(squared_R, variance_R),
        }


def _ranking_scores(truth_N: np.ndarray, risk_N: np.ndarray, totals: Totals) -> dict[str, np.ndarray]:
    """The positives' risks are the thresholds. Each has bins for negatives above, those tied, and positives."""
    thresholds_K = np.append(np.unique(-risk_N[truth_N]), np.inf)
    place_N = np.searchsorted(thresholds_K[:-1], -risk_N)
    bins_N = 3 * place_N + (thresholds_K[place_N] == -risk_N) + truth_N
    weights = totals(bins_N, 3 * len(thresholds_K))
    above, tied, new_hits = (weights[:, kind::3] for kind in range(3))
    hits, alarms = new_hits.cumsum(1), (above + tied).cumsum(1)
    return {
        "auroc": _ratio((new_hits * (alarms[:, -1:] - alarms + tied / 2)).sum(1), hits[:, -1] * alarms[:, -1]),
        "auprc": _ratio((new_hits * hits / np.maximum(hits + alarms, 1e-300)).sum(1), hits[:, -1]),
    }


def _decision_scores(confusion_RCC: np.ndarray, positive: int) -> dict[str, np.ndarray]:
    hits = confusion_RCC[:, positive, positive]
    positives, chosen = confusion_RCC[:, positive].sum(1), confusion_RCC[:, :, positive].sum(1)
    negatives = confusion_RCC.sum((1, 2)) - positives
    return {
        "f1": _ratio(2 * hits, positives + chosen),
        "sensitivity": _ratio(hits, positives),
        "specificity": _ratio(negatives - (chosen - hits), negatives),
    }


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)
