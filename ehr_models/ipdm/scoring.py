"""What IPDM and its baselines both need to know of the answers."""

import numpy as np

from ehr_models.metrics import ClassTargets


def class_shares(targets: ClassTargets) -> np.ndarray:
    """Smoothed, so that a class with no training sample stays possible."""
    counts_C = np.bincount(targets.labels, minlength=len(targets.classes)) + 0.5
    return counts_C / counts_C.sum()


def scores_and_loss(targets: ClassTargets, probabilities_SC: np.ndarray) -> dict[str, float]:
    return targets.scores(probabilities_SC) | {"loss": targets.loss(probabilities_SC)}
