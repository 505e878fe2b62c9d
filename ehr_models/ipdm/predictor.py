"""IPDM without its training: a description and weights make predictions."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ehr_models.data.tabular.encoding import Column, columns_from_json, fit_columns, numeric
from ehr_models.data.tabular.records import Feature, Records
from ehr_models.errors import InputError
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.network.gate import choose
from ehr_models.ipdm.network.mixture import Batch, Mixture, collate
from ehr_models.ipdm.prompts import Frame, Prompts, tokenise
from ehr_models.ipdm.settings import Config, check_settings
from ehr_models.metrics import at_true_rate
from ehr_models.protocol import Settings

# A CPU is fastest while a batch fits its cache, and a GPU when a batch fills it.
TOKENS_AT_ONCE = {"cpu": 4096, "cuda": 65536}


@dataclass(frozen=True)
class Description:
    """All that predictions depend on, besides the weights and the language model that `config` names."""

    config: Config
    classes: tuple[str, ...]
    columns: tuple[Column, ...]
    vocabulary: tuple[int, ...] = ()  # the tokens of the training prompts
    recentred: bool = False  # whether the network has an `odds_factor`: see `IPDM._recentre`

    @classmethod
    def fit(cls, settings: Settings, train: Records) -> "Description":
        config = check_settings(settings)
        config = replace(config, head=load_language_model(config.plm, config.head).head)
        description = cls(
            config, train.targets.classes, fit_columns(train), recentred=train.targets.negatives_kept is not None
        )
        return replace(description, vocabulary=tuple(description.prompts(train).vocabulary()))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Description":
        columns = columns_from_json(saved["columns"])
        classes, vocabulary = tuple(saved["classes"]), tuple(saved["vocabulary"])
        return cls(check_settings(saved["config"]), classes, columns, vocabulary, saved.get("recentred", False))

    @property
    def features(self) -> tuple[Feature, ...]:
        return tuple(column.feature for column in self.columns)

    def prompts(self, records: Records) -> Prompts:
        if records.features != self.features:
            raise InputError("These records' features differ from the model's. Read them with the model's features.")
        checkpoint = load_language_model(self.config.plm, self.config.head)
        clauses = tokenise(records, self.columns, self.config.wording, checkpoint.tokenizer)
        return Prompts(clauses, Frame.of(checkpoint, self.config.template, self.classes))


class Predictor:
    def __init__(self, description: Description, device: str = "cpu", seed: int = 0) -> None:
        self.description, self.device = description, torch.device(device)
        config, columns = description.config, description.columns
        checkpoint = load_language_model(config.plm, config.head)
        frame = Frame.of(checkpoint, config.template, description.classes)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.network = Mixture(checkpoint, frame, config, description.vocabulary, columns).to(self.device)
        if description.recentred:
            self.network.register_buffer("odds_factor", torch.ones((), device=self.device))

    @staticmethod
    def rebuild(description: Mapping[str, Any], weights: Mapping[str, Tensor], device: str = "cpu") -> "Predictor":
        """From a model's `description.to_json()` and `weights()`."""
        predictor = Predictor(Description.from_json(description), device)
        predictor.network.load_state_dict(weights)
        return predictor

    def predict(self, split: Records) -> np.ndarray:
        """Class probabilities. There is no noise, no cap and no bf16, so a sample's companions do not matter."""
        factor = float(self.network.get_buffer("odds_factor")) if self.description.recentred else None
        return at_true_rate(self._as_trained(split), factor)

    def _as_trained(self, split: Records) -> np.ndarray:
        return self.for_each(
            split, self.description.prompts(split), lambda batch: self.network(batch).double().softmax(1)
        )

    @torch.no_grad()
    def for_each(self, split: Records, prompts: Prompts, compute: Callable[[Batch], Tensor]) -> np.ndarray:
        """What `compute` gives for each sample, from routed batches of similar length."""
        self.network.eval()
        config = self.description.config
        inputs_SD = numeric(split.values, self.description.columns)
        noise_SN = np.zeros((len(inputs_SD), config.experts), np.float32)
        chosen_SK = choose(self.network.gate.on_host(inputs_SD, noise_SN), config.top_k)
        order = waiting = np.argsort(-prompts.lengths_S, kind="stable")
        tokens, results = TOKENS_AT_ONCE[self.device.type] // config.top_k, []
        while len(waiting):
            some = waiting[: max(1, tokens // prompts.lengths_S[waiting[0]])]
            batch = collate(prompts, some, inputs_SD[some], noise_SN[some], chosen_SK[some])
            try:
                results.append(compute(batch.to(self.device)).cpu().numpy())
                waiting = waiting[len(some) :]
            except torch.OutOfMemoryError:
                if len(some) == 1:
                    raise
                tokens = len(some) // 2 * batch.tokens_RL.shape[1]
        return np.concatenate(results)[order.argsort()] if results else np.empty((0, len(self.description.classes)))
