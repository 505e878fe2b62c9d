"""Writes a trained model as an MLflow model: code, never a pickle, with its signature, example and requirements."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ehr_models.data.tabular.encoding import Column
from ehr_models.data.tabular.records import Records
from ehr_models.metrics import Targets
from ehr_models.trained.drift import training_shares
from ehr_models.trained.folder import save_trained
from studies.engine.evaluation.risks import chosen_threshold, has_two_classes
from studies.engine.execution.upload import package_files
from studies.engine.storage.provenance import ROOT
from studies.engine.tracking.client import prepare_mlflow

TRAINED = "trained"  # the folder of `ehr_models.trained`, within the model's
ENTRY = Path(__file__).with_name("pyfunc_model.py")
LIBRARIES = ("mlflow", "torch", "numpy", "pandas", "safetensors")
# MLflow's names for column types, as a signature's JSON has them.
TEXT, NUMBER, COUNT, ANY = ({"type": name} for name in ("string", "double", "long", "any"))
Columns = Mapping[str, Mapping[str, Any]]


def list_of(items: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def table_facts(train: Records, columns: Sequence[Column], options: Any) -> dict[str, Any]:
    """What a model needs to read new rows as its own were read, and to compare the two."""
    flags = {flag: getattr(options, flag) for flag in ("label", "subject", "missing", "decimal")}
    kept = getattr(train.targets, "negatives_kept", None)
    return flags | {"shares": training_shares(train, columns), "negatives_kept": kept}


def threshold_facts(valid: Targets, known: np.ndarray | None, predict: Callable[[], np.ndarray]) -> dict[str, Any]:
    """A two-class model's threshold, from its predictions for validation. Few runs keep theirs, or it can `predict`."""
    if not has_two_classes(valid):
        return {}
    return {"threshold": chosen_threshold(valid, predict() if known is None else known)}


def table_signature(columns: Sequence[Column], classes: tuple[str, ...]) -> dict[str, Any]:
    """For `write_model`, of a model that takes table rows."""
    from ehr_models.trained.tabular import probability_columns  # it imports pandas, which a search starts without

    def typical(column: Column) -> float | str | None:
        """A rounded mean or the commonest category, so that the example is nobody's row."""
        if column.feature.categories is None:
            return float(f"{column.centre:.2g}")
        return column.feature.categories[column.common[0]] if column.common else None

    probabilities = dict.fromkeys(probability_columns(classes), NUMBER)
    return {
        # MLflow would refuse whole numbers for a double, ">1700" for any number, and a site's number for text.
        "inputs": {column.feature.name: ANY for column in columns},
        "outputs": {"prediction": TEXT if classes else NUMBER, **probabilities, "unknown_categories": COUNT},
        "example": {column.feature.name: typical(column) for column in columns},
    }


def write_model(
    folder: Path,
    facts: Mapping[str, Any],
    weights: Path,
    *,
    libraries: Sequence[str],
    inputs: Mapping[str, Any] = {},
    outputs: Mapping[str, Any] = {},
    example: Mapping[str, Any] = {},
    params: Mapping[str, int] | None = None,
) -> None:
    """Fill the empty `folder`. `example` is one made-up row, and `libraries` are what this kind of model adds."""
    prepare_mlflow()
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"  # or it adds the project files of the current folder
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    def schema(columns: Columns) -> Schema:
        kinds = deepcopy(columns)  # MLflow removes "required" from what it is given
        return Schema([ColSpec.from_json_dict(name=name, required=True, **kind) for name, kind in kinds.items()])

    defaults = ParamSchema([ParamSpec(name, "long", value) for name, value in params.items()]) if params else None
    model = Model()
    with TemporaryDirectory() as scratch:
        mlflow.pyfunc.save_model(
            folder,
            python_model=str(ENTRY),
            mlflow_model=model,
            code_paths=[str(_staged_code(Path(scratch)))],
            signature=ModelSignature(schema(inputs), schema(outputs), defaults) if inputs else False,
            input_example=pd.DataFrame([example]) if example else None,
            # Without a local label such as +cpu, which no public index serves.
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in (*LIBRARIES, *libraries)],
            metadata={key: facts[key] for key in ("model", "task", "protocol", "data", "synthetic")},
        )
    # Left to MLflow, the weights would be copied twice, and the model would name this machine's paths.
    save_trained(folder / TRAINED, facts, weights)
    model.flavors["python_function"] |= {
        "model_code_path": ENTRY.name,
        "artifacts": {"trained": {"path": TRAINED, "uri": TRAINED}},
    }
    model.model_size_bytes = None
    model.save(folder / "MLmodel")


def _staged_code(scratch: Path) -> Path:
    """Source files only, in case data has been put beside them."""
    for path in package_files(ROOT / "ehr_models", (".py", ".toml")):
        target = scratch / path.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    return scratch / "ehr_models"
