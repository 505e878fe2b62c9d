"""IPDM's rate grids on the real ICU stays, in the product and with transformers' Trainer, each a whole process.

python -m benchmarks.ipdm_grids icu_stays.csv
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from benchmarks.harness import measure, write_space
from ehr_models.ipdm.settings import PAPER_RATES
from ehr_models.nn.precision import has_bf16
from studies.ipdm_search import DEMO_PLM

EIGHT_RATES = (5e-5, 1e-4, 2e-4, 3e-4, 4e-4, 5e-4, 7e-4, 1e-3)


def compare(data: Path, scratch: Path, rates: Sequence[float], epochs: int, split_seed: int, *flags: object) -> None:
    plm = snapshot_download(DEMO_PLM, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    space = write_space(scratch / "grid.toml", {"lr": list(rates), "wording": "levels", "schedule": "linear"})
    study = scratch / f"{len(rates)} rates" / "grid"
    search = [
        *("studies/ipdm_search.py", "--data", data, "--label", "outcome", "--subject", "stay_id", "--plm", plm),
        *("--space", space, "--sampler", "grid", "--epochs", epochs, "--split-seed", split_seed, "--gpus", 0),
        *("--out", study.parent, "--name", study.name, *flags),
    ]
    ours = measure(*search, "--final-seeds", 0)
    summary = json.loads((study / "summary.json").read_text())
    theirs = measure(
        *("-m", "benchmarks.trainer_wired", data, study / "private" / "split.csv", "--plm", plm, "--epochs", epochs),
        *("--rates", *rates, *["--bf16"] * has_bf16(torch.device("cpu"))),
    )
    scores = dict(zip(rates, json.loads(theirs.output.splitlines()[-1])["scores"], strict=True))
    print(
        f"{len(rates)} rates: {ours.seconds:.1f} s against {theirs.seconds:.1f} s, "
        f"{theirs.seconds / ours.seconds:.1f}x; {summary['epochs_trained']} epochs against {epochs * len(rates)}; "
        f"best AUROC {summary['best']['valid']['auroc']:.3f} at {summary['best']['params']['lr']:g} against "
        f"{max(scores.values()):.3f} at {max(scores, key=scores.__getitem__):g}\n  Trainer's scores:",
        ", ".join(f"{rate:g} {score:.3f}" for rate, score in scores.items()),
        flush=True,
    )
    if "--no-prune" not in flags:  # untimed: how far a score moves with the seed
        measure(*search, "--finalists", 2, "--final-seeds", 1, "--no-confirm")
        finalists = json.loads((study / "summary.json").read_text())["finalists"]
        for one in finalists:
            mean, sd = statistics.mean(one["valid"]), statistics.stdev(one["valid"])
            print(f"  Ours at {one['searched']['lr']:g} over fresh seeds: {mean:.3f}, sd {sd:.3f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="icu_stays.csv")
    parser.add_argument("--split-seed", type=int, default=7)
    flags = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        compare(flags.data.resolve(), Path(scratch), EIGHT_RATES, 2, flags.split_seed, "--no-prune")
        compare(flags.data.resolve(), Path(scratch), PAPER_RATES, 4, flags.split_seed)


if __name__ == "__main__":
    main()
