"""Any scikit-learn estimator as a model that the engine can search."""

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

    def train_epoch(self, epoch: int) -> Scores:
        if not self.fitted:
            self.estimator.fit(_flat(self.train), self.train.targets.values)
            self.fitted = True
        return {}

    def predict(self, split: "ArraySplit") -> np.ndarray:
        from scipy.special import softmax

        if not isinstance(split.targets, ClassTargets):
            return self.estimator.predict(_flat(split)).astype(float).ravel()
        if hasattr(self.estimator, "predict_proba"):
            return self.estimator.predict_proba(_flat(split))
        margins = self.estimator.decision_function(_flat(split))  # their softmax ranks rightly, but is not calibrated
        return softmax(margins if margins.ndim == 2 else np.stack([-margins, margins], 1), 1)

    def score(self, split: "ArraySplit") -> Scores:
        predictions = self.predict(split)
        return split.targets.scores(predictions) | {"loss": split.targets.loss(predictions)}

    def weights(self) -> dict[str, Tensor]:
        """The bytes of its skops file."""
        import skops.io

        return {"skops": torch.frombuffer(bytearray(skops.io.dumps(self.estimator)), dtype=torch.uint8)}

    state = weights

    def load(self, state: Mapping[str, Tensor]) -> None:
        if not self.fitted:  # it never changes after that
            self.estimator, self.fitted = self.restored(state, type(self.estimator)).estimator, True

    @classmethod
    def restored(cls, weights: Mapping[str, Tensor], own: type | None) -> "Estimator":
        """Only scikit-learn's types are loaded, and the user's `own` estimator."""
        import skops.io

        content, known = weights["skops"].numpy().tobytes(), own and f"{own.__module__}.{own.__name__}"
        types = skops.io.get_untrusted_types(data=content)
        if others := [name for name in types if not name.startswith(TRUSTED) and name != known]:
            raise InputError(
                f"The fitted estimator holds a {others[0]}, which is not scikit-learn's and is not loaded."
            )
        model = cls.__new__(cls)
        model.estimator, model.fitted = skops.io.loads(content, trusted=types), True
        return model


def _flat(split: "ArraySplit") -> np.ndarray:
    return split.inputs.reshape(len(split.inputs), -1)
