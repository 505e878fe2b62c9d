"""The gate and its experts as one network, and the batches that it takes.

Shapes: S samples, L tokens, Q read positions, D numeric inputs, N experts, K chosen experts, R expert rows, C classes,
V words of the checkpoint, U words of the training prompts, E embedding width.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.data.tabular.encoding import Column, numeric
from ehr_models.ipdm.language_model import LanguageModel
from ehr_models.ipdm.network.expert import Expert
from ehr_models.ipdm.network.gate import Gate
from ehr_models.ipdm.network.record_vector import RecordVector
from ehr_models.ipdm.prompts import Frame, Prompts
from ehr_models.ipdm.settings import Config


class Batch(NamedTuple):
    """Routed samples. The rows hold the first expert's prompts, then the second's, and so on."""

    counts: tuple[int, ...]  # each expert's rows
    tokens_RL: Tensor
    real_RL: Tensor  # false on padding
    read_RQ: Tensor
    inputs_SD: Tensor
    noise_SN: Tensor
    chosen_SK: Tensor
    row_SK: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.counts, *(tensor.to(device) for tensor in self[1:]))


def round_up(number: np.ndarray, multiple: int) -> np.ndarray:
    return -(-number // multiple) * multiple


def collate(
    prompts: Prompts,
    samples: np.ndarray,
    inputs_SD: np.ndarray,
    noise_SN: np.ndarray,
    chosen_SK: np.ndarray,
    multiples: tuple[int, int] = (1, 1),
) -> Batch:
    """Each expert's rows and the length are rounded up to `multiples`. No sample reads a filler row."""
    load_N = np.bincount(chosen_SK.ravel(), minlength=noise_SN.shape[1])
    counts_N = round_up(load_N, multiples[0])
    row_SK = np.empty_like(chosen_SK)
    sample_R = np.full(counts_N.sum(), samples[0])
    for expert, first in enumerate(counts_N.cumsum() - counts_N):
        row_SK[chosen_SK == expert] = first + np.arange(load_N[expert])
    sample_R[row_SK] = samples[:, None]
    lengths_R = prompts.lengths_S[sample_R]
    length = min(int(round_up(lengths_R.max(), multiples[1])), prompts.frame.max_length)
    tokens_RL, read_RQ = prompts.padded(sample_R, length)
    arrays = tokens_RL, np.arange(length) < lengths_R[:, None], read_RQ, inputs_SD, noise_SN, chosen_SK, row_SK
    return Batch(tuple(counts_N.tolist()), *map(torch.from_numpy, arrays))


class Mixture(nn.Module):
    """Log-probabilities of the classes.

    Training can move only the embeddings of words that its prompts contain. So the checkpoint's table is shared and
    fixed, and each expert learns a shift for those few words. The other words read one more shift, which stays zero.
    """

    words_VE: Tensor
    shift_of_V: Tensor
    prior_C: Tensor
    centre_C: Tensor

    def __init__(
        self,
        checkpoint: LanguageModel,
        frame: Frame,
        config: Config,
        vocabulary: tuple[int, ...],
        columns: tuple[Column, ...],
    ) -> None:
        super().__init__()
        self.gate = Gate(numeric(np.empty((0, len(columns))), columns).shape[1], config.experts, config.gate_speed)
        first = Expert(checkpoint, frame, config.dropout)
        self.experts = nn.ModuleList([first, *(deepcopy(first) for _ in range(1, config.experts))])
        embedded = config.wording == "embedded"
        self.record = RecordVector(columns, checkpoint.words_VE, config.record_lr / config.lr) if embedded else None
        words, width = checkpoint.words_VE.shape
        self.shifts_UE = nn.ParameterList(torch.zeros(len(vocabulary) + 1, width) for _ in self.experts)
        shift_of_V = torch.full((words,), len(vocabulary))
        shift_of_V[list(vocabulary)] = torch.arange(len(vocabulary))
        self.register_buffer("words_VE", checkpoint.words_VE, persistent=False)
        self.register_buffer("shift_of_V", shift_of_V, persistent=False)
        self.register_buffer("prior_C", torch.zeros(len(frame.class_pieces)))  # the log of the training shares
        self.register_buffer("centre_C", torch.zeros(len(frame.class_pieces)))  # the checkpoint's mean scores

    def forward(self, batch: Batch, bf16: bool = False) -> Tensor:
        with torch.autocast(self.words_VE.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            scores_RC = self.expert_scores(batch)
        scores_SKC = scores_RC.index_select(0, batch.row_SK.flatten()).unflatten(0, batch.row_SK.shape) - self.centre_C
        gate_SN = self.gate(batch.inputs_SD, batch.noise_SN)
        if batch.chosen_SK.shape[1] == 1:
            # A softmax over one expert is 1 and has no gradient, so the routing probability scales the scores.
            return (self.prior_C + gate_SN.softmax(1).gather(1, batch.chosen_SK) * scores_SKC[:, 0]).log_softmax(1)
        log_weights_SK = gate_SN.gather(1, batch.chosen_SK).log_softmax(1)
        return (log_weights_SK[..., None] + (self.prior_C + scores_SKC).log_softmax(2)).logsumexp(1)

    def expert_scores(self, batch: Batch) -> Tensor:
        """Class scores, R by C."""
        return torch.cat([expert(*prompts) for expert, *prompts in self.routed(batch)])

    def routed(self, batch: Batch) -> Iterator[tuple[Any, Tensor, Tensor, Tensor]]:
        """Each expert that has rows, with their word vectors, which of those are real, and the positions to read."""
        parts = [one.split(list(batch.counts)) for one in (batch.tokens_RL, batch.real_RL, batch.read_RQ)]
        records = self._records(batch).split(list(batch.counts)) if self.record else ()
        for place, (tokens_RL, real_RL, read_RQ) in enumerate(zip(*parts, strict=True)):
            if len(tokens_RL):
                tokens = tokens_RL.flatten()
                shifts = self.shifts_UE[place].index_select(0, self.shift_of_V.index_select(0, tokens))
                words_RLE = (self.words_VE.index_select(0, tokens) + shifts).unflatten(0, tokens_RL.shape)
                if records:
                    places_RQE, record_RQE = torch.broadcast_tensors(read_RQ[..., None], records[place][:, None])
                    words_RLE = words_RLE.scatter_add(1, places_RQE, record_RQE)
                yield self.experts[place], words_RLE, real_RL, read_RQ

    def _records(self, batch: Batch) -> Tensor:
        """Each row's record vector."""
        assert self.record
        with torch.autocast(self.words_VE.device.type, enabled=False):
            vectors_SKE = self.record(batch.inputs_SD)[:, None].expand(*batch.row_SK.shape, -1)
        rows_RE = vectors_SKE.new_zeros(len(batch.tokens_RL), vectors_SKE.shape[2])
        return rows_RE.index_add(0, batch.row_SK.flatten(), vectors_SKE.flatten(0, 1))
