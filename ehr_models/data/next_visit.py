"""MPLite's cohort: patients who return, whose last visit is predicted from the earlier ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ehr_models.data.codes.icd import ICD, ICD9, ICD10, OTHER
from ehr_models.data.codes.naming import system_and_code
from ehr_models.data.codes.outcomes import Outcome, heart_failure, matching, outcome_of
from ehr_models.data.designs import split_by_time, split_fold, time_note
from ehr_models.data.splits import (
    FEWEST_PATIENTS,
    FEWEST_SHARING,
    SET_ASIDE,
    SPLITS,
    TEST,
    TRAIN,
    UNUSED,
    read_split_file,
    require_all_splits,
    shuffled,
    split_patients,
)
from ehr_models.data.visits.histories import (
    fingerprint_of,
    inputs_and_target,
    make_histories,
    make_pool,
    numbers_in,
    outcome_targets,
)
from ehr_models.data.visits.mimic_timelines import ROUGH_YEARS
from ehr_models.data.visits.samples import NextVisitData, Vocabulary
from ehr_models.data.visits.sources import Source, read_source
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.data.visits.vocabulary import codes_of, labs_of
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import ONE_SPLIT, Design, Progress, silent
from ehr_models.storage import digest

STRATIFY_BELOW = 200  # patients in the cohort; from here on no label has a say in the split
SMOKE_TEST_BELOW = 30  # patients in any split
SYSTEM_NOTES = {
    ICD10: "The codes are ICD-10, and are not mapped to ICD-9.",
    OTHER: "The codes are not ICD, and are taken as written.",
}
RARE_NAMES = (
    f"A model learns a name that is in no public vocabulary only if {FEWEST_SHARING} training patients have it. "
)
LAST_VISITS = (
    "Pretraining too uses only the training period. That visit is a patient's last, so anyone who returned in a later "
    "period is not among the training patients."
)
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
    design: Design = ONE_SPLIT,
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
        outcome=outcome_of(task, outcome, timelines.written_names, timelines.code_system),
        protocol=protocol,
        split_seed=split_seed,
        split_file=split_file,
        design=design,
    )


def next_visit_data(
    timelines: Timelines,
    source: Source,
    *,
    outcome: Outcome | None,
    protocol: Protocol,
    split_seed: int = 0,
    split_file: Path | None = None,
    design: Design = ONE_SPLIT,
) -> NextVisitData:
    """Apply the cohort rules and split. The labs of `timelines` must end at the cut-offs of the same `protocol`."""
    visits = timelines.visits
    coded = visits.keep(timelines.codes.lengths[visits.values] == 0).lengths == 0
    returning, single = visits.lengths > 1, visits.lengths == 1
    if np.count_nonzero(returning & coded) < FEWEST_PATIENTS:
        raise InputError(
            f"The cohort is too small to split: of {len(timelines.patients):,} patients, {returning.sum():,} have two "
            f"or more admissions that count, and {(returning & coded).sum():,} of those have a diagnosis in each. "
            f"Use data with at least {FEWEST_PATIENTS} such patients. {' '.join(source.notes)}".strip()
        )
    splits, split_notes = _split(timelines, returning & coded, source, split_seed, split_file, design)
    members = [np.flatnonzero(returning & coded & (splits == split)) for split in range(len(SPLITS))]

    codes, rare_codes = codes_of(timelines, members[TRAIN])
    has_known_code = timelines.codes.keep(numbers_in(codes, timelines.code_names)[timelines.codes.values] >= 0).lengths
    with_labs = single & coded & (timelines.labs.lengths > 0)
    with_known_code = with_labs & (visits.keep(has_known_code[visits.values] > 0).lengths > 0)
    pooled_singles = np.flatnonzero(with_known_code & np.isin(splits, (TRAIN, UNUSED)))  # a file may hold some out
    pooled = np.union1d(pooled_singles, members[TRAIN])
    labs, rare_labs = labs_of(timelines, pooled)
    vocabulary = Vocabulary(codes, labs, timelines.code_system)
    pool = make_pool(timelines, pooled, vocabulary, protocol)
    if timelines.has_labs and not len(pool.labs.values):
        raise InputError(
            "No training patient has a lab result flagged 'abnormal' before the cut-off, so MPLite has nothing to "
            f"learn from. {RARE_NAMES * bool(rare_labs)}Check that the lab table is whole, and from the same export "
            "as the admissions."
        )
    train, valid, test = (make_histories(timelines, who, vocabulary, outcome, protocol) for who in members)
    if not codes:
        raise InputError(f"{RARE_NAMES}No code here is that common. Give codes, not free text, or more patients.")
    if outcome and isinstance(train.targets, ClassTargets) and not train.targets.labels.any():
        raise InputError(
            f"No training patient has {outcome.name} at the last visit, so there is nothing to learn. "
            "Give --outcome the start of a commoner code."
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
        held_out = timelines.code_names[np.unique(timelines.codes.take(visits.take(who).values).values)].tolist()
        counts[f"unseen_codes_in_{name}"] = len(set(held_out) - set(codes))
    notes = [*source.notes, *split_notes]
    if rare_codes or rare_labs:
        counts |= {"rare_local_codes": rare_codes, "rare_local_lab_items": rare_labs}
        notes.append(f"{RARE_NAMES}That leaves out {rare_codes:,} of the codes and {rare_labs:,} of the lab items.")
    if source.own_splits and not split_file:
        aside = np.count_nonzero(returning & coded) - counts["cohort_patients"]
        notes.append(f"The split is the dataset's own, whatever --split-seed. It sets {aside:,} of the cohort aside.")
    sizes = list(map(len, members))
    if design.folds:  # everyone is tested
        sizes[TEST] = sum(sizes)
    return NextVisitData(
        train=train,
        valid=valid,
        test=test,
        pool=pool,
        source=source.name,
        fingerprint=digest(*map(fingerprint_of, (train, valid, test)), pool.fingerprint),
        counts={name: int(count) for name, count in counts.items()},
        synthetic=source.synthetic,
        notes=(*notes, *_notes(timelines, sizes, outcome, protocol)),
        design=design,
    )


def _split(
    timelines: Timelines, eligible: np.ndarray, source: Source, seed: int, file: Path | None, design: Design
) -> tuple[np.ndarray, list[str]]:
    """The split of each patient of `timelines`, and what to say of it."""
    who = np.flatnonzero(eligible)
    sampled = source.most_patients is not None and len(who) > source.most_patients
    if file is not None:  # where the cohort is a sample, the file chooses it
        splits = read_split_file(file, timelines.patients, required=eligible & (not sampled))
        require_all_splits(splits[who], file)
        return splits, []
    if source.own_splits:
        if design.flag:
            raise InputError(
                f"The dataset has a split of its own, which {design.flag} would ignore. Leave that flag out, or give "
                "a copy of the dataset with no file of splits and no folders named after splits."
            )
        splits = source.own_splits(timelines.patients)
        require_all_splits(splits[who], "The dataset's own split", " Or give --split-file.")
        return splits, []
    if sampled:
        who = who[shuffled(timelines.patients[who], seed, "sample")[: source.most_patients]]
    if design.by_time:
        return _by_last_visit(timelines, eligible, who, source)
    strata = None
    # By heart failure whatever the task, so that all tasks share a split.
    if len(who) < STRATIFY_BELOW and timelines.code_system in ICD:
        failure = heart_failure(timelines.code_system)
        strata = outcome_targets(failure, timelines, inputs_and_target(timelines.visits.take(who))[1]).labels
    splits = np.full(len(eligible), UNUSED)
    if design.folds:
        splits[who] = split_fold(timelines.patients[who], source.shares, seed, design, strata)
    else:
        splits[who] = split_patients(timelines.patients[who], source.shares, seed, strata)
    return splits, []


def _by_last_visit(
    timelines: Timelines, eligible: np.ndarray, who: np.ndarray, source: Source
) -> tuple[np.ndarray, list[str]]:
    """The cohort's patients `who` set the periods. Those with one visit pretrain only if it is in the first."""
    seen = np.flatnonzero(timelines.visits.lengths)
    dates = timelines.admitted[inputs_and_target(timelines.visits.take(seen))[1]]
    if source.year_shifts:
        dates = dates.astype("M8[Y]") - source.year_shifts()[seen]
    splits, chosen = np.full(len(eligible), SET_ASIDE), np.isin(seen, who)
    splits[seen] = split_by_time(seen, dates, source.shares, chosen)
    splits[np.setdiff1d(np.flatnonzero(eligible), who)] = SET_ASIDE
    note = time_note(dates[chosen], splits[seen][chosen], "the start of the visit that is predicted")
    return splits, [f"{note} {LAST_VISITS}", *[ROUGH_YEARS] * bool(source.year_shifts)]


def _outcome_notes(outcome: Outcome, timelines: Timelines) -> list[str]:
    names, own, notes = timelines.written_names.tolist(), timelines.code_system, []
    given = [system_and_code(prefix, own) for prefix in outcome.prefixes]
    for prefix, (_, code) in zip(outcome.prefixes, given, strict=True):
        if not matching([prefix], names, own).any():
            notes.append(f"No code in the data starts with {code}.")
    found = [system_and_code(name, own) for name in timelines.written_names[matching(outcome.prefixes, names, own)]]
    mapped = {
        (system, code[:3]) for system, code in found if not code.startswith(tuple(p for s, p in given if s == system))
    }
    systems = {system_and_code(name, own)[0] for name in names}
    if own in ICD and OTHER in systems and OTHER not in dict(given):
        notes.append("Some diagnoses are free text or of another system than ICD, and never count as the outcome.")
    if mapped:
        as_given = " or ".join(f"{system} {code}" for system, code in given)
        categories = ", ".join(sorted(code for _, code in mapped))
        notes.append(f"The outcome is {as_given}. By the equivalence mappings it includes codes under {categories}.")
    return notes


def _notes(timelines: Timelines, sizes: list[int], outcome: Outcome | None, protocol: Protocol) -> tuple[str, ...]:
    notes = []
    if timelines.code_system != ICD9:
        notes.append(
            f"{SYSTEM_NOTES[timelines.code_system]} Backbones that use ICD-9's hierarchy group them by their starts."
        )
    if outcome:
        notes += _outcome_notes(outcome, timelines)
    if min(sizes) < SMOKE_TEST_BELOW:
        notes.append(
            "This run is a smoke test: with {:,} training, {:,} validation and {:,} test patients, its scores say "
            "nothing about the models.".format(*sizes)
        )
    if protocol == "paper":
        notes.append(PAPER_NOTE)
    return tuple(notes)
