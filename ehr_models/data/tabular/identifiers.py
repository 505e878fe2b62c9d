"""Columns that tell rows or people apart, and so must not be learned from."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ehr_models.data.files.headers import column_key
from ehr_models.data.tabular.columns import TextTable
from ehr_models.data.tabular.encoding import MOST_CATEGORIES

_NUMBERED = r"_?(id|identifier|key|code|no|nr|nbr|num|number|#)"
PERSON = re.compile(
    rf"(.*_)?(patient|subject|subj|participant|person|pat|pt){_NUMBERED}"
    r"|patient|subject|participant|person|id|pid|rid|eid|mrn|usubjid|(medical_record|nhs)_(no|number)"
)
RECORD = re.compile(
    rf"(.*_)?((record|stay|icustay|admission|hadm|encounter|case|row|sample|study){_NUMBERED}|uu?id|ssn)"
    r"|index|row|nr|unnamed:.*"
)
ANY_ID = re.compile(r"(.*_)?ids?|id_.*")
ENDS_AS_NUMBER = re.compile(rf".*((?<!pa)(?<!flu)id|(^|_){_NUMBERED})")  # a hint, which the values must bear out
TELEPHONE = re.compile(rf"(.*_)?((tele|cell)?phone|tel|mobile|fax)({_NUMBERED})?_?\d?")
POSTAL = re.compile(r"(.*_)?((zip|postal)(_?code)?|post_?code)_?\d?")
DATE_NAME = re.compile(r"(.*_)?(date|dob|dod|birthdate|datetime|timestamp)|date_.*")
DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})(?:[ T].*)?"
)
SPREADSHEET_DAYS = (36_526, 47_483)  # the years 2000 to 2029

FEW_VALUES = 20
ROWS_PER_CATEGORY = 10
MORE_THAN_AGES = 120  # a file sorted by age or by a score also has rising whole numbers, but not this many
FEWEST_FOR_SHAPE = 80
FLAT_KURTOSIS = 2.1  # evenly spread numbers have 1.8, and a bell curve 3


@lru_cache(maxsize=16)
def words(name: str) -> str:
    """A column's name as lower-case words: "heart rate" for `heart_rate` or `HeartRate`."""
    return column_key(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name)).replace("_", " ").strip()


def _named(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(words(name).replace(" ", "_")))


def names_people(name: str) -> bool:
    return _named(PERSON, name)


def codes_categories(table: TextTable, name: str, n_subjects: int, traits: Sequence[str]) -> bool:
    """Whether a column such as `admission_type_id` numbers a few kinds. One that fixes a trait numbers people."""
    if not _named(ANY_ID, name) or _names_rows_or_people(name):
        return False
    kinds = table.categories(name)
    if kinds.nunique() > min(MOST_CATEGORIES, kinds.count() / ROWS_PER_CATEGORY, n_subjects / 2):
        return False
    varied = (trait for trait in map(table.categories, traits) if trait.nunique() > 1)
    return kinds.nunique() > 1 and all(trait.groupby(kinds).nunique().max() > 1 for trait in varied)


def why_identifying(table: TextTable, name: str, n_subjects: int) -> str | None:
    """What makes a column unfit to be a feature, in words that hold none of its values."""
    if _named_as_identifier(name):
        return "an identifier"
    if _holds_addresses(table, name):
        return "telephone or postal numbers"
    if _holds_dates(table, name):
        return "dates"
    if table.is_numeric(name):
        return "an identifier" if _numbers_identify(table, name) else None
    counts = table.written(name).categories.counts
    n_values = np.count_nonzero(counts)
    too_many = n_values > max(FEW_VALUES, min(counts.sum() / ROWS_PER_CATEGORY, n_subjects / 2))
    return "names or free text" if too_many or n_values == len(table.cells) else None


def may_be_repeated_subjects(table: TextTable, name: str) -> bool:
    """Whether an identifying column's values come back as those of people with several rows would."""
    counts = table.written(name).categories.counts
    n_repeated, n_values = int((counts > 1).sum()), int((counts > 0).sum())
    if _named_as_identifier(name):
        return n_repeated > 0
    # Free text repeats a few stock phrases, and neighbours share a postal code.
    return n_repeated > n_values / 10 and not _named(POSTAL, name) and not _holds_dates(table, name)


def _names_rows_or_people(name: str) -> bool:
    return names_people(name) or _named(RECORD, name)


def _named_as_identifier(name: str) -> bool:
    return _names_rows_or_people(name) or _named(ANY_ID, name)


def _holds_dates(table: TextTable, name: str) -> bool:
    if _named(DATE_NAME, name):
        return True
    if table.is_numeric(name):
        numbers = _known_numbers(table, name)
        within = (numbers >= SPREADSHEET_DAYS[0]) & (numbers <= SPREADSHEET_DAYS[1])
        return bool(within.all()) and len(np.unique(numbers)) > FEW_VALUES
    cells = table.written(name)
    return bool(2 * cells.counts[cells.matching(DATE)].sum() > cells.counts.sum())


def _holds_addresses(table: TextTable, name: str) -> bool:
    """The name alone is no proof: `mobile` may say who can walk."""
    if not (_named(TELEPHONE, name) or _named(POSTAL, name)):
        return False
    cells = table.written(name)
    return bool(2 * cells.counts[cells.matching(r".*\d{3}.*")].sum() > cells.counts.sum())


def _known_numbers(table: TextTable, name: str) -> np.ndarray:
    numbers = table.numbers(name).to_numpy()
    return numbers[~np.isnan(numbers)]


def _numbers_identify(table: TextTable, name: str) -> bool:
    numbers = _known_numbers(table, name)
    if (numbers % 1).any() or len(distinct := np.unique(numbers)) <= FEW_VALUES:
        return False
    return _is_serial(numbers, distinct) or _is_issued(distinct, named=_named(ENDS_AS_NUMBER, name))


def _is_serial(numbers: np.ndarray, distinct: np.ndarray) -> bool:
    rising = bool((np.diff(numbers) >= 0).all())
    if len(distinct) == len(numbers):
        return rising or np.ptp(distinct) < 1.2 * len(numbers)
    return rising and len(distinct) > MORE_THAN_AGES


def _is_issued(distinct: np.ndarray, *, named: bool) -> bool:
    """Whether whole numbers are long, and have more exact digits or a flatter spread than a measurement has."""
    if np.median(distinct) < 1e4 or distinct[0] < 0 or np.mean(distinct % 10 == 0) > 0.5:
        return False
    deviations = (distinct - distinct.mean()) / distinct.std()
    flat = np.median(distinct) >= 1e5 and len(distinct) >= FEWEST_FOR_SHAPE and np.mean(deviations**4) < FLAT_KURTOSIS
    return bool(named or flat or distinct[0] >= 1e8)
