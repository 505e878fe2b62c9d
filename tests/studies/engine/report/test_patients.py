"""The sections that are computed from patients' predictions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, roc_auc_score, roc_curve

from studies.engine.evaluation.risks import Risks, chosen_threshold
from studies.engine.report.sections.binary import pooled, risk_sections
from studies.engine.report.sections.subgroups import showable, subgroups
from tests.studies.toy import points


def risks(split):
    return 1 / (1 + np.exp(-(split.inputs @ np.arange(6)) / 3))


def both(risk):
    return np.stack([1 - risk, risk], 1)


def calibration(test, risk):
    return risk_sections(test, {"model": Risks(risk, None)}, "")[0]


def groups_of(**sizes):
    return np.repeat(list(sizes), list(sizes.values()))


@pytest.mark.parametrize(
    ("sizes", "shown"),
    [
        ({"a": 11, "b": 50}, {"a", "b"}),
        ({"a": 10, "b": 50}, set()),
        ({"a": 10, "b": 20, "c": 50}, {"c"}),
        ({"a": 6, "b": 6, "c": 50}, {"c"}),
        ({"unknown": 1, "b": 20, "c": 50}, {"c"}),
        ({"unknown": 30, "b": 20, "c": 50}, {"b", "c"}),
    ],
)
def test_small_groups_are_hidden_and_cannot_be_had_by_subtraction(sizes, shown):
    groups = groups_of(**sizes)
    assert showable(groups, np.arange(len(groups))).keys() == shown


def test_a_group_is_counted_in_patients_not_samples():
    assert showable(groups_of(a=40, b=40), np.arange(80) // 4) == {}


def test_subgroups_score_their_own_patients_and_never_name_a_hidden_group():
    groups = groups_of(rare=3, second=47, large=150)
    test = replace(points(0), groups={"sex": groups})
    risk = risks(test)
    section = subgroups(test, [np.stack([1 - risk, risk], 1)], "auroc")
    ((label, patients, score),) = section.tables[0].rows
    assert (label, patients) == ("sex: large", None)
    assert score["mean"] == pytest.approx(roc_auc_score(test.targets.labels[50:], risk[50:]))
    assert "rare" not in repr(section)


def test_no_subgroup_score_rests_on_a_few_events():
    test = points(0)
    few = (test.targets.labels == 0) & (np.arange(200) < 100)
    few[np.flatnonzero(test.targets.labels)[:10]] = True
    section = subgroups(replace(test, groups={"age": np.where(few, "young", "old")}), [both(risks(test))], "auroc")
    old, young = (score for *_, score in section.tables[0].rows)
    assert old["mean"] > 0.5
    assert young == "too few events"
    assert "young" not in section.finding


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 60)), min_size=1, max_size=200), st.integers(1, 40))
def test_every_bin_pools_at_least_eleven_patients(samples, most):
    risk, patients = np.array(samples * 3).T
    bins = pooled(risk / 30, risk % 2 == 0, patients, most)
    assert bins.samples_B.sum() == (len(risk) if len(set(patients)) >= 11 else 0)
    assert len(bins.samples_B) <= most
    for pool in np.split(patients[np.argsort(-risk, kind="stable")], bins.samples_B.cumsum())[:-1]:
        assert len(set(pool)) >= 11


def test_curves_lie_on_the_exact_ones():
    test = points(0)
    risk, labels = risks(test), test.targets.labels
    section = calibration(test, risk)
    roc = section.figures[0].panels[1].series[1]
    exact = roc_curve(labels, risk, drop_intermediate=False)
    assert set(zip(roc.x, roc.y, strict=True)) < set(zip(*exact[:2], strict=True))
    assert len(roc.x) <= 200 // 11 + 1
    assert section.tables[0].rows[0][1]["mean"] == pytest.approx(brier_score_loss(labels, risk))
    assert "better than" in section.finding and "no better" not in section.finding
    assert "recalibrated" in calibration(test, 1 - risk).advice
    assert not calibration(points(0, 10), risk[:10]).figures


def test_the_threshold_is_the_best_on_validation_whatever_test_says():
    valid, test = points(1), points(2)
    risk, truth = risks(valid), valid.targets.labels == 1
    chosen = chosen_threshold(valid.targets, both(risk))
    false, true, _ = roc_curve(truth, risk)
    assert (risk[truth] >= chosen).mean() - (risk[~truth] >= chosen).mean() == pytest.approx((true - false).max())
    for test_risk in (risks(test), risks(test) / 2):
        models = {"model": Risks.of(both(test_risk), valid.targets, both(risk))}
        _, cut, sensitivity, *_ = risk_sections(test, models, "")[1].tables[0].rows[0]
        assert float(cut) == chosen
        assert sensitivity["mean"] == pytest.approx((test_risk[test.targets.labels == 1] >= chosen).mean())
