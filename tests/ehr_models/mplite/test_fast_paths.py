"""Each fast path against plain PyTorch."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ehr_models.errors import SlowPath
from ehr_models.mplite.backbones import BACKBONES
from ehr_models.mplite.batches import Batcher
from ehr_models.mplite.fitting import cross_entropies
from ehr_models.mplite.model import MPLite
from ehr_models.mplite.pretraining import LabPretraining
from ehr_models.nn import recurrence
from ehr_models.nn.adam import Adam
from ehr_models.nn.dropout import Dropout
from ehr_models.nn.linear import LARGE_PRODUCT, Linear
from ehr_models.nn.recurrence import Recurrence
from ehr_models.nn.segments import Segments
from ehr_models.protocol import Setup
from ehr_models.ragged import Ragged, offsets_of
from ehr_models.training import epoch_seed
from tests.ehr_models.mplite import cohorts

WAYS = [("cpu", False), *(pytest.param("cuda", fused, marks=pytest.mark.gpu) for fused in (False, True))]
N_CODES = len(cohorts.VOCABULARY.codes)


def multi_hot(rows, width):
    hot = torch.zeros(len(rows), width)
    for place, row in enumerate(rows):
        hot[place, [value for value in row if value < width]] = 1
    return hot


def plain_gru(inputs, recurrence):
    gru = nn.GRU(len(inputs.weight), recurrence.weight.shape[1])
    ours = inputs.weight.T, recurrence.weight, inputs.bias, recurrence.bias
    gru.load_state_dict(dict(zip(gru.state_dict(), ours, strict=True)))
    return gru


@pytest.mark.parametrize(("device", "fused"), WAYS)
@pytest.mark.parametrize(("size", "reverse"), [(8, False), (40, True), (128, False), (200, False)])
def test_recurrence_matches_nn_gru(device, fused, size, reverse):
    torch.manual_seed(0)
    lengths = [1, 5, 2, 1, 9, 3]
    inputs, recurrence = Linear(7, 3 * size), Recurrence(size, reverse=reverse)
    gru, visits, direction = (
        plain_gru(inputs, recurrence),
        torch.randn(sum(lengths), 7),
        torch.randn(sum(lengths), size),
    )
    flip = [0] if reverse else []
    expected = torch.cat([gru(history.flip(flip))[0].flip(flip) for history in visits.split(lengths)])
    expected.backward(direction)

    offsets = torch.tensor(offsets_of(np.array(lengths)), device=device)
    patients = Segments(offsets, torch.repeat_interleave(offsets.diff()), max(lengths))
    recurrence.fused = fused
    states = recurrence.to(device)(inputs.to(device)(visits.to(device)), patients)
    states.backward(direction.to(device))

    ours = states, inputs.weight.grad.T, recurrence.weight.grad, inputs.bias.grad, recurrence.bias.grad
    theirs = expected, *(weight.grad for weight in gru.parameters())
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_device=False)


def test_large_linear_layers_match_matmul():
    torch.manual_seed(0)
    layer, inputs, direction = Linear(200, 1001), torch.randn(64, 200, requires_grad=True), torch.randn(64, 1001)
    assert len(inputs) * layer.weight.numel() > LARGE_PRODUCT
    results = [
        (outputs, *torch.autograd.grad(outputs, [inputs, layer.weight, layer.bias], direction))
        for outputs in (layer(inputs), inputs @ layer.weight + layer.bias)
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_bfloat16_layers_stay_close_and_predict_in_single_precision():
    torch.manual_seed(0)
    layer, other, direction = Linear(200, 1001), Linear(50, 1001, bias=False), torch.randn(64, 1001)
    inputs, more = torch.randn(64, 200, requires_grad=True), torch.randn(64, 50)
    layer.bf16, plain = True, inputs @ layer.weight + layer.bias + more @ other.weight
    ours, theirs = (
        (outputs, *torch.autograd.grad(outputs, [inputs, layer.weight, layer.bias, other.weight], direction))
        for outputs in (layer(inputs, (other, more)), plain)
    )
    errors = [
        float((one - exact).detach().norm() / exact.detach().norm()) for one, exact in zip(ours, theirs, strict=True)
    ]
    assert 1e-4 < max(errors) < 0.01
    assert_close(layer.eval()(inputs, (other, more)), plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backbone", ["gru", "dipole"])
def test_rows_left_alone_end_where_dense_adam_takes_them(backbone):
    """In batches of one, most rows rest for many steps, and some batches have no code at all."""
    train, own = cohorts.histories(patients=40), BACKBONES[backbone].defaults
    changes = {**own, "backbone": backbone, "backbone_size": 8, "batch_size": 1, "lr": 1e-3, "final_lr": 1e-4}
    dense, by_rows = (MPLite(cohorts.setup(train, fast_cpu=fast, **changes)) for fast in (False, True))
    (name,) = by_rows.by_rows
    start = dense.weights()[name].clone()
    for epoch in range(3):
        assert_close(by_rows.train_epoch(epoch), dense.train_epoch(epoch), rtol=1e-4, atol=0)
    assert_close(by_rows.state(), dense.state(), rtol=1e-2, atol=1e-4)
    assert (dense.weights()[name] - start).abs().max() > 1e-2


def test_the_quick_loss_holds_for_logits_of_any_size():
    (batch,) = MPLite(cohorts.setup(cohorts.histories(patients=8))).batcher.in_order(8)
    for scale in (1, 100):
        logits = scale * torch.randn(8, N_CODES, generator=torch.Generator().manual_seed(0))
        assert_close(cross_entropies(logits, batch, logits.sigmoid()), cross_entropies(logits, batch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p, dtype):
    torch.manual_seed(0)
    inputs = (1 + torch.rand(999, 1001)).to(dtype).requires_grad_()
    outputs = Dropout(p)(inputs)
    outputs.sum().backward()
    kept = (outputs != 0).float()
    assert outputs.dtype == dtype and torch.equal(inputs.grad != 0, outputs != 0)
    assert float(kept.mean()) == pytest.approx(1 - p, abs=0.002)
    assert float((kept[:, 1:] * kept[:, :-1]).mean()) == pytest.approx((1 - p) ** 2, abs=0.002)
    assert float(outputs.detach().double().sum() / (inputs.detach() * kept).sum()) == pytest.approx(
        1 / (1 - p), rel=3e-4
    )
    assert torch.equal(Dropout(p).eval()(inputs), inputs)


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_adam_matches_pytorch(weight_decay):
    torch.manual_seed(0)
    ours, theirs = nn.Linear(5, 3), nn.Linear(5, 3)
    theirs.load_state_dict(ours.state_dict())
    adam = Adam(ours, 0.05, weight_decay)
    groups = [{"params": [theirs.weight], "weight_decay": weight_decay}, {"params": [theirs.bias], "weight_decay": 0}]
    plain = torch.optim.AdamW(groups, 0.05)
    for inputs in torch.randn(6, 4, 5):
        plain.zero_grad()
        for layer, optimizer in ((ours, adam), (theirs, plain)):
            layer(inputs).square().sum().backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def batches_of(epoch, count):
    order = np.random.default_rng(epoch_seed(0, epoch)).permutation(count).tolist()
    return [order[start : start + 16] for start in range(0, count, 16)]


@pytest.mark.parametrize(("fill", "fast_cpu"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("task", ["diagnosis", "heart_failure"])
def test_training_matches_dense_gru_bce_and_adam(task, fill, fast_cpu):
    train = cohorts.histories(task=task)
    model = MPLite(cohorts.setup(train, fast_cpu=fast_cpu))
    model.fill, network = fill, model.network
    gru = plain_gru(network.backbone.inputs, network.backbone.recurrence)
    head = nn.Linear(24 + 10, len(network.from_history.bias))
    weight = torch.cat([network.from_history.weight, network.from_labs.weight]).T
    head.load_state_dict({"weight": weight, "bias": network.from_history.bias})
    visits = multi_hot(train.codes.tolist(), N_CODES).split(train.visits.lengths.tolist())
    labs = F.relu(multi_hot(train.labs.tolist(), 12) @ network.encoder.weight + network.encoder.bias)
    if task == "diagnosis":
        truth = multi_hot(train.targets.codes.tolist(), N_CODES)
    else:
        truth = torch.tensor(train.targets.labels, dtype=torch.float32)[:, None]

    def loss_of(rows):
        last = gru(nn.utils.rnn.pack_sequence([visits[row] for row in rows], enforce_sorted=False))[1][0]
        logits = head(torch.cat([last, labs[rows]], 1))
        return F.binary_cross_entropy_with_logits(logits, truth[rows], reduction="sum") / len(rows)

    optimizer = torch.optim.Adam([*gru.parameters(), *head.parameters()], 1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1 ** (1 / 3))
    for epoch in range(4):
        losses = []
        for rows in batches_of(epoch, 70):
            optimizer.zero_grad()
            (loss := loss_of(rows)).backward()
            optimizer.step()
            losses.append(loss.item())
        schedule.step()
        assert float(model.train_epoch(epoch)["loss"]) == pytest.approx(np.mean(losses), rel=1e-4)

    assert_close(network.backbone.inputs.weight.T, gru.weight_ih_l0, rtol=1e-3, atol=1e-4)
    assert_close(network.from_history.bias, head.bias, rtol=1e-3, atol=1e-4)
    assert model.score(train)["loss"] == pytest.approx(loss_of(list(range(70))).item(), rel=1e-4)


@pytest.mark.parametrize("fill", [False, True])
def test_pretraining_matches_dense_layers(fill):
    pool = cohorts.pool()
    model = LabPretraining(cohorts.setup(pool))
    model.fill = fill
    plain = nn.Sequential(nn.Linear(12, 10), nn.ReLU(), nn.Linear(10, N_CODES))
    for layer, ours in ((plain[0], model.encoder), (plain[2], model.decoder)):
        layer.load_state_dict({"weight": ours.weight.T, "bias": ours.bias})
    labs, codes = multi_hot(pool.labs.tolist(), 12), multi_hot(pool.codes.tolist(), N_CODES)
    optimizer = torch.optim.Adam(plain.parameters(), 1e-2)
    for epoch in range(3):
        model.train_epoch(epoch)
        for rows in batches_of(epoch, 90):
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(plain(labs[rows]), codes[rows], reduction="sum")
            (loss / len(rows)).backward()
            optimizer.step()
    assert_close(model.encoder.weight.T, plain[0].weight, rtol=1e-3, atol=1e-4)


bag = st.lists(st.integers(0, 30), max_size=5, unique=True)


@given(st.lists(st.tuples(st.lists(bag, min_size=1, max_size=6), bag), min_size=1, max_size=20), st.booleans())
def test_batches_hold_each_patient_once_and_whole(patients, fill):
    histories, answers = zip(*patients, strict=True)
    codes, offsets = (
        Ragged.from_rows(one for history in histories for one in history),
        offsets_of(np.array([*map(len, histories)])),
    )
    visits = Ragged(np.arange(len(codes)), offsets)
    batcher = Batcher(visits, codes, np.zeros(len(codes)), Ragged.from_rows(answers), torch.device("cpu"))
    order, found = np.random.default_rng(0).permutation(len(patients)), []
    runs = batcher.runs(order, 3, fill=fill)
    for packed, weights, shape in ((*one, shape) for *run, shape in runs for one in zip(*run, strict=True)):
        batch = batcher.unpack(packed, shape)
        for segments, rows in ((batch.patients, len(batch.visits)), (batch.visits, len(batch.codes_N))):
            assert torch.equal(torch.repeat_interleave(segments.lengths), segments.owners)
            assert len(segments.owners) == rows
            assert segments.lengths.max() <= segments.longest
        assert batch.patients.lengths.min() >= 1
        assert float(weights.sum()) == pytest.approx(1)
        each_visit = Ragged(batch.codes_N.numpy(), batch.visits.offsets.numpy()).tolist()
        for place in weights.nonzero()[:, 0].tolist():
            history = each_visit[batch.patients.offsets[place] : batch.patients.offsets[place + 1]]
            found.append((history, batch.answers_A[batch.answer_owners_A == place].tolist()))
    assert found == [patients[place] for place in order]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_where_the_kernels_do_not_compile_their_twin_trains(device, monkeypatch):
    def fail(*arguments):
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setitem(
        sys.modules, "ehr_models.nn.recurrence_cuda", SimpleNamespace(Sweeps=SimpleNamespace(apply=fail))
    )
    monkeypatch.setattr(recurrence, "_kernel_problem", recurrence._kernel_problem.__wrapped__)
    setup = replace(cohorts.setup(cohorts.histories(0)), device=device)
    expected = float(MPLite(setup).train_epoch(0)["loss"])
    monkeypatch.setattr(Setup, "captures", True)
    with pytest.warns(SlowPath, match="do not compile: CalledProcessError"):
        model = MPLite(setup)
    assert float(model.train_epoch(0)["loss"]) == pytest.approx(expected, rel=1e-4)
