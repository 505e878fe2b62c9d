"""A code of one ICD version in the other, by CMS's General Equivalence Mappings (GEM).

The GEM lists every code that a code could have been. Taking them all, or any one, would give a patient with unspecified
COPD asthma too. So of several alternatives we take the one whose title says least beyond the code's own.
"""

import csv
import re
from collections import defaultdict
from functools import cache

from ehr_models.data.codes.icd import (
    ICD9,
    ICD10,
    billable,
    category_of,
    other_version,
    packaged,
    starting_with,
    titles,
)

FILES = {ICD10: "icd10cmtoicd9gem.csv", ICD9: "icd9toicd10cmgem.csv"}  # by the version that they map from
# The packaged GEM gives persistent atrial fibrillation as flutter.
CORRECTIONS: dict[str, dict] = {ICD10: {"I481": [("42731", "10000")]}, ICD9: {}}
NO_DETAIL = "unspecified specified other not elsewhere classified otherwise mention stated as of or and the in to due"
STEM = 5  # letters, so that "obstruction" is "obstructive"


@cache
def equivalents(code: str, system: str) -> tuple[str, ...]:
    """All the parts of a plain code of `system` in the other version, or none.

    >>> [equivalents(code, ICD10) for code in ("I2510", "A419", "J44", "N1830", "E1110", "U071")]
    [('41401',), ('0389', '99591'), ('496',), ('5853',), ('250',), ()]
    """
    if code in _gem(system):
        return _least_detailed(code, system)
    # The code is newer than the GEM, or is a heading. Its nearest parent that the GEM covers stands for it.
    for length in range(len(code), len(category_of(code, system)) - 1, -1):
        parent = code[:length]
        for stand_in in (parent.ljust(6, "X") + code[6:], parent, *_unspecified(parent, system)):
            if stand_in in _gem(system):
                return _least_detailed(stand_in, system)
        if shared := _shared_by_children(parent, system):
            return (shared,)
    return ()


@cache
def _gem(system: str) -> dict[str, list[tuple[str, str]]]:
    """Each code's rows: a code of the other version, and five flags."""
    rows = defaultdict(list)
    for source, part, flags, *_ in csv.reader(packaged(FILES[system]).splitlines()[1:]):
        rows[source].append((part, flags))
    return dict(rows) | CORRECTIONS[system]


@cache
def _mapped_codes(system: str) -> list[str]:
    return sorted(_gem(system))


def _least_detailed(code: str, system: str) -> tuple[str, ...]:
    """A scenario is one way to say the code. It takes a part from each of its choice lists."""
    scenarios: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for part, flags in _gem(system)[code]:
        _approximate, no_map, _combination, scenario, choice_list = tuple(flags)
        if no_map == "0":
            scenarios[scenario][choice_list].append(part)
    if len(_gem(system)[code]) == 1:  # as most have, so that the titles are seldom needed
        return tuple(part for lists in scenarios.values() for (part,) in lists.values())
    own, target = _words(code, system), other_version(system)

    def detail(*parts: str) -> tuple[float, ...]:
        words = set().union(*(_words(part, target) for part in parts))
        kinship = _share_leading_to(category_of(code, system), category_of(parts[0], target), target)
        return len(words - own), -kinship, -len(words & own), sum(map(len, parts))

    # In a tie the last wins: ICD puts "other" and "unspecified" last.
    ways = [
        tuple(min(sorted(lists[number], reverse=True), key=detail) for number in sorted(lists))
        for lists in scenarios.values()
    ]
    return min(ways, key=lambda parts: detail(*parts), default=())


@cache
def _share_leading_to(wanted: str, category: str, system: str) -> float:
    """Of a category's codes. COPD is more of 491, chronic bronchitis, than of 493, asthma."""
    codes = starting_with(category, _mapped_codes(system))
    return sum(any(part.startswith(wanted) for part, _ in _gem(system)[code]) for code in codes) / max(len(codes), 1)


def _title(code: str, system: str) -> str:
    """A code that has since been divided has the title of its last part, which is the unspecified one."""
    return next((titles(system)[one] for one in reversed(starting_with(code, billable(system)))), "").lower()


def _words(code: str, system: str) -> set[str]:
    return {word[:STEM] for word in re.findall(r"\w+", _title(code, system)) if word not in NO_DETAIL.split()}


def _unspecified(parent: str, system: str) -> list[str]:
    children = (parent + ending for ending in ("9", "90", "0", "00"))
    return [child for child in children if child in _gem(system) and _says_no_more(child, system)]


def _says_no_more(child: str, system: str) -> bool:
    return bool(re.search(r"^unspecified|, (unspecified|uncomplicated)$", _title(child, system)))


def _shared_by_children(parent: str, system: str) -> str:
    """The start, a category at least, that the equivalents of all the codes under `parent` have."""
    children = [_least_detailed(child, system) for child in starting_with(parent, _mapped_codes(system))]
    target = other_version(system)
    for category in dict.fromkeys(category_of(part, target) for parts in children[:1] for part in parts):
        within = [next((part for part in parts if part.startswith(category)), "") for parts in children]
        if all(within):
            return max((within[0][:n] for n in range(8) if len({part[:n] for part in within}) == 1), key=len)
    return ""
