"""The measures of risks, against scikit-learn and a bootstrap that fits every resample again."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from ehr_models.metrics import ClassTargets
from studies.engine.evaluation.risks import Risks, measure_risks
from studies.engine.report.sections.binary import risk_sections


def cohort(patients, rows=1, slope=1.0, shift=0.0):
    """A patient's rows are alike, so intervals over rows would be too narrow."""
    random, who = np.random.default_rng(0), np.repeat(np.arange(patients), rows)
    odds = random.normal(-2, 1.2, patients)[who] + random.normal(0, 0.2, len(who))
    labels = (random.random(patients)[who] < expit(shift + slope * odds)) * 1
    return SimpleNamespace(patients=who, targets=ClassTargets(labels, ("no", "yes")), groups={}), expit(odds)


def by_sklearn(truth, risk):
    alarm, odds = risk >= 0.15, logit(risk)
    _, false, _, true = metrics.confusion_matrix(truth, risk >= 0.2).ravel()
    offset = minimize_scalar(lambda shift: np.logaddexp(0, (1 - 2 * truth) * (odds + shift)).sum())
    (npv, ppv), (specificity, sensitivity), (_, f1), _ = metrics.precision_recall_fscore_support(truth, alarm)
    return {
        "brier": metrics.brier_score_loss(truth, risk),
        "mean_risk": risk.mean(),
        "calibration_intercept": offset.x,
        "calibration_slope": LogisticRegression(C=np.inf, tol=1e-10).fit(odds[:, None], truth).coef_[0, 0],
        "sensitivity": sensitivity,
        "specificity": specificity,
        "ppv": ppv,
        "npv": npv,
        "f1": f1,
        "accuracy": np.mean(truth == alarm),
        "net_benefit_at_0.2": (true - false * 0.2 / 0.8) / len(truth),
    }


def test_measures_and_their_intervals_agree_with_an_independent_implementation():
    split, risk = cohort(500, rows=3, slope=0.7, shift=-0.3)
    ours, truth = measure_risks(split, Risks(risk, 0.15), [0.2]), split.targets.labels
    assert {name: one["mean"] for name, one in ours.items()} == pytest.approx(by_sklearn(truth, risk), abs=1e-6)
    drawn = np.random.default_rng(1).integers(500, size=(120, 500, 1)) * 3 + np.arange(3)
    refitted = [by_sklearn(truth[rows], risk[rows]) for rows in drawn.reshape(120, -1)]
    for name, one in ours.items():
        assert (one["high"] - one["low"]) / 4 == pytest.approx(np.std([fit[name] for fit in refitted]), rel=0.2), name


def test_what_cannot_be_measured_is_undefined():
    split, _ = cohort(200)
    constant = measure_risks(split, Risks(np.full(200, 0.1), None))
    assert np.isnan([constant["calibration_slope"]["mean"], constant["ppv"]["mean"]]).all()
    assert constant["calibration_intercept"]["mean"] == pytest.approx(logit(split.targets.labels.mean()) - logit(0.1))
    assert np.isnan(measure_risks(split, Risks(split.targets.labels * 1.0, 0.5))["calibration_slope"]["mean"])


def test_only_miscalibrated_risks_call_for_recalibration_and_only_informative_ones_help():
    split, risk = cohort(3000)
    calibration, _, curve = risk_sections(split, {"true": Risks(risk, 0.15)}, "")
    assert not calibration.advice
    assert "at 11 of the 11" in curve.finding
    assert risk_sections(split, {"high": Risks(expit(logit(risk) + 0.5), 0.15)}, "")[0].advice
    assert "at 0 of the" in risk_sections(split, {"reversed": Risks(expit(-4 - logit(risk)), 0.15)}, "")[2].finding


def test_no_two_points_of_a_decision_curve_set_a_few_patients_apart():
    split, risk = cohort(90, rows=2)
    rows = risk_sections(split, {"model": Risks(risk, 0.15)}, "")[2].tables[0].rows
    shown = [float(cut) for cut, _, benefit in rows if benefit]
    assert 1 < len(shown) < len(rows)
    bands = np.digitize(risk, shown)
    assert min(len(set(split.patients[bands == band])) for band in set(bands)) >= 11
