"""Typed columns as `Records`: the last step of every task that IPDM learns."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ehr_models.data.designs import split_by_time, split_fold
from ehr_models.data.files.headers import fold
from ehr_models.data.groups import SEXES, age_bands
from ehr_models.data.splits import (
    FEWEST_SHARING,
    SPLITS,
    TEST,
    TRAIN,
    VALID,
    by_rarity,
    read_split_file,
    split_patients,
)
from ehr_models.data.tabular.records import Feature, Records
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, NumberTargets
from ehr_models.protocol import ONE_SPLIT, Dataset, Design
from ehr_models.storage import digest

SHARES = (0.65, 0.15, 0.2)
SYNTHETIC_COLUMN = "ehr_studies_synthetic"  # a column, because it survives renaming, cutting and saving again
ADULT = 18
FEW_TEST_SUBJECTS = 10  # of any one class


def encode(columns: pd.DataFrame, features: Sequence[Feature]) -> np.ndarray:
    """`Records.values` for typed columns. A category that training did not see is missing."""
    values = np.empty((len(columns), len(features)))
    for place, feature in enumerate(features):
        column = columns[feature.name]
        if feature.categories is not None:
            exact = {category: number for number, category in enumerate(feature.categories)}
            folded = {fold(category): number for category, number in exact.items()}
            column = column.map({text: exact.get(text, folded.get(fold(text))) for text in column.dropna().unique()})
        values[:, place] = column.to_numpy(float, na_value=np.nan)
    return values


def groups_of(*, sex: pd.Series | None, age: pd.Series | None) -> dict[str, np.ndarray]:
    """Sex coded as numbers gives no group: studies disagree on what 1 means."""
    groups = {}
    if sex is not None and (named := sex.map({text: SEXES.get(fold(text)) for text in sex.dropna().unique()})).count():
        groups["sex"] = named.astype(object).fillna("unknown").to_numpy(str)
    # Rescaled ages would all be children's.
    if age is not None and age.between(0, 120).mean() > 0.5 and age.between(ADULT, 120).any():
        groups["age"] = age_bands(age.where(age >= 0).to_numpy(float))
    return groups


def shares_for(test_share: float | None) -> tuple[float, float, float]:
    """With a paper's share for testing, validation is carved from its training share."""
    return SHARES if test_share is None else (1 - SHARES[VALID] - test_share, SHARES[VALID], test_share)


@dataclass(frozen=True, eq=False, kw_only=True)
class Samples:
    """Labelled rows, not yet split."""

    columns: pd.DataFrame  # floats or text
    descriptions: Mapping[str, str]
    patients: np.ndarray
    targets: ClassTargets | NumberTargets
    groups: Mapping[str, np.ndarray]
    design: Design = ONE_SPLIT
    dates: np.ndarray | None = None  # for a split by time

    @property
    def classes(self) -> tuple[str, ...]:
        return getattr(self.targets, "classes", ())

    def split(self, units: np.ndarray, seed: int, file: Path | None, test_share: float | None = None) -> np.ndarray:
        """Each row's split. Rows of one unit stay together, in the stratum of their rarest class."""
        if file is not None:
            return read_split_file(file, units)
        if self.dates is not None:
            return split_by_time(units, self.dates, SHARES)
        if self.design.folds:
            return split_fold(units, SHARES, seed, self.design, self.targets.values if self.classes else None)
        strata = by_rarity(self.targets.values) if self.classes else None
        return split_patients(units, shares_for(test_share), seed, strata)

    def dataset(
        self, splits: np.ndarray, *, source: str, synthetic: bool, counts: Mapping[str, int], notes: Sequence[str]
    ) -> Dataset[Records]:
        training = self.columns[splits == TRAIN].dropna(axis=1, how="all")
        if training.columns.empty:
            raise InputError(
                "No column is left to learn from: each is absent, left out, empty, or holds identifiers, dates or "
                "free text. Give data with columns of numbers or categories."
            )
        notes = list(notes)
        if empty := [name for name in self.columns if name not in training]:
            notes.append(f"These columns are empty in the training rows, and left out: {', '.join(empty)}.")
        who = pd.Series(self.patients[splits == TRAIN], training.index)
        features = tuple(Feature(name, self.descriptions[name], _categories(training[name], who)) for name in training)
        if rare := [
            f.name for f in features if f.categories is not None and len(f.categories) < training[f.name].nunique()
        ]:
            notes.append(
                f"Categories of fewer than {FEWEST_SHARING} training patients are read as unknown, so that the model "
                f"cannot name them, in: {', '.join(rare)}."
            )
        parts = [self._records(splits == split, features) for split in (TRAIN, VALID, TEST)]
        return Dataset(
            train=parts[TRAIN],
            valid=parts[VALID],
            test=parts[TEST],
            source=source,
            fingerprint=digest(
                self.classes,
                [astuple(feature)[1:] for feature in features],
                *(array for part in parts for array in (part.patients, part.values, part.targets.values)),
            ),
            counts={name: int(count) for name, count in counts.items()}
            | {f"{name}_samples": len(part.targets) for name, part in zip(SPLITS, parts, strict=True)},
            synthetic=synthetic,
            notes=(*notes, *(_scarcity_notes(parts, self.design) if self.classes else ())),
            design=self.design,
        )

    def _records(self, rows: np.ndarray, features: tuple[Feature, ...]) -> Records:
        columns = self.columns[rows]
        values = encode(columns, features)
        return Records(
            patients=self.patients[rows],
            values=values,
            features=features,
            targets=self.targets.take(rows),  # type: ignore[arg-type]
            groups={name: members[rows] for name, members in self.groups.items()},
            unknown_shares={
                feature.name: float(np.mean(columns[feature.name].notna() & np.isnan(values[:, place])))
                for place, feature in enumerate(features)
                if feature.categories is not None and len(values)
            },
        )


def _categories(column: pd.Series, patients: pd.Series) -> tuple[str, ...] | None:
    if pd.api.types.is_float_dtype(column):
        return None
    sharing = patients.groupby(column).nunique()
    return tuple(sorted(sharing.index[sharing >= FEWEST_SHARING], key=lambda text: (fold(text), text)))


def _scarcity_notes(parts: Sequence[Records], design: Design) -> list[str]:
    classes, parts = parts[TRAIN].targets.classes, parts if design.has_test else parts[:TEST]
    subjects = np.array(
        [[len(np.unique(part.patients[part.targets.labels == c])) for c in range(len(classes))] for part in parts]
    )
    remedy = "give fewer --folds" if design.folds else "give a --split-file that puts some in each split"
    for split, lacking in np.argwhere(subjects == 0):
        raise InputError(
            f"The {SPLITS[split]} split{f' of fold {design.fold}' * bool(design.fold)} has no sample of "
            f"{classes[lacking]!r}, so it cannot be learned or scored. Use data with more subjects of that class, or "
            f"{remedy}{' in place of --split-by time' * design.by_time}."
        )
    if design.folds:  # everyone is tested
        return []
    rarest = subjects[TEST].argmin()
    if subjects[TEST, rarest] >= FEW_TEST_SUBJECTS:
        return []
    return [
        f"The test split has only {subjects[TEST, rarest]} subject(s) with {classes[rarest]!r}. "
        "Read this run as a smoke test: its scores say little about the model."
    ]
