"""A linear layer whose large CPU products run in oneDNN, in bfloat16 while training if `bf16` is set.

PyTorch sends them to MKL, which runs at half speed on AMD processors.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ehr_models.nn.row_adam import RowAdam
from ehr_models.nn.segments import Segments

# Below this many multiplications, the call's overhead outweighs the gain.
LARGE_PRODUCT = 10_000_000


class Linear(nn.Module):
    def __init__(self, n_inputs: int, n_outputs: int, *, bias: bool = True, fan_in: int | None = None) -> None:
        super().__init__()
        bound = (fan_in or n_inputs) ** -0.5
        self.weight = nn.Parameter(torch.empty(n_inputs, n_outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(n_outputs).uniform_(-bound, bound)) if bias else None
        self.bf16 = False

    def forward(self, inputs: Tensor, *others: tuple["Linear", Tensor]) -> Tensor:
        """Plus the outputs of `others`, which are layers without a bias and their inputs."""
        large = inputs.is_cpu and len(inputs) * self.weight.numel() > LARGE_PRODUCT
        if large and self.bf16 and self.training:
            outputs = inputs.bfloat16() @ self.weight.bfloat16()
            for layer, more in others:
                outputs = outputs.addmm_(more.bfloat16(), layer.weight.bfloat16())
            return outputs.float() if self.bias is None else outputs.float().add_(self.bias)
        if large and torch.backends.mkldnn.is_available():
            outputs = _OneDnnLinear.apply(inputs, self.weight, self.bias)
        else:
            outputs = inputs @ self.weight if self.bias is None else torch.addmm(self.bias, inputs, self.weight)
        return sum((layer(more) for layer, more in others), outputs)

    def of_multi_hot(self, entries: Tensor, rows: Segments) -> Tensor:
        """The layer's output for rows that are 1 at their `entries` and 0 elsewhere."""
        sums = self.bag(entries, rows)
        return sums if self.bias is None else sums + self.bias

    def bag(self, entries: Tensor, rows: Segments) -> Tensor:
        return rows.bag(self.weight, entries)


class CodeLayer(Linear):
    """A layer that a step reads once, by `of_multi_hot`, so that only the rows of its codes need be updated."""

    updates: RowAdam | None = None  # set during an epoch

    def bag(self, entries: Tensor, rows: Segments) -> Tensor:
        return self.updates.bag(entries, rows) if self.updates else super().bag(entries, rows)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        return (
            _product(gradient, weight.T) if ctx.needs_input_grad[0] else None,
            _product(inputs.T, gradient) if ctx.needs_input_grad[1] else None,
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
        )
