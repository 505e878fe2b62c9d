"""What makes a study the one that it is, and how its MLflow runs are tagged."""

from collections.abc import Sequence
from typing import Any

from ehr_models.protocol import Dataset
from studies.engine.options import RunOptions


def identity_of(model: str, options: RunOptions, /, **facts: Any) -> dict[str, Any]:
    """`facts` are whatever else its scores depend on, and its runs' keys do not cover."""
    return {
        "model": model,
        **facts,
        "protocol": options.protocol,
        "split_seed": options.split_seed,
        "seed": options.seed,
    }


def tags_of(datasets: Sequence[Dataset[Any]]) -> dict[str, str]:
    sources, synthetic = dict.fromkeys(data.source for data in datasets), any(data.synthetic for data in datasets)
    tags = {"data": ", ".join(sources), "synthetic": str(synthetic).lower()}
    return tags | ({"data_fingerprint": datasets[0].fingerprint} if len(datasets) == 1 else {})
