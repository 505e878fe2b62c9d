"""A trained model that takes table rows as they are written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ehr_models.data.tabular.columns import Marks, TextTable
from ehr_models.data.tabular.encoding import Column
from ehr_models.data.tabular.reading import frame_table
from ehr_models.data.tabular.records import Feature
from ehr_models.data.tabular.samples import encode
from ehr_models.errors import InputError
from ehr_models.metrics import at_true_rate
from ehr_models.trained.drift import moved


class TrainedOnTable(ABC):
    facts: Mapping[str, Any]
    features: tuple[Feature, ...]
    columns: tuple[Column, ...]
    classes: tuple[str, ...]  # none if it predicts a number

    @abstractmethod
    def predict(self, values_SF: np.ndarray) -> np.ndarray: ...

    def answer(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A prediction for each row, whose cells are numbers, text or missing."""
        return self.predictions(self.typed(self.table_of(rows))).set_axis(rows.index)

    @property
    def marks(self) -> Marks:
        return Marks(self.facts.get("missing") or (), self.facts.get("decimal"))

    def table_of(self, rows: pd.DataFrame) -> TextTable:
        if rows.empty:
            raise InputError("There is no row to score. Give at least one.")
        if self.marks.decimal != ",":
            return frame_table("The input", rows).marked(self.marks)
        # Once all cells are text, the number 1.234 could not be told from a written thousand.
        written = rows.astype(object).map(_with_decimal_comma, na_action="ignore")
        return replace(frame_table("The input", written), decimal=",").marked(self.marks)

    def typed(self, table: TextTable) -> pd.DataFrame:
        """The features' columns, read by the rules that training read them by."""
        return table.columns_for(self.features)

    def predictions(self, columns: pd.DataFrame) -> pd.DataFrame:
        values_SF, given_SF = self._encoded(columns)
        predictions = at_true_rate(self.predict(values_SF), self.facts.get("negatives_kept"))
        return self.as_frame(predictions).assign(unknown_categories=(given_SF & np.isnan(values_SF)).sum(1))

    def drift_notes(self, columns: pd.DataFrame, patients: np.ndarray) -> list[str]:
        if not (changes := moved(self.columns, self.facts.get("shares", {}), *self._encoded(columns), patients)):
            return []
        title = "This data differs from the training data, so the predictions may be wrong. Check units and spellings:"
        return ["\n  ".join([title, *changes])]

    def _encoded(self, columns: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The values, and which cells hold anything."""
        return encode(columns, self.features), columns[[feature.name for feature in self.features]].notna().to_numpy()

    def as_frame(self, predictions: np.ndarray) -> pd.DataFrame:
        if not self.classes:
            return pd.DataFrame({"prediction": predictions})
        probabilities = dict(zip(probability_columns(self.classes), predictions.T, strict=True))
        threshold = self.facts.get("threshold")
        chosen = predictions.argmax(1) if threshold is None else (predictions[:, 1].astype(float) >= threshold) * 1
        return pd.DataFrame({"prediction": np.array(self.classes, object)[chosen], **probabilities})


def _with_decimal_comma(cell: Any) -> Any:
    return str(cell).replace(".", ",") if isinstance(cell, float | np.floating) else cell


def probability_columns(classes: tuple[str, ...]) -> list[str]:
    return [f"probability_{name}" for name in classes]
