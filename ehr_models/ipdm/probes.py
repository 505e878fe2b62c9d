"""Looking inside an IPDM: which inputs it goes by, what one expert's head reads, and what it makes of new features.

Shapes: R resamples, S samples, H hidden width.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.language_model import load_language_model
from ehr_models.ipdm.network.mixture import Batch
from ehr_models.ipdm.predictor import Predictor
from ehr_models.ipdm.prompts import Prompts, encode
from ehr_models.metrics import Targets

FLOOR = 1e-5  # the paper's, which keeps logarithms finite


def prompt_and_numbers(model: Predictor, split: Records) -> dict[str, np.ndarray]:
    """Predictions from a sample's prompt with another's numbers, and the reverse.

    The numbers reach the gate and the record vector, and the language model reads the prompt.
    """
    other_S, chance_S = (np.random.RandomState(seed).permutation(len(split.values)) for seed in (0, 1))
    swapped, prompts = replace(split, values=split.values[other_S]), model.description.prompts(split)
    mixed_SC = model.for_each(swapped, prompts, lambda batch: model.network(batch).double().softmax(1))
    return {"prompt": mixed_SC, "numbers": mixed_SC[other_S.argsort()], "neither": mixed_SC[chance_S]}


def _hidden(model: Predictor, batch: Batch) -> Tensor:
    ((expert, *prompts),) = model.network.routed(batch)
    return expert.hidden(*prompts)


def embeddings(model: Predictor, split: Records) -> dict[str, np.ndarray]:
    """The mean of the vectors that the head reads, S by H."""
    prompts = model.description.prompts(split)
    return {"embeddings": model.for_each(split, prompts, lambda batch: _hidden(model, batch).mean(1))}


def guesses(descriptions: Sequence[str], model: Predictor, split: Records) -> dict[str, np.ndarray]:
    """For each description, h_CLS . h_mask when ", DESCRIPTION is [MASK]" follows the record."""
    config, known = model.description.config, model.description.prompts(split)
    tokenizer = load_language_model(config.plm, config.head).tokenizer

    def guess(batch: Batch) -> Tensor:
        start_and_mask = torch.nn.functional.pad(batch.read_RQ, (1, 0))
        return _hidden(model, batch._replace(read_RQ=start_and_mask)).double().prod(1).sum(1)

    columns = []
    for clause in encode(tokenizer, [f", {description} is" for description in descriptions]):
        ending = [*clause, tokenizer.mask_token_id, *known.frame.ending]
        frame = replace(known.frame, ending=ending, from_end=[len(ending) - len(clause)])
        columns.append(model.for_each(split, Prompts(known.clauses, frame), guess))
    return {"guesses": np.stack(columns, 1)}


@dataclass(frozen=True, eq=False)
class GuessTargets(Targets):
    """A feature's true values. A prediction is a row of two guesses: the sample's own, and another sample's.

    With n(x) = (x - min x + 1e-5) / (max x - min x), the paper's distance is sum n(guess) log(n(guess) / n(truth)).
    Those do not sum to 1, so it can be negative; `kl` is the same after making them do so. Lower is closer for both.
    """

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @property
    def metrics(self) -> tuple[str, ...]:
        return "spearman", "distance", "kl", "shuffled_spearman", "shuffled_distance", "shuffled_kl"

    def limits(self, metric: str) -> tuple[float, float]:
        return {"spearman": (-1, 1), "distance": (-np.inf, np.inf), "kl": (0, np.inf)}[metric.removeprefix("shuffled_")]

    def resampled_scores(self, predictions: np.ndarray, weights_RN: np.ndarray) -> dict[str, np.ndarray]:
        own, shuffled = (self._measures(guess_S, weights_RN) for guess_S in predictions.T)
        return own | {f"shuffled_{name}": scores_R for name, scores_R in shuffled.items()}

    def _measures(self, guess_S: np.ndarray, weights_RS: np.ndarray) -> dict[str, np.ndarray]:
        from scipy.stats import rankdata

        if not (np.ptp(guess_S) and np.ptp(self.values)):
            return dict.fromkeys(("spearman", "distance", "kl"), np.full(len(weights_RS), np.nan))
        guessed_S, true_S = ((one - one.min() + FLOOR) / np.ptp(one) for one in (guess_S, self.values))
        distance_R = weights_RS @ (guessed_S * np.log(guessed_S / true_S))
        guessed_R, true_R, shares_RS = (
            weights_RS @ guessed_S,
            weights_RS @ true_S,
            weights_RS / weights_RS.sum(1)[:, None],
        )
        x_RS, y_RS = (ranks - (shares_RS @ ranks)[:, None] for ranks in (rankdata(guess_S), rankdata(self.values)))
        xy_R, xx_R, yy_R = ((shares_RS * product).sum(1) for product in (x_RS * y_RS, x_RS**2, y_RS**2))
        return {
            "spearman": xy_R / np.sqrt(np.where(xx_R * yy_R > 1e-12, xx_R * yy_R, np.nan)),
            "distance": distance_R,
            "kl": distance_R / guessed_R + np.log(true_R / guessed_R),
        }
