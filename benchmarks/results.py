"""What comes after the trials, small and large: intervals, the report, `predict` and the MLflow model.

python -m benchmarks.results [--seed N]
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import full_size_mimic, measure
from ehr_models.data.adni_synthetic import write_adni
from ehr_models.data.synthetic import demo_folder
from ehr_models.metrics import ClassTargets, CodeTargets, Targets
from ehr_models.protocol import silent
from ehr_models.ragged import Ragged
from studies import mplite_search
from studies.engine.evaluation.intervals import estimates
from studies.engine.report.compose import write_report
from studies.engine.report.evidence import Evidence
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record

SEEDS = 5
BRIEF = "--trials", 1, "--epochs", 1, "--finalists", 1, "--final-seeds", 1, "--no-confirm", "--gpus", 0


def show(label: str, work: Callable[[], object]) -> None:
    started = time.perf_counter()
    work()
    print(f"{label}: {time.perf_counter() - started:.3f} s", flush=True)


def intervals(random: np.random.Generator) -> None:
    def timed(label: str, targets: Targets, predictions: list[np.ndarray], visits: int = 1) -> None:
        patients = np.arange(len(targets)) // visits
        show(f"Intervals, {len(targets):,} {label}, {SEEDS} seeds", partial(estimates, targets, patients, predictions))

    for count in (1000, 10_000):
        codes = CodeTargets(Ragged.from_rows(np.unique(random.zipf(1.3, 16) % 5000) for _ in range(count)))
        timed("sets of codes", codes, [random.zipf(1.3, (count, codes.depth)) % 5000 for _ in range(SEEDS)])
    for count, visits in ((1000, 1), (500_000, 100)):
        labels = ClassTargets((random.random(count) < 0.05).astype(int), ("live", "die"))
        timed("labels", labels, [random.dirichlet((1, 1), count) for _ in range(SEEDS)], visits)


def reports(options: mplite_search.Options, random: np.random.Generator) -> None:
    """Of a real study, whose trial is copied with random settings and scores."""
    study, folder = mplite_search.study(options, silent), Folder(options.folder)
    runs, summary = Record.in_file(folder.journal).runs, json.loads(folder.summary.read_text(), object_hook=_numbers)
    first = next(run for run in runs if run.kind == "trial")
    for count in (30, 2000):
        more = []
        for number in range(count):
            params = study.space.draw(lambda key, domain: _drawn(domain, random))
            valid = {name: value * random.random() for name, value in first.valid.items()}
            changes = {"params": params, "settings": study.space.settings(params), "valid": valid}
            more.append(replace(first, id=f"trial-{len(runs) + number}", curve=first.curve * 20, epochs=20, **changes))
        evidence = Evidence(study=study, objective=first.objective, runs=[*runs, *more], summary=summary)
        show(f"The report, {count:,} trials", partial(write_report, evidence, folder))


def _numbers(stored: dict) -> dict:
    return {name: np.nan if value is None else value for name, value in stored.items()}


def _drawn(domain: list | mplite_search.Range, random: np.random.Generator) -> object:
    return domain[random.integers(len(domain))] if isinstance(domain, list) else random.uniform(domain.low, domain.high)


def predictions(label: str, study: Path, small: Path, large: Path) -> None:
    import mlflow

    for data in (small, large):
        took = measure("-m", "studies.cli", "predict", study, "--data", data, "--out", study.with_suffix(".csv"))
        samples = took.output.partition("Predictions for ")[2].split()[0]
        print(f"predict, {label}, {samples} samples: {took.seconds:.1f} s, {took.gigabytes:.2f} GB", flush=True)
    model = mlflow.pyfunc.load_model(str(study / "model"))
    model.predict(model.input_example)
    for rows in (1, 5000):
        frame = pd.concat([model.input_example[:1]] * rows, ignore_index=True)
        show(f"MLflow model, {label}, {rows:,} rows", partial(model.predict, frame))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic data")
    random = np.random.default_rng(seed := parser.parse_args(argv).seed)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    intervals(random)
    with tempfile.TemporaryDirectory() as name:
        out, mimic = Path(name, "out"), full_size_mimic(Path(name, "mimic"), seed)
        measure(
            "studies/mplite_search.py", "--data", mimic, "--out", out, "--name", "m", "--pretrain-epochs", 1, *BRIEF
        )
        reports(mplite_search.Options(data=mimic, out=out, name="m", pretrain_epochs=1), random)
        predictions("MPLite", out / "m", demo_folder(out / "cache"), mimic)
        measure("studies/ipdm_search.py", "--out", out, "--name", "i", *BRIEF)
        for subjects in (20, 5000):
            write_adni(out / f"{subjects}.csv", subjects=subjects)
        predictions("IPDM", out / "i", out / "20.csv", out / "5000.csv")


if __name__ == "__main__":
    main()
