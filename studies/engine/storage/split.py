"""Who is in which split. It stays in the study's private folder."""

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ehr_models.protocol import Dataset
from ehr_models.storage import replacing
from studies.engine.storage.folder import Folder

PATIENTS, ROWS = "split.csv", "split_rows.npz"
SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class StoredSplit:
    patients: Mapping[str, list[str]]  # by split
    rows: Mapping[str, np.ndarray]  # a digest of each row, by split, if the study is of a table


def save_split(folder: Folder, data: Dataset[Any], row_digests: Mapping[str, np.ndarray] = {}) -> None:
    """The patients are written in the form that --split-file reads."""
    with replacing(folder.private / PATIENTS) as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(["patient", "split"])
        for name in SPLITS:
            writer.writerows((patient, name) for patient in dict.fromkeys(getattr(data, name).patients.tolist()))
    if row_digests:
        with replacing(folder.private / ROWS) as file:
            np.savez(file, allow_pickle=False, **row_digests)


def load_split(folder: Folder) -> StoredSplit | None:
    if not (folder.private / PATIENTS).exists():
        return None
    with (folder.private / PATIENTS).open(encoding="utf-8", newline="") as file:
        listed = list(csv.reader(file))
    patients = {name: [row[0] for row in listed if row[1:] == [name]] for name in SPLITS}
    if not (folder.private / ROWS).exists():
        return StoredSplit(patients, {})
    with np.load(folder.private / ROWS) as stored:
        return StoredSplit(patients, dict(stored))
