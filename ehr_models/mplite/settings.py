"""MPLite's settings: the paper's values, and which others make sense."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

from ehr_models.errors import InputError
from ehr_models.mplite.backbones import BACKBONES, Backbone
from ehr_models.mplite.history_head import HEADS
from ehr_models.mplite.network import LAB_INPUTS
from ehr_models.mplite.schedule import DECAYS
from ehr_models.protocol import Idle, Settings

LARGEST_SIZE = 4096
PAPER_EPOCHS = 100  # of training, and of pretraining
PRETRAINING = {"lr": 1e-3, "batch_size": 64}
IDLE = (
    Idle(("hidden_size",), ("lab_input",), lambda labs: labs in ("none", "raw"), "without the lab encoder"),
    Idle(("lr_decay",), ("lr", "final_lr"), operator.eq, "when lr equals final_lr"),
)


def paper_settings(backbones: Mapping[str, type[Backbone]] = BACKBONES) -> dict[str, Any]:
    """The paper's values. A key such as "gru.backbone_size" holds only for that backbone."""
    own = {f"{name}.{key}": value for name, backbone in backbones.items() for key, value in backbone.defaults.items()}
    return {
        "backbone": "gru",
        "head": "plain",
        "lab_input": "pretrained",
        "hidden_size": 200,
        "dropout": 0.4,
        "lr": 1e-2,
        "final_lr": 1e-5,
        "lr_decay": "step",
        "batch_size": 64,
        **own,
    }


def check_settings(settings: Settings, backbones: Mapping[str, type[Backbone]] = BACKBONES) -> None:
    def require(key: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{key} = {settings[key]!r} cannot be used: it must be {rule}.")

    choices: dict[str, Collection[str]] = {
        "backbone": backbones,
        "lab_input": LAB_INPUTS,
        "lr_decay": DECAYS,
        "head": HEADS,
    }
    for key, known in choices.items():
        require(key, settings[key] in known, f"one of {', '.join(known)}")
    for key, known in backbones[settings["backbone"]].choices.items():
        require(key, settings[key] in known, f"one of {', '.join(known)}")
    for key in (key for key in settings if key.endswith("_size")):
        require(key, 1 <= settings[key] <= LARGEST_SIZE, f"from 1 to {LARGEST_SIZE}")
    for key in ("lr", "final_lr"):
        require(key, settings[key] > 0, "above 0")
    for key in (key for key in settings if key.endswith("dropout")):
        require(key, 0 <= settings[key] < 1, "at least 0 and below 1")
