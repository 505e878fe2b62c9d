"""Saved baselines, which take the same data as the model that they were compared with."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ehr_models.data.tabular.encoding import columns_from_json
from ehr_models.ipdm.rivals import baselines as on_tables
from ehr_models.mplite import count_models
from ehr_models.trained.ipdm import TrainedIPDM
from ehr_models.trained.mplite import TrainedMPLite


class VisitsBaseline(TrainedMPLite):
    def _rebuilt(self, weights: Mapping[str, Tensor], known: Iterable[type]) -> Any:
        return count_models.BASELINES[self.facts["baseline"]].restored(_arrays(weights))


class TableBaseline(TrainedIPDM):
    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        self.facts, self.classes, self.columns = facts, tuple(facts["classes"]), columns_from_json(facts["columns"])
        self.features = tuple(column.feature for column in self.columns)
        self.baseline = on_tables.BASELINES[facts["baseline"]].restored(_arrays(weights), self.columns)

    def predict(self, values_SF: np.ndarray) -> np.ndarray:
        return self.baseline(values_SF)


def _arrays(weights: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in weights.items()}
