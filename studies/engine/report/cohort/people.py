"""The rows of a cohort table that need no knowledge of the inputs: size, sex, age and outcome."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ehr_models.metrics import ClassTargets, NumberTargets
from studies.engine.report.cohort.cells import MEDIAN, Cells, Row


def people_rows(splits: Sequence[Any], cells: Cells, *, samples: bool) -> Iterator[Row]:
    yield "size", "patients", *cells.totals(cells.patients_S)
    if samples:
        yield "size", "samples", *cells.totals(cells.samples_S)
    for name in (name for name in splits[0].groups if all(name in split.groups for split in splits)):
        names, kinds = np.unique(np.concatenate([split.groups[name] for split in splits]), return_inverse=True)
        yield from cells.rows(name, names.tolist(), kinds)
    targets = splits[0].targets
    if isinstance(targets, NumberTargets):
        yield "outcome", MEDIAN, *cells.quartiles(np.concatenate([split.targets.values for split in splits]))
    elif isinstance(targets, ClassTargets):
        labels = np.concatenate([split.targets.labels for split in splits])
        yield from (outcomes := cells.rows("outcome", targets.classes, labels))
        if len(targets.classes) == 2 and cells.samples_S[-1] > cells.patients_S[-1]:
            yield "outcome", f"patients with any {outcomes[1][1]!r}", *_patients_with_event(splits)


def _patients_with_event(splits: Sequence[Any]) -> list[str]:
    """Precision rests on them, and not on their many samples."""
    everyone = [np.unique(split.patients, return_inverse=True) for split in splits]
    with_event = [
        np.bincount(places, split.targets.labels) > 0 for split, (_, places) in zip(splits, everyone, strict=True)
    ]
    return Cells([patients for patients, _ in everyone]).counts(np.concatenate(with_event), 2)[1]
