"""The models that the experiments compare: where each one's search starts, and what it searches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ehr_models.ipdm.model import IPDM
from ehr_models.ipdm.rivals.baselines import BoostedTrees, Logistic
from ehr_models.ipdm.rivals.classic import SVM, DecisionTree, RandomForest
from ehr_models.ipdm.rivals.networks import CNN, LSTM, MLP
from ehr_models.ipdm.settings import PAPER, Config
from ehr_models.protocol import Build, Settings
from studies.engine.space import Range
from studies.ipdm.costs import Size


@dataclass(frozen=True)
class Method:
    label: str
    build: Build
    start: Settings  # the first trial
    searched: Mapping[str, Any]
    seeded: bool = True

    def changed(self, label: str, **changes: Any) -> "Method":
        return replace(self, label=label, start={**self.start, **changes})


def _log(low: float, high: float) -> Range:
    return Range(low, high, log=True)


def _network(label: str, build: Build, **wording: Any) -> Method:
    searched = {"lr": _log(1e-4, 1e-2), "dropout": Range(0.0, 0.6)} | {key: ["levels", "digits"] for key in wording}
    return Method(label, build, {"lr": 1e-3, "dropout": 0.5, **wording}, searched)


RIVALS = {
    "logistic_regression": Method(
        "Logistic regression", Logistic, {"strength": 0.1}, {"strength": _log(3e-3, 10.0)}, False
    ),
    "svm": Method(
        "SVM",
        SVM,
        {"strength": 1.0, "sharpness": 0.3, "balanced": True},
        {"strength": _log(0.1, 30.0), "sharpness": _log(0.03, 3.0), "balanced": [True, False]},
        seeded=False,
    ),
    "decision_tree": Method(
        "Decision tree",
        DecisionTree,
        {"depth": 6, "smallest_leaf": 0.03},
        {"depth": Range(2, 16), "smallest_leaf": _log(1e-3, 0.2)},
    ),
    "random_forest": Method(
        "Random forest",
        RandomForest,
        {"smallest_leaf": 2e-3, "input_share": 0.2},
        {"smallest_leaf": _log(1e-4, 0.03), "input_share": Range(0.05, 0.6)},
    ),
    "boosted_trees": Method(
        "Boosted trees", BoostedTrees, {"leaves": 4, "trees": 200}, {"leaves": _log(3, 31), "trees": _log(30, 400)}
    ),
    "mlp": _network("MLP", MLP),
    "cnn": _network("CNN", CNN, wording="levels"),
    "lstm": _network("LSTM", LSTM, wording="levels"),
}

# The first rate and the range. Above them a gate learns to classify the record itself, whatever its experts say.
TEXT_RATES = {"small": (5e-4, _log(1e-4, 2e-3)), "large": (2e-5, _log(5e-6, 1e-4))}
EMBEDDED_RATES = {"small": (5e-5, _log(1e-5, 5e-4)), "large": (1e-5, _log(1e-6, 5e-5))}


def text_ipdm(plm: str, size: Size, template: str) -> Method:
    """IPDM as the paper has it, which knows a record by its words alone."""
    first, rates = TEXT_RATES[size]
    start = PAPER | {"plm": plm, "template": template, "lr": first, "wording": "levels", "schedule": "linear"}
    return Method("Text-only IPDM", IPDM, start, {"lr": rates, "wording": ["levels", "digits"]})


def embedded_ipdm(text: Method, size: Size) -> Method:
    first, rates = EMBEDDED_RATES[size]
    model = text.changed("IPDM + record vector", wording="embedded", lr=first, record_lr=Config.record_lr)
    return replace(model, searched={"lr": rates, "record_lr": _log(3e-4, 3e-3)})


def without_input_prompts(text: Method) -> Method:
    model = text.changed("Without input prompts", wording="bare_levels")
    return replace(model, searched={**text.searched, "wording": ["bare_levels", "bare_digits"]})


def public_name(model: str) -> str:
    """A hub name, or a folder's name without its path."""
    return Path(model).name if Path(model).is_absolute() or Path(model).is_dir() else model


def one_expert(text: Method, label: str = "Without the mixture") -> Method:
    return text.changed(label, experts=1)
