"""Every row of the CPU table in docs/performance.md, one after another. Run nothing else meanwhile.

python -m benchmarks icu_stays.csv --out DIR [--seed N]
"""

import argparse

from benchmarks import commands, ipdm_grids, preparing, results, search_efficiency, tables, yardstick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("icu_stays", help="icu_stays.csv")
    parser.add_argument("--out", required=True, help="keeps the exhaustive grids, for later runs")
    parser.add_argument("--seed", default="1", help="of the synthetic data")
    flags = parser.parse_args()
    seed = ["--seed", flags.seed]
    yardstick.main(seed)
    ipdm_grids.main([flags.icu_stays])
    commands.main(seed)
    preparing.main(seed)
    tables.main(seed)
    results.main(seed)
    search_efficiency.main([*seed, "--out", flags.out])


if __name__ == "__main__":
    main()
