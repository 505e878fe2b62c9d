"""The baseline: MPLite's GRU grid as a competent user wires it from pandas, PyTorch, Ray Tune and MLflow.

Visits are packed, each encoder is pretrained once, data crosses the object store once and workers are reused. It is
given the product's patients, and builds the same vocabulary from them. It prints its scores and times as JSON.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import metrics
from torch import Tensor, nn

GRID = {"hidden_size": [100, 200], "dropout": [0.2, 0.4], "final_lr": [1e-5, 1e-3]}
FIRST_LR, BATCH_SIZE, GRU_SIZE = 1e-2, 64, 128
Bag = list[int]


@dataclass
class Cohort:
    train: list[tuple[list[Bag], Bag, Bag]]  # visits, abnormal labs, next visit
    valid: list[tuple[list[Bag], Bag, Bag]]
    pool: list[tuple[Bag, Bag]]  # abnormal labs, diagnoses
    codes: list[str]
    n_labs: int


def read_cohort(folder: Path, split_file: Path) -> Cohort:
    split = pd.read_csv(split_file, index_col="patient").split
    admissions = pd.read_csv(folder / "ADMISSIONS.csv", usecols=["SUBJECT_ID", "HADM_ID", "ADMITTIME"])
    stays = admissions.sort_values("ADMITTIME").groupby("SUBJECT_ID").HADM_ID.agg(list).to_dict()
    train, valid = (split.index[split == name] for name in ("train", "valid"))

    diagnoses = pd.read_csv(folder / "DIAGNOSES_ICD.csv", dtype={"ICD9_CODE": str}).dropna(subset="ICD9_CODE")
    known = sorted(set(diagnoses.ICD9_CODE[diagnoses.SUBJECT_ID.isin(train)]))
    diagnoses["number"] = pd.Index(known).get_indexer(diagnoses.ICD9_CODE)
    codes_of = diagnoses.query("number >= 0").groupby("HADM_ID").number.agg(list).to_dict()

    wanted = ["HADM_ID", "ITEMID", "CHARTTIME", "FLAG"]
    labs = pd.read_csv(folder / "LABEVENTS.csv", usecols=wanted, parse_dates=["CHARTTIME"]).dropna(subset="HADM_ID")
    labs["number"], items = pd.factorize(labs.ITEMID)
    newest = labs.sort_values("CHARTTIME").drop_duplicates(["HADM_ID", "number"], keep="last")
    labs_of = newest[newest.FLAG == "abnormal"].groupby("HADM_ID").number.agg(list).to_dict()

    def merged(bags: dict[int, Bag], visits: list[int]) -> Bag:
        return list({number for visit in visits for number in bags.get(visit, ())})

    def sample(patient: int) -> tuple[list[Bag], Bag, Bag]:
        *inputs, target = stays[patient]
        return [codes_of.get(visit, []) for visit in inputs], merged(labs_of, inputs), codes_of.get(target, [])

    pooled = [visits for visits in stays.values() if len(visits) == 1] + [stays[patient][:-1] for patient in train]
    pool = [(merged(labs_of, visits), merged(codes_of, visits)) for visits in pooled]
    return Cohort([sample(one) for one in train], [sample(one) for one in valid], pool, known, len(items))


def dense(bags: Sequence[Bag], width: int, device: str) -> Tensor:
    rows = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
    hot = torch.zeros(len(bags), width, device=device)
    hot[rows, [number for bag in bags for number in bag]] = 1
    return hot


def shuffled_batches(samples: list) -> Iterator[list]:
    for places in torch.randperm(len(samples)).split(BATCH_SIZE):
        yield [samples[place] for place in places.tolist()]


def pretrained_encoder(cohort: Cohort, size: int, epochs: int, device: str) -> nn.Module:
    network = nn.Sequential(nn.Linear(cohort.n_labs, size), nn.ReLU(), nn.Linear(size, len(cohort.codes))).to(device)
    optimizer, loss = torch.optim.Adam(network.parameters(), 1e-3), nn.BCEWithLogitsLoss()
    for _ in range(epochs):
        for batch in shuffled_batches(cohort.pool):
            labs, codes = zip(*batch, strict=True)
            optimizer.zero_grad()
            loss(network(dense(labs, cohort.n_labs, device)), dense(codes, len(cohort.codes), device)).backward()
            optimizer.step()
    return network[:2].requires_grad_(False).cpu()


class Trainer(nn.Module):
    def __init__(self, cohort: Cohort, encoder: nn.Module, config: dict, task: str, epochs: int, device: str) -> None:
        super().__init__()
        self.cohort, self.task, self.device = cohort, task, device
        self.heart_failure = [place for place, code in enumerate(cohort.codes) if code.startswith("428")]
        self.encoder = encoder
        self.gru = nn.GRU(len(cohort.codes), GRU_SIZE)
        self.dropout = nn.Dropout(config["dropout"])
        self.classifier = nn.Linear(GRU_SIZE + config["hidden_size"], len(cohort.codes) if task == "diagnosis" else 1)
        self.to(device)
        self.optimizer = torch.optim.Adam([*self.gru.parameters(), *self.classifier.parameters()], FIRST_LR)
        decay = (config["final_lr"] / FIRST_LR) ** (1 / max(epochs - 1, 1))
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, decay)

    def forward(self, batch: list) -> tuple[Tensor, Tensor]:
        histories, labs, targets = zip(*batch, strict=True)
        width = len(self.cohort.codes)
        visits = dense([visit for history in histories for visit in history], width, self.device)
        packed = nn.utils.rnn.pack_sequence(visits.split([len(one) for one in histories]), enforce_sorted=False)
        features = self.gru(packed)[1][0], self.encoder(dense(labs, self.cohort.n_labs, self.device))
        truth = dense(targets, width, self.device)
        if self.task == "heart_failure":
            truth = truth[:, self.heart_failure].amax(1, keepdim=True)
        return self.classifier(self.dropout(torch.cat(features, 1))), truth

    def train_epoch(self) -> None:
        self.train()
        for batch in shuffled_batches(self.cohort.train):
            self.optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(*self(batch)).backward()
            self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def validate(self) -> float:
        self.eval()
        logits, truth = (tensor.cpu().numpy() for tensor in self(self.cohort.valid))
        if self.task == "heart_failure":
            return float(metrics.roc_auc_score(truth, logits))
        chosen = np.zeros_like(truth)
        np.put_along_axis(chosen, np.argsort(-logits), np.arange(truth.shape[1]) < truth.sum(1, keepdims=True), 1)
        return float(metrics.f1_score(truth, chosen, average="weighted", zero_division=0))


def trial(config: dict, cohort: Cohort, encoders: dict[int, nn.Module], task: str, epochs: int) -> None:
    from ray import tune

    torch.manual_seed(0)
    trainer = Trainer(cohort, encoders[config["hidden_size"]], config, task, epochs, "cpu")
    for _ in range(epochs):
        trainer.train_epoch()
        with tempfile.TemporaryDirectory() as folder:
            torch.save([trainer.state_dict(), trainer.optimizer.state_dict()], Path(folder, "state.pt"))
            tune.report({"score": trainer.validate()}, checkpoint=tune.Checkpoint.from_directory(folder))


def run_under_tune(trial: Callable[..., None], grid: dict, scratch: str, **given: object) -> list[float]:
    """Each point's best score."""
    # This keeps Ray on loopback, and from asking cloud metadata addresses where it runs.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", HOME=scratch)
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S="0")
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    os.chdir(scratch)
    import ray
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    tracking = MLflowLoggerCallback(f"sqlite:///{scratch}/mlflow.db", experiment_name="grid", save_artifact=True)
    results = tune.Tuner(
        tune.with_parameters(trial, **given),
        param_space={key: tune.grid_search(values) for key, values in grid.items()},
        tune_config=tune.TuneConfig(metric="score", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=scratch, verbose=0, checkpoint_config=tune.CheckpointConfig(1), callbacks=[tracking]
        ),
    ).fit()
    ray.shutdown()
    return [float(result.metrics_dataframe.score.max()) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a MIMIC-III folder of plain CSV files")
    parser.add_argument("split_file", type=Path, help="a study's private/split.csv")
    parser.add_argument("--task", choices=["diagnosis", "heart_failure"], default="diagnosis")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--pretrain-epochs", type=int, default=3)
    flags = parser.parse_args()

    started = time.perf_counter()
    cohort = read_cohort(flags.data, flags.split_file)
    prepare_seconds = time.perf_counter() - started
    torch.manual_seed(0)
    encoders = {size: pretrained_encoder(cohort, size, flags.pretrain_epochs, "cpu") for size in GRID["hidden_size"]}
    cohort.pool = []
    with tempfile.TemporaryDirectory() as scratch:
        scores = run_under_tune(
            trial, GRID, scratch, cohort=cohort, encoders=encoders, task=flags.task, epochs=flags.epochs
        )
    print(json.dumps({"prepare_seconds": prepare_seconds, "scores": scores, "codes": len(cohort.codes)}))


if __name__ == "__main__":
    main()
