"""IPDM's predictions for the rows of a data set."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ehr_models.data.adni import adni_groups, find_adni, labelled_visits
from ehr_models.data.copies import row_digests
from ehr_models.data.files.mimic import find_download
from ehr_models.data.groups import age_bands
from ehr_models.data.icu import deaths_of, vitals_of
from ehr_models.data.tabular import roles
from ehr_models.data.tabular.columns import Marks, TextTable
from ehr_models.data.tabular.icu_windows import HOUR, WINDOW, read_windows
from ehr_models.data.tabular.reading import read_table
from ehr_models.data.tabular.records import Feature
from ehr_models.data.tabular.samples import SYNTHETIC_COLUMN, encode
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, NumberTargets
from ehr_models.trained.tabular import TrainedOnTable, probability_columns
from studies.serving.scored import Labelled, Request, Scored

UNCORRECTED = (
    "This model's risks run high: it learned from undersampled windows, and is not corrected for that. "
    "A new study without --protocol paper gives one that is."
)


@dataclass(frozen=True)
class Rows:
    keys: pd.DataFrame  # what says which row is which, with "patient" where the data names people
    columns: pd.DataFrame
    labels: np.ndarray  # a place in the classes or the number itself; NaN where unknown
    synthetic: bool
    groups: Callable[[], dict[str, np.ndarray]]  # read only for a report
    notes: tuple[str, ...] = ()


def score_rows(model: TrainedOnTable, request: Request) -> Scored:
    if request.next_visit:
        raise InputError("--next-visit has no meaning for a model of table rows; leave it out.")
    task = model.facts["task"]
    if not model.features:
        raise InputError("This model takes arrays. In Python: studies.load(STUDY).predict(inputs).")
    read = _adni if task.startswith("ad_") else _icu if task == "icu_death" and request.data.is_dir() else _table
    if request.label and read is not _table:
        raise InputError(f"--label has no meaning for this data, from which {task} derives its answers; leave it out.")
    rows = read(model, request)
    if rows.columns.empty:
        raise InputError(f"{request.data} has nothing to score for {task}. Give data of the kind that it learned from.")
    request.progress("Predicting", 0)
    return _scored(model, rows, rows.groups() if request.describe else {})


def score_frame(model: TrainedOnTable, frame: pd.DataFrame) -> Scored:
    """Its rows are those of `model.answer`."""
    rows = _rows_of(model, model.table_of(frame))
    scored = _scored(model, rows, {})
    return replace(
        scored, rows=scored.rows.drop(columns=[*rows.keys, "observed"], errors="ignore").set_axis(frame.index)
    )


def _scored(model: TrainedOnTable, rows: Rows, groups: dict[str, np.ndarray]) -> Scored:
    predictions = model.predictions(rows.columns)
    scored = pd.concat([rows.keys.reset_index(drop=True), predictions], axis=1)
    notes, labelled, known = list(rows.notes), None, ~np.isnan(rows.labels)
    patients = _patients(rows.keys)
    if known.any():
        scored["observed"] = pd.Series(rows.labels).map(dict(enumerate(model.classes)) or float)
        answers, values = rows.labels[known], encode(rows.columns[known], model.features)
        labelled = Labelled(
            patients=patients[known],
            targets=ClassTargets(answers.astype(np.int64), model.classes) if model.classes else NumberTargets(answers),
            predictions=predictions[probability_columns(model.classes) or "prediction"].to_numpy()[known],
            named="patient" in rows.keys,
            digests=row_digests(values),
            groups={kind: members[known] for kind, members in groups.items()},
            features=model.features,
            values=values,
        )
    if affected := np.count_nonzero(predictions.unknown_categories):
        notes.append(f"{affected:,} rows have a category that is new to the model, which reads it as unknown.")
    warnings = model.drift_notes(rows.columns, patients)
    if model.facts["task"] == "icu_death" and model.facts.get("negatives_kept") is None:
        warnings.append(UNCORRECTED)
    return Scored(
        rows=scored, samples=len(scored), labelled=labelled, synthetic=rows.synthetic, notes=notes, warnings=warnings
    )


def _patients(keys: pd.DataFrame) -> np.ndarray:
    """A row that names nobody is a patient of its own."""
    if "patient" not in keys:
        return np.arange(len(keys))
    names = keys.patient.to_numpy()
    if (unnamed := np.flatnonzero(keys.patient.eq(""))).size:
        names = names.copy()
        names[unnamed] = [f"(unnamed {row})" for row in unnamed]
    return names


def _table(model: TrainedOnTable, request: Request) -> Rows:
    table = read_table(request.data, having=model.features[0].name).marked(model.marks)
    label = request.label and table.find(request.label)
    if label and label in [table.find(feature.name) for feature in model.features]:
        raise InputError(f"--label names {label!r}, which is one of the model's features. Name the column of answers.")
    return _rows_of(model, table, label)


def _rows_of(model: TrainedOnTable, table: TextTable, label: str | None = None) -> Rows:
    label, labels, notes = label or model.facts["label"], np.full(len(table.cells), np.nan), []
    if label and table.has(label):
        feature = Feature(label, label, model.classes or None)
        answers = table.columns_for([feature])
        labels = encode(answers, [feature])[:, 0]
        if strange := np.count_nonzero(answers[label].notna() & np.isnan(labels)):
            notes.append(f"In {strange:,} rows {label!r} is none of {', '.join(model.classes)}: metrics skip them.")
    keys = _keys(table, patient=model.facts["subject"])
    return Rows(
        keys, model.typed(table), labels, table.has(SYNTHETIC_COLUMN), lambda: roles.groups(table, ())[0], tuple(notes)
    )


def _adni(model: TrainedOnTable, request: Request) -> Rows:
    table = read_table(find_adni(request.data), having=model.features[0].name).marked(model.marks)
    labels = pd.Series(np.nan, table.cells.index)
    if table.has("DX"):
        labels = labelled_visits(table, model.facts["task"], paper=model.facts["protocol"] == "paper")
    table = table.rows(labels.index)
    keys = _keys(table, patient="RID", visit="VISCODE")
    answers = labels.to_numpy(float, na_value=np.nan)
    return Rows(keys, model.typed(table), answers, table.has(SYNTHETIC_COLUMN), lambda: adni_groups(table))


def _icu(model: TrainedOnTable, request: Request) -> Rows:
    download, stride = find_download(request.data), round((model.facts["stride_hours"] or 1) * HOUR)
    read = read_windows(download, stride, None, request.cpus, request.progress)
    stay, ends = read["stay"], WINDOW + read["step"].astype(np.int64) * stride
    keys = pd.DataFrame({"patient": read["subject"][stay], "stay": read["id"][stay], "hours_in_icu": ends / HOUR})
    return Rows(
        keys,
        vitals_of(read, slice(None)),
        deaths_of(read, stride).astype(float),
        download.synthetic,
        lambda: {"sex": read["sex"][stay], "age": age_bands(read["age"])[stay]},
    )


def _keys(table: TextTable, **names: str | None) -> pd.DataFrame:
    """Each row's place in its file, and those of the named columns that the file has."""
    table = table.marked(Marks())  # a patient may well have the number that marks a missing measurement
    present = {key: table.text(name).fillna("") for key, name in names.items() if name and table.has(name)}
    return pd.DataFrame({table.row_word: table.cells.index, **present}, table.cells.index)
