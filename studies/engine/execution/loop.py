"""The trial loop. A group trains its jobs an epoch at a time. With --fast-gpu each has a stream, so they overlap."""

import gc
import math
import random
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ehr_models.errors import Diverged, InputError, Pruned, SlowPath
from ehr_models.protocol import Model, Scores, Setup
from studies.engine.execution.stopping import has_plateaued
from studies.engine.jobs import Assignment, Epoch, Update, sort_key
from studies.engine.storage import bundle

# A group spaces its checkpoints so that they take at most this share of its time, their way to the driver included.
CHECKPOINT_SHARE, BYTES_SENT_PER_SECOND = 0.05, 200e6


class Trainer:
    """One job in training. `begin` queues an epoch's work and `finish` waits for it."""

    model: Model

    def __init__(self, assignment: Assignment, device: str) -> None:
        self.assignment: Assignment | None = assignment
        self.job, self.device = assignment.job, device
        self.stream = torch.cuda.Stream() if device == "cuda" and assignment.fast_gpu else None
        self.update = Update(key=self.job.key)
        self.curve: list[Epoch] = []
        self.best: dict[str, Tensor] = {}
        self.best_epoch: int | None = None
        self.training: Scores = {}
        self.began = time.monotonic()
        self.checkpoint_seconds = assignment.checkpoint_seconds
        self.checkpoint_due = self.began + self.checkpoint_seconds

    def begin(self) -> None:
        self.update = Update(key=self.job.key)
        measuring = self.assignment is not None and self.device == "cuda"
        if measuring:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        if self.assignment is not None:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SlowPath)
                self._build(self.assignment)
            self.update.notices = [str(one.message) for one in caught if one.category is SlowPath]
            self.assignment = None
        self.began = time.monotonic()
        _seed_globals(self.job.seed + 1 + len(self.curve))
        self.training = self.model.train_epoch(len(self.curve))
        if measuring:
            used = torch.cuda.max_memory_allocated() - before
            self.update.gpu_share = used / torch.cuda.get_device_properties().total_memory

    def finish(self) -> None:
        job, number = self.job, len(self.curve)
        epoch = {f"train_{name}": float(value) for name, value in self.training.items()}
        _require_finite(epoch.get("train_loss", 0))
        valid = {} if job.valid is None else {name: float(value) for name, value in self.model.score(job.valid).items()}
        _require_finite(valid.get("loss", 0))
        epoch |= {f"valid_{name}": value for name, value in valid.items()}
        epoch |= {"time": time.time(), "seconds": time.monotonic() - self.began}
        self.curve.append(epoch)
        self.update.epochs[number] = epoch

        if (
            self.best_epoch is None
            or not valid
            or sort_key(valid, job.objective) > sort_key(self.best_valid(), job.objective)
        ):
            self.best_epoch = number
            self.best = {name: tensor.detach().clone() for name, tensor in self.model.weights().items()}
        self.update.best_epoch, self.update.valid = self.best_epoch, self.best_valid()
        if len(self.curve) == job.epochs or (job.ends_on_plateau and has_plateaued(self.curve, self.best_epoch)):
            self._conclude()

    def checkpoint(self) -> None:
        self.checkpoint_due = time.monotonic() + self.checkpoint_seconds
        self.update.checkpoint = bundle.pack(
            {"curve": self.curve, "best_epoch": self.best_epoch},
            state=as_safetensors(self.model.state()),
            best=as_safetensors(self.best),
        )

    def hand_back(self) -> Update:
        self.update = Update(key=self.job.key, state="handed back")
        self.attempt(self.checkpoint)
        return self.update

    def attempt(self, action: Callable[[], None]) -> None:
        """Do `action` on this trainer's stream. Whatever goes wrong ends this trainer alone."""
        stream: AbstractContextManager[Any] = torch.cuda.stream(self.stream) if self.stream else nullcontext()
        try:
            with stream:
                action()
        except Diverged:
            self.update.state = "diverged"
        except Pruned:
            self.update.state = "pruned"
        except InputError as error:
            self.update.state, self.update.error = "refused", str(error)
        except torch.AcceleratorError:
            raise  # the device's context is lost, so the worker must be replaced
        except Exception as error:
            self.update.state = "out of memory" if isinstance(error, torch.OutOfMemoryError) else "failed"
            self.update.error = traceback.format_exc()

    def _build(self, assignment: Assignment) -> None:
        job = self.job
        pretrained = safetensors.torch.load(assignment.pretrained) if assignment.pretrained else None
        torch.default_generator.manual_seed(job.seed)
        _seed_globals(job.seed)
        self.model = job.build(
            Setup(
                settings=job.settings,
                train=job.train,
                seed=job.seed,
                epochs=job.epochs,
                device=self.device,
                fast_gpu=assignment.fast_gpu,
                fast_cpu=assignment.fast_cpu,
                prunable=job.prunable,
                pretrained=pretrained,
            )
        )
        if saved := bundle.unpack(assignment.checkpoint, "state", "best"):
            facts, (state, best) = saved
            self.model.load(safetensors.torch.load(state))
            self.best, self.best_epoch, self.curve = safetensors.torch.load(best), facts["best_epoch"], facts["curve"]
            self.update.epochs = dict(enumerate(self.curve))  # the record may have lost some

    def best_valid(self) -> dict[str, float]:
        best = self.curve[self.best_epoch or 0]
        return {name.removeprefix("valid_"): value for name, value in best.items() if name.startswith("valid_")}

    def _conclude(self) -> None:
        job = self.job
        if (
            job.keep_weights_above is not None
            and self.best
            and sort_key(self.best_valid(), job.objective) > job.keep_weights_above
        ):
            self.update.weights = as_safetensors(self.best)
        if job.predicts or job.test is not None or job.probe:
            self.model.load(self.best)
            splits = {name: split for name in ("valid", "test") if (split := getattr(job, name)) is not None}
            self.update.predictions = {name: self.model.predict(split) for name, split in splits.items()}
            self.update.predictions |= job.probe(self.model, splits.get("test", job.valid)) if job.probe else {}
        self.update.state = "complete"


class TrainerGroup:
    def __init__(self, device: str) -> None:
        self.device = device
        self.by_key: dict[str, Trainer] = {}
        self.next_checkpoint = 0.0
        self.modules_frozen = 0

    def add(self, assignment: Assignment) -> Trainer:
        trainer = self.by_key[assignment.job.key] = Trainer(assignment, self.device)
        return trainer

    def remove(self, keys: list[str]) -> None:
        if not keys:
            return
        if self.device == "cuda":
            torch.cuda.synchronize()
        for key in keys:
            del self.by_key[key]
        gc.collect()  # a model and its captured step refer to each other
        if not self.by_key and len(sys.modules) > self.modules_frozen:
            # Walking the libraries that a model has imported would take longer than a small trial does.
            gc.freeze()
            self.modules_frozen = len(sys.modules)
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def hand_back(self, keys: list[str]) -> list[Update]:
        """Give up these jobs, each with a checkpoint."""
        updates = [self.by_key[key].hand_back() for key in keys]
        self.remove(keys)
        return updates

    def advance(self) -> list[Update]:
        updates = self._epoch()
        self.remove([update.key for update in updates if update.state != "running"])
        return updates

    def _epoch(self) -> list[Update]:
        for trainer in self.by_key.values():
            trainer.attempt(trainer.begin)
        for trainer in self.by_key.values():
            if trainer.update.state == "running":
                trainer.attempt(trainer.finish)
        self._checkpoint()
        return [trainer.update for trainer in self.by_key.values()]

    def _checkpoint(self) -> None:
        """Jobs fall due together. Saved together, they would take so long that they were due again."""
        running = [trainer for trainer in self.by_key.values() if trainer.update.state == "running"]
        for trainer in sorted(running, key=lambda trainer: trainer.checkpoint_due):
            started = time.monotonic()
            if trainer.checkpoint_seconds == 0 or started >= max(trainer.checkpoint_due, self.next_checkpoint):
                trainer.attempt(trainer.checkpoint)
                cost = time.monotonic() - started + len(trainer.update.checkpoint or b"") / BYTES_SENT_PER_SECOND
                self.next_checkpoint = started + cost / CHECKPOINT_SHARE


def prepare_worker(threads: int, device: str) -> TrainerGroup:
    """The order of a sum follows the threads, and its last digits these settings, so every run is given them."""
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Adam's averages for rare codes decay into slow arithmetic
    return TrainerGroup(device)


def _seed_globals(seed: int) -> None:
    """For users' models. Ours draw from generators of their own."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise Diverged


def as_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    return safetensors.torch.save(
        {name: one.detach().to("cpu", copy=True).contiguous() for name, one in tensors.items()}
    )
