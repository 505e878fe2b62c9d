"""A record's numbers as one learned vector, which is added to the words that the head reads.

A number is coded by how far it has come through each of its levels, so its vector follows a learned broken line.
Shapes: S samples, D numeric inputs, P pieces, E embedding width.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.data.tabular.encoding import Column

FIRST_SIZE = 0.15  # of a feature's vector, against a word's


class RecordVector(nn.Module):
    pieces_4P: Tensor

    def __init__(self, columns: tuple[Column, ...], words_VE: Tensor, speed: float) -> None:
        super().__init__()
        self.speed = speed  # as for the gate, it scales the weights' rate
        inputs = [pieces for column in columns for pieces in _pieces(column)]
        table = [(place, *piece) for place, pieces in enumerate(inputs) for piece in pieces]
        self.register_buffer("pieces_4P", torch.tensor(table, dtype=torch.float32).T, persistent=False)
        # An input's pieces start alike, as a straight line in its rank.
        first_DE = torch.randn(len(inputs), words_VE.shape[1]) * float(words_VE.std()) * FIRST_SIZE / speed
        self.weights_PE = nn.Parameter(first_DE[self.pieces_4P[0].long()])

    def forward(self, inputs_SD: Tensor) -> Tensor:
        places_P, starts_P, lengths_P, means_P = self.pieces_4P
        passed_SP = ((inputs_SD.index_select(1, places_P.long()) - starts_P) / lengths_P).clamp(0, 1)
        return self.speed * (passed_SP - means_P) @ self.weights_PE


def _pieces(column: Column) -> list[list[tuple[float, float, float]]]:
    """For each of the column's `numeric` inputs, its pieces' starts, lengths and rough mean codes."""
    flags = [[(0.0, 1.0, 0.0)]] * (len(column.common) + 1)
    if not column.limits:
        return flags
    lowest, highest = column.limits
    edges = (np.clip([lowest, *column.cuts, highest], lowest, highest) - column.centre) / column.scale
    levels = [(low, high - low, 1 - (n + 0.5) / (len(edges) - 1)) for n, (low, high) in enumerate(pairwise(edges))]
    return [[level for level in levels if level[1] > 1e-6], *flags]
