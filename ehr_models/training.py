"""What models share: seeds and saved state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.nn.adam import Adam
from ehr_models.protocol import Scores, Split


def epoch_seed(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])


class TorchModel:
    """The saving and loading half of `Model`, for a network and its optimiser."""

    network: nn.Module
    optimizer: Adam

    def weights(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def state(self) -> dict[str, Tensor]:
        return self.weights() | {f"adam.{name}": tensor for name, tensor in self.optimizer.state.items()}

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        resuming = any(name.startswith("adam.") for name in state)
        # In place, because captured graphs hold the tensors' addresses.
        for name, tensor in (self.state() if resuming else self.weights()).items():
            tensor.copy_(state[name])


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
