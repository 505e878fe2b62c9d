import gc

import numpy as np
import pytest
import torch

from tests.ehr_models.ipdm.miniature import build, copied, records, save_model, trained

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("plm", "head", "top_k"), [("electra", "auto", 1), ("bert", "auto", 2), ("bert", "cls", 1)])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 0.03), (True, 0.1)])
@pytest.mark.parametrize("wording", ["levels", "embedded"])
def test_replayed_steps_agree_with_the_cpu(request, valid, plm, head, top_k, bf16, tolerance, wording):
    train, options = records(400), {"head": head, "top_k": top_k, "wording": wording, "schedule": "linear"}
    cpu, gpu = (build(request.getfixturevalue(plm), train, device=device, **options) for device in ("cpu", "cuda"))
    gpu.stepper.step.bf16 &= bf16
    before = cpu.predict(valid)
    np.testing.assert_allclose(gpu.predict(valid), before, atol=1e-4)
    assert gpu.train_epoch(0) == pytest.approx(cpu.train_epoch(0), abs=0.02)
    assert gpu.stepper.replay.graphs
    # On average, because rounding can send the odd sample to the other expert.
    assert (
        np.abs(gpu.predict(valid) - cpu.predict(valid)).mean() < tolerance * np.abs(cpu.predict(valid) - before).max()
    )


def test_plain_steps_agree_with_the_cpu(electra, valid):
    train = records(400)
    cpu, gpu = (build(electra, train, device=device, fast_gpu=False) for device in ("cpu", "cuda"))
    assert gpu.train_epoch(0) == pytest.approx(cpu.train_epoch(0), abs=0.01)
    assert np.abs(gpu.predict(valid) - cpu.predict(valid)).mean() < 0.005


@pytest.mark.parametrize("fast", [False, True])
def test_a_resumed_run_follows_an_unbroken_one(electra, valid, fast):
    train, options = records(400), {"fast_gpu": fast, "epochs": 2, "device": "cuda", "dropout": 0.1}
    unbroken, resumed = build(electra, train, **options), build(electra, train, **options)
    unbroken.train_epoch(0)
    resumed.load(copied(unbroken.state()))
    assert resumed.train_epoch(1) == pytest.approx(unbroken.train_epoch(1), abs=0.01)
    assert np.abs(resumed.predict(valid) - unbroken.predict(valid)).mean() < 0.005


def test_short_memory_gives_micro_batches(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4, "num_hidden_layers": 4}
    plm, train = save_model(tmp_path, **sizes), records(512, 51)
    options = {"device": "cuda", "batch_size": 128, "lr": 1e-4}
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    idle = torch.cuda.memory_allocated()
    expected = build(plm, train, **options).train_epoch(0)
    needed = torch.cuda.max_memory_allocated() - idle
    gc.collect()
    torch.cuda.empty_cache()

    model = build(plm, train, **options)
    allowed = torch.cuda.memory_reserved() + needed / 3
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert model.train_epoch(0) == pytest.approx(expected, abs=0.02)
        assert model.stepper.micro_batch < 128
        assert np.isfinite(model.predict(train)).all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_finished_models_leave_no_weights_behind(electra, train):
    def allocated_after_a_trial():
        trained(electra, train, epochs=2, device="cuda")
        gc.collect()
        return torch.cuda.memory_allocated()

    with torch.cuda.stream(torch.cuda.Stream()):  # one for all, as cuBLAS keeps a workspace for each stream
        first = allocated_after_a_trial()
        assert allocated_after_a_trial() - first < 50_000
