from dataclasses import replace

import pytest

from studies.ipdm.views import credit, expert_load, templates
from studies.mplite.views import decay_schedules, trust
from tests.studies.made_up import evidence_of, trial


def test_each_decay_is_drawn_with_its_best_trials_rates():
    tried = [("step", 0.1, 0.6), ("linear", 0.4, 0.9), ("linear", 0.2, 0.7)]
    trials = [trial({"lr_decay": decay, "lr": lr, "final_lr": 0.1}, score) for decay, lr, score in tried]
    section = decay_schedules(evidence_of({}, trials))
    assert "cannot tell an effect from luck" in section.finding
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


@pytest.mark.parametrize(("prompt", "numbers", "share"), [(0.5, 0.8, "0%"), (0.8, 0.5, "100%"), (0.7, 0.7, "50%")])
def test_the_score_is_shared_between_the_prompt_and_the_numbers(prompt, numbers, share):
    evidence = evidence_of({}, [trial({"wording": "embedded", "experts": 2}, 0.8)])
    scores = {"metric": "auroc", "valid": 0.8, "prompt": prompt, "numbers": numbers, "neither": 0.5}
    section = credit(replace(evidence, summary={"best": {"run": "trial-0"}, "confirmation": scores}))
    assert f"chance, {share} is from the language model" in section.finding
    assert bool(section.advice) == (share == "0%")


@pytest.mark.parametrize("backbone", [0.0, 0.4])
def test_a_history_head_that_trusts_nothing_is_flagged(backbone):
    section = trust(evidence_of({}, [trial({}, 0.8, train_trust_lift=0.0, train_trust_backbone=backbone)]))
    assert (f"{backbone:.2f} in the backbone" in section.finding, bool(section.advice)) == (True, not backbone)
