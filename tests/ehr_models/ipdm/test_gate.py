import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ehr_models.ipdm.network.gate import choose, imbalance
from tests.ehr_models.ipdm.miniature import build, records, trained


def collapsed(plm, **settings):
    """A model whose gate sends everything to expert 0, through the flag of a feature that is always missing."""
    split = records(64)
    model = build(plm, replace(split, values=split.values * [1, 1, np.nan]), epochs=8, **settings)
    with torch.no_grad():
        model.network.gate.weights_2DN[0, -1, 0] = 5 / model.config.gate_speed
    return model


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 5), st.floats(0.01, 1), st.integers(0, 99))
def test_the_cap_holds_and_drops_nothing(samples, experts, top_k, cap, seed):
    top_k = min(top_k, experts)
    scores = np.random.default_rng(seed).normal(size=(samples, experts)) + 2 * np.arange(experts)
    chosen = choose(scores, top_k, cap)
    assert all(len(set(row)) == top_k for row in chosen.tolist())
    assert np.bincount(chosen.ravel()).max() <= max(math.ceil(top_k * samples / experts), cap * samples + 1e-6)


def test_the_least_confident_overflow_moves():
    scores = np.array([[5.0, 0], [1, 0], [9, 8.5], [3, 0], [4, 0]])
    assert choose(scores, 1).ravel().tolist() == [0, 0, 0, 0, 0]
    assert choose(scores, 1, 0.6).ravel().tolist() == [0, 1, 1, 0, 0]


def test_the_cap_holds_in_training(electra):
    assert collapsed(electra, hard_cap=1.0, soft_weight=0).train_epoch(0)["load_0"] == 1
    loads = collapsed(electra, hard_cap=0.8, soft_weight=0).train_epoch(0)
    assert (loads["load_0"], loads["load_1"]) == (12 / 16, 4 / 16)


def test_an_expert_that_is_not_chosen_does_not_run(electra):
    model, calls = collapsed(electra, hard_cap=1.0), []
    for number, expert in enumerate(model.network.experts):
        expert.register_forward_hook(lambda *_, number=number: calls.append(number))
    model.train_epoch(0)
    assert calls == [0] * 4


def test_the_gate_learns_from_the_task_loss_alone_at_top_1(electra, train):
    model = trained(electra, train, top_k=1, soft_weight=0, weight_decay=0)
    clean, noise = model.network.gate.weights_2DN
    assert clean.abs().max() > 1e-3 and noise.abs().max() > 1e-3


def test_gate_speed_multiplies_the_gates_first_step(electra):
    inputs, no_noise = torch.eye(6), torch.zeros(6, 2)
    slow, fast = (trained(electra, records(16), gate_speed=speed).network.gate(inputs, no_noise) for speed in (1, 30))
    assert fast.abs().max().item() == pytest.approx(30 * slow.abs().max().item(), rel=0.01)


def test_the_soft_weight_undoes_a_collapse(electra):
    def last_load(soft_weight):
        model = collapsed(electra, hard_cap=1.0, soft_weight=soft_weight, gate_speed=80)
        return [model.train_epoch(epoch)["load_0"] for epoch in range(8)][-1]

    assert last_load(0) > 0.9
    assert 0.3 < last_load(1) < 0.7


def test_imbalance_runs_from_zero_to_log_n():
    assert imbalance(50 * torch.eye(3)).item() == pytest.approx(0, abs=1e-6)
    assert imbalance(torch.tensor([[500.0, 0, 0]] * 4)).item() == pytest.approx(math.log(3))
