"""IPDM as an MLflow model. A row is a row of the table that it was trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.predictor import Description, Predictor
from ehr_models.metrics import at_true_rate
from ehr_models.protocol import Dataset, Settings
from ehr_models.storage import digest
from studies.ipdm.data import RecordOptions
from studies.serving.packaging import TRAINED, table_facts, table_signature, threshold_facts, write_model


def export_ipdm(
    data: Dataset[Records],
    options: RecordOptions,
    settings: Settings,
    weights: Path,
    folder: Path,
    valid_predictions: np.ndarray | None = None,
) -> None:
    """With its first two arguments given, a `Study.export`."""
    description = Description.fit(settings, data.train)
    config = description.config
    plm = f"language-model-{digest(config.plm)}"  # a process keeps language models by their paths

    def predict() -> np.ndarray:
        predictor = Predictor.rebuild(description.to_json(), load_file(weights))
        return at_true_rate(predictor.predict(data.valid), data.train.targets.negatives_kept)

    facts = {
        "model": "IPDM",
        "task": options.chosen_task,
        "protocol": options.protocol,
        "data": data.source,
        "synthetic": data.synthetic,
        "stride_hours": options.stride_hours,
        **table_facts(data.train, description.columns, options),
        **threshold_facts(data.valid.targets, valid_predictions, predict),
        "description": replace(description, config=replace(config, plm=plm)).to_json(),
    }
    signature = table_signature(description.columns, description.classes)
    write_model(folder, facts, weights, libraries=["transformers", "tokenizers", "duckdb"], **signature)
    checkpoint = load_language_model(config.plm, config.head)
    for part in (checkpoint.model, checkpoint.tokenizer):
        part.save_pretrained(folder / TRAINED / plm)
