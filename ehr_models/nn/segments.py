"""Reductions over runs of consecutive rows: a visit's codes, a patient's visits. No padding, so no masks.

Shapes: S segments, R rows, D width.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Segments:
    offsets: Tensor  # segment s is rows offsets[s] up to offsets[s + 1]
    owners: Tensor  # each row's segment
    longest: int  # no segment is longer
    # Whether the last segments are fillers. The batch is then bound for a CUDA graph: no shape may depend on a value.
    filled: bool = False

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @cached_property
    def positions(self) -> Tensor:
        """Each row's place in its segment, from 0."""
        return torch.arange(len(self.owners), device=self.owners.device) - self.offsets[self.owners]

    @cached_property
    def is_last(self) -> Tensor:
        return self.positions == self.spread(self.lengths) - 1

    def spread(self, rows_SD: Tensor) -> Tensor:
        """For each row, its segment's entry."""
        return rows_SD.index_select(0, self.owners)

    def first(self, rows_RD: Tensor) -> Tensor:
        return rows_RD.index_select(0, self.offsets[:-1])

    def last(self, rows_RD: Tensor) -> Tensor:
        return rows_RD.index_select(0, self.offsets[1:] - 1)

    def sum(self, rows_RD: Tensor) -> Tensor:
        return rows_RD.new_zeros(len(self), *rows_RD.shape[1:]).index_add(0, self.owners, rows_RD)

    def mean(self, rows_RD: Tensor) -> Tensor:
        """0 for an empty segment."""
        return self.sum(rows_RD) / self.lengths.clamp(min=1)[:, None]

    def max(self, rows_RD: Tensor) -> Tensor:
        """Minus infinity for an empty segment."""
        lowest_SD = rows_RD.new_full((len(self), rows_RD.shape[1]), -torch.inf)
        return lowest_SD.scatter_reduce(0, self.owners[:, None].expand_as(rows_RD), rows_RD, "amax")

    def softmax(self, scores_RD: Tensor) -> Tensor:
        """Over each segment's rows, column by column."""
        powers_RD = (scores_RD - self.spread(self.max(scores_RD.detach()))).exp()
        return powers_RD / self.spread(self.sum(powers_RD))

    def pool(self, scores_RK: Tensor, rows_RD: Tensor) -> Tensor:
        """sum(softmax(score) * row) in each segment. With K columns of scores, each weighs a K-th of the width."""
        heads_RKD = rows_RD.unflatten(1, (scores_RK.shape[1], -1))
        return self.sum((self.softmax(scores_RK)[:, :, None] * heads_RKD).flatten(1))

    def lead(self, leaders_SD: Tensor, rows_RD: Tensor) -> tuple["Segments", Tensor]:
        """Put one more row at the front of each segment."""
        led = self._resized(self.lengths + 1, len(self.owners) + len(self), self.longest + 1)
        followers = len(self) + led.spread(self.offsets) + led.positions - 1
        return led, torch.cat([leaders_SD, rows_RD]).index_select(0, followers.where(led.positions > 0, led.owners))

    def tail(self, most: int, rows_RD: Tensor) -> tuple["Segments", Tensor]:
        """Keep the last `most` rows of each segment. The last filler takes up the room, and may pass `longest`."""
        if self.longest <= most:
            return self, rows_RD
        lengths = self.lengths.clamp(max=most)
        starts = self.offsets[1:] - lengths
        if self.filled:
            lengths[-1] += len(self.owners) - lengths.sum()
        kept = self._resized(lengths, len(self.owners) if self.filled else int(lengths.sum()), most)
        return kept, rows_RD.index_select(0, (kept.spread(starts) + kept.positions).clamp(max=len(self.owners) - 1))

    def take(self, chosen: Tensor, rows_RD: Tensor) -> tuple["Segments", Tensor]:
        """Keep the `chosen` segments. Not for a filled batch."""
        lengths = self.lengths[chosen]
        kept = self._resized(lengths, int(lengths.sum()), self.longest)
        return kept, rows_RD.index_select(0, kept.spread(self.offsets[chosen]) + kept.positions)

    def _resized(self, lengths: Tensor, n_rows: int, longest: int) -> "Segments":
        ends = lengths.cumsum(0)
        owners = torch.searchsorted(ends, torch.arange(n_rows, device=ends.device), right=True)
        return Segments(F.pad(ends, (1, 0)), owners, longest, self.filled)

    def bag(self, table: Tensor, entries_R: Tensor) -> Tensor:
        """`self.sum(table[entries_R])`: each segment's multi-hot vector times `table`, without forming either."""
        return _Bag.apply(table, entries_R, self)


class _Bag(torch.autograd.Function):
    """`embedding_bag` with a backward pass that does not sort."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, entries_R: Tensor, segments: Segments) -> Tensor:
        ctx.shape, ctx.entries_R, ctx.owners_R = table.shape, entries_R, segments.owners
        return F.embedding_bag(entries_R, table.detach(), segments.offsets, mode="sum", include_last_offset=True)

    @staticmethod
    def backward(ctx: Any, gradient_SD: Tensor) -> tuple[Tensor, None, None]:
        gradient_RD = gradient_SD.index_select(0, ctx.owners_R)
        return gradient_SD.new_zeros(ctx.shape).index_add_(0, ctx.entries_R, gradient_RD), None, None
