"""Does the history head beat the history baseline, and the best of several backbones with the paper's plain head?

python -m benchmarks.history_head --data DIR [--folds 10]
"""

import csv
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import torch
import tyro

from ehr_models.data.next_visit import load_next_visit
from ehr_models.data.splits import shuffled
from ehr_models.data.visits.samples import Histories, NextVisitData
from ehr_models.metrics import ClassTargets, CodeTargets, Targets
from ehr_models.mplite.baselines import History
from ehr_models.mplite.model import MPLite
from ehr_models.mplite.pretraining import LabPretraining
from ehr_models.mplite.settings import PRETRAINING, paper_settings
from ehr_models.protocol import Setup
from ehr_models.ragged import Ragged
from ehr_models.storage import Arrays, cached
from studies.engine.evaluation.intervals import difference, estimates
from studies.engine.jobs import sort_key
from studies.engine.report.content import Table
from studies.engine.report.tables import as_markdown
from studies.engine.space import Space

HEAD = "history head"
UNSEEDED = ("history baseline", "head before training")


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Path
    task: Literal["diagnosis", "heart_failure"] = "diagnosis"
    folds: int | None = None
    """Cross-validate over so many folds (at least 3), in place of the usual split."""
    backbones: tuple[str, ...] = ("gru", "retain", "deepr", "timeline")
    """Each is trained with the plain head at each of --rates. The history head gets the first of both, untuned."""
    rates: tuple[float, ...] = (1e-2, 3e-3)
    epochs: int = 20
    pretrain_epochs: int = 10
    seeds: int = 3
    cache: Path | None = None
    """Keeps finished runs, and with them patients' predictions. Empty it when the code changes."""


def likeliest(model: MPLite, split: Histories) -> np.ndarray:
    """The vocabulary's codes by probability alone, which shows how much of the gain is the ranking rule's."""
    return torch.cat([logits_BO.argsort(descending=True) for _, logits_BO in model._logits(split)]).numpy()


def contest(data: NextVisitData, options: Options) -> dict[str, list[np.ndarray]]:
    """Each contender's test predictions under each seed. Every choice is made on validation."""
    valid, test = data.valid, data.test
    objective = valid.targets.metrics[0] if valid.targets.can_rank_models else "loss"

    def pretrain() -> Arrays:
        model = LabPretraining(Setup(settings=paper_settings() | PRETRAINING, train=data.pool))
        for epoch in range(options.pretrain_epochs):
            model.train_epoch(epoch)
        return {name: weight.numpy() for name, weight in model.weights().items()}

    encoder_key = {"pool": data.pool.fingerprint, "pretrain_epochs": options.pretrain_epochs}
    encoder = {name: torch.tensor(one) for name, one in cached(options.cache, "labs", encoder_key, pretrain).items()}

    def build(changes: dict[str, Any], seed: int) -> MPLite:
        # Over few epochs the paper's steps leave the plain head undertrained.
        settings = Space(paper_settings(), {}).settings({"lr_decay": "cosine", **changes})
        return MPLite(Setup(settings=settings, train=data.train, seed=seed, epochs=options.epochs, pretrained=encoder))

    def run(changes: dict[str, Any], seed: int) -> Arrays:
        def train() -> Arrays:
            model, best = build(changes, seed), {}
            for epoch in range(options.epochs):
                model.train_epoch(epoch)
                score = sort_key({name: float(value) for name, value in model.score(valid).items()}, objective)
                if not best or score > tuple(best["sort_key"]):
                    best = {"sort_key": np.array(score), "epoch": np.array(epoch + 1), "test": model.predict(test)}
                    best["likeliest"] = likeliest(model, test)[:, : best["test"].shape[1]]
            return best

        key = encoder_key | changes | {"data": data.fingerprint, "seed": seed, "epochs": options.epochs}
        best = cached(options.cache, "run", key, train)
        print(f"{changes} seed {seed}: valid {best['sort_key'][0]:.4f} at epoch {best['epoch']}", file=sys.stderr)
        return best

    plain = [{"backbone": backbone, "lr": rate} for backbone in options.backbones for rate in options.rates]
    best_plain = max(plain, key=lambda changes: tuple(run(changes, 0)["sort_key"]))
    head = plain[0] | {"head": "history"}
    heads = [run(head, seed) for seed in range(options.seeds)]
    predictions = {
        HEAD: [one["test"] for one in heads],
        "history baseline": [History(Setup(settings={}, train=data.train)).predict(test)],
        "best plain backbone": [run(best_plain, seed)["test"] for seed in range(options.seeds)],
        "head before training": [build(head, 0).predict(test)],
    }
    if isinstance(test.targets, CodeTargets):
        predictions["head, known codes by probability"] = [one["likeliest"] for one in heads]
    return predictions


def splits(options: Options) -> Iterator[NextVisitData]:
    data = load_next_visit(options.data, task=options.task, cache=options.cache)
    if options.folds is None:
        yield data
        return
    patients = np.sort(np.concatenate([split.patients for split in (data.train, data.valid, data.test)]))
    patients = patients[shuffled(patients, 0)].tolist()
    for fold in range(options.folds):
        roles = np.roll(["test", "valid", *["train"] * (options.folds - 2)], fold)
        with TemporaryDirectory() as scratch:
            path = Path(scratch, "split.csv")
            with path.open("w", newline="") as file:
                rows = zip(patients, np.resize(roles, len(patients)), strict=True)
                csv.writer(file).writerows([("patient", "split"), *rows])
            yield load_next_visit(options.data, task=options.task, split_file=path, cache=options.cache)


def pooled_targets(folds: list[Any]) -> Targets:
    """Each fold has its own vocabulary, so its codes get their own numbers: code * folds + fold."""
    if isinstance(folds[0], ClassTargets):
        return ClassTargets(np.concatenate([one.labels for one in folds]), folds[0].classes)
    rows = ([code * len(folds) + at for code in row] for at, one in enumerate(folds) for row in one.codes.tolist())
    return CodeTargets(Ragged.from_rows(rows))


def pooled_predictions(folds: list[np.ndarray], targets: Targets) -> np.ndarray:
    if not isinstance(targets, CodeTargets):
        return np.concatenate(folds)
    rankings = [np.where(one < 0, -1, one * len(folds) + at) for at, one in enumerate(folds)]
    padded = [np.pad(one, ((0, 0), (0, targets.depth - one.shape[1])), constant_values=-1) for one in rankings]
    return np.concatenate(padded)


def compare(options: Options) -> tuple[str, Table]:
    if options.cache:
        options.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    folds = list(splits(options))
    contests = [contest(data, options) for data in folds]
    targets = pooled_targets([data.test.targets for data in folds])
    patients = np.concatenate([data.test.patients for data in folds])
    measured = {}
    for name in contests[0]:
        by_seed = zip(*(one[name] for one in contests), strict=True)
        predictions = [pooled_predictions(list(seed), targets) for seed in by_seed]
        measured[name] = estimates(targets, patients, predictions, seeded=name not in UNSEEDED)
    metrics, rows = targets.metrics[:3], []
    for name, scores in measured.items():
        gains = [None if name == HEAD else difference(measured[HEAD][one], scores[one]) for one in metrics]
        rows.append([name, *(scores[one].summary()["mean"] for one in metrics), *gains])
    columns = ["model", *metrics, *(f"the head's gain in {one}" for one in metrics)]
    title = f"{folds[0].source}, {options.task}: {len(patients):,} test patients, with paired 95% intervals."
    return title, Table("history_head", columns, rows)


if __name__ == "__main__":
    title, table = compare(tyro.cli(Options))
    print(title, as_markdown(table), sep="\n\n")
