"""Patients' visits and labs, whatever they were read from."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from ehr_models.ragged import Ragged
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
    written: Ragged  # per visit: distinct places in `written_names`, ascending
    written_names: np.ndarray  # sorted, each in the system that it was written in, as outcomes are matched
    codes: Ragged  # per visit: distinct places in `code_names`, ascending
    code_names: np.ndarray  # sorted, and mapped to `code_system` where they can be
    public_codes: np.ndarray  # for each of those, whether it is from a published vocabulary
    code_system: str  # "ICD-9", "ICD-10" or "other"
    labs: Ragged  # per patient: the places in `lab_names` of what was measured before its cut-off, ascending
    abnormal_labs: Ragged  # per patient: those of them whose latest result was abnormal
    lab_names: np.ndarray  # sorted
    counts: Mapping[str, int]  # what was read, and what became of rows that are not here

    @property
    def has_labs(self) -> bool:
        return "lab_rows" in self.counts

    def with_next_visit(self, admitted: np.ndarray | None = None) -> "Timelines":
        """Everyone's visits end with one of which nothing is known, unless when each begins."""
        visits, count = self.visits, len(self.visits)
        times = np.full(count, np.datetime64("NaT", "s")) if admitted is None else admitted
        rows = np.insert(visits.values, visits.offsets[1:], len(self.admitted) + np.arange(count))
        written, codes = (
            Ragged(one.values, np.pad(one.offsets, (0, count), "edge")) for one in (self.written, self.codes)
        )
        return replace(
            self,
            visits=Ragged(rows, visits.offsets + np.arange(count + 1)),
            admitted=np.append(self.admitted, times),
            discharged=np.append(self.discharged, times),
            written=written,
            codes=codes,
        )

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


def with_diagnoses(visits: Ragged, codes: Ragged) -> Ragged:
    """Each patient's visits that have a code or, if none has, the last."""
    kept = codes.lengths[visits.values] > 0
    kept[visits.offsets[1:][(visits.keep(kept).lengths == 0) & (visits.lengths > 0)] - 1] = True
    return visits.keep(kept)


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
