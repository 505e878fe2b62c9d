"""A user's own model as an MLflow model, which names its class and holds none of its code."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from ehr_models.data.arrays import ArraySplit
from ehr_models.data.tabular.encoding import Column
from ehr_models.errors import InputError
from ehr_models.protocol import Dataset, Settings, Setup
from ehr_models.trained.classes import class_facts
from ehr_models.trained.own import TrainedOwn
from studies.serving.packaging import table_signature, write_model


def export_own(
    model: Any,
    data: Dataset[ArraySplit],
    settings: Settings,
    weights: Path,
    folder: Path,
    *,
    columns: tuple[Column, ...] = (),
    label: str | None = None,
    subject: str | None = None,
) -> None:
    """With its first two arguments given, a `Study.export`. `model` is a network's class, or an estimator."""
    is_network, inputs = isinstance(model, type), data.train.inputs
    own, classes = model if is_network else type(model), getattr(data.train.targets, "classes", ())
    facts = {
        "model": own.__name__,
        "own": "network" if is_network else "estimator",
        "class": None if own.__module__.startswith("sklearn.") else class_facts(own),
        "task": "table" if columns else "arrays",
        "protocol": "sound",
        "data": data.source,
        "synthetic": data.synthetic,
        "label": label,
        "subject": subject,
        "settings": dict(settings),
        "classes": classes,
        "columns": [asdict(column) for column in columns],
        "shape": inputs.shape[1:],
        "dtype": inputs.dtype.name,
        "highest": int(inputs.max()) if inputs.dtype.kind == "i" else 0,
    }
    tensors = load_file(weights)
    try:
        saved = TrainedOwn(facts, tensors, [own]).model.predict(data.valid)
    except (RuntimeError, KeyError, ValueError, IndexError, ArithmeticError):
        saved = np.array(np.nan)
    if is_network:
        trained = model(Setup(settings=settings, train=data.train))
        trained.load(tensors)
        if not np.allclose(saved, trained.predict(data.valid), atol=1e-5):
            raise InputError(
                f"{own.__name__} takes more from the training split than its shape, its classes and its highest token. "
                "Keep such numbers in the network's buffers, which are saved."
            )
    signature = table_signature(columns, classes) if columns else {}
    write_model(
        folder, facts, weights, libraries=["duckdb", *["scikit-learn", "skops"] * (not is_network)], **signature
    )
