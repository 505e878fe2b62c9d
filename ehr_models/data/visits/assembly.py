"""What every reader ends in: visits, diagnosis rows and a stream of lab rows become timelines."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ehr_models.data.visits.latest_labs import LatestLabs
from ehr_models.data.visits.timelines import Protocol, Timelines, distinct_per_row, lab_cutoffs
from ehr_models.errors import InputError
from ehr_models.ragged import Ragged
from ehr_models.storage import Arrays

NOWHERE = -1
NO_TIME = 2**62  # later than any cut-off


class Diagnoses(NamedTuple):
    written: np.ndarray  # the distinct codes, "" among them
    standard: list[str]  # what each is called in `system`, or "" if nothing
    system: str
    kinds: np.ndarray  # per row: its place in `written`
    visits: np.ndarray  # per row: its place among the visits, or NOWHERE


class LabRows(NamedTuple):
    patient: np.ndarray  # a place among the patients, or NOWHERE
    item: np.ndarray  # a number
    time: np.ndarray  # microseconds from 1970, or NO_TIME
    abnormal: np.ndarray


def assemble(
    patients: Arrays,
    visits: Ragged,
    admitted: np.ndarray,
    discharged: np.ndarray,
    diagnoses: Diagnoses,
    labs: Iterable[LabRows] | None,
    *,
    protocol: Protocol,
    counts: Mapping[str, int],
    lab_name: Callable[[int], str] = str,
) -> Timelines:
    """`patients` is as `read_patients` gives it, and `labs` is None if the source has none."""
    seen = np.flatnonzero(visits.lengths)
    if not len(seen):
        raise InputError("No admission is left to study. Check that the table of admissions or visits is whole.")
    codes, code_names, code_counts = _codes(diagnoses, len(admitted))
    cutoffs = np.full(len(visits) + 1, NO_TIME)  # the spare one is NOWHERE's
    cutoffs[seen] = lab_cutoffs(visits.take(seen), admitted, discharged, protocol).astype("M8[us]").astype(np.int64)
    latest = LatestLabs(len(visits))
    lab_counts = {} if labs is None else _reduce(labs, cutoffs, latest)
    measured, abnormal, lab_names = latest.finish(lab_name)
    return Timelines(
        patients=patients["subject_id"],
        sex=patients["sex"],
        born=patients["born"],
        visits=visits,
        admitted=admitted,
        discharged=discharged,
        codes=codes,
        code_names=code_names,
        code_system=diagnoses.system,
        labs=measured,
        abnormal_labs=abnormal,
        lab_names=lab_names,
        counts={**counts, **code_counts, **lab_counts},
    )


def places_in(keys: np.ndarray, wanted: np.ndarray, *, ascending: bool = False) -> np.ndarray:
    """Where each of `wanted` is among the distinct numbers `keys`, or NOWHERE."""
    if not len(keys):
        return np.full(len(wanted), NOWHERE)
    if ascending:
        places = np.searchsorted(keys[:-1], wanted)
    else:
        order = np.argsort(keys)
        places = order[np.searchsorted(keys[order][:-1], wanted)]
    return np.where(keys[places] == wanted, places, NOWHERE)


def _codes(rows: Diagnoses, n_visits: int) -> tuple[Ragged, np.ndarray, dict[str, int]]:
    standard = np.array(rows.standard, str)
    names = np.unique(standard[standard != ""])
    known, blank, coded = rows.visits != NOWHERE, (rows.written == "")[rows.kinds], (standard != "")[rows.kinds]
    counts = {
        "diagnosis_rows": len(known),
        "diagnosis_rows_without_admission": int(np.count_nonzero(~known)),
        "diagnosis_rows_without_code": int(np.count_nonzero(known & blank)),
        "unmapped_icd10_rows": int(np.count_nonzero(known & ~blank & ~coded)),
    }
    used = known & coded
    places = np.searchsorted(names, standard)[rows.kinds[used]]
    return distinct_per_row(rows.visits[used], places, n_visits), names, counts


def _reduce(labs: Iterable[LabRows], cutoffs: np.ndarray, latest: LatestLabs) -> dict[str, int]:
    """Give `latest` the rows from before their patient's cut-off, and count the rest."""
    totals = np.zeros(4, np.int64)
    for patient, item, time, abnormal in labs:
        cutoff = cutoffs[patient]
        known, undated, before = cutoff != NO_TIME, time == NO_TIME, cutoff - time
        used = known & (before > 0)
        latest.add(patient[used], item[used], before[used] // 1_000_000, abnormal[used])
        left_out = ~known, known & undated, known & ~undated & ~used
        totals += np.array([len(used), *(np.count_nonzero(rows) for rows in left_out)])
    fates = "", "_of_patients_without_admission", "_without_time", "_from_cutoff_on"
    return {f"lab_rows{fate}": int(total) for fate, total in zip(fates, totals, strict=True)}
