"""A unit of training, and what a worker says about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ehr_models.metrics import sign
from ehr_models.protocol import Build, Settings
from studies.engine.options import RunOptions

State = Literal["running", "complete", "pruned", "diverged", "failed", "cancelled"]
KINDS = ("trial", "finalist", "confirmation", "rival", "final")  # a "rival" run tunes or ranks a baseline
SortKey = tuple[float, float]
# An epoch's "time" (seconds since 1970), its "seconds", and its "train_..." and "valid_..." scores.
Epoch = dict[str, float]


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """One model to train. A job whose key the record holds as finished is not run again."""

    key: str
    kind: str  # one of KINDS, or that of a shared stage
    name: str  # as MLflow shows it
    label: str = ""  # a trial's short name
    fold: int = 0  # of a cross-validation, from 1
    build: Build
    settings: Settings
    seed: int
    epochs: int
    train: Any
    valid: Any = None  # without it the last epoch is kept
    test: Any = None  # only final jobs are handed it
    objective: str = "loss"
    prunable: bool = False
    ends_on_plateau: bool = False
    optional: bool = False  # whether the study goes on if it fails
    needs: "Job | None" = None  # a shared stage, whose weights this job is built with
    # How good the job must be for its weights to be sent back; None for never.
    keep_weights_above: SortKey | None = None
    predicts: bool = False  # whether its predictions for validation are kept, as they are with `test` or `probe`
    # Further arrays to keep with the predictions, from the trained model and the test split, or else validation.
    probe: Callable[[Any, Any], Mapping[str, np.ndarray]] | None = None

    @property
    def is_stage(self) -> bool:
        return self.kind not in KINDS


ALWAYS: SortKey = (-np.inf, -np.inf)


def sort_key(valid: Mapping[str, float], objective: str) -> SortKey:
    """Higher is better: the objective, then lower loss."""
    loss = valid.get("loss", 0.0)
    score = sign(objective) * (loss if objective == "loss" else valid[objective])
    return -np.inf if np.isnan(score) else score, -loss


@dataclass(frozen=True)
class Assignment:
    job: Job
    pretrained: Any = None  # safetensors
    checkpoint: bytes | None = None
    checkpoint_seconds: float = np.inf
    fast_gpu: bool = False
    fast_cpu: bool = False

    @classmethod
    def of(cls, job: Job, options: RunOptions, pretrained: Any, checkpoint: bytes | None = None) -> "Assignment":
        return cls(job, pretrained, checkpoint, options.checkpoint_seconds, options.fast_gpu, options.fast_cpu)


@dataclass(kw_only=True, repr=False)
class Update:
    """A job's news since its last update.

    It has no `repr`, because Tune formats every result for logs that are off, and would spell out the weights.
    """

    key: str
    state: State | Literal["out of memory", "refused", "handed back"] = "running"
    epochs: dict[int, Epoch] = field(default_factory=dict)
    best_epoch: int | None = None
    valid: dict[str, float] = field(default_factory=dict)  # at the best epoch so far
    checkpoint: bytes | None = None
    weights: bytes | None = None
    predictions: dict[str, np.ndarray] = field(default_factory=dict)  # by split
    error: str = ""
    notices: list[str] = field(default_factory=list)  # for the user
    gpu_share: float | None = None  # of the device's memory, as measured in the first epoch
