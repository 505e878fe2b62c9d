"""The trial loop. A pack trains its members an epoch at a time; with --fast-gpu each has a stream, so they overlap."""

import gc
import math
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ehr_models.errors import Diverged, Hopeless, InputError, SlowPath
from ehr_models.protocol import Model, Scores, Setup
from studies.engine import bundle
from studies.engine.jobs import Assignment, Epoch, Report, merit
from studies.engine.stopping import has_plateaued

# A pack spaces its checkpoints so that they take at most this share of its time, their way to the driver included.
CHECKPOINT_SHARE, BYTES_SENT_PER_SECOND = 0.05, 200e6


class Member:
    """One job in training. `begin` queues an epoch's work and `finish` waits for it."""

    model: Model

    def __init__(self, assignment: Assignment, device: str) -> None:
        self.assignment: Assignment | None = assignment
        self.job, self.device = assignment.job, device
        self.stream = torch.cuda.Stream() if device == "cuda" and assignment.fast_gpu else None
        self.report = Report(key=self.job.key)
        self.curve: list[Epoch] = []
        self.best: dict[str, Tensor] = {}
        self.best_epoch: int | None = None
        self.training: Scores = {}
        self.began = time.monotonic()
        self.checkpoint_seconds = assignment.checkpoint_seconds
        self.checkpoint_due = self.began + self.checkpoint_seconds

    def begin(self) -> None:
        self.report = Report(key=self.job.key)
        measuring = self.assignment is not None and self.device == "cuda"
        if measuring:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        if self.assignment is not None:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SlowPath)
                self._build(self.assignment)
            self.report.notices = [str(one.message) for one in caught if one.category is SlowPath]
            self.assignment = None
        self.began = time.monotonic()
        self.training = self.model.train_epoch(len(self.curve))
        if measuring:
            used = torch.cuda.max_memory_allocated() - before
            self.report.gpu_share = used / torch.cuda.get_device_properties().total_memory

    def finish(self) -> None:
        job, number = self.job, len(self.curve)
        epoch = {f"train_{name}": float(value) for name, value in self.training.items()}
        _require_finite(epoch.get("train_loss", 0))
        valid = {} if job.valid is None else {name: float(value) for name, value in self.model.score(job.valid).items()}
        _require_finite(valid.get("loss", 0))
        epoch |= {f"valid_{name}": value for name, value in valid.items()}
        epoch |= {"time": time.time(), "seconds": time.monotonic() - self.began}
        self.curve.append(epoch)
        self.report.epochs[number] = epoch

        if (
            self.best_epoch is None
            or not valid
            or merit(valid, job.objective) > merit(self.best_valid(), job.objective)
        ):
            self.best_epoch = number
            self.best = {name: tensor.detach().clone() for name, tensor in self.model.weights().items()}
        self.report.best_epoch, self.report.valid = self.best_epoch, self.best_valid()
        if len(self.curve) == job.epochs or (job.ends_on_plateau and has_plateaued(self.curve, self.best_epoch)):
            self._conclude()

    def checkpoint(self) -> None:
        self.checkpoint_due = time.monotonic() + self.checkpoint_seconds
        self.report.checkpoint = bundle.pack(
            {"curve": self.curve, "best_epoch": self.best_epoch},
            state=as_safetensors(self.model.state()),
            best=as_safetensors(self.best),
        )

    def hand_back(self) -> Report:
        self.report = Report(key=self.job.key, state="handed back")
        self.attempt(self.checkpoint)
        return self.report

    def attempt(self, action: Callable[[], None]) -> None:
        """Do `action` on this member's stream. Whatever goes wrong ends this member alone."""
        stream: AbstractContextManager[Any] = torch.cuda.stream(self.stream) if self.stream else nullcontext()
        try:
            with stream:
                action()
        except Diverged:
            self.report.state = "diverged"
        except Hopeless:
            self.report.state = "pruned"
        except InputError as error:
            self.report.state, self.report.error = "refused", str(error)
        except torch.AcceleratorError:
            raise  # the device's context is lost, so the worker must be replaced
        except Exception as error:
            self.report.state = "out of memory" if isinstance(error, torch.OutOfMemoryError) else "failed"
            self.report.error = traceback.format_exc()

    def _build(self, assignment: Assignment) -> None:
        job = self.job
        pretrained = safetensors.torch.load(assignment.pretrained) if assignment.pretrained else None
        torch.default_generator.manual_seed(job.seed)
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
            self.report.epochs = dict(enumerate(self.curve))  # the record may have lost some

    def best_valid(self) -> dict[str, float]:
        best = self.curve[self.best_epoch or 0]
        return {name.removeprefix("valid_"): value for name, value in best.items() if name.startswith("valid_")}

    def _conclude(self) -> None:
        job = self.job
        if job.keep_above is not None and self.best and merit(self.best_valid(), job.objective) > job.keep_above:
            self.report.weights = as_safetensors(self.best)
        if job.test is not None or job.probe:
            self.model.load(self.best)
            splits = {name: split for name in ("valid", "test") if (split := getattr(job, name)) is not None}
            self.report.predictions = {name: self.model.predict(split) for name, split in splits.items()}
            self.report.predictions |= job.probe(self.model, splits.get("test", job.valid)) if job.probe else {}
        self.report.state = "complete"


class Pack:
    def __init__(self, device: str) -> None:
        self.device = device
        self.members: dict[str, Member] = {}
        self.next_checkpoint = 0.0
        self.modules_frozen = 0

    def add(self, assignment: Assignment) -> None:
        self.members[assignment.job.key] = Member(assignment, self.device)

    def remove(self, keys: list[str]) -> None:
        if not keys:
            return
        if self.device == "cuda":
            torch.cuda.synchronize()
        for key in keys:
            del self.members[key]
        gc.collect()  # a model and its captured step refer to each other
        if not self.members and len(sys.modules) > self.modules_frozen:
            # Walking the libraries that a model has imported would take longer than a small trial does.
            gc.freeze()
            self.modules_frozen = len(sys.modules)
        if self.device == "cuda":
            torch.cuda.empty_cache()  # other workers share the device

    def hand_back(self, keys: list[str]) -> list[Report]:
        """Give up these members, each with a checkpoint."""
        reports = [self.members[key].hand_back() for key in keys]
        self.remove(keys)
        return reports

    def advance(self) -> list[Report]:
        reports = self._epoch()
        self.remove([report.key for report in reports if report.state != "running"])
        return reports

    def _epoch(self) -> list[Report]:
        for member in self.members.values():
            member.attempt(member.begin)
        for member in self.members.values():
            if member.report.state == "running":
                member.attempt(member.finish)
        self._checkpoint()
        return [member.report for member in self.members.values()]

    def _checkpoint(self) -> None:
        """Members fall due together. Saved together, they would take so long that they were due again."""
        running = [member for member in self.members.values() if member.report.state == "running"]
        for member in sorted(running, key=lambda member: member.checkpoint_due):
            started = time.monotonic()
            if member.checkpoint_seconds == 0 or started >= max(member.checkpoint_due, self.next_checkpoint):
                member.attempt(member.checkpoint)
                cost = time.monotonic() - started + len(member.report.checkpoint or b"") / BYTES_SENT_PER_SECOND
                self.next_checkpoint = started + cost / CHECKPOINT_SHARE


def _require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise Diverged


def as_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    return safetensors.torch.save(
        {name: one.detach().to("cpu", copy=True).contiguous() for name, one in tensors.items()}
    )
