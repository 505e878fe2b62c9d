"""IPDM's rivals in a search."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from ehr_models.data.tabular.encoding import fit_columns
from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.rivals.baselines import BASELINES
from ehr_models.ipdm.settings import PAPER
from ehr_models.protocol import Dataset, Settings
from ehr_models.trained.folder import save_trained
from studies.engine.evaluation.risks import chosen_threshold
from studies.engine.study import Baseline
from studies.ipdm.data import RecordOptions
from studies.serving.packaging import TRAINED, table_facts


def baselines(data: Dataset[Records], options: RecordOptions) -> dict[str, Baseline]:
    return {
        "one_expert": Baseline(changes={"experts": 1, "top_k": 1}, tuned=True),  # the language model without the gate
        **{
            name: Baseline(build, epochs=1, seeded=name != "majority", export=partial(_export, name, data, options))
            for name, build in BASELINES.items()
        },
    }


def departures(settings: Settings, epochs: int) -> list[str]:
    """Of the default setting, which keeps the study's language model. A folder's path may not reach the report."""
    return [
        f"its rate, {settings['lr']:g}, is not among the 14 that the paper searches",
        *["its language model is not the paper's ELECTRA from the Hub"] * (settings["plm"] != PAPER["plm"]),
        f"the paper does not state its epochs ({epochs}), template, soft weight, schedule or batch size",
    ]


def _export(
    name: str,
    data: Dataset[Records],
    options: RecordOptions,
    settings: Settings,
    weights: Path,
    folder: Path,
    valid_predictions: np.ndarray | None,
) -> None:
    assert valid_predictions is not None  # only a final seed is saved
    columns = fit_columns(data.train)
    facts = {
        "model": name,
        "baseline": name,
        "task": options.chosen_task,
        "protocol": options.protocol,
        "data": data.source,
        "synthetic": data.synthetic,
        "stride_hours": options.stride_hours,
        **table_facts(data.train, columns, options),
        "threshold": chosen_threshold(data.valid.targets, valid_predictions),
        "classes": data.train.targets.classes,
        "columns": [asdict(column) for column in columns],
    }
    save_trained(folder / TRAINED, facts, weights)
