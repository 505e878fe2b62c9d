"""Fixed graphs: the part of one that a batch needs, and products with a whole one.

Shapes: T targets, E edges, D width.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.nn.segments import Segments
from ehr_models.ragged import offsets_of

# A GPU adds up a row's entries one after another, so long rows are cut into pieces of this many.
PIECE = 128


def distinct(numbers: Tensor, bound: int, *, filled: bool) -> tuple[Tensor, Tensor]:
    """Numbers below `bound` that include all of `numbers`, and the place of each of those among them.

    They are the distinct ones, or for a filled batch, whose shapes are fixed, all that there are.
    """
    if filled:
        return torch.arange(bound, device=numbers.device), numbers
    return numbers.unique(return_inverse=True)


class Neighbourhood(NamedTuple):
    """Some nodes, the targets, with their edges. A target's first edge comes from itself."""

    edges: Segments  # one segment for each target
    sources: Tensor  # the nodes that the edges come from
    source_places_E: Tensor  # each edge's place among the sources
    wanted_places: Tensor  # each wanted node's place among the targets

    def of_edges(self, per_source: Tensor) -> Tensor:
        return per_source.index_select(0, self.source_places_E)

    def of_targets(self, per_source: Tensor) -> Tensor:
        return per_source.index_select(0, self.edges.first(self.source_places_E))


class Graph(nn.Module):
    """Edges into each of `targets` from the matching one of `sources`, and into every node from itself."""

    offsets: Tensor
    targets_E: Tensor
    sources_E: Tensor

    def __init__(self, targets: np.ndarray, sources: np.ndarray, n_nodes: int) -> None:
        super().__init__()
        pairs = np.divmod(np.unique(targets * n_nodes + sources), n_nodes)
        targets_E, sources_E = (np.concatenate([np.arange(n_nodes), ends]) for ends in pairs)
        order, lengths = targets_E.argsort(kind="stable"), np.bincount(targets_E)
        self.n_nodes, self.longest = n_nodes, int(lengths.max())
        hold(self, offsets=offsets_of(lengths), targets_E=targets_E[order], sources_E=sources_E[order])

    def around(self, wanted: Tensor, *, filled: bool) -> Neighbourhood:
        """What it takes to work out the `wanted` nodes."""
        targets_T, wanted_places = distinct(wanted, self.n_nodes, filled=filled)
        edges, sources_E = Segments(self.offsets, self.targets_E, self.longest, filled), self.sources_E
        if not filled:
            edges, sources_E = edges.take(targets_T, sources_E)
        return Neighbourhood(edges, *distinct(sources_E, self.n_nodes, filled=filled), wanted_places)


class Incidence(nn.Module):
    """A constant sparse matrix with ones at (`rows`, `columns`). Its transpose is kept too, for gradients."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        super().__init__()
        self.by_row, self.by_column = _RowSums(rows, columns, shape[0]), _RowSums(columns, rows, shape[1])

    def forward(self, dense: Tensor, *, transposed: bool = False) -> Tensor:
        sums = (self.by_column, self.by_row) if transposed else (self.by_row, self.by_column)
        return _Product.apply(dense, *sums)

    def mean(self, dense: Tensor, *, transposed: bool = False) -> Tensor:
        """The product once each row of the matrix, or of its transpose, is scaled to sum to 1."""
        return self(dense, transposed=transposed) * (self.by_column if transposed else self.by_row).shares


class _RowSums(nn.Module):
    columns_E: Tensor
    piece_offsets: Tensor
    piece_rows: Tensor
    shares: Tensor

    def __init__(self, rows: np.ndarray, columns: np.ndarray, n_rows: int) -> None:
        super().__init__()
        order, lengths = rows.argsort(kind="stable"), np.bincount(rows, minlength=n_rows)
        starts = np.flatnonzero((np.arange(len(rows)) - offsets_of(lengths)[rows[order]]) % PIECE == 0)
        shares = 1 / lengths.clip(min=1)[:, None].astype(np.float32)
        hold(self, columns_E=columns[order], piece_offsets=starts, piece_rows=rows[order][starts], shares=shares)

    def forward(self, dense: Tensor) -> Tensor:
        pieces = F.embedding_bag(self.columns_E, dense.detach().contiguous(), self.piece_offsets, mode="sum")
        return pieces.new_zeros(len(self.shares), dense.shape[1]).index_add_(0, self.piece_rows, pieces)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: _RowSums, transpose: _RowSums) -> Tensor:
        ctx.transpose = transpose
        return matrix(dense)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


def hold(module: nn.Module, **arrays: np.ndarray) -> None:
    """Keep constants on the module's device, and out of whatever is saved."""
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(array), persistent=False)
