"""Any scikit-learn estimator as a model that the engine can search."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Scores, Setup

if TYPE_CHECKING:
    from ehr_models.data.arrays import ArraySplit

TRUSTED = ("sklearn.", "numpy.", "scipy.")


class Estimator:
    """A copy of `prototype`, with the settings as its parameters and the trial's seed as every `random_state`."""

    def __init__(self, prototype: Any, setup: "Setup[ArraySplit]") -> None:
        from sklearn.base import clone

        seeds = {name: setup.seed for name in prototype.get_params() if name.endswith("random_state")}
        self.estimator, self.train = clone(prototype).set_params(**seeds | dict(setup.settings)), setup.train
        self.fitted = False
        for name, weights in self.estimator.get_params().items():
            if name.endswith("class_weight") and isinstance(weights, dict):
                self.estimator.set_params(**{name: _by_place(weights, getattr(setup.train.targets, "classes", ()))})

    def train_epoch(self, epoch: int) -> Scores:
        if not self.fitted:
            self.estimator.fit(_flat(self.train), self.train.targets.values)
            self.fitted = True
        return {}

    def predict(self, split: "ArraySplit") -> np.ndarray:
        if isinstance(split.targets, ClassTargets):
            return probabilities(self.estimator, _flat(split))
        return self.estimator.predict(_flat(split)).astype(float).ravel()

    def score(self, split: "ArraySplit") -> Scores:
        predictions = self.predict(split)
        return split.targets.scores(predictions) | {"loss": split.targets.loss(predictions)}

    def weights(self) -> dict[str, Tensor]:
        """The bytes of its skops file."""
        return {name: torch.from_numpy(array) for name, array in self.saved().items()}

    state = weights

    def saved(self) -> dict[str, np.ndarray]:
        return {"skops": to_skops(self.estimator)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        if not self.fitted:  # it never changes after that
            own = {f"{one.__module__}.{one.__name__}": one for one in parts_of(self.estimator)}
            self.estimator, self.fitted = self.restored(state, own).estimator, True

    @classmethod
    def restored(cls, weights: Mapping[str, Tensor], own: Mapping[str, type]) -> "Estimator":
        model = cls.__new__(cls)
        model.estimator, model.fitted = from_skops(weights["skops"].numpy(), own), True
        return model


def to_skops(estimator: Any) -> np.ndarray:
    import skops.io

    return np.frombuffer(bytearray(skops.io.dumps(estimator)), np.uint8)


def from_skops(saved: np.ndarray, own: Mapping[str, type] = {}) -> Any:
    """Only scikit-learn's types are loaded, and the user's `own`, which are given by the names that they had."""
    import skops.io

    content = saved.tobytes()
    types = skops.io.get_untrusted_types(data=content)
    if others := [name for name in types if not name.startswith(TRUSTED) and name not in own]:
        raise InputError(f"The fitted estimator holds a {others[0]}, which is not scikit-learn's and is not loaded.")
    for name, one in own.items():
        if name.startswith("__main__."):  # skops looks for it there
            vars(sys.modules["__main__"]).setdefault(one.__name__, one)
    return skops.io.loads(content, trusted=types)


def probabilities(classifier: Any, inputs: np.ndarray) -> np.ndarray:
    """Its own, or else the softmax of its margins, which keeps its decisions but is not calibrated."""
    from scipy.special import softmax

    if hasattr(classifier, "predict_proba"):
        return classifier.predict_proba(inputs)
    margins = classifier.decision_function(inputs)
    return softmax(margins if margins.ndim == 2 else np.stack([-margins, margins], 1), 1)


def parts_of(estimator: Any) -> list[type]:
    """Its class, and those of the estimators within it."""
    return list(
        dict.fromkeys(type(one) for one in (estimator, *estimator.get_params().values()) if hasattr(one, "get_params"))
    )


def _by_place(weights: Mapping[Any, float], classes: tuple[str, ...]) -> dict[int, float]:
    """An estimator is fitted on each class's place, not on the user's label."""
    if unknown := [label for label in weights if str(label) not in classes]:
        raise InputError(f"class_weight names {unknown[0]!r}, but the classes are {', '.join(classes)}.")
    return {classes.index(str(label)): weight for label, weight in weights.items()}


def _flat(split: "ArraySplit") -> np.ndarray:
    return split.inputs.reshape(len(split.inputs), -1)


def boosted_trees(leaves: int, trees: int, samples: int, seed: int, **options: Any) -> Any:
    """The baselines' gradient boosting, not yet fitted to its `samples`."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(
        learning_rate=0.05,
        max_iter=trees,
        max_leaf_nodes=leaves,
        min_samples_leaf=int(np.clip(samples // 20, 1, 20)),
        l2_regularization=1.0,
        max_features=0.5,
        random_state=seed,
        **options,
    )
