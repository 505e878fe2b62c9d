"""A trained model that takes table rows as they are written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ehr_models.data.tabular.columns import TextTable
from ehr_models.data.tabular.reading import frame_table
from ehr_models.data.tabular.records import Feature
from ehr_models.data.tabular.samples import encode
from ehr_models.errors import InputError


class TrainedOnTable(ABC):
    facts: Mapping[str, Any]
    features: tuple[Feature, ...]
    classes: tuple[str, ...]  # none if it predicts a number

    @abstractmethod
    def predict(self, values_SF: np.ndarray) -> np.ndarray: ...

    def answer(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A prediction for each row, whose cells are numbers, text or missing."""
        if rows.empty:
            raise InputError("There is no row to score. Give at least one.")
        return self.predictions(self.typed(frame_table("The input", rows))).set_axis(rows.index)

    def typed(self, table: TextTable) -> pd.DataFrame:
        """The features' columns, read by the rules that training read them by."""
        return table.columns_for(self.features)

    def predictions(self, columns: pd.DataFrame) -> pd.DataFrame:
        values_SF = encode(columns, self.features)
        given_SF = columns[[feature.name for feature in self.features]].notna().to_numpy()
        return self.as_frame(self.predict(values_SF)).assign(unknown_categories=(given_SF & np.isnan(values_SF)).sum(1))

    def as_frame(self, predictions: np.ndarray) -> pd.DataFrame:
        if not self.classes:
            return pd.DataFrame({"prediction": predictions})
        probabilities = dict(zip(probability_columns(self.classes), predictions.T, strict=True))
        return pd.DataFrame({"prediction": np.array(self.classes, object)[predictions.argmax(1)], **probabilities})


def probability_columns(classes: tuple[str, ...]) -> list[str]:
    return [f"probability_{name}" for name in classes]
