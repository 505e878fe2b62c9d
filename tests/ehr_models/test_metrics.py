import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.ragged import Ragged

seeds = st.integers(0, 2**32 - 1)


def random_classes(seed, n_classes):
    random = np.random.default_rng(seed)
    labels = np.r_[np.arange(n_classes), random.integers(n_classes, size=40)]
    risks = random.integers(1, 5, (len(labels), n_classes)) + np.eye(n_classes)[labels]  # coarse, so with ties
    return ClassTargets(labels, tuple("abc"[:n_classes])), risks / risks.sum(1, keepdims=True)


def random_codes(seed):
    random = np.random.default_rng(seed)
    answers = [random.choice(40, random.integers(1, 26), replace=False) for _ in range(15)]
    targets = CodeTargets(Ragged.from_rows(answers))
    return targets, np.stack([random.permutation(50)[: targets.depth] for _ in answers])


@given(seeds, st.sampled_from([2, 3]))
def test_class_scores_match_scikit_learn(seed, n_classes):
    targets, risks = random_classes(seed, n_classes)
    labels, chosen, positives = targets.labels, risks.argmax(1), [1] if n_classes == 2 else [0, 1, 2]
    assert targets.scores(risks) == pytest.approx(
        {
            "auroc": np.mean([metrics.roc_auc_score(labels == one, risks[:, one]) for one in positives]),
            "auprc": np.mean([metrics.average_precision_score(labels == one, risks[:, one]) for one in positives]),
            "f1": metrics.f1_score(labels, chosen, labels=positives, average="macro"),
            "accuracy": metrics.accuracy_score(labels, chosen),
            "sensitivity": metrics.recall_score(labels, chosen, labels=positives, average="macro"),
            "specificity": np.mean([metrics.recall_score(labels != one, chosen != one) for one in positives]),
        }
    )


@given(seeds, st.sampled_from([2, 3]))
def test_weighing_patients_is_weighing_their_samples(seed, n_classes):
    (targets, risks), random = random_classes(seed, n_classes), np.random.default_rng(seed)
    patients, weights = random.integers(9, size=len(targets)), random.integers(3, size=(4, 9)).astype(float)
    plain = targets.resampled_scores(risks, weights[:, patients])
    for name, scores in targets.by_patient(risks, weights, patients).items():
        np.testing.assert_allclose(scores, plain[name])


@given(seeds)
def test_weighted_f1_matches_scikit_learn(seed):
    targets, rankings = random_codes(seed)
    truth, chosen = np.zeros((2, 15, 50), int)
    for row, answer in enumerate(targets.codes.tolist()):
        truth[row, answer] = chosen[row, rankings[row, : len(answer)]] = 1
    expected = metrics.f1_score(truth, chosen, average="weighted", zero_division=0)
    assert targets.scores(rankings)["weighted_f1"] == pytest.approx(expected)


def test_code_scores_worked_by_hand():
    # The first patient has 12 codes, of which ranks 1 to 9 and rank 20 find 10. The second has 3, found at 1, 3 and 4.
    targets = CodeTargets(Ragged.from_rows([range(12), [20, 21, 22]]))
    rankings = np.array([[*range(9), *range(50, 60), 9], [20, 23, 21, 22, *[-1] * 16]])
    assert targets.scores(rankings) == pytest.approx(
        {
            "weighted_f1": (9 + 2) / 15,
            "recall_at_10": (9 / 12 + 1) / 2,
            "recall_at_20": (10 / 12 + 1) / 2,
            "recall_at_10_capped": (9 / 10 + 1) / 2,
            "recall_at_20_capped": (10 / 12 + 1) / 2,
        }
    )


def test_one_class_leaves_ranking_scores_undefined():
    targets = ClassTargets(np.zeros(4, int), ("no", "yes"))
    scores = targets.scores(np.tile([0.7, 0.3], (4, 1)))
    assert [name for name, score in scores.items() if np.isnan(score)] == ["auroc", "auprc", "f1", "sensitivity"]
    assert not targets.can_rank_models


@given(seeds, st.booleans())
def test_weights_count_like_repeated_samples(seed, with_codes):
    targets, predictions = random_codes(seed) if with_codes else random_classes(seed, 2)
    rows = np.random.default_rng(seed).integers(len(targets), size=len(targets))
    repeated = CodeTargets(targets.codes.take(rows)) if with_codes else ClassTargets(targets.labels[rows], ("a", "b"))
    weighted = targets.resampled_scores(predictions, np.bincount(rows, minlength=len(rows))[None].astype(float))
    assert {name: one[0] for name, one in weighted.items()} == pytest.approx(repeated.scores(predictions[rows]))
