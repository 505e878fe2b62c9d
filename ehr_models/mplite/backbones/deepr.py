"""Deepr (Nguyen et al., 2017): a history as a sentence of codes, with a word for the gap between two visits.

    o = max over words of ReLU(W [e_before ; e ; e_after] + b)

Shapes: W words.
"""

import torch
from torch import Tensor

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.layers import embedding
from ehr_models.mplite.batches import Batch
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Settings

GAP_MONTHS = (1, 3, 6, 12)
DAYS_A_MONTH = 365.25 / 12


class Deepr(Backbone):
    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = size = settings["backbone_size"]
        self.codes, self.gaps = embedding(len(vocabulary.codes), size), embedding(len(GAP_MONTHS) + 1, size)
        self.convolution = Linear(3 * size, size)

    def forward(self, batch: Batch) -> Tensor:
        visits, patients = batch.visits, batch.patients
        months_V = (batch.days_V.roll(1) - batch.days_V) / DAYS_A_MONTH
        buckets_V = torch.stack([months_V > bound for bound in GAP_MONTHS]).sum(0)
        # A first visit follows no gap. Zeros take the word's place, and part one patient's sentence from the next.
        follows_V1 = (patients.positions > 0)[:, None]
        gaps_VH = self.gaps.index_select(0, buckets_V) * follows_V1
        words, words_WH = visits.lead(gaps_VH, self.codes.index_select(0, batch.codes_N))
        motifs_WH = self.convolution(torch.cat([words_WH.roll(1, 0), words_WH, words_WH.roll(-1, 0)], 1)).relu()
        is_word_W1 = words.spread(follows_V1) | (words.positions > 0)[:, None]
        return patients.max(words.max(motifs_WH * is_word_W1))
