"""Adam in one fused pass, with its state as named tensors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

BETAS, EPSILON = (0.9, 0.999), 1e-8


class Adam:
    """`torch.optim.Adam`, or `AdamW` when given a weight decay.

    PyTorch's class imports its compiler, which costs each worker seconds, and makes its state on the first step.
    Here the state and the rate exist from the start and stay in place, as a CUDA graph and safetensors need.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        weight_decay: float = 0.0,
        decays: Callable[[Tensor], bool] = lambda parameter: parameter.ndim > 1,
    ) -> None:
        self.parameters = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.lr = torch.tensor(lr, device=next(network.parameters()).device)
        self.decay = {name: weight_decay if decays(weight) else 0.0 for name, weight in self.parameters.items()}
        self.state: dict[str, Tensor] = {}
        for name, weight in self.parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(weight)
            self.state[f"square.{name}"] = torch.zeros_like(weight)
            self.state[f"steps.{name}"] = torch.zeros((), device=weight.device)

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient, and forget the gradients."""
        gradients = {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}
        for decay in set(self.decay.values()):
            names = [name for name in gradients if self.decay[name] == decay]
            means, squares, steps = (
                [self.state[f"{part}.{name}"] for name in names] for part in ("mean", "square", "steps")
            )
            weights: list[Tensor] = [self.parameters[name] for name in names]
            update(weights, [gradients[name] for name in names], means, squares, steps, self.lr, decay)
        for name in gradients:
            self.parameters[name].grad = None


def update(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    lr: Tensor,
    decay: float = 0.0,
) -> None:
    adam(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        fused=True,
        decoupled_weight_decay=decay > 0,
        amsgrad=False,
        beta1=BETAS[0],
        beta2=BETAS[1],
        lr=lr,
        weight_decay=decay,
        eps=EPSILON,
        maximize=False,
    )
