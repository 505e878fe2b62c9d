"""RETAIN (Choi et al., 2016): two GRUs read back in time, and weigh the visits and their coordinates.

v_t = E x_t        alpha = softmax(w . g_t)        beta_t = tanh(W h_t + b)        o = sum of alpha_t beta_t * v_t
"""

from typing import ClassVar

from torch import Tensor

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.backbones.layers import States, embedding
from ehr_models.mplite.batches import Batch
from ehr_models.nn.dropout import Dropout
from ehr_models.nn.linear import Linear
from ehr_models.nn.segments import Segments
from ehr_models.protocol import Settings


class RETAIN(Backbone):
    defaults: ClassVar = {"backbone_size": 128, "backbone_dropout": 0.5}

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = size = settings["backbone_size"]
        self.codes = embedding(len(vocabulary.codes), size)
        self.dropout = Dropout(settings["backbone_dropout"])
        self.alpha_states, self.beta_states = States(size, size, reverse=True), States(size, size, reverse=True)
        self.alpha, self.beta = Linear(size, 1, bias=False), Linear(size, size)

    def weights(self, visits_VH: Tensor, patients: Segments) -> tuple[Tensor, Tensor]:
        alpha_V1 = patients.softmax(self.alpha(self.alpha_states(visits_VH, patients)))
        return alpha_V1, self.beta(self.beta_states(visits_VH, patients)).tanh()

    def forward(self, batch: Batch) -> Tensor:
        visits_VH = self.dropout(batch.visits.bag(self.codes, batch.codes_N))
        alpha_V1, beta_VH = self.weights(visits_VH, batch.patients)
        return batch.patients.sum(alpha_V1 * beta_VH * visits_VH)
