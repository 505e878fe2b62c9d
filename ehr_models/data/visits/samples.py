"""What MPLite learns from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ehr_models.data.codes.outcomes import matching
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.protocol import Dataset
from ehr_models.ragged import Ragged


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """What training patients' records hold, sorted. A code's or a lab item's number is its place here."""

    codes: tuple[str, ...]  # ICD codes have no dot, and those of another system are SYSTEM:CODE
    labs: tuple[str, ...]
    system: str = "ICD-9"  # of the codes: that, "ICD-10" or "other"


@dataclass(frozen=True, eq=False, kw_only=True)
class Histories:
    """One sample per patient: every visit but the last, and what the last one brought.

    Codes outside the vocabulary are numbered from `len(vocabulary.codes)` up, afresh in each split. Networks skip
    them, but they count among the answers, and a patient's own history can predict them.
    """

    patients: np.ndarray
    visits: Ragged  # per patient: its rows of `codes` and `days`, oldest first, at least one
    codes: Ragged  # per visit: its distinct codes, ascending
    days: np.ndarray  # per visit: days from its admission to the last input admission (paper: the target admission)
    labs: Ragged  # per patient: the vocabulary's lab items whose latest result before the cut-off is abnormal
    targets: CodeTargets | ClassTargets
    outcome: tuple[str, ...] = ()  # with classes: the prefixes that make a target code the second
    vocabulary: Vocabulary
    groups: Mapping[str, np.ndarray]

    @property
    def outcome_codes(self) -> np.ndarray:
        """Which of the vocabulary's codes mean the outcome."""
        return matching(self.outcome, self.vocabulary.codes, self.vocabulary.system)


@dataclass(frozen=True, eq=False, kw_only=True)
class LabPool:
    """Pretraining rows: abnormal labs, and the diagnoses that go with them. No validation or test patient is here."""

    labs: Ragged
    codes: Ragged
    vocabulary: Vocabulary
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class NextVisitData(Dataset[Histories]):
    pool: LabPool
