"""The names that files give to coding systems, and the codes that a cell holds."""

import re
import unicodedata
from functools import lru_cache

from ehr_models.data.codes.icd import ICD, ICD9, ICD10, OTHER, SHAPES, other_version, plain, titles, versions_of

SNOMED = "SNOMED"
HL7_OIDS = {"2": ICD9, "42": ICD9, "103": ICD9, "3": ICD10, "90": ICD10, "96": SNOMED}  # under 2.16.840.1.113883.6
KNOWN_OTHERS = re.compile(r"other|LOCAL|.*SNOMED|SCT|READ|CTV|ICPC|CPT|HCPCS|LOINC|ICD\W*(11|O)|.*(PCS|PROC)")
SAVED_AS_NUMBER = re.compile(r"\d{1,2}([.,]\d*)?|\d{4,}[.,]0|\d{3},\d\d?")
TOKEN = re.compile(r"[^\W_][\w.]*")
DOTTED = re.compile(r"\b([A-Z]\d\d|E?\d{3})\.\d")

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
    version = re.fullmatch(r"(?:.*(?:ICD|CIM|CIE|CID)|I)?0?(9|10)(?!.*(?:PCS|PROC))[A-Z]*\d*", letters)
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
        system, text = _without_prefix(cell, system)
        if tokens := _leading_codes(text):
            return [(_versions(token, system), plain(token)) for token in tokens]
        system = OTHER
    # As written: in Read codes, for one, both dots and letter case count.
    parts = [part.strip() for part in re.split("[,;|]", cell) if part.strip()]
    several = all(re.fullmatch(r"\S*\d\S*", part) and len(part) > 2 for part in parts)
    return [(frozenset({system or OTHER}), part) for part in (parts if several else [cell.strip()])]


def hides_a_code(cell: str) -> bool:
    """Whether a code with a dot comes after words, where it may or may not be a diagnosis."""
    _, text = _without_prefix(cell, "")
    return " " in text and len(DOTTED.findall(text)) > sum("." in token for token in _leading_codes(text))


def _without_prefix(cell: str, system: str) -> tuple[str, str]:
    """A cell may name its own version, as in ICD10:I50.9."""
    text = unicodedata.normalize("NFKC", cell).upper()
    label, colon, rest = text.partition(":")
    return (
        (system_named(label), rest) if colon and system_named(label) in ICD and not _is_code(label) else (system, text)
    )


def _leading_codes(text: str) -> list[str]:
    tokens = TOKEN.findall(text)
    return tokens[: next((place for place, token in enumerate(tokens) if not _is_code(token)), len(tokens))]


def _is_code(token: str) -> bool:
    return any(shape.fullmatch(plain(token)) for shape in SHAPES.values())


def _versions(token: str, labelled: str) -> frozenset[str]:
    if not labelled:
        return versions_of(token)
    # Around the change of version, rows are mislabelled. A code that cannot be what it is called is not.
    code, other = plain(token), other_version(labelled)
    return frozenset({other if not SHAPES[labelled].fullmatch(code) and code in titles(other) else labelled})
