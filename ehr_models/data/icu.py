"""The `icu_death` task: from four hours of vital signs in MIMIC-III or MIMIC-IV, a death in the next 24."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from ehr_models.data.designs import split_by_time, split_fold, time_note
from ehr_models.data.files.mimic import find_download
from ehr_models.data.groups import age_bands
from ehr_models.data.splits import TEST, TRAIN, UNUSED, VALID, read_split_file, split_patients
from ehr_models.data.tabular.icu_windows import ADULT_AGE, HOUR, VITALS, WINDOW, read_windows
from ehr_models.data.tabular.records import Records
from ehr_models.data.tabular.samples import SHARES, Samples, shares_for
from ehr_models.data.visits.mimic_timelines import ROUGH_YEARS, year_shifts
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import ONE_SPLIT, Dataset, Design, Progress, silent
from ehr_models.storage import Arrays, digest

HORIZON = 24 * HOUR
LIVING_PER_DEATH = 3  # the paper's 25%
PAPER_TEST_SHARE = 0.15
STRIDE_HOURS = (0.25, 24 * 365)


def load_icu(
    folder: Path,
    *,
    stride_hours: float = 1,
    protocol: Literal["sound", "paper"] = "sound",
    split_seed: int = 0,
    split_file: Path | None = None,
    design: Design = ONE_SPLIT,
    cache: Path | None = None,
    cpus: int | None = None,
    progress: Progress = silent,
    corrected: bool = True,
) -> Dataset[Records]:
    """One sample for each window of each adult's ICU stay. Windows start `stride_hours` apart.

    If `corrected`, models are told how the training windows were undersampled, and predict at the true rate. The
    paper's protocol undersamples the windows that are scored too, so it has nothing to correct.
    """
    if not STRIDE_HOURS[0] <= stride_hours <= STRIDE_HOURS[1]:
        raise InputError(f"The stride is {stride_hours} hours. Give one from {STRIDE_HOURS[0]} to {STRIDE_HOURS[1]}.")
    paper, stride = protocol == "paper", round(stride_hours * HOUR)
    download = find_download(folder)
    shifts = year_shifts(download, cache) if design.by_time else None
    read = read_windows(download, stride, cache, cpus, progress)
    stay = read["stay"]
    if not len(stay):
        raise InputError(
            f"{download.root} has no vital sign within an adult's ICU stay of 4 hours or more. "
            "Take chartevents and icustays from the same release, with the vital signs' rows."
        )
    dies = deaths_of(read, stride)

    everyone, owners = read["everyone"], np.searchsorted(read["everyone"], read["subject"])[stay]
    in_cohort, dying = (np.bincount(places, minlength=len(everyone)) > 0 for places in (owners, owners[dies]))
    patient_splits, split_notes = np.full(len(everyone), UNUSED), []
    if split_file is not None:
        patient_splits = read_split_file(split_file, everyone, required=in_cohort)
    elif design.folds:
        patient_splits[in_cohort] = split_fold(everyone[in_cohort], SHARES, split_seed, design, dying[in_cohort])
    elif shifts is None:
        shares = shares_for(PAPER_TEST_SHARE if paper else None)
        patient_splits[in_cohort] = split_patients(everyone[in_cohort], shares, split_seed, dying[in_cohort])
    splits = patient_splits[owners]
    if shifts is not None:
        years = read["start"].astype("M8[s]").astype("M8[Y]")[stay] - shifts[owners]
        splits = split_by_time(owners, years, SHARES)
        split_notes = [time_note(years, splits, "their first ICU stay"), ROUGH_YEARS]
    living_in_training = int(np.count_nonzero((splits == TRAIN) & ~dies))
    for split in (TRAIN, VALID, TEST) if paper else (TRAIN,):
        splits[_surplus(splits == split, dies, split_seed)] = UNUSED

    kept = splits != UNUSED
    samples = Samples(
        columns=vitals_of(read, kept),
        descriptions={name: name.replace("_", " ") for name in VITALS},
        patients=everyone[owners[kept]],
        targets=ClassTargets(dies[kept].astype(np.int64), ("live", "die")),
        groups={"sex": read["sex"][stay[kept]], "age": age_bands(read["age"])[stay[kept]]},
        design=design,
    )
    data = samples.dataset(
        splits[kept],
        source=download.name,
        synthetic=download.synthetic,
        counts={
            "patients": len(everyone),
            "icu_stays": len(read["subject"]),
            "adult_stays": (~(read["age"] < ADULT_AGE)).sum(),
            "stays_of_4_hours": (read["n_windows"] > 0).sum(),
            "windows": read["n_windows"].sum(),
            "windows_with_vitals": len(stay),
            "windows_with_death": dies.sum(),
            "patients_with_windows": in_cohort.sum(),
            "patients_with_death": dying.sum(),
        },
        notes=["The positive class is 'die'.", *split_notes, _undersampling_note(paper, corrected, dies.mean())],
    )
    return _with_correction(data, living_in_training) if corrected and not paper else data


def deaths_of(read: Arrays, stride: int) -> np.ndarray:
    """Each window's label."""
    return (read["death"] - read["start"] - WINDOW)[read["stay"]] - read["step"].astype(np.int64) * stride <= HORIZON


def vitals_of(read: Arrays, kept: np.ndarray | slice) -> pd.DataFrame:
    """The `kept` windows' features, which are taken out of `read` to spare memory."""
    return pd.DataFrame({name: read.pop(name)[kept].astype(float).round(3) for name in VITALS})


def _surplus(among: np.ndarray, dies: np.ndarray, seed: int) -> np.ndarray:
    """The places of the windows without a death that undersampling removes."""
    living = np.flatnonzero(among & ~dies)
    random = np.random.RandomState(int(digest(seed)[:8], 16))  # its stream is the same in every release of NumPy
    return random.permutation(living)[LIVING_PER_DEATH * np.count_nonzero(among & dies) or len(living) :]


def _with_correction(data: Dataset[Records], living_in_training: int) -> Dataset[Records]:
    """The fingerprint changes, so that no uncorrected run can stand in for a corrected one."""
    kept = float(np.count_nonzero(data.train.targets.labels == 0) / living_in_training)
    train = replace(data.train, targets=replace(data.train.targets, negatives_kept=kept))
    return replace(data, train=train, fingerprint=digest(data.fingerprint, kept))


def _undersampling_note(paper: bool, corrected: bool, natural_share: float) -> str:
    cut = f"are undersampled to {1 / (1 + LIVING_PER_DEATH):.0%} deaths where they have fewer"
    if paper:
        return (
            f"As in the paper, all splits {cut}, while {natural_share:.1%} of all windows have one. "
            "Predicted risks, accuracy, F1, AUPRC, PPV and NPV are therefore not those of an ICU."
        )
    if corrected:
        return (
            f"Training windows {cut}, while {natural_share:.1%} of all windows have one. Every model's risks are "
            "corrected for this, and validation and test keep every window. Few true risks reach 0.5, so judge "
            "sensitivity and F1 at the decision threshold, and not among the test scores."
        )
    return (
        f"Training windows {cut}, while {natural_share:.1%} of all windows have one, so predicted risks run high. "
        "Validation and test keep every window."
    )
