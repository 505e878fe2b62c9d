"""`nn.GRU` over histories of any length, given each visit's input projection.

    r = sigmoid(x_r + U_r h + b_r)        z = sigmoid(x_z + U_z h + b_z)
    n = tanh(x_n + r * (U_n h + b_n))     h' = n + z * (h - n)

Histories are short, so autograd's bookkeeping would cost more than the arithmetic: the backward sweep is written out.
Shapes: V visits, H units, G = 3H gates.
"""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.errors import SlowPath
from ehr_models.nn.segments import Segments


class Recurrence(nn.Module):
    def __init__(self, size: int, *, reverse: bool = False) -> None:
        super().__init__()
        self.reverse = reverse
        self.fused = False  # whether to use the GPU kernels, which a CUDA graph needs
        self.weight = nn.Parameter(torch.empty(3 * size, size).uniform_(-(size**-0.5), size**-0.5))
        self.bias = nn.Parameter(torch.empty(3 * size).uniform_(-(size**-0.5), size**-0.5))

    def can_fuse(self) -> bool:
        if problem := _kernel_problem(self.weight.shape[1], self.reverse, self.weight.device):
            message = f"The GRU runs as plain PyTorch, which is slower, because its kernels do not compile: {problem}"
            warnings.warn(message, SlowPath, stacklevel=1)
        return not problem

    def forward(self, projected_VG: Tensor, patients: Segments) -> Tensor:
        """The state after each visit, reading from the last visit back if `reverse`."""
        if self.fused:
            from ehr_models.nn.recurrence_cuda import Sweeps  # Triton comes only with PyTorch's CUDA build

            return Sweeps.apply(projected_VG, self.weight, self.bias, patients.offsets, self.reverse)
        return _Sweeps.apply(projected_VG, self.weight, self.bias, patients.offsets, self.reverse)


@cache
def _kernel_problem(size: int, reverse: bool, device: torch.device) -> str:
    """Compiles both sweeps, by running them on one visit. Triton needs a C compiler and Python's headers."""
    try:
        from ehr_models.nn.recurrence_cuda import Sweeps

        shapes = (1, 3 * size), (3 * size, size), (3 * size,)
        inputs = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]
        Sweeps.apply(*inputs, torch.tensor([0, 1], device=device), reverse).sum().backward()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from the import, the compiler, the assembler or the driver
        return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"
    return ""


def by_step(offsets: np.ndarray, reverse: bool) -> tuple[Tensor, Tensor, list[int]]:
    """The visits ordered by step, longest history first; the inverse order; and how many patients each step has."""
    lengths = np.diff(offsets)
    longest_first = np.argsort(-lengths, kind="stable")
    steps, ranks = np.nonzero(np.arange(lengths.max())[:, None] < lengths[longest_first])
    patients = longest_first[ranks]
    order = offsets[patients + 1] - 1 - steps if reverse else offsets[patients] + steps
    return torch.from_numpy(order), torch.from_numpy(order.argsort()), np.bincount(steps).tolist()


class _Sweeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected_VG: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
        order, inverse, counts = by_step(offsets.cpu().numpy(), reverse)
        order, inverse = order.to(weight.device), inverse.to(weight.device)
        size, transposed = weight.shape[1], weight.T
        gates_VG = projected_VG.index_select(0, order)
        recurrent_VG = bias.repeat(len(order), 1)
        states_VH = weight.new_empty(len(order), size)
        r_VH, z_VH, n_VH = gates_VG.chunk(3, 1)
        columns = gates_VG[:, : 2 * size], r_VH, z_VH, n_VH, recurrent_VG, *recurrent_VG.split(2 * size, 1), states_VH
        previous = [weight.new_zeros(counts[0], size)]
        steps = zip(*(column.split(counts) for column in columns), [*counts[1:], 0], strict=True)
        for step, (rz, r, z, n, recurrent, recurrent_rz, recurrent_n, state, going_on) in enumerate(steps):
            if step:
                recurrent.addmm_(previous[-1], transposed)
            rz.add_(recurrent_rz).sigmoid_()
            torch.lerp(n.addcmul_(r, recurrent_n).tanh_(), previous[-1], z, out=state)
            previous.append(state[:going_on])
        ctx.save_for_backward(weight, gates_VG, recurrent_VG[:, 2 * size :], torch.cat(previous), order, inverse)
        ctx.counts = counts
        return states_VH.index_select(0, inverse)

    @staticmethod
    def backward(ctx: Any, gradient_VH: Tensor) -> tuple[Tensor | None, ...]:
        weight, gates_VG, recurrent_n, previous_VH, order, inverse = ctx.saved_tensors
        r, z, n = gates_VG.chunk(3, 1)
        # Each gate's gradient is the state's times a factor that does not depend on later steps.
        by_n = (1 - z) * (1 - n * n)
        gates_V3H = torch.stack([by_n * recurrent_n * r * (1 - r), (previous_VH - n) * z * (1 - z), by_n * r], 1)
        states_VH, recurrent_VG = gradient_VH.index_select(0, order), gates_V3H.flatten(1)
        columns = states_VH, states_VH[:, None], gates_V3H, recurrent_VG, z
        steps = list(zip(*(column.split(ctx.counts) for column in columns), strict=True))
        for step, (state, state_1H, gates, recurrent, kept) in reversed(list(enumerate(steps))):
            gates.mul_(state_1H)
            if step:
                steps[step - 1][0][: ctx.counts[step]].addcmul_(state, kept).addmm_(recurrent, weight)
        first = ctx.counts[0]
        weight_gradient, bias_gradient = recurrent_VG[first:].T @ previous_VH[first:], recurrent_VG.sum(0)
        torch.mul(states_VH, by_n, out=gates_V3H[:, 2])
        return recurrent_VG.index_select(0, inverse), weight_gradient, bias_gradient, None, None
