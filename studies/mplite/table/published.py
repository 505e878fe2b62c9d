"""The paper's own figures, which are set beside ours only on the databases that it used."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from studies.mplite.table.cells import Cell

# MIMIC-III has 46,520 patients and every release of MIMIC-IV more than 150,000. The open demos have 100.
FULL_FROM_PATIENTS = {"MIMIC-III": 46_000, "MIMIC-IV": 150_000}


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("published.toml").read_text("utf-8"))


def published(cell: Cell) -> dict[str, dict[str, float]]:
    """The "mean" and "sd" of each metric, as fractions. Empty where the paper has no such cell."""
    data, (head, backbone, arm) = cell.study.data, cell.row
    full = data.source in FULL_FROM_PATIENTS and data.counts["patients"] >= FULL_FROM_PATIENTS[data.source]
    if data.synthetic or not full or head != "plain" or arm not in _table()[data.source][backbone]:
        return {}
    return {
        metric: {"mean": round(mean / 100, 4), "sd": round(sd / 100, 4)}
        for metric, (mean, sd) in zip(_table()["metrics"], _table()[data.source][backbone][arm], strict=True)
        if metric in data.test.targets.metrics
    }
