"""Training, `predict` and the served model see one patient alike, however the patient's records are written."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ehr_models.data.next_visit import load_next_visit
from ehr_models.data.visits.histories import input_names
from ehr_models.data.visits.sources import read_source
from ehr_models.trained.mplite import TrainedMPLite
from studies.mplite.new_visits import score_visits
from studies.serving.scored import Request
from tests.ehr_models.data.mimic_files import write_csv

NINES = ["428.0", "0389", "v45.81", "E880.1", "250.00; 401.9"]
TENS = ["I25.10", "a419", "N18.30", "J44", "U07.1", "E88.01", "D64.9, I50.9", "I10X"]
OTHERS = ["frail", "N/A", "SNOMED:42343007"]
LABS = ["007", "7.0", "Sodium", "SODIUM.", "2160-0", "NA", "\N{FULLWIDTH DIGIT FIVE}0912"]
START = st.sampled_from(["2020-01-10T09:00:00+10:00", "2020-01-09T23:00:00Z", "2020-02-20T01:30:00-05:00"])


def patients(cells):
    visit = st.tuples(START, st.lists(st.sampled_from(cells + OTHERS), max_size=3))
    coded = st.tuples(START, st.lists(st.sampled_from(cells), min_size=1, max_size=3))
    history = st.tuples(coded, st.lists(visit, max_size=2)).map(lambda drawn: [drawn[0], *drawn[1]])
    return st.lists(st.tuples(history, st.lists(st.sampled_from(LABS), max_size=3)), min_size=3, max_size=3)


def write(folder, people, last_code):
    folder.mkdir()
    visits = [
        (p, n, *visit)
        for p, (own, _) in people.items()
        for n, visit in enumerate([*own, ("2021-06-01T00:00:00Z", [last_code])])
    ]
    write_csv(folder / "visits.csv", ["patient", "visit", "admitted"], [row[:3] for row in visits])
    write_csv(
        folder / "diagnoses.csv", ["patient", "visit", "code"], [(p, n, c) for p, n, _, cells in visits for c in cells]
    )
    labs = [(p, lab, "2020-01-01T00:00:00Z", "H") for p, (_, own) in people.items() for lab in own]
    write_csv(folder / "labs.csv", ["patient", "item", "time", "flag"], labs)
    return folder


def seen(histories, names):
    """Each patient's visits, as days and codes, and labs."""
    codes = [sorted(names[code] for code in row) for row in histories.codes.tolist()]
    visits = [[(histories.days[visit], codes[visit]) for visit in row] for row in histories.visits.tolist()]
    return list(zip(visits, histories.labs.tolist(), strict=True))


@pytest.mark.parametrize("cells", [NINES + TENS, TENS])
@settings(max_examples=8)
@given(data=st.data())
def test_one_patient_has_one_set_of_inputs(tmp_path_factory, cells, data):
    tested, folder = dict(enumerate(data.draw(patients(cells)), 100)), tmp_path_factory.mktemp("same")
    usual = [("2020-01-05T00:00:00Z", [*cells[::2], "frail"])], LABS[::2]
    everyone = write(folder / "all", dict.fromkeys(range(6), usual) | tested, cells[0])
    splits = [*((p, "train") for p in range(5)), (5, "valid"), *((p, "test") for p in tested)]
    split_file = write_csv(folder / "split.csv", ["patient", "split"], splits)
    test = load_next_visit(everyone, task="diagnosis", split_file=split_file).test
    in_training = seen(test, input_names(read_source(everyone, "sound")[0], np.arange(6, 9), test.vocabulary))

    facts = {"protocol": "sound", "task": "diagnosis", "outcome": (), "settings": {}, **vars(test.vocabulary)}
    with mock.patch("ehr_models.trained.mplite.Predictor"):
        model = TrainedMPLite(facts, {})
    rows = [
        {"visits": [{"admitted": start, "codes": codes} for start, codes in visits], "abnormal_labs": labs}
        for visits, labs in tested.values()
    ]
    assert seen(*model.inputs(pd.DataFrame(rows))[:2]) == in_training

    # Alone in their files, these patients may have codes of only one version.
    with mock.patch.object(model, "predictions", side_effect=StopIteration) as asked, pytest.raises(StopIteration):
        score_visits(model, Request(data=write(folder / "new", tested, "I10"), top=1, next_visit=False))
    assert seen(*asked.call_args.args[:2]) == in_training
