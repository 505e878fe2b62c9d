"""The paper's MLP on the gate's inputs, and its CNN and LSTM on the words of the input prompt.

Settings: lr, batch_size, dropout and, for words, wording. Shapes: S samples, B of a batch, L words, E their width.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ehr_models.classifier import Classifier
from ehr_models.data.arrays import ArraySplit
from ehr_models.data.tabular.encoding import Column, fit_columns, numeric
from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.prompts import say
from ehr_models.nn.dropout import Dropout
from ehr_models.protocol import Scores, Settings, Setup

WORD_SIZE, UNITS = 50, 128


@lru_cache(maxsize=8)
def _arrays(split: Records, train: Records, wording: str | None) -> ArraySplit:
    columns = fit_columns(train)
    if wording is None:
        inputs = numeric(split.values, columns)
    else:
        known = np.unique(_words(train, columns, wording)[0])
        words, places_SL = _words(split, columns, wording)
        inputs = np.where(np.isin(words, known), 1 + np.searchsorted(known, words), 0)[places_SL]
    return ArraySplit(patients=split.patients, inputs=inputs, targets=split.targets, groups=split.groups)


def _words(split: Records, columns: tuple[Column, ...], wording: str) -> tuple[np.ndarray, np.ndarray]:
    """Words, and each prompt as places among them. A value is one word, so all prompts have one length."""
    words: list[str] = []
    places = []
    for column, values_S in zip(columns, split.values.T, strict=True):
        for word in (",", *column.feature.description.split(), "is"):
            places.append(np.full(len(values_S), len(words)))
            words.append(word)
        distinct, which_S = np.unique(values_S, return_inverse=True)
        places.append(len(words) + which_S)
        words += [say(column, value, wording) for value in distinct.tolist()]
    return np.array(words), np.stack(places, 1)


class OnRecords(Classifier):
    def __init__(self, setup: Setup[Any]) -> None:
        self.records, self.wording = setup.train, setup.settings.get("wording")
        super().__init__(replace(setup, train=_arrays(setup.train, self.records, self.wording)))

    def predict(self, split: Any) -> np.ndarray:
        return super().predict(_arrays(split, self.records, self.wording))

    def score(self, split: Any) -> Scores:
        return super().score(_arrays(split, self.records, self.wording))


class MLP(OnRecords):
    def make_network(self, settings: Settings, train: ArraySplit) -> nn.Module:
        return nn.Sequential(
            *(nn.Linear(train.inputs.shape[1], 512), nn.ReLU(), Dropout(settings["dropout"])),
            *(nn.Linear(512, UNITS), nn.ReLU(), Dropout(settings["dropout"])),
            nn.Linear(UNITS, len(train.targets.classes)),  # type: ignore[union-attr]
        )


class OnWords(OnRecords):
    @abstractmethod
    def reader(self, dropout: float) -> tuple[nn.Module, int]:
        """A network from B by L by E to one vector a prompt, and that vector's width."""

    def make_network(self, settings: Settings, train: ArraySplit) -> nn.Module:
        # The table's first row is for words that training lacks, and stays zero.
        words = nn.Embedding(int(train.inputs.max()) + 1, WORD_SIZE, padding_idx=0)
        reader, width = self.reader(settings["dropout"])
        return nn.Sequential(words, reader, Dropout(settings["dropout"]), nn.Linear(width, len(train.targets.classes)))  # type: ignore[union-attr]


class _Convolutions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.ModuleList(nn.Conv1d(WORD_SIZE, UNITS, width, padding=2) for width in (3, 4, 5))

    def forward(self, words_BLE: Tensor) -> Tensor:
        return torch.cat([convolve(words_BLE.mT).amax(2).relu() for convolve in self.filters], 1)


class _Recurrent(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(WORD_SIZE, UNITS, 2, batch_first=True, dropout=dropout, bidirectional=True)
        self.hidden = nn.Linear(2 * UNITS, UNITS)

    def forward(self, words_BLE: Tensor) -> Tensor:
        _, (last, _) = self.lstm(words_BLE)
        return self.hidden(torch.cat([last[-2], last[-1]], 1)).relu()


class CNN(OnWords):
    def reader(self, dropout: float) -> tuple[nn.Module, int]:
        return _Convolutions(), 3 * UNITS


class LSTM(OnWords):
    def reader(self, dropout: float) -> tuple[nn.Module, int]:
        return _Recurrent(dropout), UNITS
