"""The names that files give to coding systems, and the codes that a cell holds."""

import re
import unicodedata
from functools import lru_cache

from ehr_models.data.codes.icd import (
    ICD,
    ICD9,
    ICD10,
    OTHER,
    SHAPES,
    is_listed,
    other_version,
    plain,
    titles,
    versions_of,
)
from ehr_models.data.files.values import is_missing

SNOMED = "SNOMED"
HL7_OIDS = {"2": ICD9, "42": ICD9, "103": ICD9, "3": ICD10, "90": ICD10, "96": SNOMED}  # under 2.16.840.1.113883.6
KNOWN_OTHERS = re.compile(r"other|LOCAL|.*SNOMED|SCT|READ|CTV|ICPC|CPT|HCPCS|LOINC|ICD\W*(11|O)|.*(PCS|PROC)")
SAVED_AS_NUMBER = re.compile(r"\d{1,2}([.,]\d*)?|\d{4,}[.,]0|\d{3},\d\d?")
TOKEN = re.compile(r"[^\W_][\w.]*")

Code = tuple[frozenset[str], str]  # the systems that it could be in, and its text


@lru_cache(maxsize=1024)
def system_named(label: str) -> str:
    """
    >>> [system_named(one) for one in ("9.0", "I10", "http://hl7.org/fhir/sid/icd-10-cm", "ICD-10-PCS", "Read", "")]
    ['ICD-9', 'ICD-10', 'ICD-10', 'ICD-10-PCS', 'READ', '']
    """
    label = unicodedata.normalize("NFKC", label).strip().upper()
    if oid := re.fullmatch(r"(?:URN:OID:)?2\.16\.840\.1\.113883\.6\.(\d+)", label):
        return HL7_OIDS.get(oid[1], label)
    if "SNOMED.INFO" in label:
        return SNOMED
    letters = re.sub(r"[\W_]", "", label.removesuffix(".0"))
    version = re.fullmatch(r"(?:.*(?:ICD|CIM|CIE|CID)|I)?0?(9|10)(?!PCS|.*PROC)[A-Z]*\d*", letters)
    return f"ICD-{version[1]}" if version and not re.fullmatch(r"\d{3,}|9\d", letters) else _unless_other(label)


def _unless_other(label: str) -> str:
    return OTHER if label == OTHER.upper() else label


def looks_like_icd(cell: str) -> bool:
    return bool(SAVED_AS_NUMBER.fullmatch(cell)) or any(systems <= ICD for systems, _ in codes_in(cell, "", True))


def codes_in(cell: str, system: str, is_icd: bool) -> list[Code]:
    """`system` is the row's, or "". In data that `is_icd`, such a row's codes are told by their form.

    >>> [code for _, code in codes_in("['D64.9', 'i50.9']", "", True) + codes_in("I50.9 - Heart failure", ICD10, True)]
    ['D649', 'I509', 'I509']
    """
    if system in ICD or (is_icd and not system):
        codes, words = _parts(cell)
        if codes or not words:
            return [(_versions(token, own or system), plain(token)) for own, token in codes]
        system = OTHER
    # As written: in Read codes, for one, both dots and letter case count.
    parts = [part.strip() for part in re.split("[,;|]", cell) if part.strip()]
    several = all(re.fullmatch(r"\S*\d\S*", part) and len(part) > 2 for part in parts)
    return [(frozenset({system or OTHER}), part) for part in (parts if several else [cell.strip()])]


def hides_a_code(cell: str) -> bool:
    """Whether a code comes after words, where it may or may not be a diagnosis."""
    return any(map(_is_surely_code, _parts(cell)[1]))


@lru_cache(maxsize=2**17)
def _parts(cell: str) -> tuple[list[tuple[str, str]], list[str]]:
    """The codes that begin the cell's entries, each with any version that it names for itself; and the other words."""
    entries = []
    for entry in re.split("[,;|/]", unicodedata.normalize("NFKC", cell).upper()):
        label, colon, rest = (entry := entry.strip("[]{}'\" ")).partition(":")
        named = bool(colon) and system_named(label) in ICD and not _is_code(label)
        if not is_missing(entry) and entry != "NONE":
            entries.append((system_named(label), TOKEN.findall(rest)) if named else ("", TOKEN.findall(entry)))
    only_codes = all(_is_code(token) for _, tokens in entries for token in tokens)
    codes: list[tuple[str, str]] = []
    words: list[str] = []
    for system, tokens in entries:
        # Among words, B12 and 100 look like codes. So there only the cell's first token is taken by its form alone.
        while tokens and (_is_code if only_codes or not (codes or words) else _is_surely_code)(tokens[0]):
            codes.append((system, tokens.pop(0)))
        words += tokens
    return codes, words


def _is_surely_code(token: str) -> bool:
    code, dotted = plain(token), "." in token.rstrip(".")
    if not _is_code(token) or not (dotted or code[0].isalpha()):
        return False
    return any(code in titles(system) for system in ICD) or (dotted and is_listed(code, ICD10))


def _is_code(token: str) -> bool:
    return any(shape.fullmatch(plain(token)) for shape in SHAPES.values())


def _versions(token: str, labelled: str) -> frozenset[str]:
    if not labelled:
        return versions_of(token)
    # Around the change of version, rows are mislabelled. A code that cannot be what it is called is not.
    code, other = plain(token), other_version(labelled)
    return frozenset({other if not SHAPES[labelled].fullmatch(code) and code in titles(other) else labelled})
