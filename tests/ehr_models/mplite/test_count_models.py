from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.mplite.baselines import History
from ehr_models.mplite.count_models import BASELINES, BoostedTrees, Logistic, _regress, counts
from ehr_models.protocol import Setup
from ehr_models.ragged import Ragged
from tests.ehr_models.mplite.cohorts import histories


@pytest.fixture(autouse=True)
def few_trees(monkeypatch):
    monkeypatch.setattr(BoostedTrees, "MOST_TREES", 30)


def told_by_a_lab(seed, task):
    split = histories(seed, 300, task)
    abnormal = np.array([3 in labs for labs in split.labs.tolist()], np.int64)
    if task == "diagnosis":
        return replace(split, targets=CodeTargets(Ragged.from_rows([7 + one] for one in abnormal)), outcome=())
    return replace(split, targets=ClassTargets(abnormal, ("no", "yes")))


@pytest.mark.parametrize(("build", "task"), [(Logistic, "diagnosis"), (Logistic, "outcome"), (BoostedTrees, "outcome")])
def test_it_learns_from_labs_what_the_history_cannot_tell(build, task):
    setup, valid = Setup(settings={}, train=told_by_a_lab(0, task)), told_by_a_lab(1, task)
    metric = valid.targets.metrics[0]
    assert build(setup).score(valid)[metric] > 0.98 and History(setup).score(valid)[metric] < 0.8


def test_counts_are_of_visits_and_skip_unknown_codes():
    split = histories()
    visits = split.codes.tolist()
    expected = [[sum(code in visits[one] for one in own) for code in range(40)] for own in split.visits.tolist()]
    np.testing.assert_allclose(np.expm1(counts(split).toarray()[:, :40]), expected, atol=1e-5)


def test_the_regressions_of_codes_agree_with_scikit_learn():
    inputs = counts(replace(histories(patients=200), outcome=()))
    answers = np.random.default_rng(0).random((200, 2)) < 0.2 + 0.5 * inputs[:, :2].toarray()
    ours = _regress(inputs, np.zeros((200, 2)), answers, 0.3, np.zeros((inputs.shape[1] + 1, 2)), Logistic.STEPS)
    for weights, answer in zip(ours.T, answers.T, strict=True):
        theirs = LogisticRegression(C=0.3, tol=1e-8).fit(inputs, answer)
        np.testing.assert_allclose(weights, [*theirs.coef_[0], *theirs.intercept_], atol=0.01)


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("labels", [[0] * 7 + [1], [1] * 8])
def test_a_handful_of_patients_is_enough_to_fit(name, labels):
    train = replace(histories(patients=8), targets=ClassTargets(np.array(labels), ("no", "yes")))
    risks = BASELINES[name](Setup(settings={}, train=train)).predict(train)[:, 1]
    assert risks.mean() == pytest.approx(np.mean(labels), abs=0.1)
