"""Reading MIMIC-III into a cohort, at its own size and with ten times the lab rows, which needs 22 GB of disk.

python -m benchmarks.preparing [--seed N]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import Measured, full_size_mimic, measure
from ehr_models.data.synthetic import FULL_SIZE

PREPARE = """
import sys, pathlib
from ehr_models.data.next_visit import load_next_visit
print(load_next_visit(pathlib.Path(sys.argv[1]), task="diagnosis").counts["lab_rows"])
"""


def prepare(data: Path) -> Measured:
    prepared = measure("-c", PREPARE, data)
    print(f"Preparing {int(prepared.output):,} lab rows: {prepared.seconds:.1f} s, {prepared.gigabytes:.2f} GB")
    return prepared


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic data")
    seed, seconds = parser.parse_args(argv).seed, []
    with tempfile.TemporaryDirectory() as scratch:
        for times in (1, 10):
            data = full_size_mimic(Path(scratch, "mimic"), seed, labs_per_visit=times * FULL_SIZE["labs_per_visit"])
            seconds.append(prepare(data).seconds)
            shutil.rmtree(data)
    print(f"Ten times the rows take {seconds[1] / seconds[0]:.1f}x the time", flush=True)


if __name__ == "__main__":
    main()
