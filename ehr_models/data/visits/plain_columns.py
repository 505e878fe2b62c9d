"""Which columns of the plain tables hold what."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ehr_models.data.files.headers import Header, column_key, fold
from ehr_models.data.files.tables import TableFile, open_table, read_header
from ehr_models.data.files.values import Column, Kind
from ehr_models.data.visits.flags import ABNORMAL, FLAG, NORMAL

MOST_IGNORED_NAMED = 20


def _role(kind: Kind, headings: str, *, absent: bool = False) -> Column:
    name, *_ = names = tuple(headings.split())
    return Column(name, kind, optional=True, headings=names, may_be_absent=absent)


PATIENT = _role("text", "patient patient_id subject_id person_id subject mrn")
VISIT = _role("text", "visit visit_id encounter_id admission_id hadm_id encounter")
STATUS = _role("name", "status verification_status clinical_status diagnosis_status result_status", absent=True)
ROLES = {
    "visits": [
        PATIENT,
        VISIT,
        _role("time", "admitted admittime admission_date admit_date start start_date visit_date date"),
        _role("time", "discharged dischtime discharge_date end end_date stop", absent=True),
        STATUS,
    ],
    "diagnoses": [
        replace(PATIENT, may_be_absent=True),
        VISIT,
        _role("text", "code icd_code diagnosis_code icd9_code icd10_code icd diagnosis diag dx"),
        _role("text", "system code_system icd_version version", absent=True),
        STATUS,
    ],
    "labs": [
        PATIENT,
        _role("name", "item item_id test test_name lab loinc code"),
        _role("time", "time charttime storetime issued result_time result_datetime result_date lab_date datetime date"),
        FLAG,
        STATUS,
    ],
    "patients": [
        PATIENT,
        _role("text", "sex gender", absent=True),
        _role("birth", "born birth_date date_of_birth dob", absent=True),
        _role("integer", "birth_year year_of_birth", absent=True),
    ],
}
ROLE_NAMES = {table: [role.name for role in roles] for table, roles in ROLES.items()}
# Several columns may share these roles, and all of them count. They become NAME_0, NAME_1 and so on.
SEVERAL = ("code", "time", "status")


@dataclass(frozen=True)
class PlainTable:
    name: str
    file: TableFile
    said: Mapping[str, Any]

    def sharing(self, role: str) -> list[str]:
        return [one.name for one in self.file.columns if _role_of(one) == role and self.file.heading(one)]

    @property
    def abnormal(self) -> tuple[str, ...]:
        normal = set(map(fold, self.said.get("normal", ())))
        return tuple(mark for mark in (*ABNORMAL, *map(fold, self.said.get("abnormal", ()))) if mark not in normal)

    def note(self) -> str:
        """Which columns were used for what."""
        used: dict[str, list[str]] = {}
        for column in self.file.columns:
            if heading := self.file.heading(column):
                used.setdefault(_role_of(column), []).append(heading)
        roles = (role if names == [role] else f"{role} ({', '.join(names)})" for role, names in used.items())
        taken = {name for names in used.values() for name in names}
        ignored = [name for name in map(str.strip, self.file.header.written) if name and name not in taken]
        more = f" and {len(ignored) - MOST_IGNORED_NAMED:,} more" * (len(ignored) > MOST_IGNORED_NAMED)
        rest = f" Ignored: {', '.join(ignored[:MOST_IGNORED_NAMED])}{more}." * bool(ignored)
        return f"Columns read from {self.name}: {', '.join(roles)}.{rest}"


def open_plain_table(name: str, path: Path, said: Mapping[str, Any]) -> PlainTable:
    roles = [_as_said(role, said) for role in ROLES[name]]
    header = read_header(path, [spelling for role in roles for spelling in role.spellings])
    columns = [one for role in roles for one in (_apart(role, header, said) if role.name in SEVERAL else [role])]
    remedy = f'Rename the columns, or name them under [{name}] in a description, as in patient = "mrn".'
    return PlainTable(name, open_table(path, columns, header, remedy), said)


def _role_of(column: Column) -> str:
    return re.sub(r"_\d+$", "", column.name)


def _as_said(role: Column, said: Mapping[str, Any]) -> Column:
    role = replace(role, missing=tuple(said.get("missing", ())), date_format=said.get("date_format", ""))
    if role.is_date:
        role = replace(role, remedy="give date_format, or marks for missing, in a description")
    if role.choices:
        own = map(fold, (*said.get("abnormal", ()), *said.get("normal", ())))
        remedy = "list them under abnormal or normal in a description"
        role = replace(role, choices=(*ABNORMAL, *NORMAL, *own), remedy=remedy)
    if (given := said.get(role.name)) is None:
        return role
    names = tuple(column_key(name) for name in ([given] if isinstance(given, str) else given) if name)
    # An empty name says that the table has no such column, whatever its header suggests.
    return replace(role, headings=names or ("(none)",), may_be_absent=role.may_be_absent and not names)


def _apart(role: Column, header: Header, said: Mapping[str, Any]) -> list[Column]:
    """A column for each of the header's that has `role`. One that stands for none, or for rivals, is refused later."""
    if role.name in said:
        names = list(role.headings)
    elif role.name == "code":  # diag_1 and diag_2 are one list, but `diagnosis` beside `icd_code` may be its title
        stems = {name: re.sub(r"_?\d+$", "", name) for name in header.names}
        names = [name for name, stem in stems.items() if name in role.spellings or stem in role.spellings]
        if len({stems[name] for name in names}) > 1:
            return [replace(role, headings=tuple(names))]
    else:
        names = [name for name in dict.fromkeys(header.names) if name in role.spellings]
    return [replace(role, name=f"{role.name}_{n}", headings=(name,)) for n, name in enumerate(names)] or [role]
