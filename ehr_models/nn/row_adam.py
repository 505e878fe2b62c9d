"""Adam for a table of which a step reads few rows, at the cost of those rows alone.

A row without a gradient coasts: its averages m and v decay, and it moves on by m / sqrt(v). So a row can be left alone
until it is next read. From step s to step t it has moved by

    lr (m / sqrt(v)) (T(s) - rho^(t - s) T(t))
    T(s) = sum over j > 0 of rho^j sqrt(1 - b2^(s + j)) / (1 - b1^(s + j))

with rho = b1 / sqrt(b2). This is dense Adam, unlike `SparseAdam`, but for holding epsilon's share fixed meanwhile.
Shapes: V visits, N their codes, U distinct rows, D width.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ehr_models.nn.adam import BETAS, EPSILON, Adam, update
from ehr_models.nn.segments import Segments

HORIZON = 200  # steps after which a row has stopped: rho^200 is 1e-9


class RowAdam:
    """For one epoch of at most `steps` steps at one rate. Only after `finish` is every row up to date."""

    def __init__(self, adam: Adam, name: str, steps: int) -> None:
        self.tables = adam.parameters[name].detach(), adam.state[f"mean.{name}"], adam.state[f"square.{name}"]
        self.lr, self.steps = adam.lr, adam.state[f"steps.{name}"]
        self.now, self.updated = 0, np.zeros(len(self.tables[0]), np.int64)
        self.row_type = np.min_scalar_type(len(self.updated))  # NumPy sorts short integers in linear time
        self.taken: list[Tensor] = []
        first, second = BETAS
        self.rho = first / second**0.5
        coming = int(self.steps) + 1 + np.arange(steps + HORIZON)
        self.correction = np.sqrt(1 - second**coming)
        self.tail = np.correlate(self.correction / (1 - first**coming), self.rho ** np.arange(1, HORIZON + 1))

    def bag(self, entries_N: Tensor, visits: Segments) -> Tensor:
        """`visits.bag` of the table. `step` takes the gradient from the result."""
        if self.taken:
            raise RuntimeError("A CodeLayer was read twice in one step. Use a Linear in its place.")
        order_N = np.argsort(entries_N.numpy().astype(self.row_type), kind="stable")
        ordered_N = entries_N.numpy()[order_N]
        new_N = np.diff(ordered_N, prepend=-1) > 0
        self.rows_U, places_N = ordered_N[new_N], np.empty_like(order_N)
        places_N[order_N] = new_N.cumsum() - 1
        self.readers = torch.from_numpy(visits.owners.numpy()[order_N]), torch.from_numpy(new_N.nonzero()[0])

        self.taken = [table.index_select(0, torch.from_numpy(self.rows_U)) for table in self.tables]
        self._coast(self.updated[self.rows_U], *self.taken)
        self.sums_VD = F.embedding_bag(torch.from_numpy(places_N), self.taken[0], visits.offsets[:-1], mode="sum")
        return self.sums_VD.requires_grad_()

    def step(self) -> None:
        assert self.sums_VD.grad is not None
        (visits_N, starts_U), (weights_UD, means_UD, squares_UD) = self.readers, self.taken
        gradient_UD = F.embedding_bag(visits_N, self.sums_VD.grad, starts_U, mode="sum")
        update([weights_UD], [gradient_UD], [means_UD], [squares_UD], [self.steps], self.lr)
        for table, rows_UD in zip(self.tables, self.taken, strict=True):
            table.numpy()[self.rows_U] = rows_UD.numpy()  # copies whole rows, unlike `index_copy_`
        self.now, self.taken = self.now + 1, []
        self.updated[self.rows_U] = self.now

    def finish(self) -> None:
        self._coast(self.updated, *self.tables)

    def _coast(self, since_U: np.ndarray, weights_UD: Tensor, means_UD: Tensor, squares_UD: Tensor) -> None:
        idle_U = self.now - since_U
        distance_U = float(self.lr) * (self.tail[since_U] - self.rho**idle_U * self.tail[self.now])
        columns = distance_U, EPSILON * self.correction[since_U], *(beta**idle_U for beta in BETAS)
        distance_U1, epsilon_U1, first_U1, second_U1 = torch.from_numpy(np.array(columns, np.float32)[..., None])
        direction_UD = torch.from_numpy(np.sqrt(squares_UD.numpy())).add_(epsilon_U1)  # MKL's root is 8x as slow
        weights_UD.addcmul_(torch.div(means_UD, direction_UD, out=direction_UD), distance_U1, value=-1)
        means_UD.mul_(first_U1)
        squares_UD.mul_(second_U1)
