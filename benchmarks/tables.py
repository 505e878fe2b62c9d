"""Reading a wide table and a long one, imports included.

python -m benchmarks.tables [--seed N]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import measure

SHAPES = ((200, 2_000), (1_000_000, 20))
LOAD = """
import sys, pathlib, time
from ehr_models.data.table import load_table
load_table(pathlib.Path(sys.argv[1]), label="died")
print(time.process_time())
"""


def write_table(path: Path, n_rows: int, n_columns: int, seed: int) -> None:
    """Measurements with a tenth missing. Every fifth column holds categories."""
    random = np.random.default_rng(seed)

    def column(place: int) -> np.ndarray:
        if place % 5 == 0:
            return random.choice(["medical", "surgical", "cardiac"], n_rows)
        return np.where(random.random(n_rows) < 0.1, np.nan, random.normal(50, 10, n_rows).round(place % 5))

    columns = {f"measure_{place}": column(place) for place in range(n_columns)}
    pd.DataFrame(columns | {"died": random.integers(0, 2, n_rows)}).to_csv(path, index=False)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the synthetic data")
    seed = parser.parse_args(argv).seed
    with tempfile.TemporaryDirectory() as scratch:
        for n_rows, n_columns in SHAPES:
            write_table(path := Path(scratch, "table.csv"), n_rows, n_columns, seed)
            loaded = measure("-c", LOAD, path)
            cost = f"{float(loaded.output):.1f} s of CPU, {loaded.gigabytes:.2f} GB"
            print(f"Reading {n_rows:,} rows of {n_columns:,} columns: {cost}", flush=True)


if __name__ == "__main__":
    main()
