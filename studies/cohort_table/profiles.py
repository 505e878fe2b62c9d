"""What each task predicts, and from what, in the words of a report."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ehr_models.data.tabular.records import Records
from ehr_models.data.visits.samples import Histories, NextVisitData
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Dataset
from studies.cohort_table.inputs import history_rows, record_rows
from studies.engine.study import Profile

ADNI = "an ADNI participant (RID)"
TASKS = {
    "ad_diagnosis": ("the diagnosis at a visit: normal, impaired or dementia", ADNI),
    "ad_progression": ("whether a participant who is impaired at baseline progresses to dementia", ADNI),
    "icu_death": ("death in hospital within 24 hours of a four-hour window of an ICU stay", "an adult ICU patient"),
}
AS_NUMBERS = (
    "Numbers were clipped and standardised, categories were one-hot encoded, and a missing value was set to the centre "
    "and flagged, all by statistics of the training patients."
)
AS_PROMPTS = (
    'Each record was written as a prompt, in which a missing value reads "unknown", and was also encoded for the gate. '
    + AS_NUMBERS
)


def records_profile(data: Dataset[Records], task: str, options: Any, preparation: str) -> Profile:
    """`options` has the flags that the table was read with."""
    classes: Sequence[str] = getattr(data.train.targets, "classes", ())
    positive = f" (positive class {classes[1]!r})" if len(classes) == 2 else ""
    label, subject = TASKS.get(task) or (
        f"the column {options.label!r}{positive}",
        f"a value of the column {options.subject!r}" if options.subject else "a row, as no subject column was given",
    )
    names = [feature.name for feature in data.train.features]
    return Profile(
        label=label,
        subject=subject,
        features=f"{len(names):,} feature{'s' * (len(names) > 1)} ({', '.join(names)})",
        left_out=options.leave_out or (),
        preparation=preparation,
        undersampled=task == "icu_death",
        input_rows=partial(record_rows, _splits(data)),
    )


def visits_profile(data: NextVisitData, protocol: str) -> Profile:
    train: Histories = data.train
    codes, labs = len(train.vocabulary.codes), len(train.vocabulary.labs)
    outcome = f"whether the last visit has a diagnosis code that starts with {' or '.join(train.outcome)}"
    cut_off = "the predicted admission" if protocol == "paper" else "the last earlier discharge"
    return Profile(
        label=outcome if isinstance(train.targets, ClassTargets) else "the diagnosis codes of the last visit",
        subject="a patient with at least two visits",
        features=f"the diagnoses of the earlier visits ({codes:,} codes)"
        + f" and the latest lab results up to {cut_off} ({labs:,} items)" * bool(labs),
        preparation="Each diagnosis code was present or absent."
        + " A lab item was abnormal or not, and one that was never measured counted as normal." * bool(labs),
        input_rows=partial(history_rows, _splits(data)),
    )


def _splits(data: Dataset[Any]) -> Sequence[Any]:
    return [split for split in (data.train, data.valid, data.test) if len(split.targets)]
