"""Tune and compare models on electronic health records. The manual's page `api.md` describes each of these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ehr_models.classifier import Classifier as Classifier
    from ehr_models.data.arrays import split_arrays as split_arrays
    from ehr_models.errors import InputError as InputError
    from ehr_models.regressor import Regressor as Regressor
    from studies.api.recipes import ipdm_study as ipdm_study
    from studies.api.recipes import model_study as model_study
    from studies.api.recipes import mplite_study as mplite_study
    from studies.api.result import Result as Result
    from studies.api.result import load as load
    from studies.api.running import dry_run as dry_run
    from studies.api.running import run as run
    from studies.engine.errors import StudyFailed as StudyFailed
    from studies.engine.space import Range as Range

# Each is imported on first use, so that a command's --help need not wait for PyTorch.
_MODULES = {
    **dict.fromkeys(("mplite_study", "ipdm_study", "model_study"), "studies.api.recipes"),
    **dict.fromkeys(("run", "dry_run"), "studies.api.running"),
    **dict.fromkeys(("load", "Result"), "studies.api.result"),
    "Range": "studies.engine.space",
    "StudyFailed": "studies.engine.errors",
    "InputError": "ehr_models.errors",
    "Classifier": "ehr_models.classifier",
    "Regressor": "ehr_models.regressor",
    "split_arrays": "ehr_models.data.arrays",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("ehr-studies")
    if name not in _MODULES:
        raise AttributeError(f"module 'studies' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
