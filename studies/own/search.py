"""A search of a user's own model, on a table or on arrays, beside a constant and a linear baseline."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sklearn.base import BaseEstimator, is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ehr_models.classifier import NetworkModel
from ehr_models.data.arrays import ArraySplit
from ehr_models.data.table import load_table
from ehr_models.data.tabular.encoding import Column, fit_columns, numeric
from ehr_models.errors import InputError
from ehr_models.estimator import Estimator
from ehr_models.metrics import NumberTargets
from ehr_models.protocol import Dataset, Progress, Settings
from ehr_models.regressor import Regressor
from ehr_models.storage import digest
from ehr_models.trained.classes import class_facts
from studies.engine.options import SearchOptions
from studies.engine.space import KINDS, Range, Space
from studies.engine.study import Baseline, Study
from studies.own.export import export_own

NETWORK_DEFAULTS, NETWORK_SPACE = {"lr": 1e-3, "batch_size": 64}, {"lr": Range(1e-4, 1e-1, log=True)}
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


def class_of(model: Any) -> type:
    if isinstance(model, BaseEstimator) or (isinstance(model, type) and issubclass(model, NetworkModel)):
        return model if isinstance(model, type) else type(model)
    raise InputError("The model must be a subclass of Classifier or Regressor, or a scikit-learn estimator object.")


def study(options: Options, progress: Progress, *, model: Any, defaults: Settings) -> Study:
    own, is_network = class_of(model), isinstance(model, type)
    regression = issubclass(own, Regressor) if is_network else is_regressor(model)
    data, columns = _data(options, regression)
    facts: dict[str, Any] = {} if own.__module__.startswith("sklearn.") else {"code": class_facts(own)["methods"]}
    if is_network:
        space = UntypedSpace.read(options.space, NETWORK_DEFAULTS | dict(defaults), NETWORK_SPACE)
    else:
        parameters = {name: one for name, one in model.get_params().items() if not name.endswith("random_state")}
        plain = {name: one for name, one in parameters.items() if _is_plain(one)}
        space = UntypedSpace.read(options.space, plain | dict(defaults), {})
        others = {name: _described(one) for name, one in parameters.items() if name not in plain}
        # Some, such as nearest neighbours and support vector machines, keep training rows.
        facts |= {"estimator": digest(others), "private_weights": True}
    return Study(
        model=own.__name__,
        build=model if is_network else partial(Estimator, model),
        data=data,
        space=space,
        epochs=20 if is_network else 1,
        baselines={
            name: Baseline(partial(Estimator, rival), epochs=1, seeded=False)
            for name, rival in (NUMBER_BASELINES if regression else CLASS_BASELINES).items()
        },
        facts=facts | {"default_values": digest(space.defaults)},
        export=partial(export_own, model, data, columns=columns, label=options.label, subject=options.subject),
    )


def _data(options: Options, regression: bool) -> tuple[Dataset[ArraySplit], tuple[Column, ...]]:
    if isinstance(data := options.data, Dataset):
        if isinstance(data.train.targets, NumberTargets) != regression:
            raise InputError(
                f"The model predicts {'a number' if regression else 'a class'}, but the data's labels differ."
            )
        return data, ()
    if not (data and options.label):
        raise InputError("Give data, a table or the result of split_arrays, and for a table its label column.")
    names = "label", "subject", "positive", "leave_out", "split_seed", "split_file"
    table = load_table(data, regression=regression, **{name: getattr(options, name) for name in names})
    columns = fit_columns(table.train)
    splits = {
        name: ArraySplit(
            patients=one.patients, inputs=numeric(one.values, columns), targets=one.targets, groups=one.groups
        )
        for name, one in (("train", table.train), ("valid", table.valid), ("test", table.test))
    }
    return replace(table, **splits), columns  # type: ignore[arg-type,return-value]


def _is_plain(value: Any) -> bool:
    return value is None or (type(value) in KINDS and (type(value) is not float or math.isfinite(value)))


def _described(value: Any) -> str:
    """The same in every process, as the `repr` of a function or an object is not."""
    text = repr(value)
    return getattr(value, "__name__", type(value).__name__) if " at 0x" in text or hasattr(value, "fit") else text
