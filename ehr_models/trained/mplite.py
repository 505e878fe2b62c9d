"""A trained MPLite, which takes patients' visits and labs as they are written."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ehr_models.data.codes.icd import titles
from ehr_models.data.codes.naming import NOWHERE, Coding, Diagnoses, system_and_code
from ehr_models.data.codes.outcomes import Outcome
from ehr_models.data.files.headers import lab_name
from ehr_models.data.files.values import is_missing
from ehr_models.data.visits.assembly import LabRows, assemble
from ehr_models.data.visits.histories import input_names, make_histories
from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.data.visits.timelines import Timelines
from ehr_models.errors import InputError
from ehr_models.mplite.backbones import Backbone
from ehr_models.mplite.predictor import Predictor
from ehr_models.ragged import Ragged, offsets_of
from ehr_models.trained.classes import class_facts, edited, find_class

TOP = 20


class TrainedMPLite:
    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, Tensor], known: Iterable[type] = ()) -> None:
        self.facts = facts
        self.vocabulary = Vocabulary(tuple(facts["codes"]), tuple(facts["labs"]), facts["system"])
        self.outcome = Outcome(facts["task"], tuple(facts["outcome"])) if facts["outcome"] else None
        self.predictor = self._rebuilt(weights, known)

    def _rebuilt(self, weights: Mapping[str, Tensor], known: Iterable[type]) -> Predictor:
        facts = self.facts
        n_outputs = 1 if self.outcome else len(self.vocabulary.codes)
        own = find_class(facts["class"], Backbone, known) if facts.get("class") else None
        if own and class_facts(own)["code"] != facts["class"]["code"]:
            raise edited(own.__name__)
        return Predictor.rebuild(facts["settings"], self.vocabulary, n_outputs, weights, own)

    def answer(self, rows: pd.DataFrame, top: int = TOP) -> pd.DataFrame:
        """A prediction for each row of `visits`, `abnormal_labs` and, under the paper's protocol, `next_admitted`."""
        if not isinstance(rows, pd.DataFrame) or {"visits", "abnormal_labs"} - set(rows):
            raise InputError("Give a DataFrame with a row for each patient, and the columns visits and abnormal_labs.")
        if rows.empty:
            raise InputError("There is no row to score. Give at least one patient.")
        histories, names, unknown_labs = self.inputs(rows)
        return self.predictions(histories, names, top).assign(unknown_labs=unknown_labs).set_axis(rows.index)

    def inputs(self, rows: pd.DataFrame) -> tuple[Histories, list[str], np.ndarray]:
        """The samples, the names of their codes' numbers, and how many of each one's labs the model does not know."""
        protocol, who = self.facts["protocol"], np.arange(len(rows))
        timelines = _timelines(rows, self.vocabulary)
        if protocol == "paper":
            upcoming = np.array([_time(text, place) for place, text in enumerate(rows.next_admitted)], "M8[s]")
            last = timelines.visits.values[timelines.visits.offsets[1:] - 1]
            for place in np.flatnonzero(upcoming < timelines.admitted[last]):
                raise InputError(f"Row {place + 1}: next_admitted is before the last visit. Give only earlier visits.")
        timelines = timelines.with_next_visit(upcoming if protocol == "paper" else None)
        histories = make_histories(timelines, who, self.vocabulary, self.outcome, protocol)
        return histories, input_names(timelines, who, self.vocabulary), timelines.labs.lengths - histories.labs.lengths

    def predictions(self, histories: Histories, names: Sequence[str], top: int = TOP) -> pd.DataFrame:
        """`names` are those of the inputs' code numbers: the vocabulary's, then the unknown ones."""
        if top < 1:
            raise InputError(f"top is {top}; give at least 1.")
        visits, codes = histories.visits, histories.codes
        unknown_V = codes.keep(codes.values >= len(self.vocabulary.codes)).lengths
        unknown = {"unknown_codes": np.add.reduceat(unknown_V[visits.values], visits.offsets[:-1])}
        if self.outcome:
            risk, threshold = self.predictor.predict(histories)[:, 1], self.facts.get("threshold")
            alarm = {} if threshold is None else {"prediction": (risk.astype(float) >= threshold).astype(np.int64)}
            return pd.DataFrame({"probability": risk, **alarm, **unknown})
        numbers, probabilities = self.predictor.ranked_codes(histories, top)
        ranked = [[names[number] for number in row] for row in numbers]
        return pd.DataFrame(
            {
                "codes": ranked,
                "descriptions": [[self._title(code) for code in row] for row in ranked],
                "probabilities": probabilities,
                **unknown,
            }
        )

    def _title(self, name: str) -> str:
        system, code = system_and_code(name, self.vocabulary.system)
        return titles(system).get(code, "")


def _timelines(rows: pd.DataFrame, vocabulary: Vocabulary) -> Timelines:
    """By the rules that read the files of training."""
    visits, lengths = [], []
    for place, own in enumerate(rows.visits):
        if not len(own):
            raise InputError(f"Row {place + 1}: It has no visit. Give each patient at least one.")
        visits += sorted(((_time(one["admitted"], place), one) for one in own), key=lambda pair: pair[0])
        lengths.append(len(own))
    per_patient = Ragged(np.arange(len(visits)), offsets_of(np.array(lengths)))
    owners, kinds, coded = per_patient.owners, dict[tuple[str, str], int](), []
    for place, (_, visit) in zip(owners, visits, strict=True):
        if (version := visit.get("icd_version")) not in (None, 9, 10):
            raise InputError(f"Row {place + 1}: icd_version is {version}. Give 9 or 10, or leave it out.")
        cells = [cell for cell in _texts(visit["codes"]) if not is_missing(cell)]
        coded.append([kinds.setdefault((cell, str(version or "")), len(kinds)) for cell in cells])
    cells, labels, codes = [cell for cell, _ in kinds], [label for _, label in kinds], Ragged.from_rows(coded)
    diagnoses = Diagnoses(
        cells, labels, codes.values, codes.owners, lambda at: "The input" if at == NOWHERE else f"Row {owners[at] + 1}"
    )
    items: dict[str, int] = {}
    labs = Ragged.from_rows(
        [items.setdefault(lab_name(lab), len(items)) for lab in _texts(own)] for own in rows.abnormal_labs
    )
    admitted, nobody = np.array([time for time, _ in visits], "M8[s]"), np.full(len(rows), "unknown")
    before_all = np.full(len(labs.values), admitted.min().astype("M8[us]").astype(np.int64) - 1)
    return assemble(
        {"subject_id": np.arange(len(rows)), "sex": nobody, "born": np.full(len(rows), np.datetime64("NaT", "s"))},
        per_patient,
        admitted,
        admitted,
        diagnoses,
        [LabRows(labs.owners, labs.values, before_all, np.ones(len(labs.values), bool))],
        protocol="forecast",
        coding=Coding(system=vocabulary.system, known=vocabulary.codes, whole_file=False),
        counts={},
        lab_name=list(items).__getitem__,
    )


def _texts(values: Iterable[Any] | None) -> list[str]:
    return [str(value).strip() for value in (() if values is None else values) if value is not None]


def _time(text: str, row: int) -> datetime:
    """A time with an offset becomes UTC, as in a file."""
    try:
        time = datetime.fromisoformat(text.strip())
        return (time.astimezone(UTC) if time.tzinfo else time).replace(tzinfo=None)
    except (ValueError, AttributeError, OverflowError):
        raise InputError(
            f"Row {row + 1}: A date cannot be read. Write it as 2024-03-31 or 2024-03-31 14:30:00."
        ) from None
