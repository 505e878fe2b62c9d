"""MPLite's cohort: patients who return, whose last visit is predicted from the earlier ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ehr_models.data.codes import icd
from ehr_models.data.codes.systems import HEART_FAILURE, ICD9, ICD10, OTHER
from ehr_models.data.splits import (
    FEWEST_PATIENTS,
    SPLITS,
    TRAIN,
    UNUSED,
    read_split_file,
    require_all_splits,
    shuffled,
    split_patients,
)
from ehr_models.data.visits.histories import (
    Outcome,
    fingerprint_of,
    inputs_and_target,
    make_histories,
    make_pool,
    numbers_in,
)
from ehr_models.data.visits.meds import read_meds_splits
from ehr_models.data.visits.samples import NextVisitData, Vocabulary
from ehr_models.data.visits.sources import Source, read_source
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Progress, silent
from ehr_models.ragged import Ragged
from ehr_models.storage import digest

STRATIFY_BELOW = 200  # patients in the cohort; from here on no label has a say in the split
SMOKE_TEST_BELOW = 30  # patients in any split
SYSTEM_NOTES = {
    ICD9: "The codes are ICD-9, to which any ICD-10 codes have been mapped.",
    ICD10: "The codes are ICD-10, and are not mapped to ICD-9.",
    OTHER: "The codes are not ICD, and are taken as written.",
}
PAPER_NOTE = (
    "Under the paper's protocol labs run up to the admission that is predicted, so they can include its emergency "
    "work-up, and visit times reveal its date. Only MPLite sees those labs: its gain is not that of a forecast."
)


def load_next_visit(
    folder: Path,
    *,
    task: Literal["diagnosis", "heart_failure"],
    outcome: Sequence[str] = (),
    protocol: Protocol = "sound",
    split_seed: int = 0,
    split_file: Path | None = None,
    cache: Path | None = None,
    cpus: int | None = None,
    progress: Progress = silent,
) -> NextVisitData:
    """The samples and the pretraining pool of any folder that `read_source` reads.

    Code prefixes in `outcome` take the place of `task`: the answer is whether the last visit has such a code.
    """
    timelines, source = read_source(folder, protocol, cache, cpus, progress)
    return next_visit_data(
        timelines,
        source,
        outcome=outcome_of(task, outcome, timelines.code_system),
        protocol=protocol,
        split_seed=split_seed,
        split_file=split_file,
    )


def outcome_of(task: str, prefixes: Sequence[str], system: str) -> Outcome | None:
    if prefixes:
        typed = [part.strip() for prefix in prefixes for part in prefix.split(",")]
        starts = sorted(set(typed if system == OTHER else map(icd.plain, typed)))
        if "" in starts:
            raise InputError("--outcome has an empty prefix, which every code starts with. Give one such as 250.")
        return Outcome(f"code {' or '.join(starts)}", tuple(starts))
    if task == "diagnosis":
        return None
    if system == OTHER:
        raise InputError("The codes are not ICD, so which mean heart failure is unknown. Name them with --outcome.")
    return Outcome("heart failure", HEART_FAILURE[system])


def next_visit_data(
    timelines: Timelines,
    source: Source,
    *,
    outcome: Outcome | None,
    protocol: Protocol,
    split_seed: int = 0,
    split_file: Path | None = None,
) -> NextVisitData:
    """Apply the cohort rules and split. The labs of `timelines` must end at the cut-offs of the same `protocol`."""
    visits = timelines.visits
    coded = visits.keep(timelines.codes.lengths[visits.values] == 0).lengths == 0
    returning, single = visits.lengths > 1, visits.lengths == 1
    if np.count_nonzero(returning & coded) < FEWEST_PATIENTS:
        raise InputError(
            f"The cohort is too small to split: of {len(timelines.patients):,} patients, {returning.sum():,} have two "
            f"or more admissions that count, and {(returning & coded).sum():,} of those have a diagnosis in each. "
            f"Use data with at least {FEWEST_PATIENTS} such patients."
        )
    splits = _split(timelines, returning & coded, source, split_seed, split_file)
    members = [np.flatnonzero(returning & coded & (splits == split)) for split in range(len(SPLITS))]

    codes = _names(timelines.code_names, timelines.codes.take(visits.take(members[TRAIN]).values))
    has_known_code = timelines.codes.keep(numbers_in(codes, timelines.code_names)[timelines.codes.values] >= 0).lengths
    with_labs = single & coded & (timelines.labs.lengths > 0)
    with_known_code = with_labs & (visits.keep(has_known_code[visits.values] > 0).lengths > 0)
    pooled_singles = np.flatnonzero(with_known_code & np.isin(splits, (TRAIN, UNUSED)))  # a file may hold some out
    pooled = np.union1d(pooled_singles, members[TRAIN])
    vocabulary = Vocabulary(codes, _names(timelines.lab_names, timelines.labs.take(pooled)), timelines.code_system)
    pool = make_pool(timelines, pooled, vocabulary, protocol)
    if timelines.has_labs and not len(pool.labs.values):
        raise InputError(
            "No training patient has a lab result flagged 'abnormal' before the cut-off, so MPLite has nothing to "
            "learn from. Check that the lab table is whole, and from the same release as the admissions."
        )
    train, valid, test = (make_histories(timelines, who, vocabulary, outcome, protocol) for who in members)
    if outcome and isinstance(train.targets, ClassTargets) and not train.targets.labels.any():
        raise InputError(
            f"No training patient has {outcome.name} at the last visit, so there is nothing to learn. "
            f"Give --outcome the start of a commoner code. {SYSTEM_NOTES[vocabulary.system]}"
        )

    counts = {
        **timelines.counts,
        "returning_patients": returning.sum(),
        "returning_patients_fully_coded": (returning & coded).sum(),
        "cohort_patients": sum(map(len, members)),
        **{f"{name}_patients": len(who) for name, who in zip(SPLITS, members, strict=True)},
        "single_visit_patients": single.sum(),
        "single_visit_patients_with_code_and_lab": with_labs.sum(),
        "single_visit_patients_with_known_code": with_known_code.sum(),
        "pretraining_patients": len(pooled),
        "codes": len(vocabulary.codes),
        "lab_items": len(vocabulary.labs),
    }
    for name, who in zip(SPLITS[1:], members[1:], strict=True):
        held_out = _names(timelines.code_names, timelines.codes.take(visits.take(who).values))
        counts[f"unseen_codes_in_{name}"] = len(set(held_out) - set(codes))
    notes = list(source.notes)
    if source.own_splits and not split_file:
        aside = np.count_nonzero(returning & coded) - counts["cohort_patients"]
        notes.append(f"The split is the dataset's own, whatever --split-seed. It sets {aside:,} of the cohort aside.")
    return NextVisitData(
        train=train,
        valid=valid,
        test=test,
        pool=pool,
        source=source.name,
        fingerprint=digest(*map(fingerprint_of, (train, valid, test)), pool.fingerprint),
        counts={name: int(count) for name, count in counts.items()},
        synthetic=source.synthetic,
        notes=(*notes, *_notes(timelines, list(map(len, members)), outcome, protocol)),
    )


def _split(timelines: Timelines, eligible: np.ndarray, source: Source, seed: int, file: Path | None) -> np.ndarray:
    """The split of each patient of `timelines`."""
    who = np.flatnonzero(eligible)
    sampled = source.most_patients is not None and len(who) > source.most_patients
    if file is not None:  # where the cohort is a sample, the file chooses it
        splits = read_split_file(file, timelines.patients, required=eligible & (not sampled))
        require_all_splits(splits[who], file)
        return splits
    if source.own_splits:
        splits = read_meds_splits(source.own_splits, timelines.patients)
        require_all_splits(splits[who], source.own_splits, " Or give --split-file.")
        return splits
    if sampled:
        who = who[shuffled(timelines.patients[who], seed, "sample")[: source.most_patients]]
    strata = None
    if len(who) < STRATIFY_BELOW:  # by heart failure whatever the task, so that all tasks share a split
        failure = Outcome("heart failure", HEART_FAILURE.get(timelines.code_system, ()))
        strata = failure.targets(timelines, inputs_and_target(timelines.visits.take(who))[1]).labels
    splits = np.full(len(eligible), UNUSED)
    splits[who] = split_patients(timelines.patients[who], source.shares, seed, strata)
    return splits


def _names(names: np.ndarray, rows: Ragged) -> tuple[str, ...]:
    """Those of `names` that occur in `rows`."""
    return tuple(names[np.bincount(rows.values, minlength=len(names)) > 0].tolist())


def _notes(timelines: Timelines, sizes: list[int], outcome: Outcome | None, protocol: Protocol) -> tuple[str, ...]:
    notes = []
    if timelines.code_system != ICD9:
        notes.append(
            f"{SYSTEM_NOTES[timelines.code_system]} Backbones that use ICD-9's hierarchy group them by their starts."
        )
    for prefix in outcome.prefixes if outcome else ():
        if not np.strings.startswith(timelines.code_names, prefix).any():
            notes.append(f"No code in the data starts with {prefix}.")
    if min(sizes) < SMOKE_TEST_BELOW:
        notes.append(
            "This run is a smoke test: with {:,} training, {:,} validation and {:,} test patients, its scores say "
            "nothing about the models.".format(*sizes)
        )
    if protocol == "paper":
        notes.append(PAPER_NOTE)
    return tuple(notes)
