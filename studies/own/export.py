"""A user's own model as an MLflow model, which names its class and holds none of its code."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from ehr_models.data.arrays import ArraySplit
from ehr_models.data.tabular.encoding import fit_columns
from ehr_models.data.tabular.records import Records
from ehr_models.errors import InputError
from ehr_models.estimator import parts_of
from ehr_models.protocol import Dataset, Settings, Setup
from ehr_models.trained.classes import class_facts
from ehr_models.trained.own import TrainedOwn
from studies.serving.packaging import table_facts, table_signature, threshold_facts, write_model


def own_classes(model: Any) -> list[type]:
    """A network's class, or an estimator's parts that are not scikit-learn's."""
    return (
        [model]
        if isinstance(model, type)
        else [one for one in parts_of(model) if not one.__module__.startswith("sklearn.")]
    )


def export_own(
    model: Any,
    data: Dataset[ArraySplit],
    settings: Settings,
    weights: Path,
    folder: Path,
    valid_predictions: np.ndarray | None = None,
    *,
    table: Records | None = None,
    options: Any = None,
) -> None:
    """With its first two arguments given, a `Study.export`. `model` is a network's class, or an estimator.

    `table` has the training rows that the inputs were made from, and `options` the flags that they were read with.
    """
    columns = fit_columns(table) if table else ()
    is_network, inputs = isinstance(model, type), data.train.inputs
    own, classes = model if is_network else type(model), getattr(data.train.targets, "classes", ())
    used = own_classes(model)
    facts: dict[str, Any] = {
        "model": own.__name__,
        "own": "network" if is_network else "estimator",
        "classes_used": [class_facts(one) for one in used],
        "task": "table" if columns else "arrays",
        "protocol": "sound",
        "data": data.source,
        "synthetic": data.synthetic,
        **(table_facts(table, columns, options) if table else {}),
        "settings": dict(settings),
        "classes": classes,
        "columns": [asdict(column) for column in columns],
        "shape": inputs.shape[1:],
        "dtype": inputs.dtype.name,
        "highest": int(inputs.max()) if inputs.dtype.kind == "i" else 0,
    }
    tensors = load_file(weights)
    try:
        rebuilt = TrainedOwn(facts, tensors, used)
        saved = rebuilt.model.predict(data.valid)
    except (InputError, RuntimeError, KeyError, ValueError, IndexError, ArithmeticError):
        if not is_network:
            raise
        saved = np.array(np.nan)
    if is_network:
        trained = model(Setup(settings=settings, train=data.train))
        trained.load(tensors)
        if not np.allclose(saved, trained.predict(data.valid), atol=1e-5):
            raise InputError(
                f"{own.__name__} takes more from the training split than its shape, its classes and its highest token. "
                "Keep such numbers in the network's buffers, which are saved."
            )
    facts |= threshold_facts(data.valid.targets, valid_predictions, lambda: saved)
    with suppress(ValueError):  # an estimator may refuse made-up inputs, as unknown categories
        facts["probe"] = rebuilt.probe()
    signature = table_signature(columns, classes) if columns else {}
    write_model(
        folder, facts, weights, libraries=["duckdb", *["scikit-learn", "skops"] * (not is_network)], **signature
    )
