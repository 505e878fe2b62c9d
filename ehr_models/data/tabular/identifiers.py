"""Columns that tell rows or people apart, and so must not be learned from."""

import re

import pandas as pd

from ehr_models.data.files.headers import column_key
from ehr_models.data.tabular.columns import TextTable

_NUMBERED = r"_?(id|identifier|key|code|no|nr|num|number|#)"
PERSON = re.compile(
    rf"(.*_)?(patient|subject|subj|participant|person|pat|pt){_NUMBERED}"
    r"|patient|subject|participant|person|id|pid|rid|eid|mrn|usubjid|(medical_record|nhs)_(no|number)"
)
IDENTIFIER = re.compile(
    rf"(.*_)?((record|stay|icustay|admission|hadm|encounter|case|row|sample|study){_NUMBERED}|ids?|uu?id|ssn)"
    r"|id_.*|index|row|nr|unnamed:.*"
)
DATE_NAME = re.compile(r"(.*_)?(date|dob|dod|birthdate|datetime|timestamp)|date_.*")
DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})(?:[ T].*)?"
)
SPREADSHEET_DAYS = (36_526, 47_483)  # the years 2000 to 2029

FEW_VALUES = 20
ROWS_PER_CATEGORY = 10
MORE_THAN_AGES = 120  # a file sorted by age or by a score also has rising whole numbers, but not this many


def words(name: str) -> str:
    """A column's name as lower-case words: "heart rate" for `heart_rate` or `HeartRate`."""
    return column_key(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name)).replace("_", " ").strip()


def _named(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(words(name).replace(" ", "_")))


def names_people(name: str) -> bool:
    return _named(PERSON, name)


def why_identifying(table: TextTable, name: str, n_subjects: int) -> str | None:
    """What makes a column unfit to be a feature, in words that hold none of its values."""
    if names_people(name) or _named(IDENTIFIER, name):
        return "an identifier"
    if _holds_dates(table, name):
        return "dates"
    if table.is_numeric(name):
        return "an identifier" if _is_serial(table.numbers(name).dropna()) else None
    cells = table.categories(name)
    too_many = cells.nunique() > max(FEW_VALUES, min(cells.count() / ROWS_PER_CATEGORY, n_subjects / 2))
    return "names or free text" if too_many or cells.nunique() == len(cells) else None


def may_be_repeated_subjects(table: TextTable, name: str) -> bool:
    """Whether an identifying column's values come back as those of people with several rows would."""
    repeated = table.categories(name).value_counts() > 1
    if names_people(name) or _named(IDENTIFIER, name):
        return bool(repeated.any())
    # Free text repeats a few stock phrases.
    return bool(repeated.sum() > len(repeated) / 10) and not _holds_dates(table, name)


def _holds_dates(table: TextTable, name: str) -> bool:
    if _named(DATE_NAME, name):
        return True
    if table.is_numeric(name):
        numbers = table.numbers(name).dropna()
        return numbers.nunique() > FEW_VALUES and bool(numbers.between(*SPREADSHEET_DAYS).all())
    return bool(table.text(name).dropna().str.fullmatch(DATE).mean() > 0.5)


def _is_serial(numbers: pd.Series) -> bool:
    if len(numbers) <= FEW_VALUES or (numbers % 1).any():
        return False
    if numbers.is_unique:
        return numbers.is_monotonic_increasing or numbers.max() - numbers.min() < 1.2 * len(numbers)
    return numbers.is_monotonic_increasing and numbers.nunique() > MORE_THAN_AGES
