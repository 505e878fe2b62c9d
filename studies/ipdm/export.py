"""IPDM as an MLflow model. A row is a row of the table that it was trained on."""

from dataclasses import replace
from pathlib import Path

from ehr_models.data.tabular.encoding import Column
from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.predictor import Description
from ehr_models.protocol import Dataset, Settings
from ehr_models.storage import digest
from ehr_models.trained.ipdm import probability_columns
from studies.ipdm.data import RecordOptions
from studies.serving.packaging import ANY, COUNT, NUMBER, TEXT, TRAINED, write_model


def export_ipdm(
    data: Dataset[Records], options: RecordOptions, settings: Settings, weights: Path, folder: Path
) -> None:
    """With its first two arguments given, a `Study.export`."""
    description = Description.fit(settings, data.train)
    config = description.config
    plm = f"language-model-{digest(config.plm)}"  # a process keeps language models by their paths
    facts = {
        "model": "IPDM",
        "task": options.chosen_task,
        "protocol": options.protocol,
        "data": data.source,
        "synthetic": data.synthetic,
        **{flag: getattr(options, flag) for flag in ("label", "subject", "stride_hours")},
        "description": replace(description, config=replace(config, plm=plm)).to_json(),
    }
    probabilities = dict.fromkeys(probability_columns(description.classes), NUMBER)
    write_model(
        folder,
        facts,
        weights,
        # MLflow would refuse whole numbers for a double, ">1700" for any number, and a site's number for text.
        inputs={feature.name: ANY for feature in description.features},
        outputs={"prediction": TEXT, **probabilities, "unknown_categories": COUNT},
        example={column.feature.name: _typical(column) for column in description.columns},
        libraries=["transformers", "tokenizers", "duckdb"],
    )
    checkpoint = load_language_model(config.plm, config.head)
    for part in (checkpoint.model, checkpoint.tokenizer):
        part.save_pretrained(folder / TRAINED / plm)


def _typical(column: Column) -> float | str | None:
    """A rounded mean or the commonest category, so that the example is nobody's row."""
    if column.feature.categories is None:
        return float(f"{column.centre:.2g}")
    return column.feature.categories[column.common[0]] if column.common else None
