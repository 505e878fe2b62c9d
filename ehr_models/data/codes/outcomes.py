"""An outcome: the starts of codes, in either version of ICD whichever the data has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ehr_models.data.codes.equivalents import equivalents
from ehr_models.data.codes.icd import (
    HEART_FAILURE,
    ICD,
    ICD9,
    OTHER,
    billable,
    other_version,
    plain,
    starting_with,
    versions_of,
)
from ehr_models.data.codes.naming import system_and_code
from ehr_models.data.codes.systems import system_named
from ehr_models.errors import InputError


@dataclass(frozen=True)
class Outcome:
    name: str
    prefixes: tuple[str, ...]  # named as the vocabulary's codes are


def outcome_of(task: str, typed: Sequence[str], names: np.ndarray, system: str) -> Outcome | None:
    """For data of `system`, whose codes have these `names` before any is mapped."""
    if typed:
        parts = {part.strip() for prefix in typed for part in prefix.split(",")}
        if not all(map(plain, parts)):
            raise InputError("--outcome has an empty prefix, which every code starts with. Give one such as 250.")
        prefixes = sorted({part if system == OTHER else _prefix(part, names, system) for part in parts})
        shown = (system_and_code(prefix, system)[1] for prefix in prefixes)
        return Outcome(f"code {' or '.join(shown)}", tuple(prefixes))
    if task == "diagnosis":
        return None
    if system == OTHER:
        raise InputError("The codes are not ICD, so which mean heart failure is unknown. Name them with --outcome.")
    return heart_failure(system)


def heart_failure(system: str) -> Outcome:
    return Outcome("heart failure", (HEART_FAILURE[system],))


def matching(prefixes: Sequence[str], names: Sequence[str], system: str) -> np.ndarray:
    """Which of `names` mean the outcome. A code is mapped only to meet a prefix that its own version is not given for.

    >>> matching(["414"], ["41401", "ICD-10:I2510", "ICD-10:I255", "ICD-10:I10"], "ICD-9").tolist()
    [True, True, True, False]
    >>> matching(["038", "ICD-10:A41"], ["0389", "ICD-10:A419", "ICD-10:A403"], "ICD-9").tolist()
    [True, True, False]
    """
    given = [system_and_code(prefix, system) for prefix in prefixes]
    own = {one: tuple(code for its, code in given if its == one) for one in (*ICD, OTHER)}
    codes = [system_and_code(name, system) for name in names]
    through = {
        one: tuple(prefix for prefix in own[other_version(one)] if not _has_counterpart(prefix, own[one], one))
        for one in ICD.intersection(its for its, _ in codes)
    }

    def matches(its: str, code: str) -> bool:
        mapped = equivalents(code, its) if through.get(its) else ()
        return code.startswith(own[its]) or any(part.startswith(through[its]) for part in mapped)

    return np.array([matches(*code) for code in codes], bool)


def _has_counterpart(prefix: str, others: tuple[str, ...], version: str) -> bool:
    """Whether `others`, of `version`, name the same disease: if so, half or more of the prefix's codes lead to them."""
    if not others:
        return False
    codes = starting_with(prefix, billable(own := other_version(version))) or [prefix]
    return 2 * sum(any(part.startswith(others) for part in equivalents(code, own)) for code in codes) >= len(codes)


def _prefix(typed: str, names: np.ndarray, system: str) -> str:
    label, colon, code = typed.rpartition(":")
    if colon and system_named(label) not in ICD:
        return f"{system_named(label)}:{code}"
    if "." in code and code.index(".") not in (3, 4 if code[0] in "Ee" else 3):
        raise InputError(f"--outcome {typed} has its dot in the wrong place. Write any leading zeros, as in 038.9.")
    versions = {system_named(label)} if colon else set(versions_of(code, whole=False))
    spelled = {one: plain(code) if one == system else f"{one}:{plain(code)}" for one in versions}
    used = [name for name in spelled.values() if np.strings.startswith(names, name).any()]
    # E87 is a whole category in ICD-10, and is as likely to be meant as ICD-9's E870 to E879.
    if len(used) > 1 or (len(versions) > 1 and system == ICD9 and re.fullmatch(r"E\d\d", plain(code))):
        raise InputError(f"--outcome {typed} starts codes of both versions of ICD. Give 9:{typed} or 10:{typed}.")
    return used[0] if used else spelled.get(system) or min(spelled.values())
