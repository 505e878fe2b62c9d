"""A trained IPDM."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ehr_models.data.adni import adni_column
from ehr_models.data.tabular.columns import TextTable
from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.predictor import Predictor
from ehr_models.metrics import ClassTargets
from ehr_models.trained.tabular import TrainedOnTable


class TrainedIPDM(TrainedOnTable):
    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, Tensor], folder: Path) -> None:
        self.facts, description = facts, facts["description"]
        plm = folder.resolve() / Path(description["config"]["plm"]).name  # never a hub name
        self.predictor = Predictor.rebuild(description | {"config": description["config"] | {"plm": str(plm)}}, weights)
        self.features, self.classes = self.predictor.description.features, self.predictor.description.classes
        self.columns = self.predictor.description.columns

    def typed(self, table: TextTable) -> pd.DataFrame:
        if self.facts["task"].startswith("ad_"):
            return pd.DataFrame({feature.name: adni_column(table, feature.name) for feature in self.features})
        return super().typed(table)

    def predict(self, values_SF: np.ndarray) -> np.ndarray:
        rows = np.arange(len(values_SF))
        no_labels = ClassTargets(np.zeros_like(rows), self.classes)
        return self.predictor.predict(
            Records(patients=rows, values=values_SF, features=self.features, targets=no_labels, groups={})
        )
