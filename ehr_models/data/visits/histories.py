"""Timelines as MPLite's samples and pretraining rows, in the numbers of a vocabulary."""

import numpy as np

from ehr_models.data.codes.outcomes import Outcome, matching
from ehr_models.data.groups import age_bands, age_in_years
from ehr_models.data.visits.samples import Histories, LabPool, Vocabulary
from ehr_models.data.visits.timelines import Protocol, Timelines, with_diagnoses
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.ragged import Ragged, distinct_per_row
from ehr_models.storage import digest


def outcome_targets(outcome: Outcome, timelines: Timelines, visits: np.ndarray) -> ClassTargets:
    """Whether each visit has the outcome, by its codes as they were written."""
    codes = timelines.written.take(visits)
    means_it = matching(outcome.prefixes, timelines.written_names.tolist(), timelines.code_system)
    present = codes.keep(means_it[codes.values]).lengths > 0
    return ClassTargets(present.astype(np.int64), (f"no {outcome.name}", outcome.name))


def inputs_and_target(visits: Ragged) -> tuple[Ragged, np.ndarray]:
    """Each patient's visits but the last, and the last."""
    is_input = np.ones(len(visits.values), bool)
    is_input[visits.offsets[1:] - 1] = False
    return visits.keep(is_input), visits.values[~is_input]


def make_histories(
    timelines: Timelines, who: np.ndarray, vocabulary: Vocabulary, outcome: Outcome | None, protocol: Protocol
) -> Histories:
    """Samples for the patients at places `who`, whose last visit's `outcome`, or else its codes, is the answer."""
    inputs, target = inputs_and_target(timelines.visits.take(who))
    inputs = with_diagnoses(inputs, timelines.codes)
    input_codes, target_codes = timelines.codes.take(inputs.values), timelines.codes.take(target)
    numbers = numbers_in(vocabulary.codes, timelines.code_names)
    for codes in (input_codes, target_codes):  # in this order, so that not even the inputs' numbers depend on answers
        unseen = np.unique(codes.values[numbers[codes.values] < 0])
        numbers[unseen] = max(numbers.max() + 1, len(vocabulary.codes)) + np.arange(len(unseen))

    last_input = inputs.values[inputs.offsets[1:] - 1]
    now = timelines.admitted[target if protocol == "paper" else last_input]
    ages = age_in_years(timelines.born[who], timelines.admitted[last_input])
    return Histories(
        patients=timelines.patients[who],
        visits=Ragged(np.arange(len(inputs.values)), inputs.offsets),
        codes=_renumbered(input_codes, numbers),
        days=((now[inputs.owners] - timelines.admitted[inputs.values]) / np.timedelta64(1, "D")).astype(np.float32),
        labs=_abnormal_labs(timelines, who, vocabulary),
        targets=outcome_targets(outcome, timelines, target)
        if outcome
        else CodeTargets(_renumbered(target_codes, numbers)),
        outcome=outcome.prefixes if outcome else (),
        vocabulary=vocabulary,
        groups={"sex": timelines.sex[who], "age": age_bands(ages)},
    )


def input_names(timelines: Timelines, who: np.ndarray, vocabulary: Vocabulary) -> list[str]:
    """What the numbers stand for in the inputs that `make_histories` gives."""
    inputs = timelines.codes.take(inputs_and_target(timelines.visits.take(who))[0].values)
    return [*vocabulary.codes, *np.setdiff1d(timelines.code_names[np.unique(inputs.values)], vocabulary.codes).tolist()]


def make_pool(timelines: Timelines, who: np.ndarray, vocabulary: Vocabulary, protocol: Protocol) -> LabPool:
    """A row for each patient at places `who`: the labs before its cut-off, and the diagnoses that go with them."""
    visits = timelines.visits.take(who)
    is_last = np.zeros(len(visits.values), bool)
    is_last[visits.offsets[1:] - 1] = True
    # The paper's labs lead up to the last admission. Sound ones end with the inputs, or with the only visit.
    visits = visits.keep(is_last if protocol == "paper" else ~is_last | (visits.lengths == 1)[visits.owners])
    per_visit = timelines.codes.take(visits.values)
    per_patient = Ragged(per_visit.values, per_visit.offsets[visits.offsets])
    codes = _renumbered(per_patient, numbers_in(vocabulary.codes, timelines.code_names))
    labs = _abnormal_labs(timelines, who, vocabulary)
    fingerprint = digest(labs.values, labs.offsets, codes.values, codes.offsets, vocabulary.codes, vocabulary.labs)
    return LabPool(labs=labs, codes=codes, vocabulary=vocabulary, fingerprint=fingerprint)


def fingerprint_of(histories: Histories) -> str:
    targets = histories.targets
    if isinstance(targets, CodeTargets):
        answers = digest(targets.codes.values, targets.codes.offsets)
    else:
        answers = digest(targets.labels, targets.classes)
    lists = [
        part for rows in (histories.visits, histories.codes, histories.labs) for part in (rows.values, rows.offsets)
    ]
    return digest(histories.patients, *lists, histories.days, answers, *histories.groups.values())


def numbers_in(vocabulary: tuple[str, ...], names: np.ndarray) -> np.ndarray:
    """Each name's place in `vocabulary`, or -1."""
    places = {name: place for place, name in enumerate(vocabulary)}
    return np.array([places.get(name, -1) for name in names.tolist()], np.int64)


def _renumbered(rows: Ragged, numbers: np.ndarray) -> Ragged:
    """Rows of distinct `numbers`, ascending, without the values that have none."""
    rows = rows.keep(numbers[rows.values] >= 0)
    return distinct_per_row(rows.owners, numbers[rows.values], len(rows))


def _abnormal_labs(timelines: Timelines, who: np.ndarray, vocabulary: Vocabulary) -> Ragged:
    return _renumbered(timelines.abnormal_labs.take(who), numbers_in(vocabulary.labs, timelines.lab_names))
