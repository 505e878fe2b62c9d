"""scikit-learn's support vector machine, decision tree and random forest, on the gate's inputs.

Shapes: S samples, F features, C classes.
"""

from abc import abstractmethod
from typing import Any

from ehr_models.data.tabular.encoding import fit_columns, numeric
from ehr_models.estimator import probabilities
from ehr_models.ipdm.rivals.baselines import Fitted, Predict


class Classic(Fitted):
    @abstractmethod
    def estimator(self, inputs: int) -> Any: ...

    def fit(self) -> Predict:
        columns = fit_columns(self.train)
        inputs = numeric(self.train.values, columns)
        model = self.estimator(inputs.shape[1]).fit(inputs, self.labels_S)
        return lambda values_SF: self._every_class(probabilities(model, numeric(values_SF, columns)))


class SVM(Classic):
    """Settings: strength (inverse penalty), sharpness (the RBF's gamma times the inputs) and balanced (classes)."""

    MOST_EXACT = 20_000  # samples; the exact kernel's time grows with their square
    LANDMARKS = 1000

    def estimator(self, inputs: int) -> Any:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.pipeline import make_pipeline
        from sklearn.svm import SVC, LinearSVC

        gamma = self.settings["sharpness"] / inputs
        options = {"C": self.settings["strength"], "class_weight": "balanced" if self.settings["balanced"] else None}
        if len(self.labels_S) <= self.MOST_EXACT:
            return SVC(gamma=gamma, **options)
        kernel = Nystroem(gamma=gamma, n_components=self.LANDMARKS, random_state=self.seed)
        return make_pipeline(kernel, LinearSVC(random_state=self.seed, **options))


class DecisionTree(Classic):
    """Settings: depth, and smallest_leaf as a share of the samples."""

    def estimator(self, inputs: int) -> Any:
        from sklearn.tree import DecisionTreeClassifier

        return DecisionTreeClassifier(
            max_depth=self.settings["depth"], min_samples_leaf=self.settings["smallest_leaf"], random_state=self.seed
        )


class RandomForest(Classic):
    """Settings: smallest_leaf as a share of the samples, and the share of the inputs that a split may choose from."""

    TREES = 200

    def estimator(self, inputs: int) -> Any:
        from sklearn.ensemble import RandomForestClassifier

        return RandomForestClassifier(
            self.TREES,
            min_samples_leaf=self.settings["smallest_leaf"],
            max_features=self.settings["input_share"],
            random_state=self.seed,
        )
