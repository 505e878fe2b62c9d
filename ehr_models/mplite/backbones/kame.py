"""KAME (Ma et al., 2018): GRAM, whose last state also attends to the ancestors of the last visit's codes.

    L_n = W g_n + b        k = sum over those ancestors n of softmax(h_T . L_n) L_n        o = [h_T ; k]

Shapes: A ancestors in the batch.
"""

import torch
from torch import Tensor

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.gram import GRAM
from ehr_models.mplite.backbones.graphs import distinct, hold
from ehr_models.mplite.batches import Batch
from ehr_models.mplite.icd_tree import CATEGORY, CODE, tree_paths
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Settings


class KAME(GRAM):
    paths: Tensor

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        size = settings["backbone_size"]
        self.width = 2 * size
        self.knowledge = Linear(size, size)
        hold(self, paths=tree_paths(vocabulary.codes))

    def forward(self, batch: Batch) -> Tensor:
        visits, patients = batch.visits, batch.patients
        table, rows_N5 = self.vectors(self.paths.index_select(0, batch.codes_N), filled=visits.filled)
        state_BH = self.last_state(table, rows_N5[:, CODE].contiguous(), batch)

        ancestors_A, places_N4 = distinct(rows_N5[:, CATEGORY:], len(table), filled=visits.filled)
        knowledge_AH = self.knowledge(table.index_select(0, ancestors_A))
        scores_BA = state_BH @ knowledge_AH.T
        cells_N4 = visits.spread(patients.owners)[:, None] * len(ancestors_A) + places_N4
        in_last_N4 = visits.spread(patients.is_last)[:, None].expand_as(cells_N4).to(table.dtype)
        mentions_BA = table.new_zeros(scores_BA.numel()).index_add_(0, cells_N4.flatten(), in_last_N4.flatten())
        absent_BA = mentions_BA.view_as(scores_BA) == 0
        weights_BA = scores_BA.masked_fill(absent_BA, torch.finfo(table.dtype).min).softmax(1) * ~absent_BA
        return torch.cat([state_BH, weights_BA @ knowledge_AH], 1)
