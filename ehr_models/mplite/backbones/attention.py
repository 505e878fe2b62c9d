"""Self-attention within segments, and the Transformer layer made of it.

Shapes: S segments, R rows, L rows of a segment, D width, K heads.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.nn.dropout import Dropout
from ehr_models.nn.linear import Linear
from ehr_models.nn.segments import Segments

HEADS = 4


def whole_heads(size: int) -> int:
    """`size` rounded up, so that any size in a searched range can be shared among the heads."""
    return size + -size % HEADS


def on_grid(function: Callable[[Tensor], Tensor], rows_RD: Tensor, segments: Segments) -> Tensor:
    """Apply `function` to the segments side by side, each run on to the longest with rows that it must ignore."""
    steps_L = torch.arange(segments.longest, device=rows_RD.device)
    sources_SL = (segments.offsets[:-1, None] + steps_L).clamp(max=len(rows_RD) - 1)
    grid_SLD = function(rows_RD.index_select(0, sources_SL.flatten()).unflatten(0, sources_SL.shape))
    places_R = segments.owners * segments.longest + segments.positions.clamp(max=segments.longest - 1)
    return grid_SLD.flatten(0, 1).index_select(0, places_R)


def attend(projected_R3D: Tensor, segments: Segments, heads: int) -> Tensor:
    """softmax(q . k / sqrt(d)) v among the rows of each segment. A row holds its query, key and value."""
    if segments.filled:
        absent_SL = torch.arange(segments.longest, device=projected_R3D.device) >= segments.lengths[:, None]
        return on_grid(lambda grid: _attend(grid, heads, absent_SL), projected_R3D, segments)
    if not len(projected_R3D):
        return projected_R3D.chunk(3, 1)[2]
    # Segments of one length make a dense block, with nothing to mask.
    lengths_R, order_R = segments.spread(segments.lengths).sort(stable=True)
    lengths, counts = (part.tolist() for part in lengths_R.unique_consecutive(return_counts=True))
    blocks = zip(projected_R3D.index_select(0, order_R).split(counts), lengths, strict=True)
    mixed = [_attend(block.unflatten(0, (-1, length)), heads).flatten(0, 1) for block, length in blocks]
    return torch.cat(mixed).index_select(0, order_R.argsort())


def _attend(projected_SL3D: Tensor, heads: int, absent_SL: Tensor | None = None) -> Tensor:
    queries, keys, values = (part.transpose(1, 2) for part in projected_SL3D.unflatten(2, (3, heads, -1)).unbind(2))
    if absent_SL is None:
        return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    scores_SKLL = queries @ keys.mT * queries.shape[3] ** -0.5
    weights_SKLL = scores_SKLL.masked_fill(absent_SL[:, None, None], torch.finfo(keys.dtype).min).softmax(3)
    return (weights_SKLL @ values).transpose(1, 2).flatten(2)


class TransformerLayer(nn.Module):
    def __init__(self, size: int, inner_size: int, activation: nn.Module, dropout: float, *, norm_first: bool) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.projection = Linear(size, 3 * size)
        self.output = Linear(size, size)
        self.feed_forward = nn.Sequential(Linear(size, inner_size), activation, Linear(inner_size, size))
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.dropout = Dropout(dropout)

    def forward(self, rows_RD: Tensor, segments: Segments, *, first_only: bool = False) -> Tensor:
        """With `first_only`, only each segment's first row is worked out."""
        projected_R3D = self.projection(self.attention_norm(rows_RD) if self.norm_first else rows_RD)
        if first_only:
            queries, keys, values = projected_R3D.chunk(3, 1)
            products = (segments.spread(segments.first(queries)) * keys).unflatten(1, (HEADS, -1))
            rows, mixed = segments.first(rows_RD), segments.pool(products.sum(2) * products.shape[2] ** -0.5, values)
        else:
            rows, mixed = rows_RD, attend(projected_R3D, segments, HEADS)
        rows = rows + self.dropout(self.output(mixed))
        if self.norm_first:
            return rows + self.dropout(self.feed_forward(self.feed_forward_norm(rows)))
        rows = self.attention_norm(rows)
        return self.feed_forward_norm(rows + self.dropout(self.feed_forward(rows)))
