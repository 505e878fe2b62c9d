"""How many epochs a search spends to come within seed noise of an exhaustive grid's best.

    python -m benchmarks.search_efficiency --out DIR [--seed N] [--live N]

It trains the grid once, then replays its curves under many search seeds: through the engine's own dispatcher and trial
loop, and through Ray Tune's OptunaSearch with ASHA. Both have two workers that take epochs in turn.
"""

import argparse
import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import optuna

from benchmarks.curves import GRID, Curves, exhaustive, grid_flags
from benchmarks.harness import measure
from ehr_models.mplite.settings import paper_settings
from ehr_models.protocol import Dataset, Scores, Settings, Setup
from ehr_models.training import Untrained
from studies.engine.execution.dispatch import Dispatcher
from studies.engine.execution.loop import TrainerGroup
from studies.engine.jobs import Update
from studies.engine.options import SearchOptions
from studies.engine.space import Space
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record, Run
from studies.engine.study import Study
from studies.engine.tuning.search import Search

WORKERS, TRIALS, SEARCH_SEEDS = 2, 30, 40
NOISE = 2  # standard deviations over seeds
STOCK: dict[str, dict[str, Any]] = {
    "OptunaSearch with ASHA": {},
    "The same, repeats free": {"generous": True},
    "The same, repeats free, with our rungs": {"generous": True, "grace_period": 12, "reduction_factor": 3},
}


@dataclass
class Trace:
    """A search's epochs in the order they were trained."""

    scores: list[float] = field(default_factory=list)  # -inf for those of a trial that cannot become the winner
    runs: list[Run] = field(default_factory=list)

    def epochs_to(self, score: float) -> float:
        return next((spent for spent, one in enumerate(self.scores, 1) if one >= score), math.inf)

    @classmethod
    def of(cls, runs: list[Run]) -> "Trace":
        epochs = sorted(((epoch["time"], run.number), run, epoch) for run in runs for epoch in run.curve)
        return cls(
            [one[f"valid_{run.objective}"] if run.state == "complete" else -math.inf for _, run, one in epochs], runs
        )


def stored(curves: Curves, settings: Settings) -> Run:
    return next(run for run in curves.trials if all(settings[key] == value for key, value in run.params.items()))


class Replay(Untrained):
    def __init__(self, curves: Curves, setup: Setup[Any]) -> None:
        self.curve = stored(curves, setup.settings).curve

    def train_epoch(self, epoch: int) -> Scores:
        self.epoch = self.curve[epoch]
        return {}

    def score(self, split: Any) -> Scores:
        return {name.removeprefix("valid_"): value for name, value in self.epoch.items() if name.startswith("valid_")}

    def predict(self, split: Any) -> Any:
        raise NotImplementedError("A replayed trial has only its scores.")


def ours(curves: Curves, seed: int, **flags: Any) -> Trace:
    split = SimpleNamespace(targets=SimpleNamespace(metrics=(curves.objective,), can_rank_models=True))
    data = Dataset(train=split, valid=split, test=None, source="curves", fingerprint="", counts={})
    space, epochs = Space(paper_settings(), GRID), curves.trials[0].epochs
    study = Study(model="replay", build=partial(Replay, curves), data=data, space=space, trials=TRIALS, epochs=epochs)
    with tempfile.TemporaryDirectory() as scratch:
        options, record = (
            SearchOptions(out=Path(scratch), seed=seed, **flags),
            Record(optuna.storages.InMemoryStorage()),
        )
        folder = Folder(options.folder)
        folder.write_manifest(folder.claim({}))
        dispatcher, search = Dispatcher(record, folder, options), Search(study, options, record, folder)
        dispatcher.sources = [search]
        packs: dict[str, tuple[TrainerGroup, list[Update]]] = {
            f"{n}": (TrainerGroup("cpu"), []) for n in range(WORKERS)
        }
        for name in packs:
            dispatcher.packing.open(name, on_gpu=False)
        while dispatcher.busy:
            for name, (pack, reports) in packs.items():
                orders = dispatcher.receive(name, reports)
                dispatcher.assign(name, orders)
                pack.remove(orders.stop)
                for assignment in orders.start:
                    pack.add(assignment)
                reports[:] = pack.advance()
        dispatcher.checkpoints.close()
    return Trace.of(search.runs)


def stock(curves: Curves, seed: int, *, generous: bool = False, **halving: int) -> Trace:
    """At their defaults, but for `halving`. Any epoch of any trial counts, as if the weights of each were kept.

    `generous` gives them three times the trials, and charges nothing for the epochs of a point that they repeat.
    """
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    space = {key: optuna.distributions.CategoricalDistribution(values) for key, values in GRID.items()}
    searcher = OptunaSearch(space, metric="score", mode="max", seed=seed)
    scheduler = ASHAScheduler(metric="score", mode="max", max_t=curves.trials[0].epochs, **halving)
    waiting = [str(number) for number in reversed(range(TRIALS * (3 if generous else 1)))]
    trace, running, paid = Trace(), {}, set()
    while waiting or running:
        while waiting and len(running) < WORKERS:
            name = waiting.pop()
            running[name] = enumerate(stored(curves, searcher.suggest(name)).curve, 1)
            scheduler.on_trial_add(None, SimpleNamespace(trial_id=name))
        for name, epochs in list(running.items()):
            number, epoch = next(epochs)
            result = {"training_iteration": number, "score": epoch[f"valid_{curves.objective}"]}
            if not (generous and id(epoch) in paid):
                trace.scores.append(result["score"])
            paid.add(id(epoch))
            searcher.on_trial_result(name, result)
            if scheduler.on_trial_result(None, SimpleNamespace(trial_id=name), result) == scheduler.STOP:
                searcher.on_trial_complete(name, result)
                del running[name]
    return trace


def summary(curves: Curves, traces: list[Trace]) -> str:
    needed = sorted(trace.epochs_to(curves.best - NOISE * curves.seed_sd) for trace in traces)
    regret = statistics.mean(curves.best - max(trace.scores) for trace in traces) / curves.seed_sd
    return (
        f"median {statistics.median(needed):g} epochs, 3 in 4 by {needed[-(len(needed) // 4) - 1]:g}, reached in "
        f"{sum(map(math.isfinite, needed))} of {len(needed)}; the whole search takes "
        f"{statistics.mean(len(trace.scores) for trace in traces):.0f} and ends {regret:.1f} sd below the best"
    )


def fairness(curves: Curves, traces: Iterable[Trace]) -> str:
    """Of the tries of points within noise of the best, how many were pruned, by first rate and its decay."""
    good, tries, pruned = curves.best - NOISE * curves.seed_sd, Counter[str](), Counter[str]()
    for run in (run for trace in traces for run in trace.runs):
        if stored(curves, run.settings).valid[curves.objective] >= good:
            schedule = f"{run.settings['lr']:g} {run.settings['lr_decay']}"
            tries[schedule] += 1
            pruned[schedule] += run.state == "pruned"
    return ", ".join(f"{schedule} {pruned[schedule]} of {count}" for schedule, count in sorted(tries.items()))


def compare(out: Path, task: str, seed: int, training_patients: int, live: int) -> None:
    curves = exhaustive(out, task, seed, training_patients)
    good = curves.best - NOISE * curves.seed_sd
    within = sum(run.valid[curves.objective] >= good for run in curves.trials)
    print(
        f"{task}: the grid takes {sum(len(run.curve) for run in curves.trials):,} epochs; best {curves.best:.4f}, "
        f"sd over seeds {curves.seed_sd:.4f}, {within} of {len(curves.trials)} points within noise"
    )
    traces = [ours(curves, number) for number in range(SEARCH_SEEDS)]
    print("  Default search:", summary(curves, traces))
    print("    good points pruned:", fairness(curves, traces))
    for label, changes in STOCK.items():
        print(f"  {label}:", summary(curves, [stock(curves, one, **changes) for one in range(SEARCH_SEEDS)]))
    for number in range(1, live + 1):
        name = f"live-{task}-{seed}-{training_patients}-{number}"
        measure(*grid_flags(out, task, seed, training_patients), "--seed", number, "--final-seeds", 0, "--name", name)
        trace = Trace.of([run for run in Record.in_file(out / name / "optuna.journal").runs if run.kind == "trial"])
        print(
            f"  Live: {trace.epochs_to(good)} epochs, of {len(trace.scores)}; best {max(trace.scores):.4f}", flush=True
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="keeps the data and the grids, for later runs")
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic data")
    parser.add_argument("--training-patients", type=int, default=3000)
    parser.add_argument("--live", type=int, default=1, help="real searches of each task, with fresh training seeds")
    flags = parser.parse_args(argv)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    flags.out.mkdir(parents=True, exist_ok=True)
    for task in ("diagnosis", "heart_failure"):
        compare(flags.out.resolve(), task, flags.seed, flags.training_patients, flags.live)


if __name__ == "__main__":
    main()
