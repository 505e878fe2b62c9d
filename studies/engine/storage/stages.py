"""The cache of shared stages' weights, which all studies under one --out use."""

from pathlib import Path

from ehr_models.storage import replacing
from studies.engine.jobs import Epoch, Job
from studies.engine.storage import bundle


def load_stage(cache: Path, stage: Job) -> tuple[list[Epoch], bytes] | None:
    """Its curve and its weights."""
    path = cache / f"{stage.key}.zip"
    cached = bundle.unpack(path.read_bytes() if path.exists() else None, "weights")
    return cached and (cached[0]["curve"], cached[1][0])


def save_stage(cache: Path, stage: Job, curve: list[Epoch], weights: bytes) -> None:
    with replacing(cache / f"{stage.key}.zip") as file:
        file.write(bundle.pack({"curve": curve}, weights=weights))
