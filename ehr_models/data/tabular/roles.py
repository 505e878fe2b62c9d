"""The columns that are more than features: the label, the subject, and those that give sex and age."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from ehr_models.data.files.headers import column_key, fold
from ehr_models.data.tabular.columns import MISSING_NUMBER, TextTable
from ehr_models.data.tabular.samples import groups_of
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, NumberTargets

MAX_CLASSES = 20
MIN_CLASS_SUBJECTS = 3  # one for each split
GROUP_COLUMNS = {"sex": ("sex", "gender", "ptgender", "male", "female"), "age": ("age", "age_years", "anchor_age")}


def labelled_rows(table: TextTable, label: str, *, regression: bool, as_it_stands: bool) -> pd.Index:
    if regression:
        return table.numbers(label).dropna().index
    answers = table.text(label).dropna()
    marks = [] if as_it_stands else [one for one in answers.unique() if re.fullmatch(MISSING_NUMBER, one)]
    dashes = [one for one in marks if "-" in one]
    if dashes and not table.is_numeric(label):
        others = answers[~answers.isin(marks)]
        if others.nunique() > 1 and not others.str.contains("+", regex=False).any():
            raise InputError(
                f"{dashes[0]!r} in the label {label!r} may be a class, or mean that there is none. Say which, with "
                f"--keep {label!r} or --missing {f'{label}={dashes[0]}'!r}."
            )
        marks = [one for one in marks if one not in dashes]  # a negative result
    return answers.index[~answers.isin(marks)]


def subjects(table: TextTable, subject: str | None) -> np.ndarray:
    if not subject:
        return np.arange(1, len(table.cells) + 1)
    names = table.categories(subject)
    if names.hasnans:
        raise InputError(
            f"{table.at(names.isna().idxmax())}: {subject!r} is empty ({names.isna().sum()} such in all), "
            "so the row cannot be kept with its subject's others. Fill it in or remove the row."
        )
    # A spreadsheet turns 007 into 7, and both can meet in one file.
    if names.str.fullmatch("[0-9]{1,18}").all():
        return names.astype(np.int64).to_numpy()
    return names.str.replace(r"^0+(\d+)$", r"\1", regex=True).to_numpy(str)


def number_targets(table: TextTable, label: str, positive: str | None) -> NumberTargets:
    if positive is not None:
        raise InputError("The model predicts a number, which has no positive class. Leave positive out.")
    if (numbers := table.numbers(label)).nunique() < 2:
        raise InputError(f"Column {label!r} of {table.file} never varies, so there is nothing to learn.")
    return NumberTargets(numbers.to_numpy(float))


def class_targets(
    table: TextTable, label: str, positive: str | None, patients: np.ndarray
) -> tuple[ClassTargets, list[str]]:
    answers = table.categories(label)
    sizes = answers.value_counts()
    if not 2 <= len(sizes) <= MAX_CLASSES:
        raise InputError(
            f"Column {label!r} of {table.file} has {len(sizes)} different values, and a label needs 2 to "
            f"{MAX_CLASSES}. Give --label a column of classes."
        )
    for name, n_subjects in pd.Series(patients, answers.index).groupby(answers).nunique().items():
        if n_subjects < MIN_CLASS_SUBJECTS:
            raise InputError(
                f"{table.at(answers.eq(name).idxmax())}: {label!r} is {name!r} for only {n_subjects} subject(s), too "
                "few for three splits. Correct it, merge it with another class, or empty it to skip the row."
            )
    classes, notes = sorted(sizes.index), []
    if len(classes) == 2:
        chosen = min(reversed(classes), key=sizes.get) if positive is None else _class_named(positive, classes, label)
        classes.sort(key=lambda name: name == chosen)
        why = ", the rarer one (--positive changes it)" if positive is None else ""
        notes.append(f"The positive class is {chosen!r}{why}.")
    elif positive is not None:
        raise InputError(f"--positive needs two classes, and {label!r} has {len(classes)}. Leave --positive out.")
    return ClassTargets(pd.Index(classes).get_indexer(answers).astype(np.int64), tuple(classes)), notes


def _class_named(positive: str, classes: list[str], label: str) -> str:
    for name in sorted(classes, key=lambda name: name != positive):
        if fold(name) in (fold(positive), fold(positive).removesuffix(".0")):
            return name
    raise InputError(f"--positive {positive!r} is not a value of {label!r}. Give {classes[0]!r} or {classes[1]!r}.")


def group_columns(table: TextTable) -> list[str]:
    return [table.find(name) for names in GROUP_COLUMNS.values() for name in names if table.has(name)]


def groups(table: TextTable, left_out: Collection[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each row's sex and age band, and notes on where they come from. A column that is left out counts only alone."""
    found, notes = {}, []
    for kind, names in GROUP_COLUMNS.items():
        named = [table.find(name) for name in names if table.has(name)]
        usable = {name: members for name in named if (members := _members(table, kind, name)) is not None}
        chosen = {name: members for name, members in usable.items() if name not in left_out} or usable
        listed = " and ".join(map(repr, chosen or named))
        if chosen and (merged := _merged(chosen)) is not None:
            found[kind] = merged
            notes.append(f"The groups by {kind} come from {listed}.")
        elif chosen:
            notes.append(f"There are no groups by {kind}, since {listed} disagree. To use one, leave out the rest.")
        elif named:
            needed = "F/M or female/male" if kind == "sex" else "years, and some adults"
            notes.append(f"There are no groups by {kind}: they need {needed}, which {listed} cannot give.")
    return found, notes


def _members(table: TextTable, kind: str, name: str) -> np.ndarray | None:
    if kind == "age":
        try:
            return groups_of(sex=None, age=table.numbers(name, censored=True)).get(kind)
        except InputError:  # only the report's groups are lost; as a feature the column is checked on its own
            return None
    sex = table.categories(name)
    if other := {"male": "female", "female": "male"}.get(named := column_key(name)):
        sex = sex.str.lower().map(
            dict.fromkeys(("1", "true", "yes"), named) | dict.fromkeys(("0", "false", "no"), other)
        )
    return groups_of(sex=sex, age=None).get(kind)


def _merged(candidates: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """What any of them knows, unless two disagree."""
    merged, *others = candidates.values()
    for members in others:
        merged = np.where(merged == "unknown", members, merged)
        if ((members != merged) & (members != "unknown")).any():
            return None
    return merged
