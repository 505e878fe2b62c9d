"""A Tune trial as its worker runs it. Each step is an epoch of every job that the trial carries."""

import gc
import os
import time
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import ray
from ray import tune

from studies.engine.execution.cluster import own_node, protect_spilled_objects
from studies.engine.jobs import Assignment, Update

# A trial that has no job yet asks less and less often, so that many of them do not occupy the driver.
SHORTEST_REST, LONGEST_REST, REST_GROWTH = 0.02, 1.0, 1.02


@dataclass(frozen=True)
class Arrival:
    """A trial's first result: Ray has placed it."""

    actor: Any
    gpu_problem: str


def with_data(assignment: Assignment, convert: Any) -> Assignment:
    """The assignment with its data converted to or from references into Ray's object store."""
    job = assignment.job
    train, valid, test, pretrained = (
        None if part is None else convert(part) for part in (job.train, job.valid, job.test, assignment.pretrained)
    )
    return replace(assignment, job=replace(job, train=train, valid=valid, test=test, needs=None), pretrained=pretrained)


class Trainable(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])

    def setup(self, config: dict[str, Any]) -> None:
        """Once for each actor, which then serves trial after trial with its libraries and data loaded."""
        if config["home"]:
            os.environ["HOME"] = config["home"]  # Ray was started with a private one; models are cached in the real one
        else:
            protect_spilled_objects()
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # or streams queue behind each other
        gc.disable()  # importing makes many objects, and no garbage
        from ehr_models.nn.devices import cuda_problem
        from studies.engine.execution.loop import prepare_worker

        threads, has_gpu = config["resources"]["CPU"], "GPU" in config["resources"]
        problem = cuda_problem() if has_gpu else ""
        if problem:  # the node's cores are shared out as its GPUs are
            resources = own_node()["Resources"]
            threads = max(1, int(resources["CPU"] // resources["GPU"]))
        self.arrival = Arrival(ray.get_runtime_context().current_actor, problem)
        self.trainers = prepare_worker(threads, "cuda" if has_gpu and not problem else "cpu")
        self.fetch = lru_cache(maxsize=16)(ray.get)
        self.reset_config(config)
        gc.freeze()  # keeps the collection after each job short
        gc.enable()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.trainers.remove(list(self.trainers.by_key))  # the last trial may have ended by pruning
        self.orders: list[ray.ObjectRef] = []
        self.rest = SHORTEST_REST
        return True

    def order(self, orders: list[ray.ObjectRef]) -> None:
        """They are unpickled in `step`, where Tune sees a failure, such as a model that cannot be imported."""
        self.orders = orders

    def step(self) -> dict[str, list[Arrival] | list[Update]]:
        if not self.iteration:
            return {"news": [self.arrival]}
        moved = []
        for orders in ray.get(self.orders) if self.orders else []:
            self.trainers.remove(orders.stop)
            moved = self.trainers.hand_back(orders.hand_back)
            for assignment in orders.start:
                self.trainers.add(with_data(assignment, self.fetch))
        self.orders = []
        if not self.trainers.by_key:
            time.sleep(self.rest)
            self.rest = min(LONGEST_REST, self.rest * REST_GROWTH)
        return {"news": moved or self.trainers.advance()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Jobs' checkpoints travel with their updates, since Tune's need storage that every node shares."""
