"""MPLite's predictions for the patients of a data set."""

import numpy as np
import pandas as pd

from ehr_models.data.codes.icd import ICD
from ehr_models.data.codes.naming import system_and_code
from ehr_models.data.visits.histories import input_names, make_histories
from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.data.visits.sources import Source, read_source
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.trained.mplite import TrainedMPLite
from studies.engine.storage.migration import doubt_about_labels
from studies.serving.scored import Labelled, Request, Scored


def score_visits(model: TrainedMPLite, request: Request) -> Scored:
    """A returning patient's last visit is predicted from the earlier ones, and anyone else's next visit from all."""
    if request.label:
        raise InputError("--label has no meaning for MPLite, whose answers are the last visits' codes; leave it out.")

    def read(protocol: Protocol) -> tuple[Timelines, Source]:
        return read_source(request.data, protocol, None, request.cpus, request.progress, model.vocabulary)

    def predicted(timelines: Timelines, chosen: np.ndarray, protocol: Protocol) -> tuple[Histories, pd.DataFrame]:
        who = np.flatnonzero(chosen)
        histories = make_histories(timelines, who, model.vocabulary, model.outcome, protocol)
        rows = _rows(model, histories, input_names(timelines, who, model.vocabulary), request.top)
        rows.insert(1, "predicts", "next visit" if protocol == "forecast" else "last visit")
        return histories, rows

    protocol: Protocol = "forecast" if request.next_visit else model.facts["protocol"]
    timelines, source = read(protocol)
    _check_system(timelines, model.vocabulary)
    visits = timelines.visits
    held_out = (visits.lengths > 1) & (not request.next_visit)
    ahead = (visits.lengths > 0) & ~held_out
    # The cohort's rule, so that scores compare with the study's.
    coded = visits.keep(timelines.codes.lengths[visits.values] == 0).lengths == 0

    parts, labelled = [], None
    if (held_out & coded).any():
        histories, rows = predicted(timelines, held_out & coded, protocol)
        predictions = model.predictor.predict(histories)
        labelled = Labelled(
            patients=histories.patients, targets=histories.targets, predictions=predictions, groups=histories.groups
        )
        parts.append(rows)
    if (held_out & ~coded).any():
        parts.append(predicted(timelines, held_out & ~coded, protocol)[1].assign(observed=pd.NA))
    if ahead.any():
        # The paper's cut-off would hide the labs of a patient's only visit.
        whole = read("forecast")[0] if protocol == "paper" else timelines
        parts.append(predicted(whole.with_next_visit(), ahead, "forecast")[1].assign(observed=pd.NA))
    unscored = np.count_nonzero(visits.lengths == 0)
    return Scored(
        rows=pd.concat(parts).astype({"observed": "Int64"}).sort_values("patient", kind="stable"),
        samples=int(np.count_nonzero(visits.lengths)),
        labelled=labelled,
        synthetic=source.synthetic,
        notes=[
            *source.notes,
            *[f"{unscored:,} patients have no admission that counts, and are left out."] * bool(unscored),
        ],
        caveats=_caveats(model, timelines, ahead),
    )


def _check_system(timelines: Timelines, vocabulary: Vocabulary) -> None:
    names = timelines.code_names.tolist()
    in_icd = vocabulary.system in ICD and any(system_and_code(name, vocabulary.system)[0] in ICD for name in names)
    if not in_icd and set(names).isdisjoint(vocabulary.codes):
        raise InputError(
            f"The model knows {vocabulary.system} codes, and none of the data's. Give data that is coded as its "
            "training data was, or train on data that is coded like this."
        )


def _rows(model: TrainedMPLite, histories: Histories, names: list[str], top: int) -> pd.DataFrame:
    """A row for each patient, or for each of a patient's likeliest codes."""
    rows, targets = model.predictions(histories, names, top), histories.targets
    rows.insert(0, "patient", histories.patients)
    if isinstance(targets, ClassTargets):
        observed = targets.labels
    else:
        lists = {"codes": "code", "descriptions": "description", "probabilities": "probability"}
        rows = rows.rename(columns=lists).explode(list(lists.values())).astype({"probability": float})
        rows.insert(1, "rank", rows.groupby(level=0).cumcount().to_numpy() + 1)
        numbers = pd.Index(names).get_indexer(rows.code)
        answers = pd.MultiIndex.from_arrays([targets.codes.owners, targets.codes.values])
        observed = pd.MultiIndex.from_arrays([rows.index, numbers]).isin(answers).astype(int)
    return rows.assign(observed=observed)


def _caveats(model: TrainedMPLite, timelines: Timelines, ahead: np.ndarray) -> list[str]:
    notes = [f"About the model: {doubt}" for doubt in [doubt_about_labels(model.facts)] if doubt]
    diagnoses = timelines.codes.take(timelines.visits.values)
    for what, rows, names, known in (
        ("diagnoses", diagnoses, timelines.code_names, model.vocabulary.codes),
        ("abnormal labs", timelines.abnormal_labs, timelines.lab_names, model.vocabulary.labs),
    ):
        if (unknown := ~np.isin(names, known)[rows.values]).any():
            notes.append(f"{unknown.mean():.1%} of these patients' {what} are new to the model.")
    if model.vocabulary.labs and not len(timelines.abnormal_labs.values):
        notes.append(
            "The model learned from labs, and these patients have none that is abnormal: it reads all as normal."
        )
    if ahead.any() and model.facts["protocol"] == "paper":
        notes.append("The model was trained with labs up to the predicted admission, which a forecast lacks.")
    return notes
