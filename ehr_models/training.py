"""What models share: seeds and saved state."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.nn.adam import Adam
from ehr_models.protocol import Scores, Split

OPTIMIZER = "$optimizer"  # in a state: the JSON of a `torch.optim` optimiser, which names its tensors


def epoch_seed(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])


class TorchModel:
    """The saving and loading half of `Model`, for a network and its optimiser: ours, or any of `torch.optim`."""

    network: nn.Module
    optimizer: Any

    def weights(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def state(self) -> dict[str, Tensor]:
        if isinstance(self.optimizer, Adam):
            return self.weights() | {f"adam.{name}": tensor for name, tensor in self.optimizer.state.items()}
        tensors = self.weights()

        def by_name(tensor: Tensor) -> dict[str, str]:
            tensors[name := f"{OPTIMIZER}.{len(tensors)}"] = tensor
            return {"$tensor": name}

        outline = json.dumps(self.optimizer.state_dict(), default=by_name).encode()
        return tensors | {OPTIMIZER: torch.frombuffer(bytearray(outline), dtype=torch.uint8)}

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        resuming = any(name.startswith("adam.") for name in state)
        # In place, because captured graphs hold the tensors' addresses.
        for name, tensor in (self.state() if resuming else self.weights()).items():
            tensor.copy_(state[name])
        if OPTIMIZER in state:
            outline = state[OPTIMIZER].numpy().tobytes()
            saved = json.loads(
                outline, object_hook=lambda one: state[one["$tensor"]].clone() if "$tensor" in one else one
            )
            self.optimizer.load_state_dict(saved | {"state": {int(key): one for key, one in saved["state"].items()}})


class Untrained(ABC):
    """A `Model` that is complete once built, such as a rule or a scikit-learn fit. It needs only `predict`."""

    @abstractmethod
    def predict(self, split: Any) -> np.ndarray: ...

    def train_epoch(self, epoch: int) -> Scores:
        return {}

    def score(self, split: Split) -> Scores:
        return split.targets.scores(self.predict(split))

    def weights(self) -> dict[str, Tensor]:
        return {}

    state = weights

    def load(self, state: Mapping[str, Tensor]) -> None:
        return
