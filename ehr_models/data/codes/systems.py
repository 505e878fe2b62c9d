"""Diagnosis codes of any system, as one vocabulary. ICD-10 becomes ICD-9 only where the two must meet."""

import re
from collections.abc import Sequence
from pathlib import Path

from ehr_models.data.codes import icd
from ehr_models.errors import InputError

ICD9, ICD10, OTHER = "ICD-9", "ICD-10", "other"
HEART_FAILURE = {ICD9: (icd.HEART_FAILURE,), ICD10: ("I50",)}
# Short numbers count as ICD-9, so that codes which lost their leading zeros are noticed.
SHAPES = {ICD9: re.compile(r"\d{1,5}|V\d{2,4}|E\d{3,4}"), ICD10: re.compile(r"[A-Z]\d[0-9A-Z]{1,5}")}
SAVED_AS_NUMBER = re.compile(r"\d{1,2}([.,]\d*)?|\d{4,}[.,]0|\d+,\d+")


def unify(codes: Sequence[str], labels: Sequence[str], path: Path, *, icd9: bool = False) -> tuple[list[str], str]:
    """Each code's name, "" if it has none, and the names' system. A label names a code's system, or is "".

    >>> unify(["i50.23", "E11.9"], ["", ""], Path())
    (['I5023', 'E119'], 'ICD-10')
    >>> unify(["I50.23", "428.0", "42343007"], ["ICD-10-CM", "9", "SNOMED"], Path())
    (['42823', '4280', 'SNOMED:42343007'], 'ICD-9')
    """
    systems = list(map(_system_named, labels))
    if unlabelled := {code for code, system in zip(codes, systems, strict=True) if code and not system}:
        guess = _system_by_shape(unlabelled, set(systems), path)
        systems = [system or guess for system in systems]
    pairs = list(zip(codes, systems, strict=True))
    if numbers := [code for code, system in pairs if system == ICD9 and SAVED_AS_NUMBER.fullmatch(code)]:
        raise InputError(
            f"{path}: the ICD-9 codes include values such as {min(numbers)!r}, so they were saved as numbers, which "
            "loses leading zeros. Use the file as it was first exported or downloaded, with the codes as text. If "
            "they are not ICD codes, name their system in a column `system`."
        )
    present = {system for code, system in pairs if code}
    target = ICD9 if icd9 or ICD9 in present else ICD10 if ICD10 in present else OTHER
    foreign = [icd.plain(code) for code, system in pairs if system == ICD10 != target]
    in_icd9 = dict(zip(foreign, icd.icd10_to_icd9(foreign), strict=True))

    def name(code: str, system: str) -> str:
        if system in SHAPES:
            return icd.plain(code) if system == target else in_icd9.get(icd.plain(code)) or ""
        # As written: in Read codes, for one, both dots and letter case count.
        return f"{system}:{code}" if code and len(present) > 1 else code

    return [name(*pair) for pair in pairs], target


def _system_named(label: str) -> str:
    edition = re.fullmatch(r"(?:ICD)?(9|10)[A-Z]*", re.sub(r"[\W_]", "", label.upper().removesuffix(".0")))
    return f"ICD-{edition[1]}" if edition else label.upper()


def _system_by_shape(codes: set[str], labelled: set[str], path: Path) -> str:
    as_9, as_10 = ({code for code in codes if shape.fullmatch(icd.plain(code))} for shape in SHAPES.values())
    if 2 * len(as_9 | as_10) <= len(codes):
        return OTHER
    possible = {ICD9} if as_9 - as_10 else set()
    possible |= {ICD10} if as_10 - as_9 else set()
    if len(possible := possible or labelled & SHAPES.keys()) > 1:
        raise InputError(
            f"{path} mixes codes that look like ICD-9 and ICD-10, and some, such as E8342, are in both. Give each row "
            "a `system`: 9, 10, or the name of another."
        )
    return possible.pop() if possible else ICD9
