from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ehr_models.errors import InputError
from ehr_models.metrics import ClassTargets, CodeTargets
from ehr_models.mplite.baselines import Frequency, History
from ehr_models.mplite.model import MPLite
from ehr_models.mplite.network import LAB_INPUTS
from ehr_models.mplite.pretraining import LabPretraining
from ehr_models.mplite.schedule import DECAYS, learning_rate
from ehr_models.mplite.settings import check_settings
from ehr_models.ragged import Ragged
from tests.ehr_models.mplite import cohorts

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def trained(setup, epochs=range(4), state=None):
    model = MPLite(setup)
    if state:
        model.load(state)
    for epoch in epochs:
        model.train_epoch(epoch)
    return model


def test_the_pretrained_encoder_is_used_and_stays_frozen():
    pretraining = LabPretraining(cohorts.setup(cohorts.pool()))
    losses = [float(pretraining.train_epoch(epoch)["loss"]) for epoch in range(8)]
    assert losses[-1] < 0.9 * losses[0]
    model = trained(cohorts.setup(cohorts.histories(), lab_input="pretrained", pretrained=pretraining.weights()))
    assert_close(model.network.encoder.state_dict(), pretraining.encoder.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lab_input", LAB_INPUTS)
def test_labs_matter_unless_switched_off(lab_input):
    train = cohorts.histories(task="heart_failure")
    model = trained(cohorts.setup(train, lab_input=lab_input))
    other_labs = replace(train, labs=cohorts.histories(seed=1).labs)
    assert np.array_equal(model.predict(train), model.predict(other_labs)) == (lab_input == "none")


@pytest.mark.parametrize(
    "change",
    [
        {"dropout": 0.3},
        {"lr": 0.02},
        {"final_lr": 1e-4},
        {"lr_decay": "cosine"},
        {"hidden_size": 11},
        {"backbone_size": 8},
        {"batch_size": 8},
    ],
    ids=str,
)
def test_each_setting_changes_the_model(change):
    train = cohorts.histories()
    assert (
        trained(cohorts.setup(train)).score(train)["loss"]
        != trained(cohorts.setup(train, **change)).score(train)["loss"]
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_model_repeats_an_unbroken_one(device):
    setup = cohorts.setup(cohorts.histories(), dropout=0.4, device=device)
    resumed = trained(setup, range(2, 4), trained(setup, range(2)).state())
    tolerance = 0 if device == "cpu" else 2e-3  # a GPU adds in no fixed order
    assert_close(resumed.weights(), trained(setup).weights(), rtol=0, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["diagnosis", "heart_failure"])
@pytest.mark.parametrize("fast", [False, True])
def test_a_gpu_agrees_with_the_cpu(task, fast):
    train = cohorts.histories(task=task)
    on_cpu, on_gpu = (trained(cohorts.setup(train, device=device, fast_gpu=fast)) for device in ("cpu", "cuda"))
    assert bool(on_gpu.step.graphs) == fast
    assert on_gpu.score(train) == pytest.approx(on_cpu.score(train), rel=5e-3, abs=5e-3)


@pytest.mark.gpu
def test_replayed_steps_draw_new_dropout_masks():
    from ehr_models.nn.replay import Replayed

    drawn = torch.zeros(6, 50, device="cuda")

    def step(row):
        drawn.index_copy_(0, row, torch.nn.functional.dropout(torch.ones(1, 50, device="cuda")))

    replayed, epochs = Replayed(step, torch.device("cuda"), capture=True), []
    for seed in (1, 2, 1):
        with replayed.epoch(seed):
            for row in torch.arange(6)[:, None]:
                replayed(row)
        epochs.append(drawn.clone())
    assert len(torch.cat(epochs[:2]).unique(dim=0)) == 12
    assert torch.equal(epochs[0], epochs[2])


@pytest.mark.parametrize("decay", DECAYS)
def test_rates_fall_from_first_to_last(decay):
    rates = [learning_rate(decay, 1e-2, 1e-5, epoch, 100) for epoch in range(100)]
    assert (rates[0], rates[-1]) == pytest.approx((1e-2, 1e-5))
    assert rates == sorted(rates, reverse=True)


def test_step_decay_has_the_papers_rates():
    rates = [learning_rate("step", 1e-2, 1e-5, epoch, 100) for epoch in (9, 10, 49, 50, 79, 80)]
    assert rates == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4, 1e-4, 1e-5])


@pytest.mark.parametrize(
    "change", [{"dropout": 1.0}, {"lr": 0.0}, {"lr_decay": "cos"}, {"hidden_size": 10**6}], ids=str
)
def test_impossible_settings_are_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        check_settings(cohorts.SETTINGS | change)


def three_patients(targets):
    visits = Ragged.from_rows([[0, 1], [2], [3]])
    codes = Ragged.from_rows([[1, 2, 28], [2, 41], [28], [5]])  # 28 is heart failure; 41 is outside the vocabulary
    return replace(cohorts.histories(patients=3), visits=visits, codes=codes, targets=targets)


def test_history_ranks_own_codes_then_common_ones():
    split = three_patients(CodeTargets(Ragged.from_rows([[7, 28], [7, 9, 28], [7]])))
    assert Frequency(cohorts.setup(split)).predict(split)[:, :3].tolist() == [[7, 28, 9]] * 3
    assert History(cohorts.setup(split)).predict(split)[:, :6].tolist() == [
        [2, 41, 28, 1, 7, 9],
        [28, 7, 9, 0, 1, 2],
        [5, 7, 28, 9, 0, 1],
    ]


def test_history_gives_the_outcomes_rate_after_such_a_past():
    split = three_patients(ClassTargets(np.array([0, 1, 0]), ("no", "yes")))
    assert Frequency(cohorts.setup(split)).predict(split)[:, 1] == pytest.approx([1 / 3] * 3)
    assert History(cohorts.setup(split)).predict(split)[:, 1] == pytest.approx([1 / 6, 2 / 3, 1 / 6])
