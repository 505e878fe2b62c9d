"""Timelines from streams of rows that name patients, visits and lab items by text. Plain tables and MEDS share this."""

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ehr_models.data.codes.naming import NOWHERE, Coding, Diagnoses
from ehr_models.data.files.headers import fold, identifier, lab_name
from ehr_models.data.groups import SEXES
from ehr_models.data.visits.assembly import LabRows, assemble, places_in
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.ragged import Ragged, offsets_of
from ehr_models.storage import Arrays

UNKNOWN_TIME = -(2**63)  # NaT
ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
DOTTED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")

Stream = Iterable[Arrays]  # as `Scanner.stream` gives
Locate = Callable[[str, int | None], str]  # a table's name, and perhaps a row's number, as a message gives them


class Numbering(dict[str, int]):
    """Numbers for identifiers, in order of appearance. An empty one is NOWHERE."""

    def __init__(self, spelled: Callable[[str], str] = identifier) -> None:
        self.spelled = spelled

    def add(self, batch: Arrays, column: str, where: str) -> np.ndarray:
        numbers = [self.setdefault(name, len(self)) if name else NOWHERE for name in self._names(batch, column, where)]
        return np.array(numbers, np.int64)[batch[column]]

    def find(self, batch: Arrays, column: str, where: str) -> np.ndarray:
        return np.array([self.get(name, NOWHERE) for name in self._names(batch, column, where)], np.int64)[
            batch[column]
        ]

    def _names(self, batch: Arrays, column: str, where: str) -> Iterator[str]:
        for written in batch[f"{column}.values"]:
            text = written if written in self else self.spelled(written)
            if text not in self:
                self._check(text, column, where)
            yield text

    def _check(self, name: str, column: str, where: str) -> None:
        if ROUNDED.fullmatch(name):
            raise InputError(
                f"{where}: a spreadsheet has rounded the {column} column to the form 1.23E+11, which merges "
                "different ones. Export it again as text."
            )
        if name.isdecimal() and 3 < len(name) < 19:
            twin = f"{int(name):,}".replace(",", ".")
        else:
            twin = name.replace(".", "") if DOTTED.fullmatch(name) else ""
        if twin in self:
            raise InputError(
                f"{where}: a {column} is written both with a dot and without, as in 1.205 and 1205. If the dots mark "
                "thousands, export the column again as text."
            )


def timelines_from(
    locate: Locate,
    *,
    people: Stream,
    visits: Stream,
    diagnoses: Stream,
    labs: Stream | None,
    protocol: Protocol,
    coding: Coding,
) -> Timelines:
    """Each stream is read once. Times are microseconds from 1970, and an absent text is "".

    people: row, patient, sex, born (or UNKNOWN_TIME)
    visits: row, patient, visit, admitted, discharged (each or UNKNOWN_TIME)
    diagnoses: patient, visit, code, system
    labs: patient, item, time (or NO_TIME), abnormal
    """
    patient_numbers, visit_numbers, items = Numbering(), Numbering(), Numbering(lab_name)
    owners, keys, admitted, discharged, counts = _visits(locate, visits, patient_numbers, visit_numbers)
    patients, places = _patients(locate, people, patient_numbers)
    owners = places[owners]
    # Shorter names first, so that the order does not depend on the rows'.
    ranks = np.argsort([visit_numbers[name] for name in sorted(visit_numbers, key=lambda name: (len(name), name))])
    order = np.lexsort((ranks[keys], discharged, admitted, owners))
    owners, keys, admitted, discharged = owners[order], keys[order], admitted[order], discharged[order]
    # A year of two digits may have been put in the wrong century.
    patients["born"][owners[patients["born"][owners] > admitted + np.timedelta64(366, "D")]] = np.datetime64("NaT")

    def lab_rows(batches: Stream) -> Iterator[LabRows]:
        for rows in batches:
            patient = places[patient_numbers.find(rows, "patient", locate("labs", None))]
            yield LabRows(patient, items.add(rows, "item", locate("labs", None)), rows["time"], rows["abnormal"])
        item_names.extend(items)

    item_names: list[str] = []
    n_patients = len(patient_numbers)
    return assemble(
        patients,
        Ragged(np.arange(len(owners)), offsets_of(np.bincount(owners, minlength=n_patients))),
        admitted,
        discharged,
        _diagnoses(locate("diagnoses", None), diagnoses, patient_numbers, places, visit_numbers, owners, keys),
        None if labs is None else lab_rows(labs),
        protocol=protocol,
        coding=coding,
        counts={"patients": n_patients, **counts},
        lab_name=item_names.__getitem__,
    )


def _visits(
    locate: Locate, stream: Stream, patients: Numbering, visits: Numbering
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, int]]:
    """The patient, number, start and end of each visit that can be placed."""
    where = locate("visits", None)
    rows, owners, keys, starts, ends = _columns(
        5,
        (
            (
                one["row"],
                patients.add(one, "patient", where),
                visits.add(one, "visit", where),
                one["admitted"],
                one["discharged"],
            )
            for one in stream
        ),
    )
    named, dated = (owners != NOWHERE) & (keys != NOWHERE), starts != UNKNOWN_TIME
    usable = np.flatnonzero(named & dated)
    what = "a patient's visit with other dates"
    kept = usable[_once(locate, "visits", what, *(one[usable] for one in (rows, owners << 32 | keys, starts, ends)))]
    admitted, discharged = (times[kept].view("M8[us]").astype("M8[s]") for times in (starts, ends))
    backwards = discharged < admitted
    open_ended = np.isnat(discharged) | backwards
    discharged[open_ended] = admitted[open_ended].astype("M8[D]") + np.timedelta64(1, "D")
    faults = {
        "admissions_without_identifier": np.count_nonzero(~named),
        "admissions_without_start": np.count_nonzero(named & ~dated),
        "repeated_admission_rows": len(usable) - len(kept),
        "admissions_ending_before_start": np.count_nonzero(backwards),
    }
    counts = {"admissions": len(rows), **{name: int(count) for name, count in faults.items() if count}}
    return owners[kept], keys[kept], admitted, discharged, counts | {"admissions_without_end": int(open_ended.sum())}


def _once(locate: Locate, table: str, what: str, rows: np.ndarray, keys: np.ndarray, *values: np.ndarray) -> np.ndarray:
    """The place of each key's first row. Any other must have the same `values`."""
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    if (differing := np.any([column != column[firsts][places] for column in values], 0)).any():
        raise InputError(
            f"{locate(table, int(rows[differing].min()))}: this row repeats {what} ({differing.sum():,} such in all). "
            "Keep one row for each."
        )
    return firsts


def _patients(locate: Locate, people: Stream, numbers: Numbering) -> tuple[Arrays, np.ndarray]:
    """Everyone in order, and each number's place in that order, followed by NOWHERE's."""
    sexes = ["female", "male", "unknown"]

    def columns(batch: Arrays) -> tuple[np.ndarray, ...]:
        named = np.array([sexes.index(SEXES.get(fold(text), "unknown")) for text in batch["sex.values"]], np.int64)
        return batch["row"], numbers.add(batch, "patient", locate("patients", None)), named[batch["sex"]], batch["born"]

    listed = _columns(4, map(columns, people))
    listed = [column[listed[1] != NOWHERE] for column in listed]
    kept = _once(locate, "patients", "a patient with another sex or birth", *listed)
    _, who, sex, born = (column[kept] for column in listed)
    names = np.array(list(numbers), str)
    if all(re.fullmatch("[0-9]{1,18}", name) for name in numbers):
        names = names.astype(np.int64)
    order = np.argsort(names)
    rows = places_in(who, order)
    patients = {
        "subject_id": names[order],
        "sex": np.array(sexes)[np.append(sex, sexes.index("unknown"))[rows]],
        "born": np.append(born, UNKNOWN_TIME)[rows].view("M8[us]").astype("M8[s]"),
    }
    return patients, np.append(np.argsort(order), NOWHERE)


def _diagnoses(
    where: str,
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
    shared = np.bincount(keys, minlength=len(visits) + 1) > 1

    def numbered(rows: Arrays) -> tuple[np.ndarray, np.ndarray]:
        key, unnamed = visits.find(rows, "visit", where), (rows["patient.values"] == "")[rows["patient"]]
        if (shared[key] & unnamed).any():
            raise InputError(f"{where}: several patients' visits have one name, so give each diagnosis its patient.")
        owner = np.where(unnamed, owner_of_key[key], places[patients.find(rows, "patient", where)])
        codes, systems = rows["code.values"], rows["system.values"]
        pairs, pair_of_row = np.unique(rows["code"] * np.int64(len(systems)) + rows["system"], return_inverse=True)
        written = zip(codes[pairs // len(systems)], systems[pairs % len(systems)], strict=True)
        numbers = np.array([kinds.setdefault(one, len(kinds)) for one in written], np.int64)
        return owner << 32 | key, numbers[pair_of_row]

    visit_of_row, kind_of_row = _columns(2, map(numbered, stream))
    cells, labels = [cell for cell, _ in kinds], [label for _, label in kinds]
    return Diagnoses(cells, labels, kind_of_row, places_in(owners << 32 | keys, visit_of_row), lambda visit: where)


def _columns(count: int, batches: Iterable[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip([np.empty(0, np.int64)] * count, *batches, strict=True)]
