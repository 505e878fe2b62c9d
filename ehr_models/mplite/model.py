"""A backbone and the lab encoder, trained for next-visit diagnoses or heart failure."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ehr_models.data.visits.samples import Histories
from ehr_models.mplite.backbones import BACKBONES, Backbone
from ehr_models.mplite.batches import Batch
from ehr_models.mplite.fitting import Fitting
from ehr_models.mplite.history_head import HEADS
from ehr_models.mplite.network import Network
from ehr_models.mplite.predictor import Predictor, resident
from ehr_models.mplite.schedule import learning_rate
from ehr_models.protocol import Scores, Setup


class MPLite(Predictor, Fitting):
    network: Network

    def __init__(self, setup: Setup[Histories], backbones: Mapping[str, type[Backbone]] = BACKBONES) -> None:
        settings, vocabulary = setup.settings, setup.train.vocabulary
        train = resident(setup.train, setup.device)
        torch.default_generator.manual_seed(setup.seed)
        backbone = backbones[settings["backbone"]](vocabulary, settings)
        backbone.study(setup.train)
        network = HEADS[settings["head"]](backbone, vocabulary, train.n_outputs, settings)
        if settings["lab_input"] == "pretrained" and setup.pretrained is not None:
            network.encoder.load_state_dict({name: setup.pretrained[f"encoder.{name}"] for name in ("weight", "bias")})
        super().__init__(setup, network, train.batcher)
        self.training_labs = self._lab_features(setup.train)
        network.start(setup.train, train.batcher, train.answers, self.training_labs)

    def train_epoch(self, epoch: int) -> Scores:
        scores = super().train_epoch(epoch)
        self.network.settle(self.training_labs)
        return {**scores, **self.network.curves()}

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in super().weights().items() if not name.startswith("backbone.scaffold.")}

    def state(self) -> dict[str, Tensor]:
        return super().state() | self.network.state_dict()

    def load(self, state: Mapping[str, Tensor]) -> None:
        super().load(state)
        self.training_labs.copy_(self._lab_features(self.setup.train))

    def rate(self, epoch: int) -> float:
        settings = self.setup.settings
        return learning_rate(settings["lr_decay"], settings["lr"], settings["final_lr"], epoch, self.setup.epochs)

    def training_logits(self, batch: Batch) -> Tensor:
        return self.network(batch, self.training_labs.index_select(0, batch.samples_B))

    def _lab_features(self, split: Histories) -> Tensor:
        return torch.cat([self.network.lab_features(labs) for labs in resident(split, self.setup.device).lab_batches])
