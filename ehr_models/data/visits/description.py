"""What a user says, in a TOML file, of how plain tables are written. All of it is optional."""

import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ehr_models.data.files.errors import explained, refuse
from ehr_models.errors import InputError

TEXT, TEXTS, SWITCH, MEANINGS = "text in quotes", "text or a list of texts", "true or false", "a table of texts"
OF_ANY_TABLE = {"missing": TEXTS, "date_format": TEXT}
OF_ONE_TABLE = {
    "diagnoses": {"code_system": TEXT, "systems": MEANINGS, "zeros_kept": SWITCH},
    "labs": {"abnormal": TEXTS, "normal": TEXTS},
}


@dataclass(frozen=True)
class Description:
    folder: Path  # of the tables
    said: Mapping[str, Any] = field(default_factory=dict)

    def of(self, table: str) -> dict[str, Any]:
        """What is said of it, or else of all tables. Where a key takes a list, a single text is a list of one."""
        return {key: self.said[key] for key in OF_ANY_TABLE if key in self.said} | self.said.get(table, {})

    @property
    def time_zone(self) -> str | None:
        return self.said.get("time_zone")


def read_description(path: Path, roles: Mapping[str, Collection[str]], several: Collection[str]) -> Description:
    """`roles` are each table's columns, of which those in `several` may be given a list."""
    try:
        with explained(path):
            written = tomllib.loads(path.read_text("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not TOML: {error}.") from None
    problems: list[str] = []

    def checked(values: Mapping[str, Any], kinds: Mapping[str, Any], within: str = "") -> dict[str, Any]:
        good: dict[str, Any] = {}
        for key, value in values.items():
            if key not in kinds:
                problems.append(f"{within}{key} is unknown. The keys there are {', '.join(kinds)}.")
            elif isinstance(kinds[key], dict) and isinstance(value, dict):
                good[key] = checked(value, kinds[key], f"{key}.")
            elif _is(kinds[key], value := [value] if kinds[key] == TEXTS and isinstance(value, str) else value):
                good[key] = value
            else:
                problems.append(f"{within}{key} must be {kinds[key] if isinstance(kinds[key], str) else f'[{key}]'}.")
        return good

    tables = {
        table: {"file": TEXT}
        | {role: TEXTS if role in several else TEXT for role in names}
        | OF_ONE_TABLE.get(table, {})
        | OF_ANY_TABLE
        for table, names in roles.items()
    }
    said = checked(written, {**tables, **OF_ANY_TABLE, "time_zone": TEXT})
    refuse(path, problems)
    return Description(path.parent, said)


def _is(kind: Any, value: Any) -> bool:
    if kind in (TEXTS, MEANINGS):
        texts = value.values() if isinstance(value, dict) else value
        return isinstance(value, list if kind == TEXTS else dict) and all(isinstance(text, str) for text in texts)
    return kind in (TEXT, SWITCH) and isinstance(value, str if kind == TEXT else bool)
