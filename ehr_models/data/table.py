"""The `table` task: any CSV or Parquet file with a column to predict."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from ehr_models.data.copies import copy_notes, row_digests, units_of
from ehr_models.data.designs import time_note
from ehr_models.data.files.headers import column_key
from ehr_models.data.splits import SPLITS, TRAIN, UNUSED
from ehr_models.data.tabular import roles
from ehr_models.data.tabular.columns import Marks, TextTable
from ehr_models.data.tabular.dates import dates_in
from ehr_models.data.tabular.identifiers import (
    codes_categories,
    may_be_repeated_subjects,
    names_people,
    why_identifying,
    words,
)
from ehr_models.data.tabular.mirrors import mirrors
from ehr_models.data.tabular.reading import read_table
from ehr_models.data.tabular.records import Records
from ehr_models.data.tabular.samples import SYNTHETIC_COLUMN, Samples
from ehr_models.data.tabular.sentinels import suspected_marks
from ehr_models.errors import InputError, Problems
from ehr_models.metrics import ClassTargets, NumberTargets
from ehr_models.protocol import ONE_SPLIT, Dataset, Design

MOST_LISTED = 60  # columns, in one note
LATE_LABELS = "A label that became known only after its row's date may still come from the test period."


def load_table(
    path: Path,
    *,
    label: str,
    subject: str | None = None,
    positive: str | None = None,
    leave_out: Sequence[str] = (),
    keep: Sequence[str] = (),
    missing: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    descriptions: Path | None = None,
    split_seed: int = 0,
    split_file: Path | None = None,
    design: Design = ONE_SPLIT,
    date: str | None = None,
    regression: bool = False,
) -> Dataset[Records]:
    """Predict `label` from the other columns, less `subject`, `leave_out` and any that identify rows or people.

    `date` names the column by which a `design` splits by time.
    """
    if design.by_time and not date:
        raise InputError("--split-by time needs --date COLUMN, the column that says when each row is from.")
    plain, marks = read_table(path, having=label), Marks(missing, decimal)
    _check_flags(plain, label, subject, leave_out, keep, marks)
    label, subject = plain.find(label), subject and plain.find(subject)
    left_out, kept = set(map(plain.find, leave_out)), set(map(plain.find, keep))
    if date and (date := plain.find(date)) not in kept:  # the test period's years would be new to the model
        left_out.add(date)
    table = plain.marked(marks)
    table = table.rows(roles.labelled_rows(table, label, regression=regression, as_it_stands=label in kept))

    problems, notes = Problems(), list[str]()
    targets: ClassTargets | NumberTargets | None = None
    patients = roles.subjects(table, None)
    with problems.noted():  # a subject may well have the number that marks a missing measurement
        patients = roles.subjects(table.marked(Marks()), subject)
    with problems.noted():
        if label not in kept:
            problems.add(*_sentinel_problems(table, label))
        if regression:
            targets = roles.number_targets(table, label, positive)
        else:
            targets, notes = roles.class_targets(table, label, positive, patients)
    n_patients = len(pd.unique(patients))
    others = [name for name in table.cells if name not in (label, subject) and column_key(name) != SYNTHETIC_COLUMN]
    typed, unfit, traits = {}, {}, [label, *roles.group_columns(table)]
    for name in (name for name in others if name not in left_out):
        with problems.noted():
            if codes_categories(table, name, n_patients, traits):
                typed[name] = table.categories(name)
            elif name in kept:
                typed[name] = table.numbers(name) if table.is_numeric(name, wholly=True) else table.categories(name)
            elif why := why_identifying(table, name, n_patients):
                unfit[name] = why
            else:
                typed[name] = table.typed(name)
                problems.add(*_sentinel_problems(table, name))
    # Leaving a patient's number out of the features does not keep that patient out of the test split.
    suspects = [name for name in others if name in unfit or (names_people(name) and name not in kept)]
    with problems.noted():
        notes += _check_subjects(table, subject, patients, suspects)
    described, description_notes = dict[str, str](), list[str]()
    with problems.noted():
        described, description_notes = _descriptions(descriptions, table) if descriptions else ({}, [])
    if targets is None or (problems and not typed):
        raise problems.error()

    groups, group_notes = roles.groups(table, left_out)
    samples = Samples(
        columns=pd.DataFrame(typed, table.cells.index),
        descriptions={name: described.get(name, words(name)) for name in typed},
        patients=patients,
        targets=targets,
        groups=groups,
        design=design,
    )
    counts = {
        "patients": plain.categories(subject).nunique() if subject else len(plain.cells),
        "rows": len(plain.cells),
        "patients_with_label": n_patients,
        "rows_with_label": len(patients),
    }
    notes += [*(f"Column {name!r} is left out: it holds {why}." for name, why in unfit.items()), *description_notes]
    with problems.noted():
        if date and design.by_time:
            samples = replace(samples, dates=dates_in(table, date))
        # Equal rows count as copies whatever their labels, where those may have no say in the split.
        answers = np.zeros(len(patients)) if design.flag else targets.values
        units = units_of(_as_numbers(samples.columns), answers, patients) if typed else patients
        splits = samples.split(patients if split_file else units, split_seed, split_file)
        notes += copy_notes(*(one[splits != UNUSED] for one in (units, patients, splits)))
        if samples.dates is not None:
            notes.append(f"{time_note(samples.dates, splits, f'their first {date!r}')} {LATE_LABELS}")
        data = samples.dataset(
            splits, source="table", synthetic=table.has(SYNTHETIC_COLUMN), counts=counts, notes=notes
        )
        mirroring = mirrors(data.train, units[splits == TRAIN])
        problems.add(*(_mirror_problem(name, label) for name in mirroring if name not in kept))
    if problems:
        raise problems.error()
    uses = _use_notes(data, label, subject, [name for name in others if name in left_out], marks, mirroring)
    return replace(data, notes=(*data.notes, *uses, *group_notes))


def digests_by_split(data: Dataset[Records]) -> dict[str, np.ndarray]:
    """By these a study's rows are known again in another file."""
    return {name: row_digests(getattr(data, name).values) for name in SPLITS}


def _check_flags(
    table: TextTable, label: str, subject: str | None, leave_out: Sequence[str], keep: Sequence[str], marks: Marks
) -> None:
    problems = Problems()
    for name in (label, *([subject] if subject else []), *leave_out, *keep, *marks.columns):
        with problems.noted():
            table.find(name)
    if subject and column_key(label) == column_key(subject):
        problems.add(f"--label and --subject both name {label!r}. Give --subject the column that names people.")
    if both := [name for name in keep if column_key(name) in map(column_key, leave_out)]:
        problems.add(f"--keep and --leave-out both name {_listed(both)}. Choose one.")
    if marks.decimal and table.decimal_in_use not in (None, marks.decimal):
        problems.add(
            f"The numbers of {table.file} have the decimal mark {table.decimal_in_use!r}. Leave --decimal out."
        )
    if problems:
        raise problems.error()


def _sentinel_problems(table: TextTable, name: str) -> list[str]:
    if not table.is_numeric(name, wholly=True) or not (suspects := suspected_marks(table.numbers(name).to_numpy())):
        return []
    found = " and ".join(f"{value:.15g} in {count:,} cell(s)" for value, count in suspects.items())
    flags = " ".join(repr(f"{name}={value:.15g}") for value in suspects)
    return [
        f"Column {name!r} has {found}, unlike its other values. If that means missing, pass --missing {flags}. "
        f"If it is a true value, pass --keep {name!r}."
    ]


def _mirror_problem(name: str, label: str) -> str:
    return (
        f"Column {name!r} all but determines {label!r} in the training rows, by its values or by where it is empty. If "
        f"it is known only with the outcome, pass --leave-out {name!r}. If it is known before, pass --keep {name!r}."
    )


def _as_numbers(columns: pd.DataFrame) -> np.ndarray:
    def numbered(column: pd.Series) -> np.ndarray:
        return column.to_numpy() if column.dtype == float else np.where(column.isna(), np.nan, column.factorize()[0])

    return np.column_stack([numbered(column) for _, column in columns.items()])


def _use_notes(
    data: Dataset[Records], label: str, subject: str | None, left_out: list[str], marks: Marks, mirroring: list[str]
) -> list[str]:
    lists = {
        "The label is": [label],
        "The subject is": [subject] if subject else [],
        "The features read as numbers are": [one.name for one in data.train.features if one.categories is None],
        "The features read as categories are": [one.name for one in data.train.features if one.categories is not None],
        "Left out on request:": left_out,
        "Read as missing on request:": marks.missing,
    }
    notes = [" ".join(f"{start} {_listed(names)}." for start, names in lists.items() if names)]
    if mirroring:
        notes.append(f"Kept on request, though each all but determines the label: {_listed(mirroring)}.")
    return notes


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(map(repr, list(names)[:MOST_LISTED])) + more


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
                f"test on people seen in training. Pass --subject {name!r}, or, if it names no people, {other_remedy}, "
                "or --keep it as a feature."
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
