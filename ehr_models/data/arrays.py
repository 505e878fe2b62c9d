"""Any labelled arrays as a dataset that is split by patient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ehr_models.data.copies import copy_notes, units_of
from ehr_models.data.splits import SPLITS, by_rarity, read_split_file, split_patients
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, NumberTargets
from ehr_models.protocol import Dataset
from ehr_models.storage import digest


@dataclass(frozen=True, eq=False, kw_only=True)
class ArraySplit:
    patients: np.ndarray
    inputs: np.ndarray  # a row for each sample, of any shape: float32, or int64 for whole numbers
    targets: ClassTargets | NumberTargets
    groups: Mapping[str, np.ndarray]


def split_arrays(
    inputs: np.ndarray,
    labels: np.ndarray,
    patients: np.ndarray,
    *,
    source: str,
    groups: Mapping[str, np.ndarray] | None = None,
    shares: Sequence[float] = (65, 15, 20),
    split_seed: int = 0,
    split_file: Path | None = None,
    synthetic: bool = False,
    regression: bool = False,
) -> Dataset[ArraySplit]:
    """Each array has a row for each sample. The classes are the sorted labels: of two, the second is positive."""
    inputs, labels, patients = map(np.asarray, (inputs, labels, patients))
    patients = patients if patients.dtype.kind in "iu" else patients.astype(str)
    groups = {name: np.asarray(members, str) for name, members in (groups or {}).items()}
    for name, array in {"labels": labels, "patients": patients, **groups}.items():
        if array.shape != inputs.shape[:1]:
            raise InputError(
                f"There are {len(inputs):,} inputs, but {name} has the shape {array.shape}. Give one each."
            )
    if inputs.dtype.kind not in "biuf" or not np.isfinite(inputs).all() or (labels != labels).any():
        raise InputError("The inputs must be finite numbers, and no label NaN. Fill in or remove what is missing.")
    inputs = inputs.astype(np.int64 if inputs.dtype.kind in "iu" else np.float32, copy=False)
    if regression and (labels.dtype.kind not in "iuf" or not np.isfinite(labels).all() or len(set(labels)) < 2):
        raise InputError("For regression the labels must be finite numbers, and not all the same.")
    names, numbers = (labels[:0], labels.astype(float)) if regression else np.unique(labels, return_inverse=True)
    classes = tuple(map(str, names.tolist()))
    targets = NumberTargets(numbers) if regression else ClassTargets(numbers, classes)
    strata = None if regression else by_rarity(numbers)
    units = units_of(inputs, numbers, patients)
    splits = read_split_file(split_file, patients) if split_file else split_patients(units, shares, split_seed, strata)
    notes = [f"The positive class is {classes[1]!r}."] if len(classes) == 2 else []

    parts = {}
    for split, name in enumerate(SPLITS):
        rows = splits == split
        if not regression and (held := len(np.unique(numbers[rows]))) < max(2, len(classes)):
            raise InputError(
                f"The {name} split has {held} of the {len(classes):,} classes, and needs all of at least two. "
                "Give labels that are classes, with several patients in each, or regression=True."
            )
        parts[name] = ArraySplit(
            patients=patients[rows],
            inputs=inputs[rows],
            targets=targets.take(rows),
            groups={kind: members[rows] for kind, members in groups.items()},
        )
    return Dataset(
        train=parts["train"],
        valid=parts["valid"],
        test=parts["test"],
        source=source,
        fingerprint=digest(inputs, numbers, classes, patients, splits),
        counts={"patients": len(np.unique(patients)), "samples": len(inputs)}
        | {f"{name}_samples": len(part.targets) for name, part in parts.items()},
        synthetic=synthetic,
        notes=(*notes, *copy_notes(units, patients, splits)),
    )
