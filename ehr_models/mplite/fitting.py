"""The training loop that pretraining and prediction share: Adam on binary cross-entropy against sparse answers.

Shapes: B patients, O outputs, A answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.mplite.batches import Batch, Batcher, Shape
from ehr_models.nn.adam import Adam
from ehr_models.nn.linear import CodeLayer, Linear
from ehr_models.nn.precision import has_bf16
from ehr_models.nn.recurrence import Recurrence
from ehr_models.nn.replay import Replayed
from ehr_models.nn.row_adam import RowAdam
from ehr_models.protocol import Scores, Setup
from ehr_models.ragged import Ragged
from ehr_models.training import TorchModel, epoch_seed


def log_odds(answers: Ragged, n_outputs: int) -> Tensor:
    """Each output's smoothed base rate. A bias that starts here saves the epochs that learning it would take."""
    counts = np.bincount(answers.values, minlength=n_outputs)
    return torch.tensor(np.log((counts + 0.5) / (len(answers) - counts + 0.5)), dtype=torch.float32)


def cross_entropies(logits_BO: Tensor, batch: Batch, chances_BO: Tensor | None = None) -> Tensor:
    """Each patient's binary cross-entropy, summed over outputs: sum(softplus(z)) - sum(z where the answer is 1)."""
    answered_A = logits_BO[batch.answer_owners_A, batch.answers_A]
    return _softplus_sums(logits_BO, chances_BO).index_add_(0, batch.answer_owners_A, answered_A, alpha=-1)


def _softplus_sums(logits_BO: Tensor, chances_BO: Tensor | None) -> Tensor:
    """softplus(z) = -log(1 - sigmoid(z)). From a sigmoid at hand that is quicker, but it ends at z = 16."""
    if chances_BO is not None and float(chances_BO.max()) < 1:
        against_BO = np.subtract(1, chances_BO.numpy())
        return -torch.from_numpy(np.log(against_BO, out=against_BO)).sum(1)
    return F.softplus(logits_BO).sum(1)


class Fitting(TorchModel, ABC):
    optimizer: Adam

    def __init__(self, setup: Setup, network: nn.Module, batcher: Batcher) -> None:
        self.setup = setup
        self.device = batcher.device
        self.network = network.to(self.device)
        self.batcher = batcher
        self.optimizer = Adam(self.network, self.rate(0))
        self.total_loss = torch.zeros((), device=self.device)
        self.minus_one = torch.full((1,), -1.0, device=self.device)
        # The plain recurrence reads lengths on the host, which a graph cannot.
        captures = setup.captures and all(one.can_fuse() for one in network.modules() if isinstance(one, Recurrence))
        self.step = Replayed(self._steps, self.device, capture=captures)
        self.fill, self.fast_cpu = captures, setup.fast and setup.device == "cpu"
        for module in network.modules():
            if isinstance(module, Recurrence):
                module.fused = captures
            if isinstance(module, Linear):
                module.bf16 = self.fast_cpu and has_bf16(self.device)
        layers = network.named_modules() if self.fast_cpu else ()
        self.by_rows = {f"{name}.weight": one for name, one in layers if isinstance(one, CodeLayer)}

    @abstractmethod
    def rate(self, epoch: int) -> float: ...

    @abstractmethod
    def training_logits(self, batch: Batch) -> Tensor: ...

    def train_epoch(self, epoch: int) -> Scores:
        seed, rate = epoch_seed(self.setup.seed, epoch), self.rate(epoch)
        order = np.random.default_rng(seed).permutation(len(self.batcher))
        runs = list(self.batcher.runs(order, self.setup.settings["batch_size"], fill=self.fill))
        self.network.train()
        self.optimizer.lr.fill_(rate)
        self.total_loss.zero_()
        with self.step.epoch(seed), self._updating_rows(len(runs)):
            for run in runs:
                self.step(*run)
        return {"loss": self.total_loss / sum(len(packed) for packed, _, _ in runs), "lr": rate}

    @contextmanager
    def _updating_rows(self, steps: int) -> Iterator[None]:
        self.row_updates = [RowAdam(self.optimizer, name, steps) for name in self.by_rows]
        for layer, updates in zip(self.by_rows.values(), self.row_updates, strict=True):
            layer.updates = updates
        yield
        for layer, updates in zip(self.by_rows.values(), self.row_updates, strict=True):
            updates.finish()
            layer.updates = None

    def _steps(self, packed: Tensor, weights: Tensor, shape: Shape) -> None:
        for one, weights_B in zip(packed, weights, strict=True):
            self._step(one, weights_B, shape)

    def _step(self, packed: Tensor, weights_B: Tensor, shape: Shape) -> None:
        batch = self.batcher.unpack(packed, shape)
        logits_BO = self.training_logits(batch)
        with torch.no_grad():
            # The gradient is sigmoid(z) - y, so the dense y is never formed.
            errors_BO = logits_BO.sigmoid()
            self.total_loss += cross_entropies(logits_BO, batch, errors_BO if self.fast_cpu else None) @ weights_B
            places_A = batch.answers_A.add(batch.answer_owners_A, alpha=errors_BO.shape[1])
            errors_BO.view(-1).index_add_(0, places_A, self.minus_one.expand(shape.answers))
            errors_BO *= weights_B[:, None]
        logits_BO.backward(errors_BO)
        for updates in self.row_updates:
            updates.step()
        self.optimizer.step()
