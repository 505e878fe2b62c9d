"""A search of a user's own model, on a table or on arrays, beside a constant and a linear baseline."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from sklearn.base import BaseEstimator, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ehr_models.classifier import NetworkModel
from ehr_models.data.arrays import ArraySplit
from ehr_models.data.table import digests_by_split, load_table
from ehr_models.data.tabular.encoding import fit_columns, numeric
from ehr_models.data.tabular.records import Records
from ehr_models.errors import InputError
from ehr_models.estimator import Estimator, parts_of
from ehr_models.metrics import NumberTargets
from ehr_models.protocol import Dataset, Progress, Settings
from ehr_models.regressor import Regressor
from ehr_models.storage import digest
from studies.cohort_table.profiles import AS_NUMBERS, records_profile
from studies.engine.options import SearchOptions
from studies.engine.space import KINDS, Range, Space
from studies.engine.study import Baseline, Export, Study
from studies.own.export import export_own

NETWORK_DEFAULTS = {"lr": 1e-3, "batch_size": 64, "weight_decay": 0.0}
NETWORK_SPACE = {"lr": Range(1e-4, 1e-1, log=True)}
READING_FLAGS = ("label", "subject", "positive", "leave_out", "keep", "missing", "decimal", "date")
TABLE_FLAGS = (*READING_FLAGS, "split_seed", "split_file")
CLASS_BASELINES = {
    "majority": DummyClassifier(),
    "logistic_regression": make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)),
}
NUMBER_BASELINES = {"mean": DummyRegressor(), "ridge_regression": make_pipeline(StandardScaler(), Ridge())}


class UntypedSpace(Space):
    typed = False  # one parameter may take "sqrt", 0.5 and None


@dataclass(frozen=True, kw_only=True)
class Options(SearchOptions):
    label: str | None = None
    subject: str | None = None
    positive: str | None = None
    leave_out: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    date: str | None = None


def class_of(model: Any) -> type:
    if isinstance(model, BaseEstimator) or (isinstance(model, type) and issubclass(model, NetworkModel)):
        return model if isinstance(model, type) else type(model)
    raise InputError("The model must be a subclass of Classifier or Regressor, or a scikit-learn estimator object.")


def study(options: Options, progress: Progress, *, model: Any, defaults: Settings, code: str) -> Study:
    own, is_network = class_of(model), isinstance(model, type)
    regression = issubclass(own, Regressor) if is_network else is_regressor(model)
    data, table = _data(options, regression)
    facts: dict[str, Any] = {"code": code}
    defaults = {name: _python(value) for name, value in defaults.items()}
    if bad := [name for name, value in defaults.items() if not _is_plain(value) or name == "epochs"]:
        raise InputError(
            f"defaults cannot hold {bad[0]}. Settings are numbers, text, True, False or None; epochs is a flag."
        )
    if is_network:
        space = UntypedSpace.read(options.space, NETWORK_DEFAULTS | defaults, NETWORK_SPACE)
    else:
        if table and ColumnTransformer in parts_of(model):
            raise InputError("A table reaches the estimator already encoded, so leave out the ColumnTransformer.")
        given = {name: _python(one) for name, one in model.get_params().items() if not name.endswith("random_state")}
        others = {name: _described(one) for name, one in given.items() if not _is_plain(one)}
        space = UntypedSpace.read(options.space, given | dict.fromkeys(others) | defaults, {})
        # They can be searched over plain values, but their own are no settings.
        space.defaults = {name: one for name, one in space.defaults.items() if name not in others or name in defaults}
        # Some, such as nearest neighbours and support vector machines, keep training rows.
        facts |= {"estimator": digest(others), "private_weights": True}

    def export(saved: Any) -> Export:
        return partial(export_own, saved, data, table=table.train if table else None, options=options)

    return Study(
        model=own.__name__,
        build=model if is_network else partial(Estimator, model),
        data=data,
        space=space,
        epochs=20 if is_network else 1,
        baselines={
            name: Baseline(partial(Estimator, rival), epochs=1, seeded=False, export=export(rival))
            for name, rival in (NUMBER_BASELINES if regression else CLASS_BASELINES).items()
        },
        facts=facts | {"default_values": digest(space.defaults)},
        export=export(model),
        row_digests=digests_by_split(table) if table else {},
        profile=records_profile(table, "table", options, AS_NUMBERS) if table else None,
    )


def _data(options: Options, regression: bool) -> tuple[Dataset[ArraySplit], Dataset[Records] | None]:
    """The inputs, and the table that they were made from."""
    if isinstance(data := options.data, Dataset):
        if isinstance(data.train.targets, NumberTargets) != regression:
            raise InputError(
                f"The model predicts {'a number' if regression else 'a class'}, but the data's labels differ."
            )
        if stray := [name for name in TABLE_FLAGS if getattr(options, name)]:
            raise InputError(f"{stray[0]} has no effect on data that is already split. Leave it out.")
        return data, None
    if not (data and options.label):
        raise InputError("Give data, a table or the result of split_arrays, and for a table its label column.")
    flags = {name: getattr(options, name) for name in TABLE_FLAGS}
    table = load_table(data, regression=regression, design=options.design, **flags)
    columns = fit_columns(table.train)
    splits = {
        name: ArraySplit(
            patients=one.patients, inputs=numeric(one.values, columns), targets=one.targets, groups=one.groups
        )
        for name, one in (("train", table.train), ("valid", table.valid), ("test", table.test))
    }
    return replace(table, **splits), table  # type: ignore[arg-type,return-value]


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _is_plain(value: Any) -> bool:
    return value is None or (type(value) in KINDS and (type(value) is not float or math.isfinite(value)))


def _described(value: Any) -> str:
    """The same in every process, as the `repr` of a function or an object is not."""
    text = repr(value)
    return getattr(value, "__name__", type(value).__name__) if " at 0x" in text or hasattr(value, "fit") else text
