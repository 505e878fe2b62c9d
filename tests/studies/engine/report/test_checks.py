from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from ehr_models.errors import InputError
from studies.engine.report.figures import draw
from studies.engine.report.sections.space_checks import edge_of, slices
from studies.engine.report.sections.training_checks import accounting, budget, curve_flags
from studies.engine.space import Range
from tests.studies.made_up import evidence_of, trial

UNIT = Range(0.01, 1.0)
EPOCHS = np.arange(20)


@pytest.mark.parametrize(
    ("value", "domain", "edge"),
    [
        (0.95, UNIT, "upper"),
        (0.05, UNIT, "lower"),
        (0.05, Range(0.01, 1.0, log=True), None),
        (0.0, Range(0.0, 0.6), None),
        (400, [400, 100, 200], "upper"),
        (200, [400, 100, 200], None),
        ("step", ["cosine", "linear", "step"], None),
    ],
)
def test_edges(value, domain, edge):
    assert edge_of(value, domain) == edge


@pytest.mark.parametrize(("objective", "edge"), [("auroc", "upper"), ("loss", "lower")])
def test_a_winner_at_an_edge_is_flagged_and_diverged_trials_are_marked(objective, edge):
    trials = [trial({"x": x}, x, objective=objective) for x in (0.02, 0.5, 0.99)]
    section = slices(evidence_of({"x": UNIT}, [*trials, trial({"x": 0.7}, np.nan, "diverged", objective)]))
    assert f"the {edge} edge of x" in section.finding
    assert section.figures[0].panels[0].series[-1].x == [0.7]


@pytest.mark.parametrize(
    ("finding", "effect", "highest", "advised"),
    [
        ("matters", 0.1, 2, True),
        ("matters", -0.1, 2, False),
        ("matters", 0.1, 1, False),
        ("too little evidence", 0.1, 2, False),
    ],
)
def test_a_wider_range_is_advised_only_for_a_setting_that_matters_and_has_room(finding, effect, highest, advised):
    def check(settings):
        if settings["x"] > highest:
            raise InputError("x is too high.")

    evidence = evidence_of({"x": UNIT}, [trial({"x": 0.99}, 0.9)])
    evidence.study.space.check(check)
    summary = {"best": {"run": "trial-0"}, "findings": {"x": {"finding": finding, "effect": {"mean": effect}}}}
    assert bool(slices(replace(evidence, summary=summary)).advice) == advised


@pytest.mark.parametrize(
    ("score", "valid_loss", "flag"),
    [
        (0.5 + EPOCHS / 100, 1 - EPOCHS / 50, "still improving"),
        (np.minimum(0.5 + EPOCHS / 10, 0.8), 1 - EPOCHS / 50, "levelled off"),
        (0.8 - abs(EPOCHS - 10) / 200, 0.5 + abs(EPOCHS - 10) / 50, "overfits"),
        (np.where(EPOCHS == 10, 0.9, 0.7 + EPOCHS % 2 / 20), 1 - EPOCHS / 50, "noisy"),
    ],
)
def test_each_kind_of_curve_raises_its_own_flag_alone(score, valid_loss, flag):
    (raised,) = curve_flags(score, 1 - EPOCHS / 25, valid_loss)
    assert flag in raised


def test_more_trials_are_advised_only_while_the_best_score_rises_and_points_remain():
    rising = [trial({"x": x / 10}, x / 10) for x in range(1, 10)]
    assert "--trials 18" in budget(evidence_of({"x": UNIT}, rising)).advice
    assert not budget(evidence_of({"x": UNIT}, rising[::-1])).advice
    assert "whole space" in budget(evidence_of({"x": [run.params["x"] for run in rising]}, rising)).finding


def test_accounting_counts_every_state_and_publishes_no_error_text():
    trials = [trial({"x": 0.1}, 0.7), trial({"x": 0.2}, 0.8, "pruned"), trial({"x": 0.3}, np.nan, "failed")]
    trials[-1].error = "a patient's value"
    section = accounting(evidence_of({"x": UNIT}, trials))
    assert "1 completed, 1 pruned, 0 diverged and 1 failed" in section.finding
    assert "1 failed trial" in section.advice
    assert "patient's value" not in repr(section)


def test_a_long_list_of_rates_is_drawn_by_value_on_a_log_axis():
    rates = [10.0**-power for power in range(7)]
    (panel,) = slices(evidence_of({"lr": rates}, [trial({"lr": rates[3]}, 0.7)])).figures[0].panels
    assert panel.x_log
    assert panel.series[2].x == [rates[3]]


def test_conditional_settings_and_equal_scores_can_be_drawn():
    trials = [trial({"net": "a", "a.size": n + 1} if n % 2 else {"net": "b"}, 0.5) for n in range(11, -1, -1)]
    evidence = evidence_of({"net": ["a", "b"], "a.size": Range(1, 12, log=True)}, trials)
    sizes = slices(evidence).figures[0].panels[1]
    assert sorted({x for series in sizes.series for x in series.x}) == [2, 4, 6, 8, 10, 12]
    assert {y for series in sizes.series for y in series.y} == {0.5}
    for check, labels in {
        slices: {"net", "a", "b", "a.size", "0.50"},
        budget: {"best so far", "0.50"},
    }.items():
        svg = ElementTree.fromstring(draw(check(evidence).figures[0], ["svg"])["svg"])
        assert labels <= set(map(str.strip, svg.itertext()))
