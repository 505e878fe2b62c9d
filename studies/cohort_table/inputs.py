"""The cohort table's rows about each kind of input, with how often it is missing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ehr_models.data.tabular.records import Feature
from ehr_models.data.visits.samples import Histories
from ehr_models.metrics import ClassTargets
from ehr_models.ragged import offsets_of
from studies.engine.report.cohort.cells import MEDIAN, Cells, Row, is_small

COMMONEST_CODES = 10


def history_rows(splits: Sequence[Histories], cells: Cells) -> Iterator[Row]:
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


def record_rows(splits: Sequence[Any], cells: Cells) -> Iterator[Row]:
    """`splits` have the `features` and `values` of `Records`."""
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
    return cells.rows(feature.name, [name for name, _ in kinds], np.argmax([rows for _, rows in kinds], 0))
