"""IPDM as a `Model`.

Shapes: S samples, D numeric inputs, N experts, K chosen experts, C classes.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from ehr_models.data.tabular.encoding import numeric
from ehr_models.data.tabular.records import Records
from ehr_models.errors import Diverged
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.network.gate import choose
from ehr_models.ipdm.network.mixture import Mixture, collate, round_up
from ehr_models.ipdm.predictor import Description, Predictor
from ehr_models.ipdm.rates import CHECK_EVERY, Overwriting, rates, refuse_too_low
from ehr_models.ipdm.step import Step, Stepper
from ehr_models.metrics import at_true_rate
from ehr_models.nn.adam import Adam
from ehr_models.protocol import Scores, Setup
from ehr_models.training import TorchModel, epoch_seed

MOST_RECENTRING = 8192  # training samples, which keeps its cost small beside an epoch of a large cohort


class IPDM(Predictor, TorchModel):
    network: Mixture

    def __init__(self, setup: Setup[Records]) -> None:
        super().__init__(Description.fit(setup.settings, setup.train), setup.device, setup.seed)
        self.seed, self.prunable, self.config = setup.seed, setup.prunable, self.description.config
        self.prompts = self.description.prompts(setup.train)
        self.inputs_SD = numeric(setup.train.values, self.description.columns)
        self.labels_S = setup.train.targets.labels.astype(np.int64)
        self.train, self.negatives_kept = setup.train, setup.train.targets.negatives_kept
        self.log_prior_C = np.log(setup.train.targets.shares)
        self.steps_per_epoch = math.ceil(len(self.labels_S) / self.config.batch_size)
        self.rates = rates(self.config, setup.epochs * self.steps_per_epoch)

        shifts = {id(shift) for shift in self.network.shifts_UE}
        self.optimizer = Adam(
            self.network,
            float(self.config.lr),
            self.config.weight_decay,
            decays=lambda weight: weight.ndim > 1 and id(weight) not in shifts,
        )
        step = Step(self.network, self.optimizer, self.config.soft_weight, self.device, setup.fast)
        capturable = setup.captures and load_language_model(self.config.plm, self.config.head).bert_layout
        self.stepper = Stepper(step, self.prompts, self.config.batch_size, capturable)
        self._start_at_prior()

    @torch.no_grad()
    def _start_at_prior(self) -> None:
        """Cancel the checkpoint's liking for one class word, which the first steps would be spent unlearning."""
        self.network.eval()
        scores = []
        for sample in np.linspace(0, len(self.labels_S) - 1, 8).astype(int)[:, None]:  # singly: memory may be short
            noise_SN = np.zeros((1, self.config.experts), np.float32)
            batch = collate(self.prompts, sample, self.inputs_SD[sample], noise_SN, np.zeros((1, 1), np.int64))
            scores.append(self.network.expert_scores(batch.to(self.device)))
        self.network.centre_C.copy_(torch.cat(scores).mean(0))
        self.network.prior_C.copy_(torch.from_numpy(self.log_prior_C))

    def train_epoch(self, epoch: int) -> Scores:
        config, loss_sum = self.config, self.stepper.step.loss_sum
        overwriting = None
        if epoch == 0 and self.prunable:
            refuse_too_low(config, len(self.rates))
            overwriting = Overwriting(self.network.experts)
        seed = epoch_seed(self.seed, epoch)
        random = np.random.default_rng(seed)
        batches = self._batches(random)
        load_N = np.zeros(config.experts)
        total = 0.0
        self.network.train()
        with self.stepper.replay.epoch(seed):
            for start in range(0, len(batches), CHECK_EVERY):
                loss_sum.zero_()
                window = batches[start : start + CHECK_EVERY]
                for step, samples in enumerate(window, epoch * self.steps_per_epoch + start):
                    load_N += self._train_batch(samples, self.rates[step], random)
                loss = float(loss_sum)
                if not math.isfinite(loss):
                    raise Diverged(f"The loss is {loss} at lr={config.lr:g}.")
                if overwriting:
                    overwriting.check(loss, -self.log_prior_C[self.labels_S[np.concatenate(window)]].sum())
                total += loss
        if self.negatives_kept is not None:
            self._recentre(self.negatives_kept)
        loads = {f"load_{expert}": load / len(self.labels_S) for expert, load in enumerate(load_N.tolist())}
        return {"loss": total / len(self.labels_S), **loads}

    def _recentre(self, kept: float) -> None:
        """Make the mean corrected risk the training patients' true rate. The last steps leave it to chance."""
        from scipy.optimize import brentq

        rows = np.random.default_rng(0).permutation(len(self.labels_S))[:MOST_RECENTRING]
        predictions_SC = self._as_trained(replace(self.train, values=self.train.values[rows])).clip(1e-9)
        labels_S = self.labels_S[rows]
        weights_S = np.where(labels_S, 1, 1 / kept)

        def excess(log_factor: float) -> float:
            return weights_S @ (at_true_rate(predictions_SC, kept * math.exp(log_factor))[:, 1] - labels_S)

        if excess(-20) < 0 < excess(20):
            self.network.get_buffer("odds_factor").fill_(math.exp(brentq(excess, -20, 20)))

    def _batches(self, random: np.random.Generator) -> list[np.ndarray]:
        """Random batches of similar length. The likeness is coarse, because length can go with the label."""
        order = random.permutation(len(self.labels_S))
        order = order[np.argsort(round_up(self.prompts.lengths_S[order], self.stepper.length_multiple), kind="stable")]
        starts = random.permutation(self.steps_per_epoch) * self.config.batch_size
        return [order[start : start + self.config.batch_size] for start in starts]

    def _train_batch(self, samples: np.ndarray, rate: float, random: np.random.Generator) -> np.ndarray:
        """Route, take a step, and return how many samples each expert had."""
        config, inputs_SD = self.config, self.inputs_SD[samples]
        noise_SN = random.standard_normal((len(samples), config.experts), np.float32)
        scores_SN = self.network.gate.on_host(inputs_SD, noise_SN)
        if not np.isfinite(scores_SN).all():
            raise Diverged(f"The gate's scores are no longer finite at lr={config.lr:g}.")
        chosen_SK = choose(scores_SN, config.top_k, config.hard_cap)
        self.optimizer.lr.fill_(rate)
        self.stepper(samples, self.labels_S[samples], inputs_SD, noise_SN, chosen_SK)
        return np.bincount(chosen_SK.ravel(), minlength=config.experts)

    def predict(self, split: Records) -> np.ndarray:
        return at_true_rate(super().predict(split), self.negatives_kept)

    def score(self, split: Records) -> Scores:
        probabilities_SC = self.predict(split)
        if not np.isfinite(probabilities_SC).all():
            raise Diverged(f"The predictions are no longer finite at lr={self.config.lr:g}.")
        return split.targets.scores(probabilities_SC) | {"loss": split.targets.loss(probabilities_SC)}
