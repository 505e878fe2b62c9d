"""What a patient's own codes say of the next visit, counted from training patients.

An output is a code, or an outcome with the codes that stand for it. For one patient, its log-odds are

    again_o + slopes . traits    if the patient has had it,
    onset_o + kinship_o          if the patient has had another code of its category,
    onset_o                      otherwise.

Shapes: B patients, N codes in the batch, C codes in the vocabulary, O outputs, T traits, M mentions, A answers.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.data.visits.samples import Histories
from ehr_models.metrics import CodeTargets
from ehr_models.mplite.batches import Batch, Batcher
from ehr_models.mplite.icd_tree import CATEGORY, CODE, SECTION, tree_paths
from ehr_models.ragged import Ragged

N_TRAITS = 5
# Ridge penalties. A code's recurrence departs from its category's, and that from its section's, as counts allow.
SLOPE_PENALTY, NODE_PENALTY = 1, 3
KINSHIP_PRIOR_CASES = 2
FITTING_ROUNDS = 12


class Mentions(NamedTuple):
    patients: Tensor
    outputs: Tensor
    traits: Tensor  # all 0 for a code of the patient's only visit, if that visit is the moment of prediction


def mentions(batch: Batch, outputs_N: Tensor) -> tuple[Mentions, Tensor]:
    """Each code as a mention of its output (-1 for none), and whether it is the patient's latest of that output."""
    histories, visits_N = batch.patients, batch.visits.owners
    # Stable, so that a patient's mentions of an output stay oldest first.
    pairs_N, order_N = _pairs(histories.owners[visits_N], outputs_N).sort(stable=True)
    starts_N, ends_N = (torch.searchsorted(pairs_N, pairs_N, right=right) for right in (False, True))
    visits_N, outputs_N = visits_N[order_N], outputs_N[order_N]
    patients_N = histories.owners[visits_N]
    visits_since_N = histories.offsets[patients_N + 1] - 1 - visits_N
    traits = (
        (visits_since_N > 0).float(),
        visits_since_N.log1p(),
        (batch.days_V[visits_N] / 365).log1p(),
        (ends_N - starts_N).log(),
        histories.lengths[patients_N].log(),
    )
    latest_N = (ends_N - 1 == torch.arange(len(ends_N), device=ends_N.device)) & (outputs_N >= 0)
    return Mentions(patients_N, outputs_N, torch.stack(traits, 1)), latest_N


class Past(nn.Module):
    """Holds rates per code, and nothing of any patient."""

    outputs_C: Tensor
    categories_O: Tensor
    onset_O: Tensor
    kinship_O: Tensor
    again_O: Tensor
    again_unknown: Tensor  # for a code that no training patient had
    slopes_T: Tensor

    def __init__(self, n_codes: int, n_outputs: int) -> None:
        super().__init__()
        for name, size in (("outputs_C", n_codes), ("categories_O", n_outputs)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.int64))
        for name in ("onset_O", "kinship_O", "again_O"):
            self.register_buffer(name, torch.zeros(n_outputs))
        self.register_buffer("again_unknown", torch.zeros(()))
        self.register_buffer("slopes_T", torch.zeros(N_TRAITS))

    def forward(self, batch: Batch) -> Tensor:
        """How far each patient's past lifts each output's log-odds above `onset_O`."""
        (patients_N, outputs_N, traits_NT), latest_N = mentions(batch, self.outputs_C[batch.codes_N])
        outputs_N, n_outputs = outputs_N.clamp(min=0), len(self.onset_O)

        def add(table_BO: Tensor, columns_N: Tensor, values_N: Tensor) -> Tensor:
            table_BO.view(-1).index_add_(0, patients_N * n_outputs + columns_N, latest_N * values_N)
            return table_BO

        kin_BO = traits_NT.new_zeros(len(batch.patients), n_outputs)  # there are no more categories than outputs
        kin_BO = add(kin_BO, self.categories_O[outputs_N], traits_NT.new_ones(())).clamp_(max=1)
        own_N = (self.again_O - self.onset_O - self.kinship_O)[outputs_N] + traits_NT @ self.slopes_T
        return add(kin_BO.index_select(1, self.categories_O).mul_(self.kinship_O), outputs_N, own_N)


@lru_cache(maxsize=4)
def counted_past(train: Histories, answers: Ragged) -> Past:
    """`answers` are each training patient's outputs that are 1. Counted once for all the trials in a process."""
    codes = train.vocabulary.codes
    if isinstance(train.targets, CodeTargets):
        outputs_C, nodes_O3 = torch.arange(len(codes)), torch.tensor(tree_paths(codes)[:, [CODE, CATEGORY, SECTION]])
    else:
        outputs_C = torch.from_numpy(np.where(train.outcome_codes, 0, -1))
        nodes_O3 = torch.zeros(1, 3, dtype=torch.int64)
    past = Past(len(codes), len(nodes_O3))
    past.outputs_C, past.categories_O = outputs_C, nodes_O3[:, 1].unique(return_inverse=True)[1]

    own = _latest_mentions(train, train.codes.values < len(codes), outputs_C)
    patients_A, outputs_A = torch.from_numpy(answers.owners), torch.tensor(answers.values)
    recurred_M = torch.isin(_pairs(own.patients, own.outputs), _pairs(patients_A, outputs_A))
    past.again_O[:], past.again_unknown[...], past.slopes_T[:] = _recurrence(own, recurred_M, nodes_O3)

    def count(entries: Tensor) -> Tensor:
        return torch.bincount(entries, minlength=len(nodes_O3)).double()

    kin_pairs = _pairs(own.patients, past.categories_O[own.outputs]).unique()
    after_kin_A = torch.isin(_pairs(patients_A, past.categories_O[outputs_A]), kin_pairs)
    had_O, had_kin_O = count(own.outputs), count(kin_pairs % _PAIR_STRIDE - 1)[past.categories_O]
    strangers_O, onsets_O = len(answers) - had_kin_O, count(outputs_A[~after_kin_A])
    # A code's share of the past visits counts for as much as its own few onsets.
    expected_O = (had_O + 0.5) * (onsets_O.sum() + 0.5) / ((had_O + 0.5) @ (strangers_O + 1))
    onset_O = (onsets_O + len(answers) * expected_O) / (strangers_O + len(answers))
    # Kinship multiplies the onset rate by one factor a category, shrunk towards the factor over all categories.
    cases_O, chance_O = count(outputs_A[after_kin_A]) - count(own.outputs[recurred_M]), (had_kin_O - had_O) * onset_O
    overall = (cases_O.sum() + 1) / (chance_O.sum() + 1)
    cases_O, chance_O = (torch.bincount(past.categories_O, one)[past.categories_O] for one in (cases_O, chance_O))
    factor_O = (cases_O + KINSHIP_PRIOR_CASES) / (chance_O + KINSHIP_PRIOR_CASES / overall)
    past.onset_O[:] = onset_O.logit(1e-7)
    past.kinship_O[:] = (factor_O * onset_O).minimum(onset_O.clamp(min=0.5)).logit(1e-7) - past.onset_O
    return past


@lru_cache(maxsize=8)
def unknown_mentions(split: Histories) -> Mentions:
    """The patients' codes that are outside the vocabulary, which batches leave out."""
    every_code = torch.arange(int(split.codes.values.max(initial=0)) + 1)
    return _latest_mentions(split, split.codes.values >= len(split.vocabulary.codes), every_code)


_PAIR_STRIDE = 2**32


def _pairs(patients: Tensor, outputs: Tensor) -> Tensor:
    return patients * _PAIR_STRIDE + outputs + 1


def _latest_mentions(split: Histories, wanted: np.ndarray, outputs: Tensor) -> Mentions:
    nothing = Ragged.from_rows([[]] * len(split.visits))
    batcher = Batcher(split.visits, split.codes.keep(wanted), split.days, nothing, torch.device("cpu"))
    (everyone,) = batcher.in_order(len(batcher))
    found, latest_N = mentions(everyone, outputs[everyone.codes_N])
    return Mentions(*(part[latest_N] for part in found))


def _recurrence(own: Mentions, recurred_M: Tensor, nodes_O3: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ridge logistic regression on the traits, on how common the code is, and on its nodes in the hierarchy."""
    had_O = torch.bincount(own.outputs, minlength=len(nodes_O3)).double()
    typical = had_O.mean().clamp(min=1)
    # Commonness is 1 + the other patients who had the code, so that it means the same for a patient who is new.
    commonness_M = (had_O / typical).log()[own.outputs]
    inputs_MT = torch.column_stack([torch.ones_like(commonness_M), commonness_M, own.traits.double()])
    slopes_T, offsets_O = had_O.new_zeros(inputs_MT.shape[1]), torch.zeros_like(had_O)
    effects = had_O.new_zeros(nodes_O3.shape[1], int(nodes_O3.max()) + 1)

    def chances() -> Tensor:
        return (inputs_MT @ slopes_T + offsets_O[own.outputs]).sigmoid()

    for _ in range(FITTING_ROUNDS):
        chances_M = chances()
        curvature_TT = (inputs_MT.T * (chances_M * (1 - chances_M))) @ inputs_MT
        slopes_T += torch.linalg.solve(
            curvature_TT + SLOPE_PENALTY * torch.eye(len(slopes_T)),
            inputs_MT.T @ (recurred_M.double() - chances_M) - SLOPE_PENALTY * slopes_T,
        )
        for nodes_O, level in zip(nodes_O3.T, effects, strict=True):
            errors = torch.zeros_like(level).index_add_(0, nodes_O[own.outputs], recurred_M.double() - chances())
            # No mention adds more than 1/4 to the curvature, so this step cannot overshoot.
            step = (errors - NODE_PENALTY * level) / (torch.bincount(nodes_O, had_O, len(level)) / 4 + NODE_PENALTY)
            level += step
            offsets_O += step[nodes_O]
    unknown = slopes_T[0] - slopes_T[1] * typical.log()
    return unknown + slopes_T[1] * had_O.log1p() + offsets_O, unknown, slopes_T[2:]
