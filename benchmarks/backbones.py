"""Seconds per training epoch and peak memory of each backbone at full size, and RETAIN beside PyHealth 2.1's.

    python benchmarks/backbones.py [--data FOLDER] [--backbones retain cgl] [--threads 1] [--device cuda]

Without --data, a synthetic download of MIMIC-III's size is generated, and deleted afterwards. The task is diagnosis,
without labs. PyHealth is no dependency: run this where it is installed, or pass --no-pyhealth. The exit status is 1 if
RETAIN takes more than half of PyHealth's time.
"""

import importlib.util
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import tyro

from ehr_models.data.visits.samples import Histories
from ehr_models.metrics import CodeTargets
from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.model import MPLite
from ehr_models.mplite.settings import paper_settings
from ehr_models.protocol import Settings, Setup
from studies.engine.space import Space

LEAST_SPEEDUP = 2

Epoch = Callable[[int], float]


@dataclass(frozen=True)
class Options:
    data: Path | None = None
    backbones: tuple[str, ...] = tuple(BACKBONES)
    epochs: int = 3
    """Timed after one that is not. The median is shown."""
    threads: int = 1
    device: str = "cpu"
    pyhealth: bool = True


def training_split(folder: Path | None) -> Histories:
    # Imported here, so that the readers count in no backbone's memory.
    from ehr_models.data.next_visit import load_next_visit
    from ehr_models.data.synthetic import FULL_SIZE, write_mimic

    with TemporaryDirectory() as scratch:
        # Labs are most of a download and no part of this benchmark.
        sizes: dict[str, Any] = FULL_SIZE | {"labs_per_visit": 10}
        folder = folder or write_mimic(Path(scratch), **sizes)
        return load_next_visit(folder, task="diagnosis").train


def allocator_settings() -> dict[str, str]:
    from studies.engine.execution.cluster import WORKER_ENVIRONMENT

    return {key: value for key, value in WORKER_ENVIRONMENT.items() if key.startswith("MALLOC_")}


def ours(train: Histories, settings: Settings, device: str) -> Epoch:
    model = MPLite(Setup(settings=settings, train=train, epochs=100, device=device, fast_gpu=True, fast_cpu=True))
    return lambda epoch: float(model.train_epoch(epoch)["loss"])


def pyhealths(train: Histories, settings: Settings, device: str) -> Epoch:
    """Its RETAIN at the same sizes. To its advantage, batches are made and moved beforehand, and Adam is fused."""
    from pyhealth.datasets import create_sample_dataset, get_dataloader
    from pyhealth.models import RETAIN
    from pyhealth.processors import MultiLabelProcessor

    logging.getLogger("pyhealth").setLevel(logging.WARNING)
    assert isinstance(train.targets, CodeTargets)
    visits = train.codes.tolist()
    samples = [
        {"patient_id": str(row), "history": [visits[visit] for visit in history], "answer": answer}
        for row, (history, answer) in enumerate(zip(train.visits.tolist(), train.targets.codes.tolist(), strict=True))
    ]
    outputs = MultiLabelProcessor()
    outputs.fit([{"answer": range(len(train.vocabulary.codes))}], "answer")
    schemas = {"history": "nested_sequence"}, {"answer": "multilabel"}
    dataset = create_sample_dataset(samples, *schemas, output_processors={"answer": outputs})
    model = RETAIN(dataset, settings["backbone_size"], dropout=settings["backbone_dropout"]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"], fused=True)
    loader = get_dataloader(dataset, settings["batch_size"], shuffle=True, seed=0)
    batches = [{key: batch[key].to(device) for key in ("history", "answer")} for batch in loader]

    def train_epoch(epoch: int) -> float:
        for batch in batches:
            loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return train_epoch


def measure(build: Callable[..., Epoch], backbone: str, train: Histories, options: Options) -> tuple[float, float]:
    """Seconds per epoch, and peak gigabytes: the whole process's, or on a GPU what PyTorch reserved there."""
    torch.set_num_threads(options.threads)
    settings = Space(paper_settings(), {}).settings({"backbone": backbone, "lab_input": "none"})
    train_epoch, seconds = build(train, settings, options.device), []
    for epoch in range(options.epochs + 1):
        started = time.perf_counter()
        train_epoch(epoch)  # reading the loss waits for the device
        seconds.append(time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = resident if options.device == "cpu" else torch.cuda.max_memory_reserved(options.device)
    return statistics.median(seconds[1:]), peak / 1e9


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a process of its own, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(options: Options) -> None:
    compare = options.pyhealth and "retain" in options.backbones
    if compare and importlib.util.find_spec("pyhealth") is None:
        sys.exit("PyHealth is not installed. Install pyhealth==2.1.0 in an environment apart, or pass --no-pyhealth.")
    # Every contender, PyHealth too, gets the allocator settings of a study's workers.
    os.environ.update(apart(allocator_settings))
    train = apart(training_split, options.data)
    print(
        f"{len(train.visits):,} training patients, {len(train.visits.values):,} visits, "
        f"{len(train.vocabulary.codes):,} codes; {options.device}, threads: {options.threads}"
    )
    print(f"{'backbone':<16}{'s/epoch':>8}{'peak GB':>9}")

    def row(label: str, build: Callable[..., Epoch], backbone: str) -> float:
        seconds, gigabytes = apart(measure, build, backbone, train, options)
        print(f"{label:<16}{seconds:8.3f}{gigabytes:9.2f}", flush=True)
        return seconds

    # RETAIN goes last, so that it and PyHealth's are timed under the same conditions.
    in_order = sorted(options.backbones, key=lambda backbone: backbone == "retain")
    seconds = {backbone: row(backbone, ours, backbone) for backbone in in_order}
    if compare:
        speedup = row("PyHealth RETAIN", pyhealths, "retain") / seconds["retain"]
        print(f"RETAIN is {speedup:.1f} times as fast as PyHealth's (at least {LEAST_SPEEDUP} is required)")
        sys.exit(speedup < LEAST_SPEEDUP)


if __name__ == "__main__":
    main(tyro.cli(Options))
