from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ehr_models.data.tabular.subsets import with_features, with_training_share
from ehr_models.protocol import Dataset
from tests.ehr_models.ipdm.miniature import records


def dataset(train):
    return Dataset(train=train, valid=records(9), test=records(9), source="", fingerprint="f", counts={})


@given(st.integers(0, 99), st.integers(1, 4))
def test_shares_are_nested_stratified_and_keep_patients_whole(seed, visits):
    one_each = records(300, seed=seed, classes=("a", "b", "c"))
    rows = np.repeat(np.arange(300), visits)
    targets = replace(one_each.targets, labels=one_each.targets.labels[rows])
    data = dataset(replace(one_each, patients=rows, values=one_each.values[rows], targets=targets))
    tenth, hundredth = (with_training_share(data, share, seed) for share in (0.1, 0.01))
    assert set(hundredth.train.patients) < set(tenth.train.patients)
    assert set(np.unique(tenth.train.patients, return_counts=True)[1]) == {visits}
    for subset, divisor in ((tenth, 10), (hundredth, 100)):
        expected = -(-np.bincount(one_each.targets.labels) // divisor)
        np.testing.assert_array_equal(np.bincount(subset.train.targets.labels), visits * expected)
        np.testing.assert_array_equal(subset.train.values, one_each.values[subset.train.patients])
        assert subset.test is data.test
    assert len({one.fingerprint for one in (data, tenth, hundredth, with_training_share(data, 0.1, seed + 1))}) == 4


def test_fewer_features_keep_their_values():
    data = dataset(records(20))
    fewer = with_features(data, ["diastolic pressure", "heart rate"])
    assert [one.name for one in fewer.test.features] == ["heart rate", "diastolic pressure"]
    np.testing.assert_array_equal(fewer.train.values, data.train.values[:, [0, 2]])
    assert fewer.fingerprint != data.fingerprint
