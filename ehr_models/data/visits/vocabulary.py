"""The names that a model may keep. Free text, or a local code, could point to the one patient who had it."""

import re

import numpy as np

from ehr_models.data.splits import FEWEST_SHARING
from ehr_models.data.visits.timelines import Timelines
from ehr_models.ragged import Ragged, distinct_per_row

MIMIC_ITEM, LOINC = re.compile(r"5[0-4]\d{3}"), re.compile(r"(\d{1,7})-(\d)")


def codes_of(timelines: Timelines, who: np.ndarray) -> tuple[tuple[str, ...], int]:
    """Those of the patients at places `who`, and how many more are too rare."""
    visits = timelines.visits.take(who)
    codes = timelines.codes.take(visits.values)
    per_patient = distinct_per_row(visits.owners[codes.owners], codes.values, len(who))
    return _kept(timelines.code_names, timelines.public_codes, per_patient)


def labs_of(timelines: Timelines, who: np.ndarray) -> tuple[tuple[str, ...], int]:
    public = np.array(list(map(is_public_lab, timelines.lab_names.tolist())), bool)
    return _kept(timelines.lab_names, public, timelines.labs.take(who))


def is_public_lab(name: str) -> bool:
    """A LOINC code, whose last digit is Luhn's check, or an item of MIMIC's.

    >>> [is_public_lab(name) for name in ("2160-0", "2160-1", "50912", "creatinine")]
    [True, False, True, False]
    """
    if loinc := LOINC.fullmatch(name):
        digits = map(int, reversed(loinc[1] + loinc[2]))
        return sum(sum(divmod(digit * (1 + place % 2), 10)) for place, digit in enumerate(digits)) % 10 == 0
    return bool(MIMIC_ITEM.fullmatch(name))


def _kept(names: np.ndarray, public: np.ndarray, per_patient: Ragged) -> tuple[tuple[str, ...], int]:
    patients = np.bincount(per_patient.values, minlength=len(names))
    kept = patients >= np.where(public, 1, FEWEST_SHARING)
    return tuple(names[kept].tolist()), int(np.count_nonzero(patients[~kept]))
