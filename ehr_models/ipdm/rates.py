"""The learning rate of each step, and the signs that a rate cannot work."""

import numpy as np
import torch
from torch import nn

from ehr_models.errors import Pruned
from ehr_models.ipdm.settings import Config

WARM_UP = 0.1  # of the steps
CHECK_EVERY = 20  # steps


def rates(config: Config, steps: int) -> np.ndarray:
    if config.schedule == "constant":
        return np.full(steps, config.lr)
    done = (np.arange(steps) + 0.5) / steps
    return config.lr * np.minimum(done / WARM_UP, (1 - done) / (1 - WARM_UP))


def refuse_too_low(config: Config, steps: int) -> None:
    """Adam moves a weight by about the rate in a step, so a run's reach is known before it starts.

    Fine-tuning at 2e-5 for a thousand steps reaches 0.02. The rule needs a tenth of both that rate and that reach.
    The gate starts from nothing, and its weights must reach about 1 to matter.
    """
    reach = config.lr * steps
    if config.wording != "embedded" and config.lr < 2e-6 and reach < 2e-3 and reach * config.gate_speed < 0.1:
        raise Pruned(f"At lr={config.lr:g}, all {steps} steps together move a weight by only about {reach:.1g}.")


class Overwriting:
    """Watches for a rate so high that it wipes out the pretrained weights and learns nothing in their place.

    Both must hold. A slow starter has hardly moved its weights, and a bold one that is learning beats the prior.
    """

    def __init__(self, experts: nn.Module) -> None:
        self.matrices = [module.weight for module in experts.modules() if isinstance(module, nn.Linear)]
        self.pretrained = self._energy()

    def check(self, loss: float, prior_loss: float) -> None:
        """The losses are over the same recent samples: the model's, and that of guessing the class shares."""
        # Updates are nearly orthogonal to the weights, so once they outweigh them the sum of squares has doubled.
        if loss >= prior_loss and self._energy() > 2 * self.pretrained:
            raise Pruned("The rate has overwritten the pretrained weights, and the loss is no better than a guess.")

    @torch.no_grad()
    def _energy(self) -> float:
        return float(torch.stack([matrix.norm() for matrix in self.matrices]).square().sum())
