"""Runs packs as Ray Tune trials.

A pack's worker lives for the whole study, so PyTorch is imported and the data is fetched once. Each Tune step is one
epoch of every member. The searcher opens packs while there is work, and the scheduler answers each step with orders.
"""

import gc
import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from studies.engine.cluster import Placement
from studies.engine.command import StudyFailed
from studies.engine.dispatch import Dispatcher
from studies.engine.jobs import Assignment, Report

# An idle worker asks for work less and less often, so that many of them do not occupy the driver.
SHORTEST_REST, LONGEST_REST, REST_GROWTH = 0.02, 1.0, 1.02
FAILED_STARTS_THAT_END_A_STUDY = 5


def _with_data(assignment: Assignment, convert: Any) -> Assignment:
    """The assignment with its data converted to or from references into Ray's object store."""
    job = assignment.job
    train, valid, test, pretrained = (
        None if part is None else convert(part) for part in (job.train, job.valid, job.test, assignment.pretrained)
    )
    return replace(assignment, job=replace(job, train=train, valid=valid, test=test, needs=None), pretrained=pretrained)


class PackTrainable(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        if config["home"]:
            os.environ["HOME"] = config["home"]  # Ray was started with a private one; models are cached in the real one
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # or streams queue behind each other
        gc.disable()  # importing makes many objects, and no garbage
        import torch

        from studies.engine.loop import Pack

        torch.set_num_threads(config["threads"])
        torch.set_flush_denormal(True)  # Adam's averages for rare codes decay into slow arithmetic
        context = ray.get_runtime_context()
        self.gpu = f"{context.get_node_id()}/{ray.get_gpu_ids()[0]}" if config["gpu"] else None
        self.pack = Pack("cuda" if self.gpu and torch.cuda.is_available() else "cpu")
        self.rest = SHORTEST_REST
        self.handle = context.current_actor
        self.fetch = lru_cache(maxsize=16)(ray.get)
        gc.freeze()  # keeps the collection after each trial short
        gc.enable()

    def obey(self, sealed: list[ray.ObjectRef]) -> None:
        """The orders are opened in `step`, where a failure, such as a model that cannot be imported, is seen."""
        self.sealed = sealed

    def step(self) -> dict[str, Any]:
        for orders in ray.get(self.__dict__.pop("sealed")) if hasattr(self, "sealed") else []:
            self.rest = SHORTEST_REST
            self.pack.remove(orders.stop)
            for assignment in orders.start:
                self.pack.add(_with_data(assignment, self.fetch))
        if not self.pack.members and self.iteration:
            time.sleep(self.rest)
            self.rest = min(LONGEST_REST, self.rest * REST_GROWTH)
        return {"news": [self.pack.advance(), self.gpu, self.pack.device, None if self.iteration else self.handle]}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Members' checkpoints travel with their reports, since Tune's need storage that every node shares."""


class Workers:
    """Serves a dispatcher from a Tuner in a background thread, until closed."""

    def __init__(
        self, dispatcher: Dispatcher, lock: threading.Condition, placement: Placement, scratch: Path, *, local: bool
    ) -> None:
        self.dispatcher, self.lock, self.placement = dispatcher, lock, placement
        self.config = {
            "threads": placement.cpus,
            "gpu": bool(placement.gpus),
            "home": str(Path.home()) if local else None,
        }
        self.packs: dict[str, Any] = {}  # each Tune trial's actor, once it has reported
        self.shared: dict[int, tuple[Any, ray.ObjectRef]] = {}
        self.failed_starts = 0
        self.problem = ""
        self.error: BaseException | None = None
        self.closing = False
        self.thread = threading.Thread(target=self._tune, args=[scratch], daemon=True)
        self.thread.start()

    def close(self) -> None:
        """Stop at once. Whatever is under way goes on from its checkpoint next time."""
        with self.lock:
            self.closing = True
            training = self.dispatcher.busy
        for actor in filter(None, list(self.packs.values()) if training else []):
            ray.kill(actor)
        self.thread.join(timeout=20)

    def wants_pack(self) -> bool:
        if self.placement.grows:
            # A few packs are always waiting, for nodes that join and for the autoscaler to see.
            room = list(self.packs.values()).count(None) < max(8, self.placement.workers, len(self.packs) // 2)
        else:
            room = len(self.packs) < self.placement.workers
        with self.lock:
            return room and not self.closing and len(self.packs) < max(1, self.dispatcher.demand)

    def answer(self, pack: str, news: list[Any]) -> None:
        reports, gpu, device, handle = news
        news.clear()  # Tune keeps each trial's last result
        self.packs[pack] = self.packs[pack] or handle
        self.failed_starts = 0
        if gpu and device == "cpu":
            self.problem = "A node declares a GPU that PyTorch cannot use, so its trials run on the CPU."
        self._guarded(self._order, pack, gpu, reports)

    def _order(self, pack: str, gpu: str | None, reports: list[Report]) -> None:
        orders = self.dispatcher.exchange(pack, gpu, reports)
        if orders.start or orders.stop:
            orders.start = [_with_data(assignment, self._share) for assignment in orders.start]
            self.packs[pack].obey.remote([ray.put(orders)])  # runs before Tune's next step, as it is sent first

    def lose(self, pack: str, reason: str) -> None:
        self.failed_starts += self.packs.pop(pack, True) is None
        if self.failed_starts >= FAILED_STARTS_THAT_END_A_STUDY and not any(self.packs.values()):
            self.error = self.error or StudyFailed(f"Ray's workers cannot start:\n\n{reason}")
        self._guarded(self.dispatcher.lose, pack, reason)

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        """Call the dispatcher, keeping its error for the main thread. After one, the record is left alone."""
        with self.lock:
            try:
                return None if self.closing or self.error else action(*arguments)
            except Exception as error:
                self.error = error
            finally:
                if self.error or not self.dispatcher.busy:
                    self.lock.notify_all()

    def _share(self, data: Any) -> ray.ObjectRef:
        if id(data) not in self.shared:
            self.shared[id(data)] = data, ray.put(data)
        return self.shared[id(data)][1]

    def _tune(self, scratch: Path) -> None:
        # It would report, for each pack, the absence of result files that are switched off.
        logging.getLogger("ray.tune.analysis.experiment_analysis").setLevel(logging.ERROR)
        resources = {"cpu": self.placement.cpus, "gpu": self.placement.gpus, "memory": self.placement.memory}
        try:
            tune.Tuner(
                tune.with_resources(PackTrainable, resources),
                tune_config=tune.TuneConfig(search_alg=_Opener(self), scheduler=_Steerer(self), num_samples=-1),
                run_config=tune.RunConfig(
                    storage_path=str(scratch),
                    verbose=0,
                    callbacks=[_Mourner(self)],
                    stop=_Closer(self),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
            raise StudyFailed("Ray Tune ended early; see study.log.")
        except Exception as error:
            self.error = self.error or error


class _Part:
    """One of Tune's interfaces, answered by `Workers`."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self.workers = workers

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its parts for `Tuner.restore`, which is never used


class _Opener(_Part, Searcher):
    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self.workers.closing:
            return Searcher.FINISHED
        if not self.workers.wants_pack():
            return None
        self.workers.packs[trial_id] = None
        return self.workers.config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Steerer(_Part, FIFOScheduler):
    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self.workers.answer(trial.trial_id, result["news"])
        return self.CONTINUE


class _Mourner(_Part, tune.Callback):
    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        reason = "Ray gave no reason; see study.log."
        with suppress(OSError):
            reason = Path(trial.error_file).read_text()
        self.workers.lose(trial.trial_id, reason)


class _Closer(_Part, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.workers.closing
