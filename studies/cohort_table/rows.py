"""The table of `ehr-study describe`: a cohort's people, inputs and flow, beside the published counts."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ehr_models.data.splits import SPLITS
from ehr_models.data.visits.samples import Histories
from ehr_models.protocol import Dataset
from studies.cohort_table.inputs import history_rows, record_rows
from studies.cohort_table.published import Counts
from studies.engine.report.cohort.cells import HIDDEN, Cells, Row, is_small
from studies.engine.report.cohort.people import people_rows

NOT_PEOPLE = ("codes", "lab_items", "unseen_codes_in_valid", "unseen_codes_in_test")
FLOW = "cohort flow"


def cohort_rows(data: Dataset[Any], published: Counts) -> list[Row]:
    splits = [getattr(data, name) for name in SPLITS]
    cells, of_visits = Cells([split.patients for split in splits]), isinstance(data.train, Histories)
    rows = list(people_rows(splits, cells, samples=not of_visits))
    inputs = history_rows(splits, cells) if of_visits else record_rows(splits, cells)
    # Those who pretrain, less the single-visit patients, are the training patients.
    counts = {name: n for name, n in data.counts.items() if not (name == "pretraining_patients" and cells.hidden_S[0])}
    flow = list(_flow(counts, [int(cells.patients_S[-1]), int(cells.samples_S[-1])]))
    return [*_beside(rows, published), *inputs, *_beside(flow, published)]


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
