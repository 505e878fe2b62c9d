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
from ehr_models.trained.classes import find_class
from ehr_models.trained.tabular import TrainedOnTable


class TrainedOwn(TrainedOnTable):
    """It takes a DataFrame if it learned from a table, and otherwise an array of inputs."""

    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, Tensor], known: Iterable[type] = ()) -> None:
        self.facts, self.classes, self.columns = facts, tuple(facts["classes"]), columns_from_json(facts["columns"])
        self.features = tuple(column.feature for column in self.columns)
        self.model: Model
        if facts["own"] == "estimator":
            from sklearn.base import BaseEstimator

            own = find_class(facts["class"], BaseEstimator, known) if facts["class"] else None
            self.model = Estimator.restored(weights, own)
            return
        # `make_network` may ask the training split for its shape, its classes and its highest token.
        train = self._split(np.full((2, *facts["shape"]), facts["highest"], facts["dtype"]))
        with torch.random.fork_rng(devices=[]):
            self.model = find_class(facts["class"], NetworkModel, known)(Setup(settings=facts["settings"], train=train))
        self.model.load(weights)

    def predict(self, values_SF: np.ndarray) -> np.ndarray:
        return self.model.predict(self._split(numeric(values_SF, self.columns) if self.columns else values_SF))

    def answer(self, rows: pd.DataFrame | np.ndarray) -> pd.DataFrame:
        if self.columns:
            return super().answer(pd.DataFrame(rows))
        inputs, shape = np.asarray(rows), tuple(self.facts["shape"])
        if inputs.shape[1:] != shape or not len(inputs) or inputs.dtype.kind not in "biuf" or np.isnan(inputs).any():
            raise InputError(f"Give an array of numbers, with no NaN, in which each sample has the shape {shape}.")
        return self.as_frame(self.predict(inputs.astype(self.facts["dtype"])))

    def _split(self, inputs: np.ndarray) -> ArraySplit:
        no_answers = np.zeros(len(inputs), np.int64)
        targets = ClassTargets(no_answers, self.classes) if self.classes else NumberTargets(no_answers.astype(float))
        return ArraySplit(patients=np.arange(len(inputs)), inputs=inputs, targets=targets, groups={})
