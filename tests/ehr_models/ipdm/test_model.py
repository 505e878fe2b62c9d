import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from ehr_models.errors import Diverged, Pruned
from ehr_models.ipdm.predictor import Predictor
from ehr_models.ipdm.settings import PAPER
from ehr_models.metrics import ClassTargets
from tests.ehr_models.ipdm.miniature import build, copied, records, trained


def limit_memory(model, rows):
    """The second expert fails on more rows, by when a step in parts may already hold gradients."""

    def refuse(_, arguments):
        if len(arguments[0]) > rows:
            raise torch.OutOfMemoryError

    model.network.experts[1].register_forward_pre_hook(refuse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plm", "head", "classes", "top_k"),
    [
        ("electra", "discriminator", ("live", "die"), 1),
        ("electra", "discriminator", ("grade 1", "grade 2", "\N{SNOWMAN}"), 2),
        ("electra", "cls", ("live", "die"), 1),
        ("bert", "masked", ("a", "A"), 1),  # the same token
    ],
)
def test_every_head_learns(request, plm, head, classes, top_k):
    train, valid = (records(samples, 1, seed, classes) for seed, samples in enumerate((320, 100)))
    settings = {"head": head, "top_k": top_k, "wording": "levels", "lr": 1e-3}
    # A gate that stays at zero leaves the learning to the language model.
    model = trained(request.getfixturevalue(plm), train, epochs=14, gate_speed=1e-30, **settings)
    scores = model.score(valid)
    assert scores["auroc"] > 0.9 and scores["accuracy"] > 0.7


def test_predictions_start_at_the_class_shares(bert, train):
    split = replace(train, targets=ClassTargets((np.arange(70) < 7).astype(int), ("live", "die")))
    assert build(bert, split).predict(split)[:, 1].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_prediction_does_not_depend_on_its_companions(electra, train, valid, top_k):
    model = trained(electra, train, experts=3, top_k=top_k, hard_cap=0.4, dropout=0.1)
    alone = [model.predict(replace(valid, values=values[None]))[0] for values in valid.values[:10]]
    np.testing.assert_allclose(alone, model.predict(valid)[:10], atol=1e-6)


def test_a_resumed_run_repeats_an_unbroken_one(bert, train):
    options = {"epochs": 2, "dropout": 0.1, "schedule": "linear", "head": "cls"}
    unbroken, first = trained(bert, train, **options), build(bert, train, **options)
    first.train_epoch(0)
    resumed = build(bert, train, **options)
    resumed.load(safetensors.torch.load(safetensors.torch.save(first.state())))
    resumed.train_epoch(1)
    torch.testing.assert_close(resumed.state(), unbroken.state(), atol=0, rtol=0)


@pytest.mark.parametrize("plm", ["electra", "bert"])
def test_a_description_and_weights_rebuild_the_predictor(request, plm, train, valid):
    model = trained(request.getfixturevalue(plm), train, wording="both", gate_speed=10)
    description = json.loads(json.dumps(model.description.to_json(), allow_nan=False))
    weights = safetensors.torch.load(safetensors.torch.save(model.weights()))
    np.testing.assert_array_equal(Predictor.rebuild(description, weights).predict(valid), model.predict(valid))


@pytest.mark.slow
def test_every_setting_changes_the_result(electra, bert, train, valid):
    changes = {"plm": bert, "head": "cls", "template": "patient will {class}", "wording": "levels", "experts": 3}
    changes |= {"top_k": 2, "hard_cap": 0.5, "soft_weight": 5, "lr": 2e-3, "gate_speed": 30, "schedule": "linear"}
    changes |= {"batch_size": 8, "weight_decay": 1, "dropout": 0.2}
    assert set(changes) == set(PAPER)
    usual = trained(electra, train).predict(valid)
    for name, value in changes.items():
        changed = trained(**{"plm": electra, "train": train, name: value}).predict(valid)
        assert np.abs(changed - usual).max() > 1e-5, name


@pytest.mark.parametrize(("top_k", "wording"), [(1, "digits"), (2, "embedded")])
def test_bucketed_steps_equal_exact_ones(electra, train, valid, top_k, wording):
    exact, bucketed = (build(electra, train, experts=3, top_k=top_k, wording=wording) for _ in range(2))
    bucketed.stepper.bucketed = True
    assert bucketed.train_epoch(0) == pytest.approx(exact.train_epoch(0), abs=1e-5)
    assert any(sum(counts) > top_k * samples for samples, counts, _ in bucketed.stepper.shapes)  # filler rows
    np.testing.assert_allclose(bucketed.predict(valid), exact.predict(valid), atol=1e-5)


def test_the_step_never_reads_a_value_on_the_host(electra, train, monkeypatch):
    """As a CUDA graph requires. Tensors on the meta device have shapes and no values."""
    model, steps = build(electra, train, dropout=0.1, wording="embedded"), []
    model.stepper.bucketed, model.stepper.replay = True, lambda *arguments: steps.append(arguments)
    model._train_batch(np.arange(16), 1e-3, np.random.default_rng(0))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which refuses that device
    step, network = model.stepper.step, model.network.train().to("meta")
    step.loss_sum, step.optimizer.step = step.loss_sum.to("meta"), lambda: None
    step(*(one.to("meta") if isinstance(one, torch.Tensor) else one for one in steps[0]))
    assert network.gate.weights_2DN.grad.is_meta and network.shifts_UE[1].grad.is_meta


def test_bf16_stays_close(electra, train):
    full, half = build(electra, train), build(electra, train)
    half.stepper.step.bf16 = True
    assert 0 < abs(half.train_epoch(0)["loss"] - full.train_epoch(0)["loss"]) < 0.01


@pytest.mark.parametrize("bucketed", [False, True])
def test_short_memory_gives_micro_batches_and_the_same_model(electra, train, valid, bucketed):
    roomy, cramped = (build(electra, train, soft_weight=1) for _ in range(2))
    cramped.stepper.bucketed = bucketed
    limit_memory(cramped, 3)
    assert cramped.train_epoch(0) == pytest.approx(roomy.train_epoch(0), abs=1e-5)
    assert cramped.stepper.micro_batch <= 4
    np.testing.assert_allclose(cramped.predict(valid), roomy.predict(valid), atol=1e-5)


def test_a_sample_that_does_not_fit_is_left_to_the_engine(electra, train):
    model = build(electra, train)
    limit_memory(model, 0)
    with pytest.raises(torch.OutOfMemoryError):
        model.train_epoch(0)


@pytest.mark.parametrize("experts", [1, 2])
def test_a_loss_that_is_not_finite_is_divergence(electra, train, experts):
    with pytest.raises(Diverged):
        trained(electra, train, lr=1e30, experts=experts)


@pytest.mark.parametrize(("lr", "steps"), [(1e-7, 0), (0.5, 20)])
def test_hopeless_rates_stop_early_in_the_first_epoch(electra, lr, steps):
    model = build(electra, records(800), lr=lr, prunable=True)
    with pytest.raises(Pruned):
        model.train_epoch(0)
    assert copied(model.state())["adam.steps.gate.weights_2DN"] == steps


@pytest.mark.parametrize(("lr", "epochs"), [(5e-6, 1), (1e-6, 1000), (1e-3, 1)])
def test_a_slow_starter_is_not_hopeless(electra, lr, epochs):
    split = records(160)
    unlearnable = replace(split, targets=ClassTargets(np.arange(160) % 2, ("live", "die")))
    model = build(electra, unlearnable, lr=lr, epochs=epochs, prunable=True)
    assert model.train_epoch(0)["loss"] == pytest.approx(np.log(2), abs=0.03)
