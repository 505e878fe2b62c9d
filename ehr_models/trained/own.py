"""A user's own trained network or estimator."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ehr_models.classifier import NetworkModel
from ehr_models.data.arrays import ArraySplit
from ehr_models.data.tabular.encoding import columns_from_json, numeric
from ehr_models.errors import InputError
from ehr_models.estimator import Estimator
from ehr_models.metrics import ClassTargets, NumberTargets
from ehr_models.protocol import Model, Setup
from ehr_models.trained.classes import edited, find_class
from ehr_models.trained.tabular import TrainedOnTable


class TrainedOwn(TrainedOnTable):
    """It takes a DataFrame if it learned from a table, and otherwise an array of inputs."""

    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, Tensor], known: Iterable[type] = ()) -> None:
        self.facts, self.classes, self.columns = facts, tuple(facts["classes"]), columns_from_json(facts["columns"])
        self.features = tuple(column.feature for column in self.columns)
        self.model = self._rebuilt(weights, known)
        if facts.get("probe") and not np.allclose(self.probe(), facts["probe"], rtol=1e-3, atol=1e-5):
            raise edited(facts["model"])

    def probe(self) -> list[Any]:
        """Its predictions for made-up inputs. They show whether any code that it runs has changed."""
        shares = np.random.RandomState(0).random_sample((8, *self.facts["shape"]))
        return self.model.predict(
            self._split((shares * (self.facts["highest"] + 1)).astype(self.facts["dtype"]))
        ).tolist()

    def predict(self, values_SF: np.ndarray) -> np.ndarray:
        return self.model.predict(self._split(numeric(values_SF, self.columns) if self.columns else values_SF))

    def answer(self, rows: pd.DataFrame | np.ndarray) -> pd.DataFrame:
        if self.columns:
            return super().answer(pd.DataFrame(rows))
        inputs, shape = np.asarray(rows), tuple(self.facts["shape"])
        if isinstance(rows, pd.DataFrame):
            raise InputError("This model learned from an array. Give one, with its columns in the same order.")
        if inputs.shape[1:] != shape or not len(inputs) or inputs.dtype.kind not in "biuf" or np.isnan(inputs).any():
            raise InputError(f"Give an array of numbers, with no NaN, in which each sample has the shape {shape}.")
        if self.facts["dtype"] == "int64" and (inputs % 1).any():
            raise InputError("This model learned from whole numbers, and these inputs have fractions.")
        return self.as_frame(self.predict(inputs.astype(self.facts["dtype"])))

    def _rebuilt(self, weights: Mapping[str, Tensor], known: Iterable[type]) -> Model:
        facts = self.facts
        if facts["own"] == "estimator":
            from sklearn.base import BaseEstimator

            own = {
                f"{one['trained_in']}.{one['name']}": find_class(one, BaseEstimator, known)
                for one in facts["classes_used"]
            }
            return Estimator.restored(weights, own)
        # `make_network` may ask the training split for its shape, its classes and its highest token.
        train = self._split(np.full((2, *facts["shape"]), facts["highest"], facts["dtype"]))
        with torch.random.fork_rng(devices=[]):
            model = find_class(facts["classes_used"][0], NetworkModel, known)(
                Setup(settings=facts["settings"], train=train)
            )
        try:
            model.load(weights)
        except (RuntimeError, KeyError):
            raise edited(facts["model"]) from None
        return model

    def _split(self, inputs: np.ndarray) -> ArraySplit:
        no_answers = np.zeros(len(inputs), np.int64)
        targets = ClassTargets(no_answers, self.classes) if self.classes else NumberTargets(no_answers.astype(float))
        return ArraySplit(patients=np.arange(len(inputs)), inputs=inputs, targets=targets, groups={})
