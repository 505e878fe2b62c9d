"""MPLite GRU trial-epochs per second on one GPU: the product's command against the hand-wired training loop.

    python -m benchmarks.gpu_mplite [--data DIR]

An epoch includes validation. The product is timed from its first trial's first epoch to its last trial's last, with
Ray, Optuna, MLflow, model building and graph capture. The baseline is timed warm, and with no tracking or checkpoints.
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

from benchmarks.hand_wired import Cohort, Trainer, pretrained_encoder, read_cohort
from benchmarks.harness import full_size_mimic, measure, write_space

TASKS = ("diagnosis", "heart_failure")
SPACES = {
    32: {"hidden_size": 200, "dropout": [0.1, 0.2, 0.3, 0.4], "lr": [1e-2, 5e-3, 2e-3, 1e-3], "final_lr": [1e-5, 1e-3]},
    1: {"hidden_size": 200, "dropout": 0.4},
}
BASELINE_PROCESSES, BASELINE_EPOCHS = 8, 4


def product_rate(data: Path, out: Path, task: str, trials: int, epochs: int, extra: list[str]) -> float:
    from studies.engine.storage.record import Record

    name = f"{task}-{trials}"
    space = write_space(out / f"{name}.toml", SPACES[trials] | {"lr_decay": "exponential"})
    whole = measure(
        *("studies/mplite_search.py", "--data", data, "--out", out, "--name", name, "--task", task, "--gpus", 1),
        *("--space", space, "--sampler", "grid", "--no-prune", "--final-seeds", 0),
        *("--epochs", epochs, "--pretrain-epochs", 3, *extra),
    )
    runs = [run for run in Record.in_file(out / name / "optuna.journal").runs if run.kind == "trial"]
    assert [run.state for run in runs] == ["complete"] * trials, [run.error for run in runs]
    curve = [epoch for run in runs for epoch in run.curve]
    seconds = max(epoch["time"] for epoch in curve) - min(epoch["time"] - epoch["seconds"] for epoch in curve)
    best = max(run.valid[run.objective] for run in runs)
    print(f"{name}: trials {seconds:.1f} s, whole command {whole.seconds:.1f} s, best score {best:.3f}", flush=True)
    return len(curve) / seconds


def baseline_process(number: int, cohort: Cohort, together: Barrier, spans: Queue) -> None:
    torch.set_num_threads(1)
    for task in TASKS:
        config = {"hidden_size": 200, "dropout": 0.4, "final_lr": 1e-5}
        trainer = Trainer(cohort, pretrained_encoder(cohort, 200, 0, "cuda"), config, task, 100, "cuda")
        trainer.train_epoch()
        trainer.validate()
        for processes in (1, BASELINE_PROCESSES):
            together.wait()
            if number < processes:
                started = time.time()
                for _ in range(BASELINE_EPOCHS):
                    trainer.train_epoch()
                    trainer.validate()
                spans.put((task, processes, started, time.time()))
        together.wait()


def baseline_rates(cohort: Cohort) -> dict[tuple[str, int], float]:
    context = multiprocessing.get_context("spawn")
    together, queue = context.Barrier(BASELINE_PROCESSES), context.Queue()
    cohort.pool = []
    for number in range(BASELINE_PROCESSES):
        context.Process(target=baseline_process, args=(number, cohort, together, queue), daemon=True).start()
    spans: dict[tuple[str, int], list[float]] = {}
    for _ in range(len(TASKS) * (1 + BASELINE_PROCESSES)):
        task, processes, *span = queue.get(timeout=300)
        spans.setdefault((task, processes), []).extend(span)
    return {key: key[1] * BASELINE_EPOCHS / (max(times) - min(times)) for key, times in spans.items()}


def main() -> None:
    # Not at the top, where each of the baseline's processes would import them too.
    from ehr_models.data.next_visit import load_next_visit
    from studies.engine.storage.folder import Folder
    from studies.engine.storage.split import save_split

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a MIMIC-III folder of plain CSV files; default: a synthetic one")
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic data")
    parser.add_argument("--epochs", type=int, default=100)
    flags, extra = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        # Training sees one vector of labs a patient, however many rows they came from.
        data = flags.data or full_size_mimic(out / "mimic", flags.seed, labs_per_visit=100)
        save_split(Folder(out), load_next_visit(data, task="diagnosis", cache=out / "cache"))
        theirs = baseline_rates(read_cohort(data, Folder(out).private / "split.csv"))
        print(f"Trial-epochs per second on {torch.cuda.get_device_name()}. The baseline's: {theirs}", flush=True)
        for trials, task in itertools.product(SPACES, TASKS):
            rate = product_rate(data, out, task, trials, flags.epochs, extra)
            baseline = theirs[task, min(trials, BASELINE_PROCESSES)]
            print(f"{task}, {trials} trials: {rate:.1f} against {baseline:.1f}, {rate / baseline:.1f}x", flush=True)


if __name__ == "__main__":
    main()
