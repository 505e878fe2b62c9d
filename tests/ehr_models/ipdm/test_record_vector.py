from dataclasses import replace

import numpy as np
import pytest
import torch

from ehr_models.data.tabular.encoding import fit_columns, numeric
from ehr_models.data.tabular.records import Feature
from ehr_models.ipdm.network.record_vector import RecordVector
from ehr_models.ipdm.predictor import Predictor
from tests.ehr_models.ipdm.miniature import build, records, trained


def test_it_tells_apart_values_of_one_level_which_words_cannot(electra, train):
    cuts = fit_columns(train)[0].cuts
    pair = replace(records(2), values=np.array([[cuts[1] + 0.01, 90, 90], [cuts[2] - 0.01, 90, 90]]))
    words, embedded = (build(electra, train, wording=one, experts=1).predict(pair) for one in ("levels", "embedded"))
    assert abs(words[0, 0] - words[1, 0]) < 1e-7 < 1e-5 < abs(embedded[0, 0] - embedded[1, 0])


@pytest.mark.parametrize(("plm", "head"), [("electra", "auto"), ("bert", "auto"), ("bert", "cls")])
def test_it_learns_at_its_own_rate_and_is_saved(request, valid, plm, head):
    settings = {"wording": "embedded", "head": head, "lr": 1e-7, "record_lr": 1e-2, "prunable": True}
    model = trained(request.getfixturevalue(plm), records(200), epochs=2, **settings)
    assert model.score(valid)["auroc"] > 0.9
    rebuilt = Predictor.rebuild(model.description.to_json(), model.weights())
    np.testing.assert_array_equal(rebuilt.predict(valid), model.predict(valid))


def test_ties_constants_categories_and_empty_columns_give_finite_vectors_that_outliers_do_not_move():
    random = np.random.default_rng(0)
    columns = [np.minimum(random.integers(30, size=64), 15), np.ones(64), np.full(64, np.nan), np.arange(64) % 2]
    features = (*(Feature(name, name) for name in "xyz"), Feature("unit", "unit", ("a", "b")))
    train = replace(records(64), values=np.stack(columns, 1), features=features)
    vector = RecordVector(fit_columns(train), torch.randn(9, 8), speed=3)
    rows = np.array([[15, 1, np.nan, 0], [1e9, 1e9, np.nan, 0], [15, 1, np.nan, 1], [np.nan] * 4])
    top, wild, other, missing = vector(torch.from_numpy(numeric(rows, fit_columns(train))))
    assert torch.equal(top, wild) and not torch.equal(top, other) and missing.isfinite().all()
