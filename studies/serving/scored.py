"""What `predict` asks of each kind of model, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ehr_models.data.tabular.records import Feature
from ehr_models.metrics import Targets
from ehr_models.protocol import Progress, silent


@dataclass(frozen=True, kw_only=True)
class Request:
    data: Path
    top: int
    next_visit: bool
    label: str | None = None
    describe: bool = False  # whether sex and age are wanted, for a report
    cpus: int | None = None
    progress: Progress = silent


@dataclass(frozen=True, kw_only=True)
class Labelled:
    """The samples whose answers the data holds."""

    patients: np.ndarray
    targets: Targets
    predictions: np.ndarray
    named: bool = True  # whether `patients` are identifiers of the kind that the study's split lists
    digests: np.ndarray | None = None  # of table rows
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    features: tuple[Feature, ...] = ()  # of table rows, with their `values`
    values: np.ndarray | None = None

    def take(self, chosen: np.ndarray) -> "Labelled":
        rows = np.flatnonzero(chosen)
        return Labelled(
            patients=self.patients[rows],
            targets=self.targets.take(rows),
            predictions=self.predictions[rows],
            groups={kind: members[rows] for kind, members in self.groups.items()},
            features=self.features,
            values=None if self.values is None else self.values[rows],
        )


@dataclass(frozen=True, kw_only=True)
class Scored:
    rows: pd.DataFrame
    samples: int
    labelled: Labelled | None
    synthetic: bool
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # notes that count no patients, and so may go in a report
    warnings: list[str] = field(default_factory=list)  # reasons to distrust the predictions
