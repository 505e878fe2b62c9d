"""One optimiser step, written once for both devices, and what runs it: a CUDA graph, or micro-batches.

Shapes: S samples, D numeric inputs, N experts, K chosen experts.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ehr_models.ipdm.network.gate import imbalance
from ehr_models.ipdm.network.mixture import Batch, Mixture, collate
from ehr_models.ipdm.prompts import Prompts
from ehr_models.nn.adam import Adam
from ehr_models.nn.precision import has_bf16
from ehr_models.nn.replay import Replayed

MOST_GRAPHS = 64  # many experts make more shapes than would repay their capture


class Step:
    """Nothing here reads a device value on the host."""

    def __init__(self, network: Mixture, optimizer: Adam, soft_weight: float, device: torch.device, fast: bool) -> None:
        self.network, self.optimizer, self.soft_weight = network, optimizer, soft_weight
        self.bf16 = fast and has_bf16(device)
        self.loss_sum = torch.zeros((), device=device)

    def __call__(self, labels_S: Tensor, *fields: Any) -> None:
        batch = Batch(*fields)
        self.update(self.backward(batch, labels_S, len(labels_S)), batch.inputs_SD, batch.noise_SN)

    def backward(self, part: Batch, labels_S: Tensor, batch_size: int) -> Tensor:
        """Add the gradient of this part of the batch's mean loss, and return the part's summed loss."""
        loss = -self.network(part, self.bf16).gather(1, labels_S[:, None]).sum()
        (loss / batch_size).backward()
        return loss.detach()

    def update(self, loss: Tensor, inputs_SD: Tensor, noise_SN: Tensor) -> None:
        (self.soft_weight * imbalance(self.network.gate(inputs_SD, noise_SN))).backward()
        self.optimizer.step()
        self.loss_sum += loss


class Stepper:
    """Takes steps in the fastest way that memory allows. Every way makes the same update."""

    def __init__(self, step: Step, prompts: Prompts, batch_size: int, capturable: bool) -> None:
        self.step, self.prompts, self.device = step, prompts, step.loss_sum.device
        self.replay = Replayed(step, self.device, capture=capturable)
        self.bucketed = capturable
        self.shapes: set[Hashable] = set()
        self.micro_batch = batch_size
        self.row_multiple = max(1, batch_size // 8)
        self.length_multiple = 8 * -(-int(prompts.lengths_S.max()) // 64)

    def __call__(self, samples: np.ndarray, labels_S: np.ndarray, *routing: np.ndarray) -> None:
        """`routing` is the gate's inputs, its noise and the chosen experts."""
        while True:
            try:
                if not (self.bucketed and self._replay(samples, labels_S, routing)):
                    self._in_parts(samples, labels_S, routing)
                return
            except torch.OutOfMemoryError:
                self.step.network.zero_grad()
                if self.bucketed:  # graphs keep memory of their own, so they go first
                    self.bucketed = False
                elif (tried := min(self.micro_batch, len(samples))) > 1:
                    self.micro_batch = -(-tried // 2)
                else:
                    raise
            # Only out here has the error let go of the failed step's tensors.
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()
                self.replay.graphs.clear()
                torch.cuda.empty_cache()

    def _replay(self, samples: np.ndarray, labels_S: np.ndarray, routing: tuple[np.ndarray, ...]) -> bool:
        inputs_SD, noise_SN, chosen_SK = routing
        batch = collate(
            self.prompts, samples, inputs_SD, noise_SN, chosen_SK, (self.row_multiple, self.length_multiple)
        )
        shape = len(samples), batch.counts, batch.tokens_RL.shape
        if len(self.shapes) < MOST_GRAPHS:
            self.shapes.add(shape)
        if shape in self.shapes:
            self.replay(torch.from_numpy(labels_S), *batch)
        return shape in self.shapes

    def _in_parts(self, samples: np.ndarray, labels_S: np.ndarray, routing: tuple[np.ndarray, ...]) -> None:
        inputs_SD, noise_SN, chosen_SK = routing
        loss = torch.zeros((), device=self.device)
        for start in range(0, len(samples), self.micro_batch):
            some = slice(start, start + self.micro_batch)
            part = collate(self.prompts, samples[some], inputs_SD[some], noise_SN[some], chosen_SK[some])
            loss += self.step.backward(part.to(self.device), self._tensor(labels_S[some]), len(samples))
        self.step.update(loss, self._tensor(inputs_SD), self._tensor(noise_SN))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
