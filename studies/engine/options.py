"""The flags that every study takes. Nothing heavy is imported here, so that --help is quick."""

import math
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Suppress

from ehr_models.errors import InputError
from ehr_models.protocol import Design

MOST_RUNS, MOST_SEEDS = 100_000, 100  # well above real use; the first also limits epochs
MOST_FOLDS = 20
RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set for the driver of a Ray job
PASSWORD_IN_ADDRESS = re.compile(r"://[^/@]*:.*@|[?&]\w*password=", re.IGNORECASE)


def limited(default: Any, lowest: float, highest: float = math.inf) -> Any:
    """A numeric flag, which `RunOptions.check` holds to these limits."""
    return field(default=default, metadata={"limits": (lowest, highest)})


def refuse_password(flag: str, value: str | None, remedy: str) -> None:
    if value and PASSWORD_IN_ADDRESS.search(value):
        raise InputError(
            f"{flag} holds a password, which others can read in the list of processes. Leave it out, and {remedy}."
        )


def lasting(out: Path) -> Path:
    """A Ray job starts in a folder that is deleted after it, so there a relative --out lies in the home folder."""
    return Path.home() / out.expanduser() if RAY_JOB in os.environ else out.expanduser()


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    out: Path = Path("runs")
    """The folder for studies, the cache and mlflow.db. It holds patient data."""
    split_seed: int = limited(0, 0)
    """Seeds who is in which split."""
    split_file: Path | None = None
    """A CSV file with columns patient and split (train, valid or test), in place of a drawn split."""
    protocol: Literal["sound", "paper"] = "sound"
    """paper: the paper's own cut-offs and splits, for comparison with its tables."""
    cpus: int | None = limited(None, 1)
    """CPU cores to use. Default: all that this process may use."""

    @property
    def cache(self) -> Path:
        return self.out.resolve() / "cache"

    def make_cache(self) -> Path:
        for private in (self.cache.parent, self.cache):
            private.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.cache


@dataclass(frozen=True, kw_only=True)
class RunOptions(DataOptions):
    name: str | None = None
    """The study's folder under --out. The same command again resumes it."""
    epochs: int | None = limited(None, 1, MOST_RUNS)
    """Epochs a trial."""
    seed: int = limited(0, 0)
    """Seeds the search and the training."""
    gpus: int | None = limited(None, 0)
    """GPUs to use. Default: all that are visible. On a cluster, the most to ask for."""
    trials_per_gpu: int | None = limited(None, 1, 256)
    """Trials that share a GPU. Default: as many as their measured memory allows, up to 32."""
    trial_timeout: float | None = limited(None, 1)
    """A run fails after so many seconds without an epoch. Default: 20 times its slowest, and at least 30 minutes."""
    fast_gpu: bool = True
    """Use CUDA graphs, a stream for each trial, our own GRU kernels and lower precision."""
    fast_cpu: bool = True
    """On a CPU, train with bfloat16 products if the processor has them, and update only the embeddings in use."""
    address: str | None = None
    """A Ray cluster to run on. Default: RAY_ADDRESS, else this machine."""
    tracking_uri: str | None = None
    """An MLflow server. Default: MLFLOW_TRACKING_URI, else mlflow.db under --out."""
    storage: str | None = None
    """postgresql://USER@HOST/NAME, to keep Optuna's record there. Default: a file in the study's folder."""
    checkpoints: str | None = None
    """A folder or s3://BUCKET/PREFIX for the state of unfinished trials. Default: the study's folder."""
    checkpoint_seconds: float = limited(30, 0)
    """Seconds between a trial's checkpoints; more where they would take over 5% of the time."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "out", lasting(self.out))

    @property
    def default_name(self) -> str:
        return "study"

    @property
    def mlflow_uri(self) -> str | None:
        return self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or None

    @property
    def folder(self) -> Path:
        return self.out.resolve() / (self.name or self.default_name)

    def check(self) -> None:
        for option in fields(self):
            if option.metadata and (value := getattr(self, option.name)) is not None:
                flag, (lowest, highest) = "--" + option.name.replace("_", "-"), option.metadata["limits"]
                if not lowest <= value <= highest:
                    limit = f"at most {highest:,}" if value > highest else f"at least {lowest}"
                    raise InputError(f"{flag} is {value:,}; give {limit}.")
        name = self.name
        if name is not None and (name != Path(name).name or name.startswith((".", "mlflow.db")) or not name.strip()):
            raise InputError(f"--name {name!r} cannot be a folder's name; choose a plain one, without a slash.")
        if name in ("cache", "artifacts"):
            raise InputError(f"--name {name!r} is a folder that all studies share; choose another name.")
        refuse_password("--tracking-uri", self.tracking_uri, "set MLFLOW_TRACKING_PASSWORD")
        refuse_password("--storage", self.storage, "put it in PGPASSWORD or ~/.pgpass")
        refuse_password("--checkpoints", self.checkpoints, "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if self.storage and not re.match(r"postgres(ql)?(\+\w+)?://", self.storage):
            raise InputError("--storage must look like postgresql://USER@HOST:PORT/NAME.")
        if self.checkpoints and "://" in self.checkpoints and not re.match(r"s3://\w", self.checkpoints):
            raise InputError("--checkpoints must be a folder, or look like s3://BUCKET/PREFIX.")


@dataclass(frozen=True, kw_only=True)
class SplitFlags:
    split_by: Literal["random", "time"] = "random"
    """time: train on the earliest patients, validate on the next, and test on the latest."""


@dataclass(frozen=True, kw_only=True)
class SearchOptions(SplitFlags, RunOptions):
    folds: int | None = limited(None, 2, MOST_FOLDS)
    """Nested cross-validation by patient: a search in each of so many folds, and one on everyone for the model."""
    fold: Suppress[int] = 0  # which the engine asks a study for; 0 is the search on everyone
    data: Path | None = None
    """The data as downloaded. Without it: a small synthetic demo."""
    trials: int | None = limited(None, 1, MOST_RUNS)
    """Trials in all; a larger number continues a study. Default for a grid: every point."""
    timeout: float | None = limited(None, 0)
    """Seconds after which this command starts no more trials."""
    space: Path | None = None
    """A TOML file of what to search. What it does not name keeps its default."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """How settings are proposed."""
    prune: bool = True
    """Stop trials that fall behind or level off."""
    pruner: Suppress[Any] = None  # from Python, this and `sampler` may be Optuna's objects
    objective: str | None = None
    """The validation metric to choose by, or loss. Default: the task's first, such as auroc."""
    finalists: int = limited(3, 1, MOST_SEEDS)
    """How many leading trials are rerun over more seeds before the winner is chosen."""
    confirm: bool = True
    """Train the winner again beside a variant for each searched setting, to find which of them matter."""
    final_seeds: int | None = limited(None, 0, MOST_SEEDS)
    """Seeds for the winner's and the baselines' test scores (default 5). 0 leaves the test split alone."""
    dry_run: bool = False
    """Show the space, the budget and the placement, make the real run's checks, and train nothing."""

    def check(self) -> None:
        super().check()
        self._check_design()
        for flag, method in (("sampler", "sample_independent"), ("pruner", "prune")):
            if not (
                isinstance(given := getattr(self, flag), str | None)
                or (hasattr(given, method) and not isinstance(given, type))
            ):
                raise InputError(f"{flag} must be one of Optuna's {flag}s, as an object.")

    def _check_design(self) -> None:
        if self.fold:
            raise InputError("fold is not a flag. Did you mean folds?")
        if getattr(self, "date", None) and self.split_by != "time":
            raise InputError("--date has no meaning without --split-by time. Add that, or leave it out.")
        own_splits = {
            "--split-by time": self.folds and self.split_by == "time",
            "--split-file": self.split_file,
            "--protocol paper": self.protocol == "paper",
        }
        if (flag := self.design.flag) and (other := next((name for name, on in own_splits.items() if on), None)):
            raise InputError(f"{flag} and {other} each say who is tested. Choose one.")
        if self.folds and self.final_seeds == 0:
            raise InputError("--folds scores every patient, and --final-seeds 0 scores nobody. Choose one.")

    @property
    def design(self) -> Design:
        return Design(by_time=self.split_by == "time", folds=self.folds or 0, fold=self.fold)

    @property
    def sampler_name(self) -> str:
        return self.sampler if isinstance(self.sampler, str) else type(self.sampler).__name__
