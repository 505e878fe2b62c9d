"""MPLite without its training: a network makes predictions.

Shapes: B patients, O outputs, K ranks.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.metrics import CodeTargets
from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.batches import Batch, Batcher
from ehr_models.mplite.fitting import cross_entropies
from ehr_models.mplite.history_head import HEADS
from ehr_models.mplite.network import Network
from ehr_models.mplite.pretraining import as_visits
from ehr_models.protocol import Scores, Settings
from ehr_models.ragged import Ragged, offsets_of

SCORING_BATCH = 1024


class Resident:
    """A split on a device, shared by every trial in the process."""

    def __init__(self, split: Histories, device: torch.device) -> None:
        n_codes = len(split.vocabulary.codes)
        if isinstance(split.targets, CodeTargets):
            self.n_outputs, self.answers = n_codes, split.targets.codes.keep(split.targets.codes.values < n_codes)
        else:
            labels = split.targets.labels
            self.n_outputs, self.answers = 1, Ragged(np.zeros(labels.sum(), np.int64), offsets_of(labels))
        known = split.codes.keep(split.codes.values < n_codes)
        self.batcher = Batcher(split.visits, known, split.days, self.answers, device)
        self.batches = self.batcher.in_order(SCORING_BATCH)
        self.lab_batches = as_visits(split.labs, self.answers, device).in_order(SCORING_BATCH)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # trials on other streams will read this


@lru_cache(maxsize=8)
def resident(split: Histories, device: str) -> Resident:
    return Resident(split, torch.device(device))


class Predictor:
    network: Network
    device: torch.device

    @staticmethod
    def rebuild(
        settings: Settings,
        vocabulary: Vocabulary,
        n_outputs: int,
        weights: Mapping[str, Tensor],
        own: type | None = None,
    ) -> "Predictor":
        """From a model's settings, its vocabulary and its `weights()`, on a CPU. `own` is a user's backbone."""
        predictor = Predictor()
        with torch.random.fork_rng(devices=[]):
            backbone = (own or BACKBONES[settings["backbone"]])(vocabulary, settings)
            predictor.network = HEADS[settings["head"]](backbone, vocabulary, n_outputs, settings)
        predictor.network.load_state_dict(weights)
        predictor.device = torch.device("cpu")
        return predictor

    def predict(self, split: Histories) -> np.ndarray:
        return self._assess(split)[0]

    def score(self, split: Histories) -> Scores:
        predictions, loss = self._assess(split)
        return {"loss": loss} | split.targets.scores(predictions)

    @torch.no_grad()
    def ranked_codes(self, split: Histories, count: int) -> tuple[list[list[int]], list[list[float]]]:
        """Each patient's first `count` codes, in the order of `predict`, and their probabilities."""
        codes, chances = [], []
        for batch, logits_BO in self._logits(split):
            ranking_BO = self.network.ranking_scores(logits_BO, batch, split)
            top = ranking_BO.topk(min(count, ranking_BO.shape[1]))
            for codes_K, chances_K in zip(top.indices.numpy(), self.network.chances(*top).numpy(), strict=True):
                codes.append(codes_K[~np.isnan(chances_K)].tolist())
                chances.append(chances_K[~np.isnan(chances_K)].tolist())
        return codes, chances

    @torch.no_grad()
    def _logits(self, split: Histories) -> Iterator[tuple[Batch, Tensor]]:
        self.network.eval()
        held = resident(split, str(self.device))
        for batch, labs in zip(held.batches, held.lab_batches, strict=True):
            yield batch, self.network(batch, self.network.lab_features(labs))

    def _assess(self, split: Histories) -> tuple[np.ndarray, float]:
        predictions, losses = [], []
        for batch, logits_BO in self._logits(split):
            losses.append(cross_entropies(logits_BO, batch))
            if isinstance(split.targets, CodeTargets):
                ranking_BO = self.network.ranking_scores(logits_BO, batch, split)
                predictions.append(ranking_BO.topk(min(split.targets.depth, logits_BO.shape[1])).indices)
            else:
                predictions.append(torch.cat([-logits_BO, logits_BO], 1).double().sigmoid())
        return torch.cat(predictions).cpu().numpy(), float(torch.cat(losses).mean())
