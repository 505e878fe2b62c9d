import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehr_models.data.splits import TEST, TRAIN, UNUSED, VALID, read_split_file, split_patients
from ehr_models.errors import InputError

SHARES = (6000, 493, 1000)


def test_the_full_cohort_has_the_papers_sizes_and_the_seed_matters():
    first, second = (split_patients(np.arange(7493), SHARES, seed) for seed in (0, 1))
    assert np.bincount(first).tolist() == np.bincount(second).tolist() == list(SHARES)
    assert (first != second).mean() > 0.25


@given(st.integers(5, 60), st.integers(1, 4), st.integers(0, 1000))
def test_a_split_is_by_patient_and_ignores_row_order(n_patients, n_strata, seed):
    rng = np.random.default_rng(seed)
    patients = np.concatenate([np.arange(n_patients), rng.integers(n_patients, size=30)])
    strata, order = rng.integers(n_strata, size=len(patients)), rng.permutation(len(patients))
    splits = split_patients(patients, SHARES, seed, strata)
    assert set(splits) == {TRAIN, VALID, TEST}
    assert (splits == splits[patients]).all()
    assert (split_patients(patients[order], SHARES, seed, strata[order]) == splits[order]).all()


@pytest.mark.parametrize(("positives", "expected"), [(3, [1, 1, 1]), (30, [24, 3, 3])])
def test_strata_are_in_proportion_and_a_rare_one_reaches_every_split(positives, expected):
    for seed in range(5):
        splits = split_patients(np.arange(100), (8, 1, 1), seed, np.arange(100) < positives)
        assert np.bincount(splits[:positives]).tolist() == expected


def test_too_few_patients():
    with pytest.raises(InputError, match=r"too small.*has 4"):
        split_patients(np.arange(8) // 2, SHARES, 0)


def read(tmp_path, text):
    (tmp_path / "split.csv").write_text(text)
    return read_split_file(tmp_path / "split.csv", np.array([11, 12, 13, 13, 14]), np.arange(5) < 4).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "patient,split\n11,train\n12,valid\n13,test\n",
        "My split\n\nSPLIT;Subject_ID\nTest;13.0\n;\n\nvalidation; 12\nTRAIN;011",
    ],
)
def test_a_split_file(tmp_path, text):
    assert read(tmp_path, text) == [TRAIN, VALID, TEST, TEST, UNUSED]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient,split\n11,train\n99,test\n", "line 3: the data has no such patient"),
        ("patient,split\n11,train\n\n11,test\n", "line 4: this patient is on line 2 too"),
        ("patient,split\n11,train\n12,valid\n", "missing 1 of"),
        ("patient,split\n11,dev\n", "line 2: split is 'dev'"),
        ("patient,split\n11,train\n12,train\n13,test\n14,valid\n", "none of the cohort's patients in valid"),
        ("id,fold\n11,train\n", "columns patient"),
    ],
)
def test_a_wrong_split_file(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
