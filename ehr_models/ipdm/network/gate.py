"""The noisy top-K gate, its hard cap and its soft balance loss.

Shapes: S samples, D numeric inputs, N experts, K chosen experts.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


class Gate(nn.Module):
    """O = x W_gate + noise * softplus(x W_noise)"""

    def __init__(self, inputs: int, experts: int, speed: float) -> None:
        super().__init__()
        self.speed = speed  # Adam's steps ignore the gradient's scale, so scaling the weights scales their rate
        self.weights_2DN = nn.Parameter(torch.zeros(2, inputs, experts))

    def forward(self, inputs_SD: Tensor, noise_SN: Tensor) -> Tensor:
        return _scores(inputs_SD, noise_SN, self.speed * self.weights_2DN)

    def on_host(self, inputs_SD: np.ndarray, noise_SN: np.ndarray) -> np.ndarray:
        """The same scores for routing, which decides the shapes of the work. Waits for the device."""
        # In double precision, lest rounding that varies with the batch's size tip a close choice.
        weights_2DN = self.speed * self.weights_2DN.detach().cpu()
        arguments = torch.from_numpy(inputs_SD), torch.from_numpy(noise_SN), weights_2DN
        return _scores(*(one.double() for one in arguments)).numpy()


def _scores(inputs_SD: Tensor, noise_SN: Tensor, weights_2DN: Tensor) -> Tensor:
    clean_SN, spread_SN = inputs_SD @ weights_2DN
    return clean_SN + noise_SN * softplus(spread_SN)


def choose(scores_SN: np.ndarray, top_k: int, hard_cap: float = 1.0) -> np.ndarray:
    """Each sample's K experts, none of which takes more than `hard_cap` of the samples, or else an even share."""
    samples, experts = scores_SN.shape
    capacity = max(math.ceil(top_k * samples / experts), math.floor(hard_cap * samples + 1e-9))
    chosen_SN = np.zeros(scores_SN.shape, bool)
    np.put_along_axis(chosen_SN, np.argsort(-scores_SN, 1, kind="stable")[:, :top_k], True, 1)
    while (load_N := chosen_SN.sum(0)).max() > capacity:
        # The sample that minds least moves from the fullest expert to one with room.
        full = load_N.argmax()
        possible_SN = chosen_SN[:, [full]] & ~chosen_SN & (load_N < capacity)
        regret_SN = np.where(possible_SN, scores_SN[:, [full]] - scores_SN, np.inf)
        sample, other = np.unravel_index(regret_SN.argmin(), regret_SN.shape)
        chosen_SN[sample, full], chosen_SN[sample, other] = False, True
    return chosen_SN.nonzero()[1].reshape(samples, top_k)


def imbalance(scores_SN: Tensor) -> Tensor:
    """KL(P || uniform), where P is the batch's mean routing probability: 0 at balance, log N at collapse."""
    samples, experts = scores_SN.shape
    log_usage_N = scores_SN.log_softmax(1).logsumexp(0) - math.log(samples)
    return (log_usage_N.exp() * (log_usage_N + math.log(experts))).sum()
