"""HiTANet (Luo et al., 2020): a Transformer over the visits and a summary token, whose state is h*.

    phi(d) = 1 - tanh((W d / 180 + b)^2)        input_t = E x_t + b + Linear(phi(d_t)) + position
    alpha = softmax(w . h_t)        beta = softmax(ReLU(W_q h*) . ReLU(W_k phi2(d_t)) / 8)
    z = softmax(W_z h*)        o = sum of (z_1 alpha_t + z_2 beta_t) h_t

Without `timestamps` every d is 0. Then phi only adds to b and beta is uniform, so their weights are left out.
Shapes: R rows, the visits and the summaries.
"""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.attention import TransformerLayer, whole_heads
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.graphs import hold
from ehr_models.mplite.batches import Batch
from ehr_models.nn.linear import CodeLayer, Linear
from ehr_models.protocol import Settings

MOST_VISITS = 50
TIME_SIZE = 64


class Elapsed(nn.Module):
    """Linear(phi(d))."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.inner, self.outer = Linear(1, TIME_SIZE), Linear(TIME_SIZE, size)

    def forward(self, days_R1: Tensor) -> Tensor:
        return self.outer(1 - self.inner(days_R1 / 180).square().tanh())


class HiTANet(Backbone):
    defaults: ClassVar = {"backbone_size": 256, "timestamps": False}
    sinusoids: Tensor

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = size = whole_heads(settings["backbone_size"])
        self.timestamps = settings["timestamps"]
        self.visit = CodeLayer(len(vocabulary.codes), size, fan_in=1)
        self.summary = nn.Parameter(torch.randn(1, size))
        angles = np.arange(MOST_VISITS + 1)[:, None] / 10_000 ** (np.arange(0, size, 2) / size)
        hold(self, sinusoids=np.stack([np.sin(angles), np.cos(angles)], 2).reshape(-1, size).astype(np.float32))
        self.transformer = TransformerLayer(size, 4 * size, nn.ReLU(), dropout=0, norm_first=False)
        self.alpha, self.gate = Linear(size, 1, bias=False), Linear(size, 2)
        if self.timestamps:
            self.elapsed, self.key, self.query = Elapsed(size), Elapsed(TIME_SIZE), Linear(size, TIME_SIZE)

    def forward(self, batch: Batch) -> Tensor:
        visits_VH = self.visit.of_multi_hot(batch.codes_N, batch.visits)
        patients, visits = batch.patients.tail(MOST_VISITS, torch.cat([visits_VH, batch.days_V[:, None]], 1))
        # The summary is stored first, but has the position after the last visit.
        rows, tokens = patients.lead(F.pad(self.summary, (0, 1)).expand(len(patients), -1), visits)
        inputs_RH, days_R1 = tokens.split([self.width, 1], 1)
        positions_R = ((rows.positions - 1) % rows.spread(rows.lengths)).clamp(max=MOST_VISITS)
        inputs_RH = inputs_RH + self.sinusoids.index_select(0, positions_R)
        states_RH = self.transformer(inputs_RH + self.elapsed(days_R1) if self.timestamps else inputs_RH, rows)

        summary_BH = rows.first(states_RH)
        states_VH = states_RH.index_select(0, patients.spread(rows.offsets) + patients.positions + 1)
        if self.timestamps:
            products = patients.spread(self.query(summary_BH).relu()) * self.key(visits[:, -1:]).relu()
            by_beta_BH = patients.pool(products.sum(1, keepdim=True) * TIME_SIZE**-0.5, states_VH)
        else:
            by_beta_BH = patients.mean(states_VH)
        z_B2 = self.gate(summary_BH).softmax(1)
        return z_B2[:, :1] * patients.pool(self.alpha(states_VH), states_VH) + z_B2[:, 1:] * by_beta_BH
