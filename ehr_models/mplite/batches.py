"""Cuts samples into batches, a whole epoch at a time and on the device.

Shapes: S batches, B patients, V visits, N codes, A answers, P packed integers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ehr_models.nn.segments import Segments
from ehr_models.ragged import Ragged, offsets_of

FILLER_PATIENTS = 32
BATCHES_PER_GRAPH = 8  # the host takes about as long to launch a graph as the device takes over one batch


@dataclass(frozen=True, eq=False)
class Batch:
    """Patients' visits end to end, oldest first, and the visits' codes end to end.

    Every patient has a visit; a visit may have no code. For a CUDA graph some patients are fillers, which give
    each batch the same shape and have no weight in the loss. A network need not know which.
    """

    codes_N: Tensor
    visits: Segments  # of codes
    patients: Segments  # of visits
    samples_B: Tensor  # each patient's row in the split
    answers_A: Tensor  # the outputs that should be 1
    answer_owners_A: Tensor
    visit_rows_V: Tensor
    all_days: Tensor

    @cached_property
    def days_V(self) -> Tensor:
        """Days from each visit to the moment of prediction."""
        return self.all_days[self.visit_rows_V]


class Shape(NamedTuple):
    patients: int
    visits: int
    codes: int
    answers: int
    longest_history: int
    longest_visit: int
    filled: bool = False

    def pieces(self) -> list[int]:
        """The lengths of the pieces of a packed batch: the samples, then entries, owners and offsets of each level."""
        levels = (self.visits, self.patients), (self.codes, self.visits), (self.answers, self.patients)
        return [self.patients, *(size for entries, rows in levels for size in (entries, entries, rows + 1))]


class Batcher:
    """Holds a split on a device. A batch travels as one vector of integers, which a CUDA graph takes in one copy."""

    def __init__(self, visits: Ragged, codes: Ragged, days: np.ndarray, answers: Ragged, device: torch.device) -> None:
        self.device = device
        self.days = torch.tensor(days, dtype=torch.float32, device=device)
        # The spare value gives unused places something to read, even in a level that is empty.
        self.levels = [
            (torch.tensor(np.append(level.values, 0), device=device), torch.tensor(level.offsets, device=device))
            for level in (visits, codes, answers)
        ]
        codes_per_patient = np.diff(offsets_of(codes.lengths[visits.values])[visits.offsets])
        self.counts = np.stack([np.ones_like(visits.lengths), visits.lengths, codes_per_patient, answers.lengths], 1)
        self.mean, self.sd = self.counts.mean(0), self.counts.std(0)
        self.longest_history, self.longest_visit = (int(level.lengths.max(initial=1)) for level in (visits, codes))

    def __len__(self) -> int:
        return len(self.counts)

    def runs(self, order: np.ndarray, batch_size: int, *, fill: bool) -> Iterator[tuple[Tensor, Tensor, Shape]]:
        """`order` in runs of packed batches, with their weights in the mean loss. Unfilled batches come singly."""
        totals_S4 = np.add.reduceat(self.counts[order], np.arange(0, len(order), batch_size))
        room = self._filled_shape(totals_S4) if fill else self._shape(totals_S4.max(0))
        real_SB = np.arange(room.patients) < totals_S4[:, :1]
        samples_SB = np.full(real_SB.shape, -1)
        samples_SB[real_SB] = order
        samples = torch.from_numpy(samples_SB).to(self.device, non_blocking=True)
        weights_SB = (samples >= 0) / (samples >= 0).sum(1, keepdim=True)

        visits = _expand(*self.levels[0], samples, room.visits, fill)
        codes = _expand(*self.levels[1], visits[0], room.codes, fill)
        answers = _expand(*self.levels[2], samples, room.answers, fill)
        pieces = [piece.clamp(min=0) for piece in (samples, *visits, *codes, *answers)]
        if fill:
            runs = torch.cat(pieces, 1).split(BATCHES_PER_GRAPH), weights_SB.split(BATCHES_PER_GRAPH)
            for packed_SP, some_weights_SB in zip(*runs, strict=True):
                yield packed_SP, some_weights_SB, room
            return
        for totals, weights_B, *rows in zip(totals_S4, weights_SB, *pieces, strict=True):
            shape = self._shape(totals)
            packed = torch.cat([row[:size] for row, size in zip(rows, shape.pieces(), strict=True)])
            yield packed[None], weights_B[None, : shape.patients], shape

    def unpack(self, packed: Tensor, shape: Shape) -> Batch:
        samples, visit_rows, visit_owners, histories, codes, code_owners, visits, answers, answer_owners, _ = (
            packed.split(shape.pieces())
        )
        return Batch(
            codes_N=codes,
            visits=Segments(visits, code_owners, shape.longest_visit, shape.filled),
            patients=Segments(histories, visit_owners, shape.longest_history, shape.filled),
            samples_B=samples,
            answers_A=answers,
            answer_owners_A=answer_owners,
            visit_rows_V=visit_rows,
            all_days=self.days,
        )

    def in_order(self, batch_size: int, every: int = 1) -> list[Batch]:
        runs = self.runs(np.arange(0, len(self), every), batch_size, fill=False)
        return [self.unpack(packed, shape) for (packed,), _, shape in runs]

    def _shape(self, totals: np.ndarray) -> Shape:
        patients, visits, codes, answers = totals.tolist()
        return Shape(patients, visits, codes, answers, self.longest_history, self.longest_visit)

    def _filled_shape(self, totals_S4: np.ndarray) -> Shape:
        """One shape for the epoch, roomy enough that nearly all epochs share it."""
        patients_S, visits_S, codes_S, _ = totals_S4.T
        patients = int(patients_S.max()) + FILLER_PATIENTS
        size = patients_S.max()
        _, most_visits, most_codes, most_answers = np.maximum(
            totals_S4.max(0), size * self.mean + 5 * size**0.5 * self.sd
        )
        visits = _bucket(max(most_visits + FILLER_PATIENTS, (visits_S + patients - patients_S).max()), steps=4)
        codes = _bucket(most_codes, steps=4)
        longest_history = _bucket(((visits - visits_S) / (patients - patients_S)).max())
        longest_visit = _bucket(((codes - codes_S) / (visits - visits_S)).max())
        return Shape(
            patients,
            visits,
            codes,
            _bucket(most_answers, steps=4),
            max(self.longest_history, longest_history),
            max(self.longest_visit, longest_visit),
            filled=True,
        )


def _bucket(size: float, steps: int = 1) -> int:
    """`size` rounded up to one of `steps` values in each doubling."""
    unit = max(1, 2 ** int(np.log2(max(size, 1))) // steps)
    return unit * max(1, int(np.ceil(size / unit)))


def _expand(values: Tensor, offsets: Tensor, rows_SR: Tensor, room: int, fill: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Lay each batch's rows of a ragged array end to end: the entries, their owners, and the rows' offsets.

    A row numbered -1 is a filler, and its entries are -1. With `fill`, fillers share the unused room evenly.
    """
    filler_SR = rows_SR < 0
    starts_SR = offsets[rows_SR]
    lengths_SR = (offsets[rows_SR + 1] - starts_SR).masked_fill(filler_SR, 0)
    if fill:
        spare_S1, rank_SR = room - lengths_SR.sum(1, keepdim=True), filler_SR.cumsum(1)
        lengths_SR += filler_SR * ((spare_S1 + rank_SR - 1) // rank_SR[:, -1:])
    ends_SR = lengths_SR.cumsum(1)
    places_SN = torch.arange(room, device=values.device).repeat(len(rows_SR), 1)
    owners_SN = torch.searchsorted(ends_SR, places_SN, right=True).clamp(max=rows_SR.shape[1] - 1)
    sources_SN = (starts_SR + lengths_SR - ends_SR).gather(1, owners_SN) + places_SN
    unused_SN = filler_SR.gather(1, owners_SN) | (places_SN >= ends_SR[:, -1:])
    entries_SN = values[sources_SN.masked_fill(unused_SN, -1)].masked_fill(unused_SN, -1)
    return entries_SN, owners_SN, torch.nn.functional.pad(ends_SR, (1, 0))
