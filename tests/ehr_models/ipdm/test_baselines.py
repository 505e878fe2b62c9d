from dataclasses import replace

import numpy as np
import pytest

from ehr_models.data.tabular.records import Feature
from ehr_models.ipdm.rivals.baselines import BASELINES, BoostedTrees, Logistic, Majority
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Setup
from tests.ehr_models.ipdm.miniature import records


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(BoostedTrees, "MOST_TREES", 30)


def untidy(samples, seed):
    """The middle category decides, beside a wild outlier, an empty column and a constant."""
    random = np.random.default_rng(seed)
    unit, noise = random.integers(3, size=samples), random.normal(size=samples)
    noise[0] = 1e9
    return replace(
        records(samples),
        values=np.stack([unit, noise, np.full(samples, np.nan), np.ones(samples)], 1),
        features=(Feature("unit", "unit", ("a", "b", "c")), *(Feature(name, name) for name in "xyz")),
        targets=ClassTargets((unit == 1).astype(int), ("live", "die")),
    )


@pytest.mark.parametrize("build", [Logistic, BoostedTrees])
def test_a_baseline_learns_from_untidy_columns(build):
    assert build(Setup(settings={}, train=untidy(240, 0))).score(untidy(60, 1))["accuracy"] == 1


def test_the_majority_baseline_names_the_commonest_class():
    valid = untidy(60, 1)
    scores = Majority(Setup(settings={}, train=untidy(240, 0))).score(valid)
    assert (scores["auroc"], scores["accuracy"]) == (0.5, (valid.targets.labels == 0).mean())


@pytest.mark.parametrize("name", BASELINES)
def test_a_class_with_one_sample_or_none_keeps_its_column(name):
    train = replace(records(12), targets=ClassTargets(np.array([3] * 11 + [0]), ("a", "b", "c", "d")))
    predictions = BASELINES[name](Setup(settings={}, train=train)).predict(train)
    assert predictions.shape == (12, 4) and predictions.mean(0).argmax() == 3
    np.testing.assert_allclose(predictions.sum(1), 1)
