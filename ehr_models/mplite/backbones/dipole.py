"""Dipole (Ma et al., 2017): a bidirectional GRU whose last state attends to the earlier ones.

v_t = ReLU(W x_t + b)        h_t = [GRU forwards ; GRU backwards]
c = sum over i < T of softmax(score_i) h_i        o = tanh(W_c [c ; h_T])
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.layers import States
from ehr_models.mplite.batches import Batch
from ehr_models.nn.linear import CodeLayer, Linear
from ehr_models.nn.segments import Segments
from ehr_models.protocol import Settings

ATTENTION_SIZE = 128


class Dipole(Backbone):
    defaults: ClassVar = {"backbone_size": 256, "attention": "location"}
    choices: ClassVar = {"attention": ("location", "general", "concatenation")}

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = size = settings["backbone_size"]
        self.attention = settings["attention"]
        self.visit = CodeLayer(len(vocabulary.codes), size, fan_in=size)
        self.forwards, self.backwards = States(size, size), States(size, size, reverse=True)
        self.score: nn.Module
        if self.attention == "concatenation":
            layers = Linear(4 * size, ATTENTION_SIZE, bias=False), nn.Tanh(), Linear(ATTENTION_SIZE, 1, bias=False)
            self.score = nn.Sequential(*layers)
        else:
            self.score = Linear(2 * size, 2 * size if self.attention == "general" else 1, bias=False)
        self.output = Linear(4 * size, size, bias=False)

    def states(self, batch: Batch) -> Tensor:
        visits_VH = self.visit.of_multi_hot(batch.codes_N, batch.visits).relu()
        return torch.cat([self.forwards(visits_VH, batch.patients), self.backwards(visits_VH, batch.patients)], 1)

    def weights(self, states_VH: Tensor, patients: Segments) -> Tensor:
        last_BH, is_last_V1 = patients.last(states_VH), patients.is_last[:, None]
        if self.attention == "location":  # w . h_i
            scores_V1 = self.score(states_VH)
        elif self.attention == "general":  # h_T' W h_i
            scores_V1 = (patients.spread(self.score(last_BH)) * states_VH).sum(1, keepdim=True)
        else:  # u . tanh(W [h_T ; h_i])
            scores_V1 = self.score(torch.cat([patients.spread(last_BH), states_VH], 1))
        return patients.softmax(scores_V1.masked_fill(is_last_V1, torch.finfo(scores_V1.dtype).min)) * ~is_last_V1

    def forward(self, batch: Batch) -> Tensor:
        states_VH = self.states(batch)
        context_BH = batch.patients.sum(self.weights(states_VH, batch.patients) * states_VH)
        return self.output(torch.cat([context_BH, batch.patients.last(states_VH)], 1)).tanh()
