"""The contract between the engine and whatever it trains."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, SupportsFloat, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from ehr_models.metrics import Targets

Settings = Mapping[str, Any]
Scores = Mapping[str, SupportsFloat]
# Called with what is being done and the share of it that is finished.
Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Idle:
    """When some settings cannot change the model, so that a search need not try their values."""

    settings: tuple[str, ...]
    given: tuple[str, ...]  # the settings that decide it
    when: Callable[..., bool]  # of their values
    reason: str  # it follows "has no effect"


def silent(doing: str, share: float) -> None:
    """A `Progress` that shows nothing."""


class Split(Protocol):
    """Samples with their answers. What else a split holds is between it and its models."""

    @property
    def patients(self) -> np.ndarray:
        """Each sample's patient identifier. Intervals resample patients, not samples."""

    @property
    def targets(self) -> Targets: ...

    @property
    def groups(self) -> Mapping[str, np.ndarray]:
        """Each sample's "sex" and "age" band as text, where the data has them."""


SplitT = TypeVar("SplitT", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Design:
    """How patients are split, if not at random and once."""

    by_time: bool = False
    folds: int = 0
    fold: int = 0  # the one that is held out for test, from 1. With 0, nobody is.

    @property
    def flag(self) -> str:
        return "--folds" if self.folds else "--split-by time" if self.by_time else ""

    @property
    def has_test(self) -> bool:
        return bool(self.fold or not self.folds)


ONE_SPLIT = Design()


@dataclass(frozen=True, kw_only=True)
class Dataset(Generic[SplitT]):
    train: SplitT
    valid: SplitT
    test: SplitT
    source: str  # what it is, such as "MIMIC-IV"; never a path
    fingerprint: str  # of the content of all three splits, so it survives moving or recompressing the files
    counts: Mapping[str, int]  # as read, then what each rule left
    synthetic: bool = False
    notes: tuple[str, ...] = ()  # sentences that a reader of the results must see
    design: Design = ONE_SPLIT


@dataclass(frozen=True, kw_only=True)
class Setup(Generic[SplitT]):
    """All that a model is built from. Equal setups train to equal weights on a CPU."""

    settings: Settings
    train: SplitT
    seed: int = 0
    epochs: int = 1
    device: str = "cpu"
    fast_gpu: bool = False  # on a GPU: capture steps as CUDA graphs, with our own kernels and lower precision
    fast_cpu: bool = False  # on a CPU: take short cuts that change the rounding, such as products in bfloat16
    prunable: bool = False  # whether the model may give up by raising `Pruned`
    pretrained: Mapping[str, Tensor] | None = None  # the weights of the shared stage that these settings need

    @property
    def captures(self) -> bool:
        return self.fast_gpu and self.device.startswith("cuda")

    @property
    def fast(self) -> bool:
        return self.fast_cpu if self.device == "cpu" else self.fast_gpu


class Model(Protocol):
    def train_epoch(self, epoch: int) -> Scores:
        """Train epoch `epoch`, counted from 0, and return "loss" and whatever else is worth a curve.

        Randomness must follow from the seed and `epoch` alone, so that a resumed run repeats an unbroken one.
        Values may be device tensors: they are read only after every trial on the worker has queued its epoch.
        """

    def predict(self, split: Any) -> np.ndarray:
        """One row per sample, in the form that `split.targets` scores."""

    def score(self, split: Any) -> Scores:
        """The metrics of `split.targets`, and "loss" if the model has one."""

    def weights(self) -> Mapping[str, Tensor]:
        """What predictions depend on. The tensors may be live: whoever keeps them copies them."""

    def state(self) -> Mapping[str, Tensor]:
        """The weights and whatever else training needs to go on."""

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `weights` or `state` gave."""


Build = Callable[[Setup[Any]], Model]
