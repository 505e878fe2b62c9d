import pytest

from studies.ipdm.views import expert_load, gate, templates
from studies.mplite.views import decay_schedules
from tests.studies.made_up import evidence_of, trial


def test_each_decay_is_drawn_with_its_best_trials_rates():
    tried = [("step", 0.1, 0.6), ("linear", 0.4, 0.9), ("linear", 0.2, 0.7)]
    trials = [trial({"lr_decay": decay, "lr": lr, "final_lr": 0.1}, score) for decay, lr, score in tried]
    section = decay_schedules(evidence_of({}, trials))
    assert "0.900 with linear decay (best of 2), then 0.600 with step decay" in section.finding
    assert section.figures[0].panels[0].series[0].y == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_templates_are_ranked_by_their_best_trial():
    trials = [trial({"template": text}, score) for text, score in [("a {class}", 0.6), ("b {class}", 0.8)]]
    assert templates(evidence_of({}, trials)).tables[0].rows == [["b {class}", 1, 0.8], ["a {class}", 1, 0.6]]
    assert "Every scored trial" in templates(evidence_of({}, trials[:1])).finding


@pytest.mark.parametrize(("load", "starved"), [(0.95, True), (0.6, False)])
def test_an_idle_expert_is_flagged(load, starved):
    run = trial({"experts": 2, "top_k": 1, "hard_cap": 1.0}, 0.8, train_load_0=load, train_load_1=1 - load)
    section = expert_load(evidence_of({}, [run]))
    assert f"took {load:.0%}" in section.finding
    assert bool(section.advice) == starved


@pytest.mark.parametrize(("lr", "experts", "flagged"), [(0.05, 2, True), (0.05, 1, False), (5e-4, 2, False)])
def test_a_gate_that_may_classify_is_flagged(lr, experts, flagged):
    run = trial({"lr": lr, "gate_speed": 1.0, "experts": experts}, 0.8)
    assert bool(gate(evidence_of({}, [run]))) == flagged
