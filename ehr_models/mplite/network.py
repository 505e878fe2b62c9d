"""MPLite's fusion: logits = W dropout([o ; h]) + b, with o from a backbone and h from the frozen lab encoder.

Shapes: B patients, L lab features, O outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.mplite.backbones import Backbone
from ehr_models.mplite.batches import Batch, Batcher
from ehr_models.mplite.fitting import log_odds
from ehr_models.nn.dropout import Dropout
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Settings
from ehr_models.ragged import Ragged

# What stands for h. "random" (the encoder untrained) and "raw" (the labs themselves) are controls.
LAB_INPUTS = ("pretrained", "none", "random", "raw")


class Network(nn.Module):
    """The paper's head, which settings call "plain"."""

    def __init__(self, backbone: Backbone, vocabulary: Vocabulary, n_outputs: int, settings: Settings) -> None:
        super().__init__()
        self.backbone = backbone
        self.n_labs = max(len(vocabulary.labs), 1)
        self.lab_input = settings["lab_input"]
        lab_width = {"none": 0, "raw": self.n_labs}.get(self.lab_input, int(settings["hidden_size"]))
        self.lab_width = lab_width
        if self.lab_input in ("pretrained", "random"):
            self.encoder = Linear(self.n_labs, lab_width).requires_grad_(False)
        self.dropout = Dropout(settings["dropout"])
        # W in two parts, so that no gradient is computed for the frozen h.
        self.from_history = Linear(backbone.width, n_outputs, fan_in=backbone.width + lab_width)
        if lab_width:
            self.from_labs = Linear(lab_width, n_outputs, bias=False, fan_in=backbone.width + lab_width)

    @torch.no_grad()
    def start(self, train: Histories, batcher: Batcher, answers: Ragged, labs_BL: Tensor) -> None:
        """Take what is counted, not learned, from the training patients. Called once, on the device."""
        assert self.from_history.bias is not None
        self.from_history.bias.copy_(log_odds(answers, len(self.from_history.bias)))

    def settle(self, labs_BL: Tensor) -> None:
        """Called after each epoch, with the training patients' h."""
        self.backbone.settle()

    def curves(self) -> dict[str, Tensor]:
        """What is worth following from epoch to epoch, beside the loss."""
        return {}

    def ranking_scores(self, logits_BO: Tensor, batch: Batch, split: Histories) -> Tensor:
        """What codes are ranked by, for a batch of consecutive samples of `split`."""
        return logits_BO

    def chances(self, ranking_BK: Tensor, outputs_BK: Tensor) -> Tensor:
        """The probabilities that the `ranking_scores` of these outputs stand for."""
        return ranking_BK.double().sigmoid()

    def lab_features(self, labs: Batch) -> Tensor:
        """h for a batch of lab rows. It never changes, so it is computed once a patient."""
        if self.lab_input == "none":
            return labs.all_days.new_empty(len(labs.visits), 0)
        if self.lab_input == "raw":
            raw_BL = labs.all_days.new_zeros(len(labs.visits), self.n_labs)
            raw_BL[labs.visits.owners, labs.codes_N] = 1
            return raw_BL
        return F.relu(self.encoder.of_multi_hot(labs.codes_N, labs.visits))

    def forward(self, batch: Batch, labs_BL: Tensor) -> Tensor:
        history_BH = self.dropout(self.backbone(batch))
        return self.from_history(history_BH, *([(self.from_labs, self.dropout(labs_BL))] if self.lab_width else []))
