"""Any `nn.Module` as a model of a number."""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ehr_models.classifier import NetworkModel
from ehr_models.protocol import Setup

if TYPE_CHECKING:
    from ehr_models.data.arrays import ArraySplit


class Regressor(NetworkModel):
    """`make_network` gives one output a sample, which is trained on the squared error of the standardised target."""

    def __init__(self, setup: "Setup[ArraySplit]") -> None:
        values = setup.train.targets.values
        self.standard = torch.tensor([values.mean(), values.std() or 1.0], dtype=torch.float64, device=setup.device)
        super().__init__(setup)
        self.network.register_buffer("target_mean_and_sd", self.standard)  # so that it is saved with the weights

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        mean, sd = self.standard
        return F.mse_loss(outputs.reshape(answers.shape), ((answers - mean) / sd).to(outputs.dtype))

    def predictions(self, outputs: Tensor) -> np.ndarray:
        mean, sd = self.standard
        return (mean + sd * outputs.double().flatten()).cpu().numpy()
