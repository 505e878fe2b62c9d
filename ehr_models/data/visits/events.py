"""Timelines from streams of rows that name patients, visits and lab items by text. Plain tables and MEDS share this."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from ehr_models.data.codes.systems import unify
from ehr_models.data.files.headers import fold, identifier, lab_name
from ehr_models.data.files.scan import Column
from ehr_models.data.groups import SEXES
from ehr_models.data.visits.assembly import NOWHERE, Diagnoses, LabRows, assemble, places_in
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.ragged import Ragged, offsets_of
from ehr_models.storage import Arrays

UNKNOWN_TIME = -(2**63)  # NaT
ABNORMAL = ("abnormal", "a", "aa", "high", "h", "hh", "low", "l", "ll", "critical", "yes", "y", "true", "1", "1.0")
NORMAL = ("normal", "n", "delta", "no", "false", "0", "0.0")
FLAG = Column(
    "flag",
    "text",
    optional=True,
    choices=ABNORMAL + NORMAL,
    headings=("flag", "abnormal", "abnormal_flag", "interpretation"),
)
IS_ABNORMAL = f"coalesce(flag IN {ABNORMAL}, false)::TINYINT"
ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)

Stream = Iterable[Arrays]  # as `Scanner.stream` gives


class Numbering(dict[str, int]):
    """Numbers for identifiers, in order of appearance."""

    def __init__(self, where: Path, spelled: Callable[[str], str] = identifier) -> None:
        self.where, self.spelled = where, spelled

    def add(self, batch: Arrays, column: str) -> np.ndarray:
        numbers = [self.setdefault(name, len(self)) for name in self._names(batch, column)]
        return np.array(numbers, np.int64)[batch[column]]

    def find(self, batch: Arrays, column: str) -> np.ndarray:
        return np.array([self.get(name, NOWHERE) for name in self._names(batch, column)], np.int64)[batch[column]]

    def _names(self, batch: Arrays, column: str) -> Iterator[str]:
        for text in batch[f"{column}.values"]:
            if text not in self and ROUNDED.fullmatch(text := self.spelled(text)):
                raise InputError(
                    f"{self.where}: a spreadsheet has rounded the {column} column to the form 1.23E+11, which merges "
                    "different ones. Export it again as text."
                )
            yield text


def timelines_from(
    where: Path, *, people: Stream, visits: Stream, diagnoses: Stream, labs: Stream | None, protocol: Protocol
) -> Timelines:
    """Each stream is read once. Times are microseconds from 1970, and an absent text is "".

    people: patient, sex, born (or UNKNOWN_TIME)
    visits: patient, visit, admitted, discharged (or UNKNOWN_TIME)
    diagnoses: patient (or ""), visit, code, system
    labs: patient, item, time (or NO_TIME), abnormal
    """
    patient_numbers, visit_numbers, items = Numbering(where), Numbering(where), Numbering(where, lab_name)
    owners, keys, admitted, discharged = _columns(
        4,
        (
            (
                patient_numbers.add(rows, "patient"),
                visit_numbers.add(rows, "visit"),
                rows["admitted"],
                rows["discharged"],
            )
            for rows in visits
        ),
    )
    if repeats := len(keys) - len(np.unique(owners << 32 | keys)):
        raise InputError(f"{where}: {repeats:,} of the visits repeat a patient's visit. Keep one row for each.")
    patients, places = _patients(where, people, patient_numbers)
    owners = places[owners]
    admitted, discharged = (times.view("M8[us]").astype("M8[s]") for times in (admitted, discharged))
    open_ended = np.isnat(discharged)
    discharged[open_ended] = admitted[open_ended].astype("M8[D]") + np.timedelta64(1, "D")
    # Shorter names first, so that visit 9 precedes visit 10 of the same day.
    ranks = np.argsort([visit_numbers[name] for name in sorted(visit_numbers, key=lambda name: (len(name), name))])
    order = np.lexsort((ranks[keys], discharged, admitted, owners))
    owners, keys = owners[order], keys[order]

    def lab_rows(batches: Stream) -> Iterator[LabRows]:
        for rows in batches:
            patient = places[patient_numbers.find(rows, "patient")]
            yield LabRows(patient, items.add(rows, "item"), rows["time"], rows["abnormal"])
        item_names.extend(items)

    item_names: list[str] = []
    n_patients = len(patient_numbers)
    return assemble(
        patients,
        Ragged(np.arange(len(owners)), offsets_of(np.bincount(owners, minlength=n_patients))),
        admitted[order],
        discharged[order],
        _diagnoses(where, diagnoses, patient_numbers, places, visit_numbers, owners, keys),
        None if labs is None else lab_rows(labs),
        protocol=protocol,
        counts={"patients": n_patients, "admissions": len(owners), "admissions_without_end": int(open_ended.sum())},
        lab_name=item_names.__getitem__,
    )


def _patients(where: Path, people: Stream, numbers: Numbering) -> tuple[Arrays, np.ndarray]:
    """Everyone in order, and each number's place in that order, followed by NOWHERE's."""
    sexes = ["female", "male", "unknown"]

    def sex_of(rows: Arrays) -> np.ndarray:
        named = [sexes.index(SEXES.get(fold(text), "unknown")) for text in rows["sex.values"]]
        return np.array(named, np.int64)[rows["sex"]]

    listed, sex, born = _columns(3, ((numbers.add(rows, "patient"), sex_of(rows), rows["born"]) for rows in people))
    if repeats := len(listed) - len(np.unique(listed)):
        raise InputError(f"{where}: {repeats:,} of the patients' rows repeat a patient. Keep one row for each.")
    names = np.array(list(numbers), str)
    if all(re.fullmatch("[0-9]{1,18}", name) for name in numbers):
        names = names.astype(np.int64)
    order = np.argsort(names)
    rows = places_in(listed, order)
    patients = {
        "subject_id": names[order],
        "sex": np.array(sexes)[np.append(sex, sexes.index("unknown"))[rows]],
        "born": np.append(born, UNKNOWN_TIME)[rows].view("M8[us]").astype("M8[s]"),
    }
    return patients, np.append(np.argsort(order), NOWHERE)


def _diagnoses(
    where: Path,
    stream: Stream,
    patients: Numbering,
    places: np.ndarray,
    visits: Numbering,
    owners: np.ndarray,
    keys: np.ndarray,
) -> Diagnoses:
    """`owners` and `keys` hold each visit's patient, as a place, and its number in `visits`."""
    kinds: dict[tuple[str, str], int] = {}
    owner_of_key = np.full(len(visits) + 1, NOWHERE)
    owner_of_key[keys] = owners

    def numbered(rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
        key, unnamed = visits.find(rows, "visit"), (rows["patient.values"] == "")[rows["patient"]]
        if len(visits) < len(keys) and unnamed.any():
            raise InputError(f"{where}: several patients' visits have one name, so give each diagnosis its patient.")
        owner = np.where(unnamed, owner_of_key[key], places[patients.find(rows, "patient")])
        codes, systems = rows["code.values"], rows["system.values"]
        pairs, pair_of_row = np.unique(rows["code"] * np.int64(len(systems)) + rows["system"], return_inverse=True)
        written = zip(codes[pairs // len(systems)], systems[pairs % len(systems)], strict=True)
        return owner << 32 | key, np.array([kinds.setdefault(one, len(kinds)) for one in written], np.int64)[
            pair_of_row
        ]

    visit_of_row, kind_of_row = _columns(2, map(numbered, stream))
    codes = [code for code, _ in kinds]
    standard, system = unify(codes, [label for _, label in kinds], where)
    return Diagnoses(np.array(codes, str), standard, system, kind_of_row, places_in(owners << 32 | keys, visit_of_row))


def _columns(count: int, batches: Iterable[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip([np.empty(0, np.int64)] * count, *batches, strict=True)]
