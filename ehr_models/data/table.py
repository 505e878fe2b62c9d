"""The `table` task: any CSV or Parquet file with a column to predict."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ehr_models.data.files.headers import column_key, fold
from ehr_models.data.tabular.columns import TextTable
from ehr_models.data.tabular.identifiers import may_be_repeated_subjects, names_people, why_identifying, words
from ehr_models.data.tabular.reading import read_table
from ehr_models.data.tabular.records import Records
from ehr_models.data.tabular.samples import SYNTHETIC_COLUMN, Samples, groups_of
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, NumberTargets
from ehr_models.protocol import Dataset

MAX_CLASSES = 20
MIN_CLASS_SUBJECTS = 3  # one for each split


def load_table(
    path: Path,
    *,
    label: str,
    subject: str | None = None,
    positive: str | None = None,
    leave_out: Sequence[str] = (),
    descriptions: Path | None = None,
    split_seed: int = 0,
    split_file: Path | None = None,
    regression: bool = False,
) -> Dataset[Records]:
    """Predict `label` from the other columns, less `subject`, `leave_out` and any that identify rows or people."""
    read = read_table(path, having=label)
    label, subject = read.find(label), subject and read.find(subject)
    if label == subject:
        raise InputError(f"--label and --subject both name {label!r}. Give --subject the column that names people.")
    table = read.rows((read.numbers if regression else read.text)(label).dropna().index)
    left_out = {table.find(name) for name in leave_out}

    patients = _subjects(table, subject)
    targets, class_notes = (
        (_amounts(table, label, positive), []) if regression else _classes(table, label, positive, patients)
    )
    others = [name for name in table.cells if name not in (label, subject) and column_key(name) != SYNTHETIC_COLUMN]
    n_patients = len(set(patients))
    candidates = [name for name in others if name not in left_out]
    unfit = {name: why for name in candidates if (why := why_identifying(table, name, n_patients))}
    # Leaving a patient's number out of the features does not keep that patient out of the test split.
    suspects = [name for name in others if name in unfit or names_people(name)]
    subject_notes = _check_subjects(table, subject, patients, suspects)
    columns = pd.DataFrame({name: table.typed(name) for name in candidates if name not in unfit}, table.cells.index)
    described, description_notes = _descriptions(descriptions, table) if descriptions else ({}, [])

    samples = Samples(
        columns=columns,
        descriptions={name: described.get(name, words(name)) for name in columns},
        patients=patients,
        targets=targets,
        groups=groups_of(sex=_sex(table), age=_age(table)),
    )
    n_read = read.categories(subject).nunique() if subject else len(read.cells)
    return samples.dataset(
        samples.split(patients, split_seed, split_file),
        source="table",
        synthetic=table.has(SYNTHETIC_COLUMN),
        counts={
            "patients": n_read,
            "rows": len(read.cells),
            "patients_with_label": n_patients,
            "rows_with_label": len(patients),
        },
        notes=[
            *class_notes,
            *subject_notes,
            *(f"Column {name!r} is left out: it holds {why}." for name, why in unfit.items()),
            *description_notes,
        ],
    )


def _subjects(table: TextTable, subject: str | None) -> np.ndarray:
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


def _amounts(table: TextTable, label: str, positive: str | None) -> NumberTargets:
    if positive is not None:
        raise InputError("The model predicts a number, which has no positive class. Leave positive out.")
    if (amounts := table.numbers(label)).nunique() < 2:
        raise InputError(f"Column {label!r} of {table.file} never varies, so there is nothing to learn.")
    return NumberTargets(amounts.to_numpy(float))


def _classes(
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


def _check_subjects(table: TextTable, subject: str | None, patients: np.ndarray, suspects: list[str]) -> list[str]:
    if subject:
        return [
            f"The split is by {subject!r}, so rows with the same {name!r} can be in different splits."
            for name in filter(names_people, suspects)
            if pd.Series(patients, table.cells.index).groupby(table.categories(name)).nunique().max() > 1
        ]
    for name in sorted(suspects, key=names_people, reverse=True):
        if may_be_repeated_subjects(table, name):
            other_remedy = "rename it and leave it out" if names_people(name) else "leave it out"
            raise InputError(
                f"Column {name!r} of {table.file} looks like subjects with several rows each, and a split by row would "
                f"test on people seen in training. Pass --subject {name!r}, or, if it names no people, {other_remedy}."
            )
    return ["No subject column was given, so each row counts as a different person."]


def _descriptions(path: Path, table: TextTable) -> tuple[dict[str, str], list[str]]:
    listed = read_table(path, having="description")
    if not (listed.has("column") and listed.has("description")):
        raise InputError(f"{path.name} must be a table with the header `column,description`. Add that line.")
    pairs = pd.concat([listed.text("column"), listed.text("description")], axis=1).dropna().to_numpy()
    unknown = [repr(name) for name, _ in pairs if not table.has(name)]
    notes = [f"These described columns are not in the table: {', '.join(unknown)}."] if unknown else []
    return {table.find(name): description for name, description in pairs if table.has(name)}, notes


def _sex(table: TextTable) -> pd.Series | None:
    for name in filter(table.has, ("sex", "gender", "ptgender")):
        return table.categories(name)
    for name, other in (("male", "female"), ("female", "male")):
        if table.has(name):
            meanings = dict.fromkeys(("1", "true", "yes"), name) | dict.fromkeys(("0", "false", "no"), other)
            return table.categories(name).str.lower().map(meanings)
    return None


def _age(table: TextTable) -> pd.Series | None:
    for name in filter(table.has, ("age", "age_years", "anchor_age")):
        try:
            return table.numbers(name, censored=True)
        except InputError:  # only the report's groups are lost; as a feature the column is checked on its own
            return None
    return None
