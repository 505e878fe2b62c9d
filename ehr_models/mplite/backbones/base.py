"""What a backbone is.

Shapes in every backbone: B patients, V visits, N codes in the batch, C codes in the vocabulary, H units.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.mplite.batches import Batch
from ehr_models.protocol import Settings


class Backbone(nn.Module):
    """Turns each patient's visits into one vector of `width` numbers.

    On a GPU `forward` is captured as a CUDA graph, so it must not read a tensor's values on the host.
    """

    # The backbone's own settings at their published values, "backbone_size" among them.
    defaults: ClassVar[Mapping[str, Any]] = {"backbone_size": 128}
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # for those of its settings that are names
    # The memory that training and scoring take beside the weights, for each unit of backbone_size, at MIMIC's size.
    bytes_per_unit: ClassVar[int] = 2_500_000
    width: int
    # What only training needs. `study` may set it, and it is never among the exported weights.
    scaffold: nn.Module

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__()

    def study(self, train: Histories) -> None:
        """Take what is counted, not learned, from the training patients. Called once, before training."""

    def settle(self) -> None:
        """Keep what predictions need of the `scaffold`. Called after each epoch."""

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError
