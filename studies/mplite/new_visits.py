"""MPLite's predictions for the patients of a data set."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ehr_models.data.codes.icd import icd10_to_icd9
from ehr_models.data.codes.systems import ICD9, ICD10
from ehr_models.data.visits.histories import inputs_and_target, make_histories
from ehr_models.data.visits.samples import Histories
from ehr_models.data.visits.sources import Source, read_source
from ehr_models.data.visits.timelines import Protocol, Timelines, distinct_per_row
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets
from ehr_models.ragged import Ragged
from ehr_models.trained.mplite import TrainedMPLite
from studies.serving.scored import Labelled, Request, Scored


def score_visits(model: TrainedMPLite, request: Request) -> Scored:
    """A returning patient's last visit is predicted from the earlier ones, and anyone else's next visit from all."""

    def read(protocol: Protocol) -> tuple[Timelines, Source]:
        timelines, source = read_source(request.data, protocol, None, request.cpus, request.progress)
        return _in_system(timelines, model.vocabulary.system), source

    def predicted(timelines: Timelines, chosen: np.ndarray, protocol: Protocol) -> tuple[Histories, pd.DataFrame]:
        who = np.flatnonzero(chosen)
        histories = make_histories(timelines, who, model.vocabulary, model.outcome, protocol)
        # Unknown input codes are numbered after the vocabulary, in the order of their names.
        inputs = timelines.codes.take(inputs_and_target(timelines.visits.take(who))[0].values)
        unknown = np.setdiff1d(timelines.code_names[np.unique(inputs.values)], model.vocabulary.codes).tolist()
        rows = _rows(model, histories, [*model.vocabulary.codes, *unknown], request.top)
        rows.insert(1, "predicts", "next visit" if protocol == "forecast" else "last visit")
        return histories, rows

    protocol: Protocol = "forecast" if request.next_visit else model.facts["protocol"]
    timelines, source = read(protocol)
    visits = timelines.visits
    held_out = (visits.lengths > 1) & (not request.next_visit)
    ahead = (visits.lengths > 0) & ~held_out
    # The cohort's rule, so that scores compare with the study's.
    coded = visits.keep(timelines.codes.lengths[visits.values] == 0).lengths == 0

    parts, labelled = [], None
    if (held_out & coded).any():
        histories, rows = predicted(timelines, held_out & coded, protocol)
        predictions = model.predictor.predict(histories)
        labelled = Labelled(patients=histories.patients, targets=histories.targets, predictions=predictions)
        parts.append(rows)
    if (held_out & ~coded).any():
        parts.append(predicted(timelines, held_out & ~coded, protocol)[1].assign(observed=pd.NA))
    if ahead.any():
        # The paper's cut-off would hide the labs of a patient's only visit.
        whole = read("forecast")[0] if protocol == "paper" else timelines
        parts.append(predicted(_with_next_visit(whole), ahead, "forecast")[1].assign(observed=pd.NA))
    return Scored(
        rows=pd.concat(parts).astype({"observed": "Int64"}).sort_values("patient", kind="stable"),
        samples=int(np.count_nonzero(visits.lengths)),
        labelled=labelled,
        synthetic=source.synthetic,
        notes=[*source.notes, *_notes(model, timelines, ahead)],
    )


def _in_system(timelines: Timelines, system: str) -> Timelines:
    if timelines.code_system == system:
        return timelines
    if (timelines.code_system, system) != (ICD10, ICD9):
        raise InputError(
            f"The model knows {system} codes, and the data's are read as {timelines.code_system}. Give data that is "
            "coded as its training data was, or train on data that is coded like this."
        )
    written = timelines.code_names.tolist()
    mapped = np.array(
        [new or old * (":" in old) for old, new in zip(written, icd10_to_icd9(written), strict=True)], str
    )
    codes = timelines.codes.keep((mapped != "")[timelines.codes.values])  # as in training, the unmapped are dropped
    names = np.unique(mapped[mapped != ""])
    places = np.searchsorted(names, mapped)[codes.values]
    return replace(
        timelines, codes=distinct_per_row(codes.owners, places, len(codes)), code_names=names, code_system=ICD9
    )


def _with_next_visit(timelines: Timelines) -> Timelines:
    """Everyone's visits end with one of which nothing is known."""
    visits, codes, unknown = timelines.visits, timelines.codes, np.datetime64("NaT", "s")
    return replace(
        timelines,
        visits=Ragged(
            np.insert(visits.values, visits.offsets[1:], len(codes)), visits.offsets + np.arange(len(visits) + 1)
        ),
        codes=Ragged(codes.values, np.append(codes.offsets, codes.offsets[-1])),
        admitted=np.append(timelines.admitted, unknown),
        discharged=np.append(timelines.discharged, unknown),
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


def _notes(model: TrainedMPLite, timelines: Timelines, ahead: np.ndarray) -> list[str]:
    notes = []
    if unscored := np.count_nonzero(timelines.visits.lengths == 0):
        notes.append(f"{unscored:,} patients have no admission that counts, and are left out.")
    diagnoses = timelines.codes.take(timelines.visits.values)
    for what, rows, names, known in (
        ("diagnoses", diagnoses, timelines.code_names, model.vocabulary.codes),
        ("abnormal labs", timelines.abnormal_labs, timelines.lab_names, model.vocabulary.labs),
    ):
        if (unknown := ~np.isin(names, known)[rows.values]).any():
            notes.append(f"{unknown.mean():.1%} of these patients' {what} are new to the model.")
    if ahead.any() and model.facts["protocol"] == "paper":
        notes.append("The model was trained with labs up to the predicted admission, which a forecast lacks.")
    return notes
