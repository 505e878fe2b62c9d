"""Embeddings and recurrent layers over ragged histories."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ehr_models.mplite.backbones.attention import on_grid
from ehr_models.nn.linear import Linear
from ehr_models.nn.recurrence import Recurrence, by_step
from ehr_models.nn.segments import Segments


def embedding(n_rows: int, size: int) -> nn.Parameter:
    """Rows of about unit length. Read them with `index_select` or `Segments.bag`."""
    return nn.Parameter(torch.randn(n_rows, size) * size**-0.5)


class States(nn.Module):
    """A GRU's state after each visit."""

    def __init__(self, n_inputs: int, size: int, *, reverse: bool = False) -> None:
        super().__init__()
        self.inputs = Linear(n_inputs, 3 * size, fan_in=size)
        self.recurrence = Recurrence(size, reverse=reverse)

    def forward(self, visits_VD: Tensor, patients: Segments) -> Tensor:
        return self.recurrence(self.inputs(visits_VD), patients)


class LastLSTM(nn.Module):
    """A bidirectional LSTM's output at the last visit. There the backward half has taken one step, from rest."""

    def __init__(self, n_inputs: int, size: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(n_inputs, size, batch_first=True)
        self.backwards = Linear(n_inputs, 3 * size, fan_in=size)

    def forward(self, visits_VD: Tensor, patients: Segments) -> Tensor:
        entry, candidate, output = self.backwards(patients.last(visits_VD)).chunk(3, 1)
        backward_BH = output.sigmoid() * (entry.sigmoid() * candidate.tanh()).tanh()
        return torch.cat([patients.last(self._states(visits_VD, patients)), backward_BH], 1)

    def _states(self, visits_VD: Tensor, patients: Segments) -> Tensor:
        if patients.filled:
            return on_grid(lambda grid_BLD: self.forwards(grid_BLD)[0], visits_VD, patients)
        order, inverse, counts = by_step(patients.offsets.cpu().numpy(), reverse=False)
        packed = PackedSequence(visits_VD.index_select(0, order.to(visits_VD.device)), torch.tensor(counts))
        return self.forwards(packed)[0].data.index_select(0, inverse.to(visits_VD.device))
