"""Patients' visits and labs, whatever they were read from."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from ehr_models.ragged import Ragged, offsets_of
from ehr_models.storage import Arrays

Protocol = Literal["sound", "paper", "forecast"]  # a forecast holds no visit out, so nothing is trained under it


@dataclass(frozen=True, eq=False, kw_only=True)
class Timelines:
    """Everyone in a source, before any cohort rule, in an order that the source's row order does not affect."""

    patients: np.ndarray  # ascending
    sex: np.ndarray
    born: np.ndarray  # times are datetime64[s]
    visits: Ragged  # per patient: its rows of `admitted`, `discharged` and `codes`, oldest first, maybe none
    admitted: np.ndarray
    discharged: np.ndarray
    codes: Ragged  # per visit: distinct places in `code_names`, ascending
    code_names: np.ndarray  # sorted
    code_system: str = "ICD-9"  # or "ICD-10" or "other"
    labs: Ragged  # per patient: the places in `lab_names` of what was measured before its cut-off, ascending
    abnormal_labs: Ragged  # per patient: those of them whose latest result was abnormal
    lab_names: np.ndarray  # sorted
    counts: Mapping[str, int]  # what was read, and what became of rows that are not here

    @property
    def has_labs(self) -> bool:
        return "lab_rows" in self.counts

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {}
        for name, part in vars(self).items():
            if isinstance(part, Ragged):
                arrays |= {name: part.values, f"{name}.offsets": part.offsets}
            elif isinstance(part, Mapping):
                arrays |= {name: np.array(list(part.values())), f"{name}.keys": np.array(list(part))}
            else:
                arrays[name] = np.asarray(part)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Timelines":
        def part(name: str) -> Any:
            if f"{name}.offsets" in arrays:
                return Ragged(arrays[name], arrays[f"{name}.offsets"])
            if f"{name}.keys" in arrays:
                return dict(zip(arrays[f"{name}.keys"].tolist(), arrays[name].tolist(), strict=True))
            return arrays[name] if arrays[name].ndim else arrays[name].item()

        return cls(**{field.name: part(field.name) for field in fields(cls)})


def lab_cutoffs(visits: Ragged, admitted: np.ndarray, discharged: np.ndarray, protocol: Protocol) -> np.ndarray:
    """For each patient, all of whom have a visit, the time before which labs may be used."""
    last = visits.values[visits.offsets[1:] - 1]
    if protocol == "paper":
        return admitted[last]
    if protocol == "forecast":
        return discharged[last]
    returning = visits.lengths > 1
    last_input = visits.values[visits.offsets[1:] - 1 - returning]
    # Admissions can overlap, and nothing from the target's may be seen.
    return np.where(returning, np.minimum(discharged[last_input], admitted[last]), discharged[last])


def distinct_per_row(owners: np.ndarray, values: np.ndarray, n_rows: int) -> Ragged:
    """Pairs of a row and a value, in any order, as each row's distinct values, ascending.

    >>> distinct_per_row(np.array([2, 0, 2, 2]), np.array([7, 1, 3, 7]), 3).tolist()
    [[1], [], [3, 7]]
    """
    pairs = np.sort(owners.astype(np.int64) << 32 | values)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return Ragged(pairs & 0xFFFFFFFF, offsets_of(np.bincount(pairs >> 32, minlength=n_rows)))
