"""Logistic regression and boosted trees on counts of codes and on abnormal labs. They tune on training patients alone.

Shapes: N patients, C codes, F features, M modelled codes, K ranks.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from ehr_models.data.visits.samples import Histories
from ehr_models.estimator import boosted_trees, from_skops, to_skops
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.mplite.baselines import Arrays, Frequency, History, Rival, outcome_history
from ehr_models.ragged import Ragged

FOLDS = 3
ROWS_AT_ONCE = 2048
OUTCOME_SCALE = 5  # of the inputs for the outcome's own past, so that the penalty spares them


class Logistic(Rival):
    """With an L2 penalty that is tuned for log loss.

    For diagnoses, a code's logit starts from how often it follows the patient's own past of that code. Only the
    commonest codes add a regression to that: the others have too few cases for one, and would take most of the time.
    """

    STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # inverse penalties
    MOST_MODELLED, FEWEST_CASES = 300, 20
    STEPS = 25  # of conjugate gradients for the diagnoses, from the fit with the penalty before
    PRIOR_PATIENTS = 5  # the weight of all codes' rate of recurring in one code's

    def fit(self, train: Histories, seed: int) -> Arrays:
        inputs_NF = counts(train)
        if isinstance(train.targets, CodeTargets):
            return self._fit_codes(train, inputs_NF, _marks(train.targets.codes, len(train.vocabulary.codes)))
        return self._fit_outcome(inputs_NF, train.targets)

    def risks(self, split: Histories) -> np.ndarray:
        return expit(counts(split) @ self.fitted["weights"] + self.fitted["bias"])

    def ranking(self, split: Histories, depth: int) -> tuple[np.ndarray, np.ndarray]:
        inputs_NF, past_NC, fitted, parts = counts(split), _past(split), self.fitted, []
        for start in range(0, len(split.visits), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            logits_NC = np.take_along_axis(fitted["offsets"], past_NC[rows].toarray(), 0)
            logits_NC[:, fitted["modelled"]] += inputs_NF[rows] @ fitted["weights"] + fitted["bias"]
            codes_NK = np.argsort(-logits_NC, 1, kind="stable")[:, :depth].copy()
            parts.append((codes_NK, expit(np.take_along_axis(logits_NC, codes_NK, 1))))
        codes, chances = zip(*parts, strict=True)
        return np.vstack(codes), np.vstack(chances)

    def _fit_outcome(self, inputs_NF: Any, targets: ClassTargets) -> Arrays:
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_predict

        def model(strength: float) -> Any:
            return LogisticRegression(C=strength, max_iter=2000)

        labels_N, strength = targets.labels, 1.0
        if labels_N.all():
            return {"weights": np.zeros(inputs_NF.shape[1]), "bias": logit(targets.shares[1:])}
        if np.bincount(labels_N).min() >= FOLDS:
            strength = _until_worse(
                self.STRENGTHS,
                lambda one: targets.loss(
                    cross_val_predict(model(one), inputs_NF, labels_N, cv=FOLDS, method="predict_proba")
                ),
            )
        fitted = model(strength).fit(inputs_NF, labels_N)
        return {"weights": fitted.coef_[0], "bias": fitted.intercept_}

    def _fit_codes(self, train: Histories, inputs_NF: Any, answers_NC: Any) -> Arrays:
        past_NC, cases_C = _past(train), answers_NC.sum(0)
        modelled_M = np.argsort(-cases_C, kind="stable")[: self.MOST_MODELLED]
        modelled_M = modelled_M[cases_C[modelled_M] >= self.FEWEST_CASES]
        past_NM, answers_NM = (one[:, modelled_M].toarray() for one in (past_NC, answers_NC))
        held_N = np.arange(len(past_NM)) % 5 == 0
        fits = {0.0: np.zeros((inputs_NF.shape[1] + 1, len(modelled_M)), np.float32)}

        def fit(rows_N: np.ndarray, strength: float, start: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            offsets_3C = self._offsets(past_NC[rows_N], answers_NC[rows_N])
            offsets_NM = np.take_along_axis(offsets_3C[:, modelled_M], past_NM, 0)
            given = inputs_NF[rows_N], offsets_NM[rows_N], answers_NM[rows_N]
            return offsets_3C, offsets_NM, _regress(*given, strength, start, self.STEPS)

        def held_out_loss(strength: float) -> float:
            _, offsets_NM, fits[strength] = fit(~held_N, strength, fits[max(fits)])
            logits_NM = offsets_NM[held_N] + inputs_NF[held_N] @ fits[strength][:-1] + fits[strength][-1]
            return _log_loss(logits_NM, answers_NM[held_N])

        strength = _until_worse(self.STRENGTHS, held_out_loss) if len(modelled_M) else 0.0
        offsets_3C, _, weights = fit(np.ones_like(held_N), strength, fits[strength])
        return {"offsets": offsets_3C, "modelled": modelled_M, "weights": weights[:-1], "bias": weights[-1]}

    def _offsets(self, past_NC: Any, answers_NC: Any) -> np.ndarray:
        """Each code's log-odds after each kind of past."""
        had_2C = np.stack([(past_NC == kind).sum(0) for kind in (1, 2)])
        again_2C = np.stack([answers_NC.multiply(past_NC == kind).sum(0) for kind in (1, 2)])
        pooled_21 = (again_2C.sum(1, keepdims=True) + 0.5) / (had_2C.sum(1, keepdims=True) + 1)
        recurs_2C = (again_2C + self.PRIOR_PATIENTS * pooled_21) / (had_2C + self.PRIOR_PATIENTS)
        new_C = (answers_NC.sum(0) - again_2C.sum(0) + 0.5) / (past_NC.shape[0] - had_2C.sum(0) + 1)
        return logit(np.vstack([new_C, recurs_2C])).astype(np.float32)


class BoostedTrees(Rival):
    """For an outcome. The trees' size and number are tuned for log loss on a fifth of the training patients."""

    LEAVES = (4, 24)
    MOST_TREES = 400
    MOST_FEATURES = 300  # scikit-learn's trees take no sparse input
    FEWEST_TO_TUNE = 10  # patients in a class

    def fit(self, train: Histories, seed: int) -> Arrays:
        from sklearn.feature_selection import chi2

        assert isinstance(train.targets, ClassTargets)
        labels_N = train.targets.labels
        association = np.nan_to_num(chi2(counts(train), labels_N)[0])
        chosen = np.argsort(-association, kind="stable")[: self.MOST_FEATURES]
        inputs_NF = self._inputs(train, chosen)

        def fitted(leaves: int, trees: int, *, stopping: bool = False) -> Any:
            # A patient is one sample, so the hold-out for early stopping splits nobody.
            return boosted_trees(
                leaves,
                trees,
                len(labels_N),
                seed,
                early_stopping=stopping,
                validation_fraction=0.2,
                n_iter_no_change=20,
            ).fit(inputs_NF, labels_N)

        leaves, trees = self.LEAVES[0], 50
        if np.bincount(labels_N, minlength=2).min() >= self.FEWEST_TO_TUNE:
            curves = {size: fitted(size, self.MOST_TREES, stopping=True).validation_score_ for size in self.LEAVES}
            leaves = max(curves, key=lambda size: curves[size].max())
            trees = max(1, int(curves[leaves].argmax()))
        self.trees = fitted(leaves, trees)
        return {"features": chosen}

    @cached_property
    def trees(self) -> Any:
        return from_skops(self.fitted["skops"])

    def saved(self) -> Arrays:
        return {**self.fitted, "skops": to_skops(self.trees)}

    def risks(self, split: Histories) -> np.ndarray:
        return self.trees.predict_proba(self._inputs(split, self.fitted["features"]))[:, self.trees.classes_.argmax()]

    @staticmethod
    def _inputs(split: Histories, features: np.ndarray) -> np.ndarray:
        return np.column_stack([counts(split)[:, features].toarray(), split.visits.lengths, split.labs.lengths])


BASELINES: dict[str, type[Rival]] = {
    "logistic_regression": Logistic,
    "boosted_trees": BoostedTrees,
    "history": History,
    "frequency": Frequency,
}


def counts(split: Histories) -> Any:
    """N by F, sparse: log(1 + the visits with each code), 1 for each abnormal lab, and when any outcome was coded."""
    codes_NC = _marks(split.visits, len(split.codes)) @ _marks(split.codes, len(split.vocabulary.codes))
    parts = [codes_NC.log1p(), _marks(split.labs, len(split.vocabulary.labs))]
    if split.outcome:
        parts.append(sparse.csr_array(OUTCOME_SCALE * np.eye(3)[outcome_history(split), 1:]))
    return sparse.hstack(parts, "csr")


def _marks(rows: Ragged, width: int) -> Any:
    """A sparse 1 for each row's values, less those outside the vocabulary."""
    rows = rows.keep(rows.values < width)
    return sparse.csr_array((np.ones(len(rows.values), np.float32), (rows.owners, rows.values)), (len(rows), width))


def _past(split: Histories) -> Any:
    """N by C, sparse: 1 if the code came only before the last visit, and 2 if at the last visit."""
    by_visit = _marks(split.codes, len(split.vocabulary.codes))
    ever_NC = _marks(split.visits, len(split.codes)) @ by_visit > 0
    return (ever_NC + by_visit[split.visits.values[split.visits.offsets[1:] - 1]]).astype(np.int8)


def _until_worse(choices: Iterable[float], loss: Callable[[float], float]) -> float:
    """The last choice before the loss rises. Weaker penalties than the best are also the slowest to fit."""
    best, lowest = np.nan, np.inf
    for choice in choices:
        if (now := loss(choice)) >= lowest:
            break
        best, lowest = choice, now
    return best


def _log_loss(logits: np.ndarray, answers: np.ndarray) -> float:
    return float((np.log1p(np.exp(-np.abs(logits))) + logits.clip(0) - answers * logits).sum(dtype=float))


def _regress(
    inputs_NF: Any, offsets_NM: np.ndarray, answers_NM: np.ndarray, strength: float, start: np.ndarray, steps: int
) -> np.ndarray:
    """M regressions at once, with the biases as the last row. scikit-learn's take no offsets, and go one by one."""
    from scipy.optimize import minimize

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights_FM, bias_M = np.split(flat.reshape(start.shape).astype(np.float32), [-1])
        logits_NM = offsets_NM + inputs_NF @ weights_FM + bias_M
        errors_NM = expit(logits_NM) - answers_NM
        gradient = np.vstack([inputs_NF.T @ errors_NM + weights_FM / strength, errors_NM.sum(0)])
        penalty = float(np.square(weights_FM).sum(dtype=float)) / (2 * strength)
        return _log_loss(logits_NM, answers_NM) + penalty, gradient.ravel().astype(float)

    if not start.size:
        return start
    found = minimize(loss_and_gradient, start.ravel(), method="CG", jac=True, options={"maxiter": steps})
    return found.x.reshape(start.shape).astype(np.float32)
