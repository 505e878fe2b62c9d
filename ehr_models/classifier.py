"""Any `nn.Module` as a model that the engine can search.

Shapes: N samples, B samples of a batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.nn.adam import Adam
from ehr_models.protocol import Scores, Settings, Setup
from ehr_models.training import TorchModel, epoch_seed

if TYPE_CHECKING:
    from ehr_models.data.arrays import ArraySplit

STEPS = "$scheduler_steps"


@lru_cache(maxsize=8)
def _resident(split: "ArraySplit", device: str) -> tuple[Tensor, Tensor]:
    """A split's inputs and answers on a device, shared by every trial in the process."""
    tensors = torch.tensor(split.inputs, device=device), torch.tensor(split.targets.values, device=device)
    if tensors[0].is_cuda:
        torch.cuda.current_stream(device).synchronize()  # trials on other streams will read this
    return tensors


class NetworkModel(TorchModel, ABC):
    """Trains `make_network` on arrays, with the settings lr, batch_size and any weight_decay."""

    def __init__(self, setup: "Setup[ArraySplit]") -> None:
        self.setup, settings = setup, setup.settings
        torch.default_generator.manual_seed(setup.seed)
        self.network = self.make_network(settings, setup.train).to(setup.device)
        if type(self).predict is NetworkModel.predict:
            self._check_outputs()

    @cached_property
    def optimizer(self) -> Any:
        """Made on first use: PyTorch's take seconds to import, and predictions need none."""
        return self.make_optimizer(self.network, self.setup.settings)

    @cached_property
    def scheduler(self) -> Any:
        return self.make_scheduler(self.optimizer, self.setup.settings)

    @abstractmethod
    def make_network(self, settings: Settings, train: "ArraySplit") -> nn.Module:
        """A network that takes a batch of inputs."""

    def make_optimizer(self, network: nn.Module, settings: Settings) -> Adam | torch.optim.Optimizer:
        return Adam(network, settings["lr"], settings.get("weight_decay") or 0.0)

    def make_scheduler(self, optimizer: Any, settings: Settings) -> torch.optim.lr_scheduler.LRScheduler | None:
        """For a `torch.optim` optimiser. It takes a step after each epoch."""
        return None

    @abstractmethod
    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor: ...

    @abstractmethod
    def predictions(self, outputs: Tensor) -> np.ndarray: ...

    def train_epoch(self, epoch: int) -> Scores:
        inputs, answers_N = _resident(self.setup.train, self.setup.device)
        torch.manual_seed(epoch_seed(self.setup.seed, epoch))
        self.network.train()
        scheduler = self.scheduler
        total = torch.zeros((), device=inputs.device)
        # Batches of near-equal size, because batch normalisation fails on a last one of a single sample.
        for rows_B in torch.randperm(len(inputs)).to(inputs.device).tensor_split(self._batches(len(inputs))):
            self.network.zero_grad()
            loss = self.loss(self.network(inputs[rows_B]), answers_N[rows_B])
            loss.backward()
            self.optimizer.step()
            total += loss.detach() * len(rows_B)
        if scheduler:
            scheduler.step()
        return {"loss": total / len(inputs)}

    def state(self) -> dict[str, Tensor]:
        return super().state() | ({STEPS: torch.tensor(self.scheduler.last_epoch)} if self.scheduler else {})

    def load(self, state: Mapping[str, Tensor]) -> None:
        for _ in range(int(state.get(STEPS, 0))):  # a scheduler's state holds functions, so its steps are taken again
            self.scheduler.step()
        super().load(state)

    def predict(self, split: "ArraySplit") -> np.ndarray:
        return self._assess(split)[0]

    def score(self, split: "ArraySplit") -> Scores:
        predictions, loss = self._assess(split)
        return {"loss": loss} | split.targets.scores(predictions)

    @torch.no_grad()
    def _check_outputs(self) -> None:
        """This also makes the weights of lazy layers."""
        train = self.setup.train
        shape = self.predictions(self.network.eval()(torch.tensor(train.inputs[:2], device=self.setup.device))).shape
        wanted = (2, len(train.targets.classes)) if isinstance(train.targets, ClassTargets) else (2,)
        if shape != wanted:
            raise InputError(f"The network must give {wanted[-1] if wanted[1:] else 1} output(s) for each sample.")

    def _batches(self, n_samples: int) -> int:
        return -(-n_samples // self.setup.settings["batch_size"])

    @torch.no_grad()
    def _assess(self, split: "ArraySplit") -> tuple[np.ndarray, float]:
        inputs, answers_N = _resident(split, self.setup.device)
        self.network.eval()
        outputs = torch.cat([self.network(batch) for batch in inputs.tensor_split(self._batches(len(inputs)))])
        return self.predictions(outputs), float(self.loss(outputs, answers_N))


class Classifier(NetworkModel):
    """`make_network` gives a logit for each class, and is trained on cross-entropy."""

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return F.cross_entropy(outputs, answers)

    def predictions(self, outputs: Tensor) -> np.ndarray:
        return outputs.double().softmax(1).cpu().numpy()
