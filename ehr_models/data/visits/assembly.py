"""What every reader ends in: visits, diagnosis rows and a stream of lab rows become timelines."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ehr_models.data.codes.naming import NOWHERE, Coding, Diagnoses, name_codes
from ehr_models.data.visits.latest_labs import LatestLabs
from ehr_models.data.visits.timelines import Protocol, Timelines, lab_cutoffs, with_diagnoses
from ehr_models.errors import InputError
from ehr_models.ragged import Ragged
from ehr_models.storage import Arrays

NO_TIME = 2**62  # later than any cut-off


class LabRows(NamedTuple):
    patient: np.ndarray  # a place among the patients, or NOWHERE
    item: np.ndarray  # a number, or NOWHERE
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
    coding: Coding,
    counts: Mapping[str, int],
    lab_name: Callable[[int], str] = str,
    join_twins: bool = True,
    as_in_mimic: bool = False,
) -> Timelines:
    """`patients` is as `read_patients` gives it, `visits` are in order of start and then of end, and `labs` is None
    if the source has none. `as_in_mimic`, no visit is skipped, as the paper skips none.
    """
    seen = np.flatnonzero(visits.lengths)
    if not len(seen):
        raise InputError("No admission is left to study. Check that the table of admissions or visits is whole.")
    faults = {}
    if join_twins:
        visits, diagnoses, faults["twin_admissions"] = _without_twins(visits, admitted, diagnoses)
    coded = name_codes(diagnoses, len(admitted), coding)
    if not as_in_mimic:
        faults["admissions_without_diagnosis"] = int(np.count_nonzero(coded.codes.lengths[visits.values] == 0))
        visits = with_diagnoses(visits, coded.codes)
    if not as_in_mimic and protocol != "forecast":
        # A stay's codes are known when it ends. One that outlasts the start of the predicted visit holds its answer.
        last = visits.values[visits.offsets[1:][visits.owners] - 1]
        known = (discharged[visits.values] <= admitted[last]) | (visits.values == last)
        visits, faults["admissions_overlapping_the_last"] = visits.keep(known), int(np.count_nonzero(~known))
    placed, blank = diagnoses.visits != NOWHERE, np.array([not cell for cell in diagnoses.cells], bool)
    code_counts = {
        **{name: count for name, count in faults.items() if count},
        "diagnosis_rows": len(placed),
        "diagnosis_rows_without_admission": int(np.count_nonzero(~placed)),
        "diagnosis_rows_without_code": int(np.count_nonzero(placed & blank[diagnoses.kinds])),
        **coded.counts,
    }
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
        written=coded.written,
        written_names=coded.written_names,
        codes=coded.codes,
        code_names=coded.names,
        public_codes=coded.public,
        code_system=coded.system,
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


def _without_twins(visits: Ragged, admitted: np.ndarray, diagnoses: Diagnoses) -> tuple[Ragged, Diagnoses, int]:
    """A patient's visits that begin together are one, with all their diagnoses: neither is history to the other."""
    rows, owners = visits.values, visits.owners
    is_last = np.append((np.diff(owners) != 0) | (admitted[rows[1:]] != admitted[rows[:-1]]), True)
    joined = np.append(np.arange(len(admitted)), NOWHERE)
    joined[rows] = rows[is_last][np.cumsum(is_last) - is_last]
    return visits.keep(is_last), diagnoses._replace(visits=joined[diagnoses.visits]), int(np.count_nonzero(~is_last))


def _reduce(labs: Iterable[LabRows], cutoffs: np.ndarray, latest: LatestLabs) -> dict[str, int]:
    """Give `latest` the rows from before their patient's cut-off, and count the rest."""
    totals, unnamed = np.zeros(4, np.int64), 0
    for patient, item, time, abnormal in labs:
        if item.min(initial=0) == NOWHERE:
            unnamed += int(np.count_nonzero(item == NOWHERE))
            patient, item, time, abnormal = (column[item != NOWHERE] for column in (patient, item, time, abnormal))
        cutoff = cutoffs[patient]
        known, undated, before = cutoff != NO_TIME, time == NO_TIME, cutoff - time
        used = known & (before > 0)
        latest.add(patient[used], item[used], before[used] // 1_000_000, abnormal[used])
        left_out = ~known, known & undated, known & ~undated & ~used
        totals += np.array([len(used), *(np.count_nonzero(rows) for rows in left_out)])
    fates = "", "_of_patients_without_admission", "_without_time", "_from_cutoff_on"
    counts = {f"lab_rows{fate}": int(total) for fate, total in zip(fates, totals, strict=True)}
    return counts | ({"lab_rows": counts["lab_rows"] + unnamed, "lab_rows_without_item": unnamed} if unnamed else {})
