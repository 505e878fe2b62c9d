"""A trained MPLite, which takes patients' visits and labs as they are written."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ehr_models.data.visits.histories import Outcome
from ehr_models.data.visits.samples import Histories, Vocabulary
from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.mplite.backbones import Backbone
from ehr_models.mplite.predictor import Predictor
from ehr_models.ragged import Ragged, offsets_of
from ehr_models.trained.classes import class_facts, edited, find_class
from ehr_models.trained.codes import descriptions, standard_codes

TOP = 20
DAY = 86_400


class TrainedMPLite:
    def __init__(self, facts: Mapping[str, Any], weights: Mapping[str, Tensor], known: Iterable[type] = ()) -> None:
        self.facts = facts
        self.vocabulary = Vocabulary(tuple(facts["codes"]), tuple(facts["labs"]), facts["system"])
        self.outcome = Outcome(facts["task"], tuple(facts["outcome"])) if facts["outcome"] else None
        n_outputs = 1 if self.outcome else len(self.vocabulary.codes)
        own = find_class(facts["class"], Backbone, known) if facts.get("class") else None
        if own and class_facts(own)["code"] != facts["class"]["code"]:
            raise edited(own.__name__)
        self.predictor = Predictor.rebuild(facts["settings"], self.vocabulary, n_outputs, weights, own)
        self._codes = {code: number for number, code in enumerate(self.vocabulary.codes)}
        self._labs = {lab.casefold(): number for number, lab in enumerate(self.vocabulary.labs)}

    def answer(self, rows: pd.DataFrame, top: int = TOP) -> pd.DataFrame:
        """A prediction for each row of `visits`, `abnormal_labs` and, under the paper's protocol, `next_admitted`."""
        if not isinstance(rows, pd.DataFrame) or {"visits", "abnormal_labs"} - set(rows):
            raise InputError("Give a DataFrame with a row for each patient, and the columns visits and abnormal_labs.")
        if rows.empty:
            raise InputError("There is no row to score. Give at least one patient.")
        histories, names = self._histories(rows)
        unknown_labs = [
            len({lab.strip().casefold() for lab in labs} - self._labs.keys()) for labs in rows.abnormal_labs
        ]
        return self.predictions(histories, names, top).assign(unknown_labs=unknown_labs).set_axis(rows.index)

    def predictions(self, histories: Histories, names: Sequence[str], top: int = TOP) -> pd.DataFrame:
        """`names` are those of the inputs' code numbers: the vocabulary's, then the unknown ones."""
        if top < 1:
            raise InputError(f"top is {top}; give at least 1.")
        visits, codes = histories.visits, histories.codes
        unknown_V = codes.keep(codes.values >= len(self._codes)).lengths
        unknown = {"unknown_codes": np.add.reduceat(unknown_V[visits.values], visits.offsets[:-1])}
        if self.outcome:
            return pd.DataFrame({"probability": self.predictor.predict(histories)[:, 1], **unknown})
        titles = descriptions(self.vocabulary.system)
        numbers, probabilities = self.predictor.ranked_codes(histories, top)
        ranked = [[names[number] for number in row] for row in numbers]
        return pd.DataFrame(
            {
                "codes": ranked,
                "descriptions": [[titles.get(code, "") for code in row] for row in ranked],
                "probabilities": probabilities,
                **unknown,
            }
        )

    def _histories(self, rows: pd.DataFrame) -> tuple[Histories, list[str]]:
        numbers, codes, days, labs = dict(self._codes), [], [], []
        system = self.vocabulary.system
        for place, row in enumerate(rows.to_dict("records"), 1):
            try:
                visits = sorted(((_time(one["admitted"]), one) for one in row["visits"]), key=lambda pair: pair[0])
                if not visits:
                    raise InputError("It has no visit. Give each patient at least one.")
                now = _time(row["next_admitted"]) if self.facts["protocol"] == "paper" else visits[-1][0]
                if now < visits[-1][0]:
                    raise InputError("next_admitted is before the last visit. Give only earlier visits.")
                for admitted, visit in visits:
                    names = standard_codes(visit["codes"], visit.get("icd_version"), system, self._codes)
                    codes.append(sorted({numbers.setdefault(name, len(numbers)) for name in names}))
                    days.append((now - admitted).total_seconds() / DAY)
            except InputError as error:
                raise InputError(f"Row {place}: {error}") from None
            abnormal = {lab.strip().casefold() for lab in row["abnormal_labs"]} & self._labs.keys()
            labs.append(sorted(self._labs[lab] for lab in abnormal))
        no_codes, no_labels = Ragged.from_rows([[]] * len(rows)), np.zeros(len(rows), np.int64)
        histories = Histories(
            patients=np.arange(len(rows)),
            visits=Ragged(np.arange(len(codes)), offsets_of(rows.visits.map(len).to_numpy())),
            codes=Ragged.from_rows(codes),
            days=np.array(days, np.float32),
            labs=Ragged.from_rows(labs),
            targets=ClassTargets(no_labels, ("no", "yes")) if self.outcome else CodeTargets(no_codes),
            outcome=self.outcome.prefixes if self.outcome else (),
            vocabulary=self.vocabulary,
            groups={},
        )
        return histories, list(numbers)


def _time(text: str) -> datetime:
    """The clock time where it was written: MIMIC's times have no zone, and an hour does not matter."""
    try:
        return datetime.fromisoformat(text.strip()).replace(tzinfo=None)
    except (ValueError, AttributeError):
        raise InputError("A date cannot be read. Write it as 2024-03-31 or 2024-03-31 14:30:00.") from None
