"""A trained IPDM, which takes table rows as they are written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ehr_models.data.adni import adni_column
from ehr_models.data.tabular.columns import TextTable
from ehr_models.data.tabular.records import Records
from ehr_models.data.tabular.samples import encode
from ehr_models.errors import InputError
from ehr_models.ipdm.predictor import Predictor
from ehr_models.metrics import ClassTargets


class TrainedIPDM:
    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, Tensor], folder: Path) -> None:
        self.facts, description = facts, facts["description"]
        plm = folder.resolve() / Path(description["config"]["plm"]).name  # never a hub name
        self.predictor = Predictor.rebuild(description | {"config": description["config"] | {"plm": str(plm)}}, weights)
        self.features, self.classes = self.predictor.description.features, self.predictor.description.classes

    def answer(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A prediction for each row, whose cells are numbers, text or missing."""
        if rows.empty:
            raise InputError("There is no row to score. Give at least one.")
        cells = rows.astype("string").fillna("").set_axis(np.arange(len(rows)) + 1)
        table = TextTable("The input", cells, row_word="row", decimal=".")
        return self.predictions(self.typed(table)).set_axis(rows.index)

    def typed(self, table: TextTable) -> pd.DataFrame:
        """The features' columns, read by the rules that training read them by."""
        if self.facts["task"].startswith("ad_"):
            return pd.DataFrame({feature.name: adni_column(table, feature.name) for feature in self.features})
        return table.columns_for(self.features)

    def predictions(self, columns: pd.DataFrame) -> pd.DataFrame:
        values_SF = encode(columns, self.features)
        no_labels = ClassTargets(np.zeros(len(columns), np.int64), self.classes)
        records = Records(
            patients=np.arange(len(columns)), values=values_SF, features=self.features, targets=no_labels, groups={}
        )
        probabilities_SC = self.predictor.predict(records)
        given_SF = columns[[feature.name for feature in self.features]].notna().to_numpy()
        return pd.DataFrame(
            {
                "prediction": np.array(self.classes, object)[probabilities_SC.argmax(1)],
                **dict(zip(probability_columns(self.classes), probabilities_SC.T, strict=True)),
                "unknown_categories": (given_SF & np.isnan(values_SF)).sum(1),
            }
        )


def probability_columns(classes: tuple[str, ...]) -> list[str]:
    return [f"probability_{name}" for name in classes]
