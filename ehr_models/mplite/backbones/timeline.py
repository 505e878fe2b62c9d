"""Timeline (Bai et al., 2018): each code fades with the days d_t since its visit, at a rate of its own.

c_i = sum over the visit's codes j of softmax(Q e_i . K e_j / sqrt(a)) e_j
v_t = sum of sigmoid(theta_i - mu_i d_t) c_i        o = a bidirectional LSTM's output at T
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.attention import attend
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.layers import LastLSTM, embedding
from ehr_models.mplite.batches import Batch
from ehr_models.nn.dropout import Dropout
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Settings


class Timeline(Backbone):
    defaults: ClassVar = {"backbone_size": 128, "embedding_size": 100, "backbone_dropout": 0.4}

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        n_codes, size = len(vocabulary.codes), settings["embedding_size"]
        self.width = 2 * settings["backbone_size"]
        self.codes = embedding(n_codes, size)
        self.dropout = Dropout(settings["backbone_dropout"])
        self.query_and_key = Linear(size, 2 * size, bias=False)
        self.theta, self.mu = nn.Parameter(torch.ones(n_codes)), nn.Parameter(torch.full((n_codes,), 0.1))
        self.lstm = LastLSTM(size, settings["backbone_size"])

    def weights(self, batch: Batch) -> Tensor:
        theta_N, mu_N = self.theta.index_select(0, batch.codes_N), self.mu.index_select(0, batch.codes_N)
        return (theta_N - mu_N * batch.visits.spread(batch.days_V)).sigmoid()

    def forward(self, batch: Batch) -> Tensor:
        codes_NH = self.dropout(self.codes.index_select(0, batch.codes_N))
        contexts_NH = attend(torch.cat([self.query_and_key(codes_NH), codes_NH], 1), batch.visits, heads=1)
        return self.lstm(batch.visits.sum(self.weights(batch)[:, None] * contexts_NH), batch.patients)
