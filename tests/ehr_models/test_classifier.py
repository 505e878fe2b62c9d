from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn
from torch.testing import assert_close

from ehr_models.classifier import Classifier
from ehr_models.data.arrays import split_arrays
from ehr_models.errors import InputError
from ehr_models.metrics import NumberTargets
from ehr_models.protocol import Setup

PATIENTS = np.array([f"p{row // 2}" for row in range(200)])
INPUTS = np.random.default_rng(0).normal(size=(200, 3))
LABELS = np.array(["a", "b", "c"])[INPUTS.argmax(1)]


class Small(Classifier):
    def make_network(self, settings, train):
        return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 3))


def test_it_learns_and_a_resumed_run_repeats_an_unbroken_one():
    data = split_arrays(INPUTS, LABELS, PATIENTS, source="points")
    # One sample is left over, which batch normalisation could not take alone.
    setup = Setup(settings={"lr": 0.1, "batch_size": len(data.train.inputs) - 1}, train=data.train, seed=3)
    unbroken, resumed = Small(setup), Small(setup)
    for epoch in range(8):
        if epoch == 4:
            resumed.load(unbroken.state())
        for model in (unbroken, resumed)[: 1 + (epoch >= 4)]:
            model.train_epoch(epoch)
    assert_close(resumed.state(), unbroken.state(), rtol=0, atol=0)
    assert unbroken.score(data.test)["accuracy"] > 0.85


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("kind", [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, torch.optim.NAdam])
def test_a_torch_optimiser_takes_plain_steps_and_resumes_from_a_checkpoint(kind):
    class Own(Classifier):
        def make_network(self, settings, train):
            return nn.Linear(3, 3)

        def make_optimizer(self, network, settings):
            return kind(network.parameters(), lr=0.1)

        def make_scheduler(self, optimizer, settings):
            return torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)

    train = split_arrays(INPUTS, LABELS, PATIENTS, source="points").train
    setup = Setup(settings={"batch_size": len(train.inputs)}, train=train)
    model, plain = Own(setup), Own(setup)
    schedule = plain.scheduler
    for epoch in range(6):
        if epoch == 3:
            checkpoint, model = safetensors.torch.save(model.state()), Own(setup)
            model.load(safetensors.torch.load(checkpoint))
        model.train_epoch(epoch)
        plain.optimizer.zero_grad()
        nn.functional.cross_entropy(
            plain.network(torch.tensor(train.inputs)), torch.tensor(train.targets.labels)
        ).backward()
        plain.optimizer.step()
        schedule.step()
    assert_close(model.weights(), plain.weights())


@pytest.mark.parametrize("width", [1, 4])
def test_a_network_of_the_wrong_width_is_refused_at_once(width):
    class Wrong(Classifier):
        def make_network(self, settings, train):
            return nn.Linear(3, width)

    with pytest.raises(InputError, match="must give 3 output"):
        Wrong(Setup(settings={}, train=split_arrays(INPUTS, LABELS, PATIENTS, source="points").train))


@given(st.integers(0, 10**6), st.integers(3, 40))
def test_errors_equal_scikit_learns_under_any_resample(seed, count):
    random = np.random.default_rng(seed)
    truth, guess = 1e6 + random.normal(size=(2, count))
    weights = 1.0 + random.integers(3, size=count)
    ours = NumberTargets(truth).resampled_scores(guess, weights[None])
    for name, theirs in (
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", metrics.r2_score),
    ):
        assert ours[name][0] == pytest.approx(theirs(truth, guess, sample_weight=weights), abs=1e-7)


def test_arrays_are_split_by_patient_and_keep_their_rows():
    data = split_arrays(INPUTS, LABELS, PATIENTS, source="points", groups={"who": PATIENTS})
    splits = data.train, data.valid, data.test
    assert [len(set(split.patients)) for split in splits] == [65, 15, 20]
    for split in splits:
        assert split.targets.labels.tolist() == split.inputs.argmax(1).tolist()
        assert split.groups["who"].tolist() == split.patients.tolist()
    assert split_arrays(INPUTS, LABELS, PATIENTS, source="points", split_seed=1).fingerprint != data.fingerprint


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (INPUTS[1:], LABELS, "199 inputs, but labels"),
        (INPUTS * [1, 1, np.nan], LABELS, "finite"),
        (INPUTS, INPUTS[:, 0], "of the 200 classes"),
        (INPUTS, np.zeros(200), "at least two"),
    ],
)
def test_arrays_that_make_no_dataset(inputs, labels, message):
    with pytest.raises(InputError, match=message):
        split_arrays(inputs, labels, PATIENTS, source="points")
