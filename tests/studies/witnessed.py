"""The toy study, watched: it writes down every epoch that it begins, and waits where a test tells it to.

Both go through the folder that WITNESS names. A file `hold PHASE EPOCH` there stops that epoch until it is removed.
"""

import json
import os
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ehr_models.storage import cached, digest
from studies.engine.command import launch
from studies.engine.evaluation.arms import final_seeds
from studies.engine.tuning.search import seed_for
from tests.studies import toy

PHASES = {seed_for(0, "finalist", number): "finalist" for number in range(3)} | dict.fromkeys(
    final_seeds(0, 5), "final"
)


def whereabouts():
    import ray
    import torch

    step = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "step")
    return {
        "tune_trial": step.f_locals["self"].trial_id,
        "node": ray.get_runtime_context().get_node_id(),
        "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "threads": torch.get_num_threads(),
    }


def witness(phase, epoch, job=""):
    folder = Path(os.environ["WITNESS"])
    seen = {"phase": phase, "epoch": epoch, "job": job, "pid": os.getpid(), "time": time.time()}
    with (folder / "epochs").open("a") as file:
        file.write(json.dumps(seen | (whereabouts() if job else {})) + "\n")
    while (folder / f"hold {phase} {epoch}").exists():
        time.sleep(0.02)


class Watched(toy.Toy):
    def train_epoch(self, epoch):
        setup = self.setup
        phase = PHASES.get(setup.seed, "trial") if setup.pretrained else "pretraining"
        witness(phase, epoch, digest(setup.seed, dict(setup.settings)))
        return super().train_epoch(epoch)


@dataclass(frozen=True, kw_only=True)
class Options(toy.Options):
    weight_bytes: int = 0


def study(options, progress):
    def make():
        witness("caching", 0)
        time.sleep(10 * (options.pause or 0))
        return {"numbers": np.arange(300_000) * (int(options.data.read_text()) if options.data else 1)}

    assert cached(options.cache, "numbers", {}, make)["numbers"].sum() == 299_999 * 150_000
    plain = toy.study(options, progress)
    return replace(
        plain,
        build=Watched,
        stage=lambda settings: replace(plain.stage(settings), build=Watched),
        weight_bytes=options.weight_bytes,
    )


if __name__ == "__main__":
    launch(Options, study)
