"""What IPDM has to beat. Each tunes itself on folds of the training patients, unless it is given settings.

Shapes: S samples, F features, C classes.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ehr_models.data.tabular.encoding import Column, fit_columns, numeric
from ehr_models.data.tabular.records import Records
from ehr_models.estimator import boosted_trees, from_skops, to_skops
from ehr_models.metrics import at_true_rate
from ehr_models.protocol import Scores, Setup
from ehr_models.training import Untrained

FOLDS = 3
TREES_HOLD = {"functools.partial": partial}  # of scikit-learn's own check, where a feature is a category
Predict = Callable[[np.ndarray], np.ndarray]  # from values, S by F, to probabilities, S by C


class Fitted(Untrained):
    def __init__(self, setup: Setup[Records]) -> None:
        self.train, self.seed, self.settings = setup.train, setup.seed, setup.settings
        self.labels_S = setup.train.targets.labels
        self.fitted = self.fit()

    @abstractmethod
    def fit(self) -> Predict: ...

    def predict(self, split: Records) -> np.ndarray:
        return at_true_rate(self.fitted(split.values), self.train.targets.negatives_kept)

    def score(self, split: Any) -> Scores:
        predictions = self.predict(split)
        return split.targets.scores(predictions) | {"loss": split.targets.loss(predictions)}

    def _folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Rows to fit and rows to score. A fold that would take a whole class away is left out."""
        from sklearn.model_selection import StratifiedGroupKFold

        if min(len(np.unique(self.train.patients)), np.bincount(self.labels_S).max()) < FOLDS:
            return []
        splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=self.seed)
        folds = splitter.split(self.labels_S, self.labels_S, self.train.patients)
        return [(rest, held) for rest, held in folds if len(held) and set(self.labels_S[rest]) == set(self.labels_S)]

    def _every_class(self, probabilities: np.ndarray) -> np.ndarray:
        return _widened(probabilities, self.present_C)

    @property
    def present_C(self) -> np.ndarray:
        return np.bincount(self.labels_S, minlength=len(self.train.targets.classes)) > 0


def _widened(probabilities: np.ndarray, present_C: np.ndarray) -> np.ndarray:
    """scikit-learn knows only the classes that it was fitted on."""
    probabilities_SC = np.zeros((len(probabilities), len(present_C)))
    probabilities_SC[:, present_C] = probabilities
    return probabilities_SC


class Majority(Fitted):
    def fit(self) -> Predict:
        return self.restored(self.saved(), ())

    def saved(self) -> dict[str, np.ndarray]:
        return {"shares": self.train.targets.shares}

    @staticmethod
    def restored(saved: Mapping[str, np.ndarray], columns: tuple[Column, ...]) -> Predict:
        return lambda values_SF: np.tile(saved["shares"], (len(values_SF), 1))


class Saved(Fitted):
    """One scikit-learn `model` on `inputs`."""

    model: Any

    @staticmethod
    @abstractmethod
    def inputs(values_SF: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray: ...

    def saved(self) -> dict[str, np.ndarray]:
        return {"skops": to_skops(self.model), "present": self.present_C}

    @classmethod
    def restored(cls, saved: Mapping[str, np.ndarray], columns: tuple[Column, ...]) -> Predict:
        model = from_skops(saved["skops"], TREES_HOLD)
        return lambda values_SF: _widened(model.predict_proba(cls.inputs(values_SF, columns)), saved["present"])


class Logistic(Saved):
    """On the gate's inputs: clipped and standardised numbers, one-hot categories and flags for missing values."""

    STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # inverse penalties
    inputs = staticmethod(numeric)

    def fit(self) -> Predict:
        from sklearn.linear_model import LogisticRegression
        from sklearn.metrics import log_loss, make_scorer
        from sklearn.model_selection import GridSearchCV

        columns = fit_columns(self.train)
        model = LogisticRegression(C=self.settings.get("strength", 1.0), max_iter=2000)
        if not self.settings and (folds := self._folds()):
            loss = make_scorer(
                log_loss, greater_is_better=False, response_method="predict_proba", labels=np.unique(self.labels_S)
            )
            model = GridSearchCV(model, {"C": self.STRENGTHS}, scoring=loss, cv=folds)
        model.fit(numeric(self.train.values, columns).astype(float), self.labels_S)
        self.model = getattr(model, "best_estimator_", model)
        return lambda values_SF: self._every_class(model.predict_proba(numeric(values_SF, columns)))


class BoostedTrees(Saved):
    """On raw numbers, with the trees' own handling of missing values and categories."""

    LEAVES = (4, 24)
    MOST_TREES = 400

    @staticmethod
    def inputs(values_SF: np.ndarray, columns: tuple[Column, ...]) -> np.ndarray:
        values_SF = values_SF.astype(float)
        for column, values_S in zip(columns, values_SF.T, strict=True):
            if column.common:
                values_S[~np.isin(values_S, column.common)] = np.nan
        return values_SF

    def fit(self) -> Predict:
        columns, folds = fit_columns(self.train), self._folds()
        inputs = self.inputs(self.train.values, columns)

        def fitted(leaves: int, trees: int, rows: np.ndarray | slice) -> Any:
            some = inputs[rows].copy()
            some[:, np.isnan(some).all(0)] = 0  # scikit-learn cannot bin a column with no value
            categorical = [bool(column.common) for column in columns]
            # The hold-out for early stopping would split patients.
            return boosted_trees(
                leaves, trees, len(some), self.seed, categorical_features=categorical, early_stopping=False
            ).fit(some, self.labels_S[rows])

        leaves, trees = self.settings.get("leaves", self.LEAVES[0]), self.settings.get("trees", 100)
        if folds and not self.settings:
            # One fit gives every number of trees, where a grid search would fit each.
            losses = np.zeros((len(self.LEAVES), self.MOST_TREES))
            for curve, size in zip(losses, self.LEAVES, strict=True):
                for rest, held in folds:
                    stages = fitted(size, self.MOST_TREES, rest).staged_predict_proba(inputs[held])
                    curve += [self.train.targets.take(held).loss(self._every_class(stage)) for stage in stages]
            best_size, last_tree = np.unravel_index(losses.argmin(), losses.shape)
            leaves, trees = self.LEAVES[best_size], int(last_tree) + 1
        model = self.model = fitted(leaves, trees, slice(None))
        return lambda values_SF: self._every_class(model.predict_proba(self.inputs(values_SF, columns)))


BASELINES: dict[str, type[Majority | Saved]] = {
    "majority": Majority,
    "logistic_regression": Logistic,
    "boosted_trees": BoostedTrees,
}
