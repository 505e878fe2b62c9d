"""A head that starts from the patient's own past, and adds what the backbone and the labs have shown they know:

    logits = onset + lift + sum over k of trust_k * correction_k

The corrections are linear in the lift, in the backbone's vector and in the lab vector, and start at 0. Some training
patients, the judges, give them no gradient. After each epoch the judges set each trust, from 0 to 1, so a correction
that has only memorised its patients fades out.

Shapes: B patients, J judges, O outputs, L lab features, K corrections, M mentions.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.mplite.backbones import Backbone
from ehr_models.mplite.batches import Batch, Batcher
from ehr_models.mplite.fitting import cross_entropies
from ehr_models.mplite.network import Network
from ehr_models.mplite.past import Past, counted_past, unknown_mentions
from ehr_models.protocol import Settings
from ehr_models.ragged import Ragged

PATIENTS_PER_JUDGE, MOST_JUDGES = 8, 1024
CORRECTIONS = ("lift", "backbone", "labs")
TRUST_ROUNDS, TRUST_PENALTY = 3, 1
# Adam moves a rare code's weights as fast as a common one's. An output with this many cases learns at half speed.
HALF_SPEED_CASES = 100
INPUT_LENGTH = 8  # of the backbone's and the lab vector, whatever their widths


def ranking_score(logits: Tensor, again: Tensor) -> Tensor:
    """What a code is ranked by, given its log-odds for the patient and its log-odds of recurring.

    Recall wants the probability p. A code's F1 rises only where p is above half of that F1, which is about its
    recurrence rate. p - rate / 4 weighs the two aims equally. Unlikely codes keep their order by p, or the far end of
    the ranking would fill with codes whose only virtue is a low rate.
    """
    chances = logits.sigmoid()
    return torch.maximum(chances - again.sigmoid() / 4, chances / 4)


class HistoryNetwork(Network):
    speeds_O: Tensor
    trust_K: Tensor
    lab_mean_L: Tensor
    lab_scale: Tensor

    def __init__(self, backbone: Backbone, vocabulary: Vocabulary, n_outputs: int, settings: Settings) -> None:
        super().__init__(backbone, vocabulary, n_outputs, settings)
        self.past = Past(len(vocabulary.codes), n_outputs)
        self.from_lift = nn.Parameter(torch.zeros(n_outputs))
        self.from_history.bias = None
        nn.init.zeros_(self.from_history.weight)
        if self.lab_width:
            nn.init.zeros_(self.from_labs.weight)
        self.register_buffer("speeds_O", torch.zeros(n_outputs))
        self.register_buffer("trust_K", torch.zeros(3 if self.lab_width else 2))
        self.register_buffer("lab_mean_L", torch.zeros(self.lab_width))
        self.register_buffer("lab_scale", torch.ones(()))

    @torch.no_grad()
    def start(self, train: Histories, batcher: Batcher, answers: Ragged, labs_BL: Tensor) -> None:
        self.past.load_state_dict(counted_past(train, answers).state_dict())
        cases_O = torch.from_numpy(np.bincount(answers.values, minlength=len(self.speeds_O)))
        self.speeds_O.copy_(cases_O / (cases_O + HALF_SPEED_CASES))
        self.lab_mean_L.copy_(labs_BL.mean(0))
        length = (labs_BL - self.lab_mean_L).square().sum(1).mean().sqrt()
        self.lab_scale.copy_((INPUT_LENGTH / length).where(length > 1e-4, 0))

        self.patients_per_judge = max(PATIENTS_PER_JUDGE, math.ceil(len(batcher) / MOST_JUDGES))
        (self.judges,) = batcher.in_order(MOST_JUDGES, every=self.patients_per_judge)

    def forward(self, batch: Batch, labs_BL: Tensor) -> Tensor:
        start_BO, corrections = self._parts(batch, labs_BL)
        if not self.training:
            for trust, correction_BO in zip(self.trust_K, corrections, strict=True):
                start_BO.addcmul_(correction_BO, trust * self.speeds_O)
            return start_BO
        teaches_B1 = batch.samples_B[:, None] % self.patients_per_judge > 0
        return start_BO.addcmul(sum(corrections[1:], corrections[0]), teaches_B1 * self.speeds_O)

    @torch.no_grad()
    def settle(self, labs_BL: Tensor) -> None:
        """Find the trusts that give the judges their lowest loss, by Newton's method on one at a time."""
        super().settle(labs_BL)
        self.eval()
        judges = self.judges
        start_JO, corrections = self._parts(judges, labs_BL[judges.samples_B])
        logits_JO = start_JO.clone()
        for trust, correction_JO in zip(self.trust_K, corrections, strict=True):
            logits_JO.addcmul_(correction_JO.mul_(self.speeds_O), trust)
        for _ in range(TRUST_ROUNDS):
            for trust, correction_JO in zip(self.trust_K, corrections, strict=True):
                chances_JO = logits_JO.sigmoid()
                expected_JO = chances_JO * correction_JO
                slope = expected_JO.sum() - correction_JO[judges.answer_owners_A, judges.answers_A].sum()
                curvature = chances_JO.neg_().add_(1).mul_(expected_JO).mul_(correction_JO).sum()
                better = (trust - (slope + TRUST_PENALTY * trust) / (curvature + TRUST_PENALTY)).clamp(0, 1)
                logits_JO.addcmul_(correction_JO, better - trust)
                trust.copy_(better)
        self.trust_K *= cross_entropies(logits_JO, judges).sum() < cross_entropies(start_JO, judges).sum()

    def curves(self) -> dict[str, Tensor]:
        return {f"trust_{name}": trust for name, trust in zip(CORRECTIONS, self.trust_K.clone(), strict=False)}

    def ranking_scores(self, logits_BO: Tensor, batch: Batch, split: Histories) -> Tensor:
        """The patient's own codes that the vocabulary lacks are ranked too, under their numbers in `split`."""
        past, device = self.past, logits_BO.device
        ranking_BO = ranking_score(logits_BO, past.again_O)
        unknown = unknown_mentions(split)
        rows_M = unknown.patients - int(batch.samples_B[0])
        here_M = (rows_M >= 0) & (rows_M < len(logits_BO))
        if not here_M.any():
            return ranking_BO
        rows_M, codes_M, traits_MT = (part[here_M].to(device) for part in (rows_M, unknown.outputs, unknown.traits))
        ranking_BO = F.pad(ranking_BO, (0, int(codes_M.max()) + 1 - logits_BO.shape[1]), value=-math.inf)
        ranking_BO[rows_M, codes_M] = ranking_score(past.again_unknown + traits_MT @ past.slopes_T, past.again_unknown)
        return ranking_BO

    def chances(self, ranking_BK: Tensor, outputs_BK: Tensor) -> Tensor:
        """The inverse of `ranking_score`. NaN for another patient's unknown code."""
        rates = torch.cat([self.past.again_O, self.past.again_unknown[None]]).sigmoid()
        chances_BK = torch.minimum(ranking_BK + rates[outputs_BK.clamp(max=len(rates) - 1)] / 4, 4 * ranking_BK)
        return chances_BK.double().clamp(0, 1).masked_fill(ranking_BK.isinf(), math.nan)

    def _parts(self, batch: Batch, labs_BL: Tensor) -> tuple[Tensor, list[Tensor]]:
        lift_BO, history_BH = self.past(batch), self.backbone(batch)
        history_BH = F.layer_norm(history_BH, history_BH.shape[1:]) * (INPUT_LENGTH / self.backbone.width**0.5)
        corrections = [lift_BO * self.from_lift, self.from_history(self.dropout(history_BH))]
        if self.lab_width:
            corrections.append(self.from_labs(self.dropout((labs_BL - self.lab_mean_L) * self.lab_scale)))
        return self.past.onset_O + lift_BO, corrections


HEADS: dict[str, type[Network]] = {"plain": Network, "history": HistoryNetwork}
