import numpy as np
import pytest

from ehr_models.data.tabular.encoding import fit_columns
from ehr_models.data.tabular.records import Feature, Records
from ehr_models.metrics import ClassTargets
from ehr_models.trained.drift import moved, training_shares

FEATURES = (Feature("creatinine", ""), Feature("lactate", ""), Feature("ward", "", ("medical", "surgical")))


def sample(patients, seed, rows_each=1):
    random = np.random.default_rng(seed)
    values = np.c_[random.lognormal(size=(patients, 2)), random.integers(0, 2, patients)]
    values[random.random(values.shape) < (0.02, 0.6, 0.1)] = np.nan
    return values.repeat(rows_each, 0), np.arange(patients).repeat(rows_each)


def trained(values, patients, **more):
    targets = ClassTargets(patients % 2, ("no", "yes"))
    train = Records(patients=patients, values=values, features=FEATURES, targets=targets, groups={}, **more)
    return fit_columns(train), training_shares(train, fit_columns(train))


@pytest.mark.parametrize("n_training", [40, 2000])
def test_fresh_samples_of_the_same_population_raise_few_alarms(n_training):
    alarms = []
    for seed in range(100):
        values, patients = sample((1, 5, 30, 1000)[seed % 4], 1000 + seed, rows_each=1 + 9 * (seed % 3))
        alarms.append(moved(*trained(*sample(n_training, seed)), values, ~np.isnan(values), patients))
    assert sum(map(bool, alarms)) <= 1


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("factor", [88.4, 1 / 88.4])
def test_other_units_an_empty_column_and_new_spellings_are_named(stored, factor):
    (columns, shares), (values, patients) = trained(*sample(500, 0)), sample(30, 1)
    values *= (factor, np.nan, np.nan)
    given = ~np.isnan(values) | (False, False, True)
    found = "\n".join(moved(columns, shares if stored else {}, values, given, patients))
    assert "'lactate' is missing in 100%" in found and "'ward' has a category that the model lacks in 100%" in found
    assert found.startswith("'creatinine' has ") and ("in training" in found) == stored


def test_shares_show_no_single_patient_and_tell_rare_categories_from_empty_cells():
    values, patients = sample(30, 0)
    values[:, 0], values[:, 2] = np.r_[np.nan, np.ones(29)], np.r_[[np.nan] * 15, np.ones(15)]
    shares = trained(values, patients, unknown_shares={"ward": 0.2})[1]
    assert shares["creatinine"]["missing"] == (0, 30)
    assert shares["ward"] == {"missing": (0.3, 30), "unknown": (0.2, 30)}
