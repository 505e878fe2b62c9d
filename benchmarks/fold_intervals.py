"""How often does a cross-validation's 95% interval hold the AUROC that its models have on new patients?

python -m benchmarks.fold_intervals [--repeats 1000]
"""

import numpy as np
import tyro
from scipy.special import ndtr

from ehr_models.data.designs import split_fold
from ehr_models.data.splits import TEST, TRAIN
from ehr_models.data.tabular.samples import SHARES
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Design
from studies.engine.evaluation.folds import pool
from studies.engine.evaluation.intervals import estimates

FEATURES = 10


def coverage(effect: float, patients: int, folds: int, repeats: int) -> tuple[float, float]:
    """The share of intervals that hold the truth, and their mean width.

    Cases differ by `effect` in one normal feature. A model is the difference of the classes' means, so its true AUROC
    is known exactly.
    """
    random, everyone, held, widths = np.random.default_rng(0), np.arange(patients), [], []
    splits = [split_fold(everyone, SHARES, 0, Design(folds=folds, fold=1 + fold)) for fold in range(folds)]
    for _ in range(repeats):
        cases, values = random.random(patients) < 0.3, random.normal(size=(patients, FEATURES))
        values[cases, 0] += effect
        measured, truths = [], []
        for train, test in ((one == TRAIN, one == TEST) for one in splits):
            weights = values[train & cases].mean(0) - values[train & ~cases].mean(0)
            risks, targets = ndtr(values[test] @ weights), ClassTargets(cases[test].astype(int), ("no", "yes"))
            measured.append(estimates(targets, everyone[test], [np.stack([1 - risks, risks], 1)], seeded=False))
            truths.append(ndtr(effect * weights[0] / np.linalg.norm(weights) / np.sqrt(2)))
        score = pool(measured)["auroc"].summary()
        held.append(score["low"] <= np.mean(truths) <= score["high"])
        widths.append(score["high"] - score["low"])
    return float(np.mean(held)), float(np.mean(widths))


def main(repeats: int = 1000, patients: int = 300, folds: int = 5) -> None:
    for effect in (0, 0.5, 1.5):
        held, width = coverage(effect, patients, folds, repeats)
        print(f"effect {effect}: {held:.1%} of the intervals hold the truth; mean width {width:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
