"""How often other studies have scored a study's test patients."""

import csv
import json
import zipfile
from contextlib import suppress
from typing import Any

from ehr_models.protocol import Dataset
from studies.engine.storage.folder import Folder
from studies.engine.storage.split import SPLITS, load_split

DAMAGE = OSError, ValueError, TypeError, AttributeError, KeyError, EOFError, csv.Error, zipfile.BadZipFile


def looks_elsewhere(folder: Folder, data: Dataset[Any]) -> int:
    """By the studies under the same --out that had this kind of data, and any of these patients in their test split."""
    tested = (data.train, data.valid) if data.design.folds else (data.test,)  # with folds, everyone is
    patients, looks = {str(patient) for split in tested for patient in split.patients.tolist()}, 0
    for other in (Folder(path.parent) for path in folder.path.parent.glob(f"*/{folder.manifest.name}")):
        with suppress(*DAMAGE):  # another study's files, or another user's, may not cost this one its result
            summary = json.loads(other.summary.read_text()) if other.name != folder.name else {}
            for task in (summary, *summary.get("tasks", {}).values()):  # some studies have several
                same = task.get("data_fingerprint") == data.fingerprint
                alike = (task.get("data"), task.get("synthetic", data.synthetic)) == (data.source, data.synthetic)
                if same or (alike and patients.intersection(_tested(other, folds="folds" in task))):
                    looks += task.get("times_test_was_scored", 0)
    return looks


def _tested(folder: Folder, *, folds: bool) -> list[str]:
    split = load_split(folder)
    return [one for name in (SPLITS if folds else ("test",)) for one in split.patients[name]] if split else []
