"""The test split's patients and answers, kept beside the predictions so that scoring again needs no data."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, CodeTargets, NumberTargets
from ehr_models.protocol import Split
from ehr_models.ragged import Ragged
from ehr_models.storage import replacing
from studies.engine.storage.folder import Folder


def save_answers(folder: Folder, test: Split, fold: int = 0) -> None:
    arrays, targets = {"patients": np.array(test.patients.tolist())}, test.targets
    if isinstance(targets, ClassTargets):
        arrays |= {"labels": targets.labels, "classes": np.array(targets.classes)}
    elif isinstance(targets, CodeTargets):
        arrays |= {"codes": targets.codes.values, "offsets": targets.codes.offsets}
    elif isinstance(targets, NumberTargets):
        arrays["values"] = targets.values
    else:
        return
    with replacing(_path(folder, fold)) as file:
        np.savez(file, allow_pickle=False, **arrays)


def load_answers(folder: Folder, fold: int = 0) -> tuple[np.ndarray, ClassTargets | CodeTargets | NumberTargets]:
    """Each test sample's patient, and the answers."""
    if not _path(folder, fold).exists():
        raise InputError(
            f"{folder.private} lacks the test answers. MLflow never has them: use the folder that the study ran in."
        )
    with np.load(_path(folder, fold)) as stored:
        if "values" in stored:
            return stored["patients"], NumberTargets(stored["values"])
        if "labels" in stored:
            return stored["patients"], ClassTargets(stored["labels"], tuple(stored["classes"].tolist()))
        return stored["patients"], CodeTargets(Ragged(stored["codes"], stored["offsets"]))


def predictions_of(folder: Folder, run_ids: Iterable[str], split: str = "test") -> list[np.ndarray]:
    predictions = []
    for run_id in run_ids:
        with np.load(folder.predictions(run_id)) as stored:
            predictions.append(stored[split])
    return predictions


def _path(folder: Folder, fold: int) -> Path:
    return folder.private / f"test_answers{f'_of_fold_{fold}' * bool(fold)}.npz"


def valid_predictions(folder: Folder, run_id: str) -> np.ndarray | None:
    """A trial keeps none."""
    return predictions_of(folder, [run_id], "valid")[0] if folder.predictions(run_id).exists() else None
