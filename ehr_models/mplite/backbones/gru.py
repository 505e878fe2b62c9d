"""GRU on multi-hot visits: h_t = GRU(x_t, h_(t-1)), o = h_T."""

from torch import Tensor

from ehr_models.data.visits.samples import Vocabulary
from ehr_models.mplite.backbones.base import Backbone
from ehr_models.mplite.batches import Batch
from ehr_models.nn.linear import CodeLayer
from ehr_models.nn.recurrence import Recurrence
from ehr_models.protocol import Settings


class GRU(Backbone):
    bytes_per_unit = 500_000

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        self.width = settings["backbone_size"]
        self.inputs = CodeLayer(len(vocabulary.codes), 3 * self.width, fan_in=self.width)
        self.recurrence = Recurrence(self.width)

    def forward(self, batch: Batch) -> Tensor:
        states_VH = self.recurrence(self.inputs.of_multi_hot(batch.codes_N, batch.visits), batch.patients)
        return batch.patients.last(states_VH)
