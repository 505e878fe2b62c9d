"""Lab pretraining: h = ReLU(W1 x + b1) learns to predict the diagnoses that go with abnormal labs x."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.data.visits.samples import LabPool
from ehr_models.mplite.batches import Batch, Batcher
from ehr_models.mplite.fitting import Fitting, log_odds
from ehr_models.nn.linear import Linear
from ehr_models.protocol import Setup
from ehr_models.ragged import Ragged


def as_visits(labs: Ragged, answers: Ragged, device: torch.device) -> Batcher:
    """Rows of labs batch like histories of one visit."""
    one_each = Ragged(np.arange(len(labs)), np.arange(len(labs) + 1))
    return Batcher(one_each, labs, np.zeros(len(labs)), answers, device)


@lru_cache(maxsize=2)
def _batcher(pool: LabPool, device: str) -> Batcher:
    return as_visits(pool.labs, pool.codes, torch.device(device))


class LabPretraining(Fitting):
    """Settings: hidden_size, lr, batch_size. It has no validation set: the last epoch's weights are kept."""

    def __init__(self, setup: Setup[LabPool]) -> None:
        pool, size = setup.train, setup.settings["hidden_size"]
        torch.default_generator.manual_seed(setup.seed)
        self.encoder = Linear(max(len(pool.vocabulary.labs), 1), size)
        self.decoder = Linear(size, len(pool.vocabulary.codes))
        self.decoder.bias = nn.Parameter(log_odds(pool.codes, len(pool.vocabulary.codes)))
        network = nn.ModuleDict({"encoder": self.encoder, "decoder": self.decoder})
        super().__init__(setup, network, _batcher(pool, setup.device))

    def rate(self, epoch: int) -> float:
        return self.setup.settings["lr"]

    def training_logits(self, batch: Batch) -> Tensor:
        labs_BH = batch.patients.first(self.encoder.of_multi_hot(batch.codes_N, batch.visits))  # fillers may have more
        return self.decoder(labs_BH.relu())
