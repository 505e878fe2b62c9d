"""How long a user waits for the quick commands, and for a restarted study's first epoch.

python -m benchmarks.commands [--seed N]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, full_size_mimic, measure
from studies.cli import SUBCOMMANDS
from studies.engine.storage.record import Record

REPEATS = 5


def median_seconds(*arguments: object, status: int = 0) -> float:
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        ended = subprocess.run(
            [sys.executable, "-m", "studies.cli", *map(str, arguments)], cwd=ROOT, capture_output=True
        )
        seconds.append(time.perf_counter() - started)
        assert ended.returncode == status, ended.stderr
    return statistics.median(seconds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic data")
    seed = parser.parse_args(argv).seed
    for label, flag, status in (("--help", "--help", 0), ("A bad flag", "--no-such-flag", 2)):
        seconds = {name: median_seconds(name, flag, status=status) for name in SUBCOMMANDS}
        print(f"{label}: {min(seconds.values()):.2f} to {max(seconds.values()):.2f} s over {len(seconds)} commands")

    with tempfile.TemporaryDirectory() as scratch:
        out, data = Path(scratch, "out"), full_size_mimic(Path(scratch, "mimic"), seed)
        space = Path(scratch, "space.toml")
        space.write_text("dropout = [0.2, 0.4]")
        search = "studies/mplite_search.py", "--data", data, "--out", out, "--name", "s", "--space", space, "--gpus", 0
        budget = "--epochs", 1, "--pretrain-epochs", 1, "--final-seeds", 0
        measure(*search, *budget, "--trials", 1)
        started = time.time()
        measure(*search, *budget, "--trials", 2)
        first_epoch = Record.in_file(out / "s" / "optuna.journal").runs[-1].curve[0]
        print(f"A restart with a warm cache ends its first epoch after {first_epoch['time'] - started:.1f} s")
        print(f"status: {median_seconds('status', '--out', out):.2f} s", flush=True)


if __name__ == "__main__":
    main()
