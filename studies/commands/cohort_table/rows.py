"""What is said of a cohort: its size, demographics, answers, inputs and flow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ehr_models.data.splits import SPLITS
from ehr_models.data.tabular.records import Feature, Records
from ehr_models.data.visits.samples import Histories
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Dataset
from ehr_models.ragged import offsets_of
from studies.commands.cohort_table.cells import HIDDEN, Cells, is_small
from studies.commands.cohort_table.published import Counts

COMMONEST_CODES = 10
MEDIAN = "median (quartiles)"
NOT_PEOPLE = ("codes", "lab_items", "unseen_codes_in_valid", "unseen_codes_in_test")
FLOW = "cohort flow"

Row = tuple[str, ...]  # a section, a name, and a cell for each split and for all


def cohort_rows(data: Dataset[Any], published: Counts) -> list[Row]:
    splits = [getattr(data, name) for name in SPLITS]
    cells = Cells([split.patients for split in splits])
    rows: list[Row] = [("size", "patients", *cells.totals(cells.patients_S))]
    if isinstance(data.train, Records):
        rows.append(("size", "samples", *cells.totals(cells.samples_S)))
    for name in data.train.groups:
        names, kinds = np.unique(np.concatenate([split.groups[name] for split in splits]), return_inverse=True)
        rows += _counts(cells, name, names.tolist(), kinds)
    if isinstance(data.train.targets, ClassTargets):
        labels = np.concatenate([split.targets.labels for split in splits])
        rows += _counts(cells, "outcome", data.train.targets.classes, labels)
    inputs = list(_histories(cells, splits) if isinstance(data.train, Histories) else _records(cells, splits))
    # Those who pretrain, less the single-visit patients, are the training patients.
    counts = {name: n for name, n in data.counts.items() if not (name == "pretraining_patients" and cells.hidden_S[0])}
    flow = list(_flow(counts, [int(cells.patients_S[-1]), int(cells.samples_S[-1])]))
    return [*_beside(rows, published), *inputs, *_beside(flow, published)]


def _counts(cells: Cells, section: str, names: Sequence[str], kinds: np.ndarray) -> list[Row]:
    return [(section, name, *row) for name, row in zip(names, cells.counts(kinds, len(names)), strict=True)]


def _histories(cells: Cells, splits: list[Histories]) -> Iterator[Row]:
    n_inputs = np.concatenate([split.visits.lengths for split in splits])
    codes = np.concatenate([split.codes.lengths[split.visits.values] for split in splits])
    days = np.concatenate([split.days[split.visits.values] for split in splits])
    owners, ends = np.repeat(np.arange(len(n_inputs)), n_inputs), offsets_of(n_inputs)
    yield "history", f"visits before the last, {MEDIAN}", *cells.quartiles(n_inputs)
    yield "history", f"codes a visit, {MEDIAN}", *cells.quartiles(codes, owners)
    yield "history", f"days that those visits span, {MEDIAN}", *cells.quartiles(days[ends[:-1]] - days[ends[1:] - 1])
    vocabulary = splits[0].vocabulary
    if vocabulary.labs:
        abnormal = np.concatenate([split.labs.lengths for split in splits])
        yield "labs", f"abnormal items, {MEDIAN}", *cells.quartiles(abnormal)
        yield "labs", "none abnormal, or none measured", *cells.counts(abnormal == 0, 2)[1]
    answers = [split.targets.codes for split in splits if not isinstance(split.targets, ClassTargets)]
    if answers:
        yield "last visit", f"codes, {MEDIAN}", *cells.quartiles(np.concatenate([one.lengths for one in answers]))
        frequencies = np.bincount(answers[0].values)
        for code in np.argsort(-frequencies, kind="stable")[:COMMONEST_CODES]:
            if frequencies[code] and not is_small(frequencies[code]):  # a rare code's very name says too much
                coded = np.concatenate([one.keep(one.values == code).lengths for one in answers])
                yield "last visit", f"code {vocabulary.codes[code]}", *cells.counts(coded, 2)[1]


def _records(cells: Cells, splits: list[Records]) -> Iterator[Row]:
    for place, feature in enumerate(splits[0].features):
        values = np.concatenate([split.values[:, place] for split in splits])
        levels = np.unique(values[~np.isnan(values)])
        if feature.categories is None and len(levels) == 2:  # as in a column of 0 and 1, whose quartiles say little
            as_categories = replace(feature, categories=tuple(f"{level:g}" for level in levels))
            yield from _categories(cells, as_categories, np.where(np.isnan(values), np.nan, values == levels[1]))
        elif feature.categories is None:
            yield feature.name, MEDIAN, *cells.quartiles(values)
            yield feature.name, "missing", *cells.counts(np.isnan(values), 2)[1]
        else:
            yield from _categories(cells, feature, values)


def _categories(cells: Cells, feature: Feature, values: np.ndarray) -> list[Row]:
    """Rare categories go together, and unnamed."""
    named = {
        name: values == place
        for place, name in enumerate(feature.categories or ())
        if not is_small(len(np.unique(cells.patient_N[values == place])))
    }
    rare = ~np.isnan(values) & ~np.any([np.zeros(len(values), bool), *named.values()], 0)
    kinds = [
        *named.items(),
        *[("rare values", rare)] * bool(rare.any()),
        ("missing, or not in training", np.isnan(values)),
    ]
    return _counts(cells, feature.name, [name for name, _ in kinds], np.argmax([rows for _, rows in kinds], 0))


def _flow(counts: Mapping[str, int], shown: list[int]) -> Iterator[Row]:
    """A count is also hidden if it is a small step from one that is `shown`, as when a rule drops three patients."""
    for name, count in counts.items():
        if name.partition("_")[0] in SPLITS:
            continue
        of_people = name not in NOT_PEOPLE
        hide = of_people and is_small(np.abs(count - np.array([0, *shown]))).any()
        shown += [count] * (of_people and not hide)
        label = "patients as read" if name == "patients" else name.replace("_", " ")
        yield FLOW, label, *[""] * len(SPLITS), HIDDEN if hide else f"{count:,}"


def _beside(rows: list[Row], published: Counts) -> Iterator[Row]:
    for section, name, *cells in rows:
        yield section, name, *cells
        if name in published:
            yield (
                section,
                f"{name}, as published",
                *("" if count is None else f"{count:,}" for count in published[name]),
            )
