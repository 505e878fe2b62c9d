"""The sweeps of `recurrence.py` as one GPU kernel each. A program walks one patient, so lengths need no padding."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 32


@triton.jit
def _forward(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    states: tl.tensor,
    previous: tl.tensor,
    saved: tl.tensor,
    H: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    first = start if STEP > 0 else end - 1
    unit = tl.arange(0, BLOCK)
    live = unit < H
    state = tl.zeros([BLOCK], tl.float32)
    for step in range(end - start):
        visit = first + step * STEP
        tl.store(previous + visit * H + unit, state, live)
        tl.debug_barrier()  # other threads read that state back, a chunk at a time
        by_r = tl.load(bias + unit, live, 0.0)
        by_z = tl.load(bias + H + unit, live, 0.0)
        by_n = tl.load(bias + 2 * H + unit, live, 0.0)
        for low in range(0, tl.where(step > 0, H, 0), CHUNK):
            source = low + tl.arange(0, CHUNK)
            part = tl.load(previous + visit * H + source, source < H, 0.0)[None, :]
            tile, inside = weight + unit[:, None] * H + source[None, :], live[:, None] & (source < H)[None, :]
            by_r += tl.sum(tl.load(tile, inside, 0.0) * part, 1)
            by_z += tl.sum(tl.load(tile + H * H, inside, 0.0) * part, 1)
            by_n += tl.sum(tl.load(tile + 2 * H * H, inside, 0.0) * part, 1)
        inputs = projected + visit * 3 * H + unit
        r = tl.sigmoid(tl.load(inputs, live, 0.0) + by_r)
        z = tl.sigmoid(tl.load(inputs + H, live, 0.0) + by_z)
        n = 2 * tl.sigmoid(2 * (tl.load(inputs + 2 * H, live, 0.0) + r * by_n)) - 1
        state = n + z * (state - n)
        kept = saved + visit * 4 * H + unit
        tl.store(kept, r, live)
        tl.store(kept + H, z, live)
        tl.store(kept + 2 * H, n, live)
        tl.store(kept + 3 * H, by_n, live)
        tl.store(states + visit * H + unit, state, live)


@triton.jit
def _backward(
    gradient: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    previous: tl.tensor,
    saved: tl.tensor,
    projected: tl.tensor,
    recurrent: tl.tensor,
    H: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    last = end - 1 if STEP > 0 else start
    unit = tl.arange(0, BLOCK)
    live = unit < H
    carried = tl.zeros([BLOCK], tl.float32)
    for step in range(end - start):
        visit = last - step * STEP
        kept = saved + visit * 4 * H + unit
        r, z, n = tl.load(kept, live, 0.0), tl.load(kept + H, live, 0.0), tl.load(kept + 2 * H, live, 0.0)
        by_state = carried + tl.load(gradient + visit * H + unit, live, 0.0)
        by_n = by_state * (1 - z) * (1 - n * n)
        by_r = by_n * tl.load(kept + 3 * H, live, 0.0) * r * (1 - r)
        by_z = by_state * (tl.load(previous + visit * H + unit, live, 0.0) - n) * z * (1 - z)
        gate = visit * 3 * H + unit
        tl.store(projected + gate, by_r, live)
        tl.store(projected + gate + H, by_z, live)
        tl.store(projected + gate + 2 * H, by_n, live)
        tl.store(recurrent + gate, by_r, live)
        tl.store(recurrent + gate + H, by_z, live)
        tl.store(recurrent + gate + 2 * H, by_n * r, live)
        tl.debug_barrier()
        products = tl.zeros([CHUNK, BLOCK], tl.float32)
        for low in range(0, tl.where(step < end - start - 1, 3 * H, 0), CHUNK):
            source = low + tl.arange(0, CHUNK)
            part = tl.load(recurrent + visit * 3 * H + source, source < 3 * H, 0.0)[:, None]
            inside = (source < 3 * H)[:, None] & live[None, :]
            products += tl.load(weight + source[:, None] * H + unit[None, :], inside, 0.0) * part
        carried = by_state * z + tl.sum(products, 0)


class Sweeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected_VG: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
        n_visits, size = len(projected_VG), weight.shape[1]
        states_VH, previous_VH, saved = (weight.new_empty(n_visits, width) for width in (size, size, 4 * size))
        ctx.sizes = size, -1 if reverse else 1, triton.next_power_of_2(size), CHUNK
        _forward[(len(offsets) - 1,)](
            projected_VG.contiguous(), weight, bias, offsets, states_VH, previous_VH, saved, *ctx.sizes, num_warps=8
        )
        ctx.save_for_backward(weight, offsets, previous_VH, saved)
        return states_VH

    @staticmethod
    def backward(ctx: Any, gradient_VH: Tensor) -> tuple[Tensor | None, ...]:
        weight, offsets, previous_VH, saved = ctx.saved_tensors
        projected_VG, recurrent_VG = (weight.new_empty(len(saved), len(weight)) for _ in range(2))
        _backward[(len(offsets) - 1,)](
            gradient_VH.contiguous(), *ctx.saved_tensors, projected_VG, recurrent_VG, *ctx.sizes, num_warps=8
        )
        return projected_VG, recurrent_VG.T @ previous_VH, recurrent_VG.sum(0), None, None
