"""The same eight-trial grid in the product and hand-wired, each a whole process with a cold cache.

python -m benchmarks.yardstick [--data DIR | --seed N]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.hand_wired import FIRST_LR, GRID
from benchmarks.harness import full_size_mimic, measure, write_space
from benchmarks.preparing import prepare


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a MIMIC-III folder of plain CSV files; default: a synthetic one")
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic data")
    parser.add_argument("--tasks", nargs="+", default=["diagnosis", "heart_failure"])
    flags = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = flags.data.resolve() if flags.data else full_size_mimic(scratch / "mimic", flags.seed)
        space = write_space(scratch / "grid.toml", GRID | {"lr": FIRST_LR, "lr_decay": "exponential"})
        prepare(data)
        for task in flags.tasks:
            work, study = ["--task", task, "--epochs", 10, "--pretrain-epochs", 3], scratch / task / "grid"
            ours = measure(
                *("studies/mplite_search.py", "--data", data, "--out", study.parent, "--name", study.name, *work),
                *("--space", space, "--sampler", "grid", "--no-prune", "--final-seeds", 0, "--gpus", 0),
            )
            theirs = measure("benchmarks/hand_wired.py", data, study / "private" / "split.csv", *work)
            summary = json.loads((study / "summary.json").read_text())
            baseline = json.loads(theirs.output.splitlines()[-1])
            assert baseline["codes"] == summary["cohort"]["codes"], "the two must have the same vocabulary"
            print(
                f"{task}: {ours.seconds:.1f} s against {theirs.seconds:.1f} s, {theirs.seconds / ours.seconds:.1f}x; "
                f"best {summary['objective']} {summary['best']['valid'][summary['objective']]:.3f} against "
                f"{max(baseline['scores']):.3f}; pandas prepares in {baseline['prepare_seconds']:.1f} s, "
                f"{theirs.gigabytes:.1f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
