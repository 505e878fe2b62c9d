"""Diagnoses as they are written become a model's codes. Training, `predict` and a served model all come through here.

A code's name is the code itself in the vocabulary's own system, and SYSTEM:CODE in any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ehr_models.data.codes.equivalents import equivalents
from ehr_models.data.codes.icd import ICD, ICD9, ICD10, OTHER, is_listed, other_version, titles
from ehr_models.data.codes.systems import (
    KNOWN_OTHERS,
    SAVED_AS_NUMBER,
    SNOMED,
    Code,
    codes_in,
    hides_a_code,
    looks_like_icd,
    system_named,
)
from ehr_models.data.files.errors import refuse
from ehr_models.errors import InputError
from ehr_models.ragged import Ragged, distinct_per_row

NOWHERE = -1


class Diagnoses(NamedTuple):
    cells: Sequence[str]  # for each kind of row: its codes as written, or ""
    labels: Sequence[str]  # for each kind of row: what it calls their system, or ""
    kinds: np.ndarray  # per row: its kind
    visits: np.ndarray  # per row: its place among the visits, or NOWHERE
    where: Callable[[int], str]  # for a message about a visit


@dataclass(frozen=True, kw_only=True)
class Coding:
    """What is known beforehand of how the codes are to be named."""

    system: str | None = None  # by default the data's own, and ICD-9 where the two versions meet
    known: Sequence[str] | None = None  # a trained model's codes
    whole_file: bool = True  # whether one patient's rows may be read in the light of the others'
    zeros_kept: bool = False  # the user's word that no ICD-9 code has lost a leading zero


class Coded(NamedTuple):
    system: str
    written: Ragged  # per visit: distinct places in `written_names`, which are not mapped
    written_names: np.ndarray  # sorted
    codes: Ragged  # per visit: distinct places in `names`
    names: np.ndarray  # sorted
    public: np.ndarray  # for each of `names`, whether it is from a published vocabulary
    counts: dict[str, int]


def name_codes(rows: Diagnoses, n_visits: int, coding: Coding) -> Coded:
    systems = list(map(system_named, rows.labels))
    unlabelled = {cell for cell, system in zip(rows.cells, systems, strict=True) if cell and not system}
    unlabelled = {cell for cell in unlabelled if codes_in(cell, "", True)}
    if coding.known is None:
        is_icd = 2 * sum(map(looks_like_icd, unlabelled)) > len(unlabelled)
    else:
        is_icd = coding.system in ICD
    parsed = [codes_in(cell, system, is_icd) if cell else [] for cell, system in zip(rows.cells, systems, strict=True)]
    _check(rows, systems, parsed, is_icd, coding)

    found = Ragged.from_rows(_numbered(parsed, distinct := dict[Code, int]())).take(rows.kinds[rows.visits != NOWHERE])
    visits = rows.visits[rows.visits != NOWHERE][found.owners]
    codes, places = _settled(list(distinct), found.values, visits, n_visits, rows.where, coding)
    present = {system for system, _ in codes}
    target = coding.system or _system_of(codes)
    # A vocabulary of one other system has its codes as they are.
    bare = target == OTHER and (len(present) == 1 if coding.known is None else not all(":" in c for c in coding.known))

    def name(system: str, code: str) -> str:
        return code if bare or system == target != OTHER or (system == OTHER and ":" in code) else f"{system}:{code}"

    written = [name(*code) for code in codes]
    foreign = np.array([system in ICD and target == other_version(system) for system, _ in codes], bool)
    mapped = [
        equivalents(code, system) if is_foreign else ()
        for (system, code), is_foreign in zip(codes, foreign, strict=True)
    ]
    unmapped = foreign & np.array([not parts for parts in mapped], bool)
    standard = [parts or (own,) for parts, own in zip(mapped, written, strict=True)]
    own_codes, own_names = _per_visit([(one,) for one in written], places, visits, n_visits)
    new_codes, new_names = _per_visit(standard, places, visits, n_visits) if foreign.any() else (own_codes, own_names)
    private = [own for own, code, parts in zip(written, codes, mapped, strict=True) if not (parts or _is_public(*code))]
    counts = {f"unmapped_icd{9 if target == ICD10 else 10}_rows": int(unmapped[places].sum())}
    if foreign.any():
        counts[f"mapped_icd{9 if target == ICD10 else 10}_rows"] = int((foreign & ~unmapped)[places].sum())
    return Coded(target, own_codes, own_names, new_codes, new_names, ~np.isin(new_names, private), counts)


def system_and_code(name: str, own: str) -> tuple[str, str]:
    """Of a name in a vocabulary whose system is `own`. Only ICD is told apart."""
    system, _, code = name.partition(":")
    return (system, code) if code and system in ICD else (OTHER if code else own, name)


def _system_of(codes: list[tuple[str, str]]) -> str:
    """A filler such as 99999 among ICD-10 codes is no reason to map them."""
    present = {system for system, _ in codes}
    if present >= ICD:
        return ICD9 if any(system == ICD9 and code in titles(ICD9) for system, code in codes) else ICD10
    return next(iter(ICD & present), OTHER)


def _numbered(parsed: list[list[Code]], numbers: dict[Code, int]) -> list[list[int]]:
    return [[numbers.setdefault(code, len(numbers)) for code in codes] for codes in parsed]


def _settled(
    codes: list[Code],
    places: np.ndarray,
    visits: np.ndarray,
    n_visits: int,
    where: Callable[[int], str],
    coding: Coding,
) -> tuple[list[tuple[str, str]], np.ndarray]:
    """A code that is in both versions follows its visit's other codes, or else the whole file's."""
    versions = {frozenset({ICD9}): 1, frozenset({ICD10}): 2, ICD: 3}
    possible = np.array([versions.get(systems, 0) for systems, _ in codes], np.int8)[places]
    if (open_rows := possible == 3).any():
        evident = np.zeros(n_visits, np.int8)
        for version in (1, 2):
            evident[visits[possible == version]] |= version
        usual = np.bitwise_or.reduce(evident) if coding.whole_file else 0
        usual = usual or 2 * (coding.system == ICD10)
        possible[open_rows] = np.where(evident == 0, usual, evident)[visits[open_rows]]
        if len(unsettled := np.flatnonzero(open_rows & (possible % 3 == 0))):
            raise InputError(
                f"{where(visits[unsettled[0]])}: {codes[places[unsettled[0]]][1]} is a code of both ICD-9 and ICD-10, "
                f"and the other codes do not settle which ({len(unsettled):,} such in all). Give each row a `system`, "
                "or each visit an `icd_version`: 9 or 10."
            )
    keys = 2 * places + (open_rows & (possible == 2))
    used = np.flatnonzero(np.bincount(keys))
    # In text order ICD-10 comes first.
    return [((min if key % 2 else max)(codes[key // 2][0]), codes[key // 2][1]) for key in used], np.searchsorted(
        used, keys
    )


def _per_visit(
    names_of_codes: Sequence[tuple[str, ...]], places: np.ndarray, visits: np.ndarray, n_visits: int
) -> tuple[Ragged, np.ndarray]:
    numbers = {name: number for number, name in enumerate(sorted(set().union(*names_of_codes)))}
    parts = Ragged.from_rows([numbers[name] for name in names] for names in names_of_codes).take(places)
    return distinct_per_row(visits[parts.owners], parts.values, n_visits), np.array(list(numbers), str)


def _is_public(system: str, code: str) -> bool:
    return is_listed(code, system) if system in ICD else SNOMED in system and code.isdecimal()


def _check(rows: Diagnoses, systems: list[str], parsed: list[list[Code]], is_icd: bool, coding: Coding) -> None:
    """Refuse what would give wrong labels, and can be told only by the look of the codes."""
    problems, kinds = [], list(zip(rows.cells, systems, strict=True))
    as_icd = [cell for cell, system in kinds if system in ICD or (is_icd and not system)]
    numbers = [
        cell
        for cell, system in kinds
        if (system == ICD9 or (is_icd and not system)) and SAVED_AS_NUMBER.fullmatch(cell)
    ]
    if not numbers and coding.whole_file and not coding.zeros_kept:
        numbers = _shorn_of_zeros({code for codes in parsed for one, code in codes if one == {ICD9}}, as_icd)
    if numbers:
        problems.append(
            f"the ICD-9 codes include values such as {', '.join(map(repr, sorted(numbers)[:3]))}, so they were saved "
            "as numbers, which loses leading zeros: 041.11 becomes 4111, another disease. Export them again as text. "
            "If whole numbers are right as they stand, give zeros_kept = true in a description."
        )
    if hidden := sum(map(hides_a_code, as_icd)):
        problems.append(f"{hidden:,} different cells have a code after words. Put the codes in a column of their own.")
    for label in sorted(set(systems) - ICD - {""}) if coding.whole_file else ():
        cells = [cell for cell, system in kinds if system == label and cell]
        if not KNOWN_OTHERS.match(label) and 2 * sum(map(_has_listed_code, cells)) > len(cells):
            problems.append(
                f"the system {label[:40]!r} is unknown, and its codes look like ICD. Call it 9, 10 or local, in the "
                "file or under `systems` in a description."
            )
    refuse(rows.where(NOWHERE), problems)


def _has_listed_code(cell: str) -> bool:
    return any(is_listed(code, system) for systems, code in codes_in(cell, "", True) for system in systems & ICD)


def _shorn_of_zeros(codes: set[str], cells: Sequence[str]) -> list[str]:
    """Among whole codes without dots: those that are codes only with zeros in front."""
    if any("." in cell for cell in cells if cell[:1].isdecimal()):
        return []
    numeric = [code for code in codes if code.isdecimal()]
    unlisted = [code for code in numeric if code not in titles(ICD9)] if numeric else []
    mended = [code for code in unlisted if any(zeros + code in titles(ICD9) for zeros in ("0", "00"))]
    most_are_whole = 2 * len(unlisted) < len(numeric) and 2 * len(mended) > len(unlisted)
    return mended if most_are_whole and not any(code.startswith("0") for code in numeric) else []
