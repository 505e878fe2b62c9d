"""A one-second study of a logistic regression, for testing the engine. Run it as `python -m tests.studies.toy`."""

import ctypes
import os
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from ehr_models.metrics import ClassTargets
from ehr_models.nn.adam import Adam
from ehr_models.protocol import Dataset
from ehr_models.storage import digest
from ehr_models.training import TorchModel, Untrained, epoch_seed
from studies.engine.command import launch
from studies.engine.options import SearchOptions
from studies.engine.space import Range, Space
from studies.engine.study import Baseline, Stage, Study

DEFAULTS = {"lr": 0.05, "width": 4, "fault": "none", "pause": 0.0}
SPACE = {"lr": Range(1e-4, 0.3, log=True), "width": [4, 8]}


@dataclass(frozen=True, eq=False)
class Points:
    patients: np.ndarray
    inputs: np.ndarray
    targets: ClassTargets
    groups: dict = field(default_factory=dict)


def points(seed, count=200):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(count, 6)).astype(np.float32)
    labels = (inputs @ np.arange(6) + random.normal(0, 3, count) > 0).astype(np.int64)
    return Points(seed * 1000 + np.arange(count), inputs, ClassTargets(labels, ("no", "yes")))


class Toy(TorchModel):
    def __init__(self, setup):
        self.setup = setup
        width = setup.settings["width"]
        self.network = nn.Sequential(nn.Linear(6, width), nn.Dropout(0.1), nn.Linear(width, 2)).to(setup.device)
        self.optimizer = Adam(self.network, setup.settings["lr"])
        if setup.pretrained:
            self.network[0].load_state_dict({name: setup.pretrained[f"0.{name}"] for name in ("weight", "bias")})

    def loss(self, split):
        logits = self.network(torch.tensor(split.inputs, device=self.setup.device))
        return nn.functional.cross_entropy(logits, torch.tensor(split.targets.labels, device=self.setup.device))

    def train_epoch(self, epoch):
        settings = self.setup.settings
        time.sleep(settings["pause"])
        if settings["fault"] == "error":
            raise RuntimeError("the toy broke")
        if (settings["fault"], epoch) == ("hang", 2):
            ctypes.PyDLL(None).sleep(10**6)  # holding the interpreter's lock, as a stuck library may
        if (settings["fault"], epoch) == ("crash", 4):
            os._exit(1)
        torch.manual_seed(epoch_seed(self.setup.seed, epoch))
        self.network.train()
        loss = self.loss(self.setup.train)
        loss.backward()
        self.optimizer.step()
        return {"loss": float("nan") if settings["fault"] == "nan" and epoch == 1 else loss.detach()}

    @torch.no_grad()
    def predict(self, split):
        self.network.eval()
        return self.network(torch.tensor(split.inputs, device=self.setup.device)).softmax(1).cpu().numpy()

    @torch.no_grad()
    def score(self, split):
        return split.targets.scores(self.predict(split)) | {"loss": self.loss(split)}


class Coin(Untrained):
    def __init__(self, setup):
        pass

    def predict(self, split):
        return np.full((len(split.targets), 2), 0.5)


@dataclass(frozen=True, kw_only=True)
class Options(SearchOptions):
    confirm: bool = False  # most tests are of other things
    pause: float | None = None
    """Seconds that each epoch sleeps."""


def study(options, progress):
    train, valid, test = (points(3 * options.split_seed + part) for part in range(3))
    fingerprint = digest(train.inputs, valid.inputs, test.inputs)

    def warm_start(settings):
        own = DEFAULTS | {"width": settings["width"], "lr": 0.001, "pause": settings["pause"]}
        return Stage(
            kind="pretraining",
            name="Warm start",
            build=Toy,
            settings=own,
            train=train,
            fingerprint=fingerprint,
            epochs=3,
        )

    return Study(
        model="Toy",
        build=Toy,
        data=Dataset(
            train=train,
            valid=valid,
            test=test,
            source="random points",
            fingerprint=fingerprint,
            counts={"patients": 600},
            synthetic=True,
        ),
        space=Space.read(options.space, DEFAULTS, SPACE, pause=options.pause),
        trials=6,
        epochs=9,
        final_seeds=2,
        stage=warm_start,
        baselines={"coin": Baseline(Coin, epochs=1, seeded=False)},
    )


if __name__ == "__main__":
    launch(Options, study)
