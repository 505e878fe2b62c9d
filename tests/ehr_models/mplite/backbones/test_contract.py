"""What every backbone must do."""

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.network import Network
from ehr_models.nn.recurrence import Recurrence
from tests.ehr_models.mplite.backbones import toy

pytestmark = pytest.mark.parametrize("variant", toy.VARIANTS)


def test_learns(variant):
    model, held_out = (
        toy.model_of(variant, epochs=1000, lr=3e-3, backbone_size=32, **toy.NO_DROPOUT),
        toy.cohort(seed=1),
    )
    before = model.score(held_out)["loss"]
    for epoch in range(12):
        model.train_epoch(epoch)
    assert model.score(held_out)["loss"] < 0.8 * before


def test_each_patient_gets_the_same_vector_alone_as_in_a_batch(variant):
    backbone, patients = toy.backbone_of(variant), toy.awkward_patients()
    together = toy.output(backbone, *patients)
    assert together.shape == (len(patients), backbone.width)
    assert together.isfinite().all()
    assert_close(torch.cat([toy.output(backbone, patient) for patient in patients]), together)


def test_fillers_change_neither_vectors_nor_gradients(variant):
    backbone, split = toy.backbone_of(variant, **toy.NO_DROPOUT), toy.cohort()
    plain, filled = (
        toy.output_and_gradients(backbone, make(split), len(split.visits))
        for make in (toy.batch_of, toy.filled_batch_of)
    )
    toy.assert_same(filled, plain)


def test_gradients_reach_every_parameter(variant):
    results = toy.output_and_gradients(toy.backbone_of(variant), toy.batch_of(toy.cohort()), len(toy.cohort().visits))
    assert [name for name, gradient in results.items() if not gradient.abs().max() > 1e-5] == []


def test_trains_on_a_batch_without_a_known_code(variant):
    backbone = toy.backbone_of(variant).train()
    backbone(toy.batch_of(toy.histories([[[]], [[], []]]))).sum().backward()
    assert all(weight.grad is None or weight.grad.isfinite().all() for weight in backbone.parameters())


def test_a_filled_batch_needs_nothing_that_a_cuda_graph_forbids(variant):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
                reads = any(index is not None and index.dtype == torch.bool for index in args[1])
            else:
                reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
            if reads or function is torch.ops.aten.lift_fresh.default:
                forbidden.append(function)
            return function(*args, **(kwargs or {}))

    backbone, batch, forbidden = toy.backbone_of(variant).train(), toy.filled_batch_of(toy.cohort()), []
    for module in backbone.modules():
        if isinstance(module, Recurrence):  # a GPU has kernels of its own for this
            module.forward = lambda projected, patients: projected.chunk(3, 1)[0]
    with Watch():
        backbone(batch).sum().backward()
    assert forbidden == []


def test_resumes_exactly(variant):
    unbroken, resumed = toy.model_of(variant), toy.model_of(variant)
    unbroken.train_epoch(0)
    resumed.load(load(save(unbroken.state())))
    for model in (unbroken, resumed):
        model.train_epoch(1)
    assert_close(resumed.state(), unbroken.state(), rtol=0, atol=0)


def test_weights_alone_bring_back_an_epochs_predictions(variant):
    model, split = toy.model_of(variant), toy.cohort(seed=1)
    model.train_epoch(0)
    weights, scores = load(save(model.weights())), model.score(split)
    batch, no_labs = toy.batch_of(split), torch.empty(len(split.visits), 0)
    logits = model.network(batch, no_labs)

    model.train_epoch(1)
    assert model.score(split)["loss"] != scores["loss"]
    model.load(weights)
    np.testing.assert_equal(model.score(split), scores)

    settings = model.setup.settings
    rebuilt = Network(
        BACKBONES[settings["backbone"]](toy.VOCABULARY, settings), toy.VOCABULARY, len(toy.CODES), settings
    )
    rebuilt.load_state_dict(weights)
    assert torch.equal(rebuilt.eval()(batch, no_labs), logits)
