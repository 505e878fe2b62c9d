"""The trial loop, on real MPLite models. It needs only PyTorch, so its GPU tests run on a bare GPU machine."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from ehr_models.errors import InputError, Pruned
from ehr_models.mplite.model import MPLite
from studies.engine.execution.loop import TrainerGroup
from studies.engine.execution.stopping import has_plateaued
from studies.engine.jobs import ALWAYS, Assignment, Job
from tests.ehr_models.mplite import cohorts

GPUS = [pytest.param(way, marks=pytest.mark.gpu) for way in ("cuda", "cuda fast")]
DEVICES = ["cpu", *GPUS]
TRAIN, VALID = cohorts.histories(0), cohorts.histories(1)


def job(key="a", seed=0, build=MPLite, epochs=6, **changes):
    settings = cohorts.SETTINGS | {"dropout": 0.3} | changes
    names = {"key": key, "kind": "trial", "name": key, "objective": "loss", "keep_weights_above": ALWAYS}
    return Job(build=build, settings=settings, seed=seed, epochs=epochs, train=TRAIN, valid=VALID, **names)


def train(device, *assignments):
    """`device` is "cpu", "cuda", or "cuda fast" for --fast-gpu."""
    trainers, reports = TrainerGroup(device.split()[0]), {}
    for assignment in assignments:
        given = assignment if isinstance(assignment, Assignment) else Assignment(assignment)
        trainers.add(replace(given, fast_gpu=device.endswith("fast"), fast_cpu=True))
    while trainers.by_key:
        for report in trainers.advance():
            reports.setdefault(report.key, []).append(report)
    return reports


def losses(reports):
    assert reports[-1].state == "complete", reports[-1].error
    return [epoch["valid_loss"] for report in reports for epoch in report.epochs.values()]


def close_to(expected, device):
    return pytest.approx(expected, rel=0 if device == "cpu" else 1e-3, abs=0)


def test_score_and_weights_are_those_of_the_best_epoch():
    overfitting = job(lr=0.2, final_lr=0.2, epochs=10)
    reports = train("cpu", overfitting)["a"]
    last = reports[-1]
    assert last.best_epoch == np.argmin(losses(reports)) < 9
    model = MPLite(cohorts.setup(TRAIN))
    model.load(safetensors.torch.load(last.weights))
    assert model.score(VALID) == last.valid


def test_a_trial_that_levels_off_ends_complete_with_its_weights():
    overfitting = job(lr=0.2, final_lr=0.2, epochs=30)
    whole, short = (train("cpu", replace(overfitting, ends_on_plateau=ends))["a"] for ends in (False, True))
    assert losses(short) == losses(whole)[: len(short)] and len(short) < 15
    assert short[-1].weights == whole[-1].weights


@pytest.mark.parametrize(
    ("losses", "best_epoch", "stops"),
    [
        ([1, 2, 3], 0, False),
        ([1, 2, 3, 4], 0, True),
        ([4, 3, 2, 1], 0, False),  # the score is flat, but the loss falls
        ([1, 2, 3, 4], 3, False),  # the loss rises, but so does the score
        ([1] * 29, 19, False),
        ([1] * 30, 19, True),
    ],
)
def test_a_plateau_is_long_beside_the_climb_before_it(losses, best_epoch, stops):
    assert has_plateaued([{"valid_loss": loss} for loss in losses], best_epoch) == stops


def test_formatting_a_report_does_not_spell_out_its_weights():
    """Tune formats every result, on the thread that all workers wait for."""
    last = train("cpu", job(epochs=1))["a"][-1]
    assert len(last.weights) > 10_000 > 200 > len(f"{[last]}")


@pytest.mark.parametrize("device", DEVICES)
def test_packed_trials_match_their_solo_runs(device):
    jobs = [job(str(seed), seed, lr=0.002 * (seed + 1), backbone_size=16 + 8 * (seed % 2)) for seed in range(6)]
    together = train(device, *jobs)
    for one in jobs:
        assert losses(together[one.key]) == close_to(losses(train(device, one)[one.key]), device)
    assert len({losses(reports)[-1] for reports in together.values()}) == 6


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_resumes_and_a_damaged_one_starts_again(device):
    unbroken = train(device, Assignment(job(), checkpoint_seconds=0))["a"]
    checkpoint = unbroken[2].checkpoint
    damaged = checkpoint[:5000] + bytes([checkpoint[5000] ^ 1]) + checkpoint[5001:]
    for start, rounds in ((checkpoint, 3), (damaged, 6), (checkpoint[:5000], 6)):
        again = train(device, Assignment(job(), checkpoint=start))["a"]
        assert len(again) == rounds
        assert losses(again) == close_to(losses(unbroken), device)


def test_members_that_fall_due_together_are_checkpointed_in_turn(monkeypatch):
    monkeypatch.setattr("studies.engine.execution.loop.BYTES_SENT_PER_SECOND", 1)
    trainers, saved = TrainerGroup("cpu"), []
    for key in "abc":
        trainers.add(Assignment(job(key), checkpoint_seconds=1e-9))
    for waited_enough in (True, False, True, True):
        if waited_enough:
            trainers.next_checkpoint = 0
        saved.append([report.key for report in trainers.advance() if report.checkpoint])
    assert saved == [["a"], [], ["b"], ["c"]]


def raising(error):
    def build(setup):
        raise error

    return build


def test_each_mishap_ends_only_its_own_trial():
    reports = train(
        "cpu",
        job("diverged", lr=1e38),
        job("failed", build=raising(KeyError("a bug"))),
        job("pruned", build=raising(Pruned())),
        job("refused", build=raising(InputError("no such model"))),
        job("complete"),
    )
    assert all(one[-1].state == key for key, one in reports.items())
    assert len(reports["diverged"]) == 1
    assert "a bug" in reports["failed"][0].error


@pytest.mark.parametrize("device", GPUS)
def test_gpu_memory_is_freed_between_trials(device):
    def left_after(count):
        for seed in range(count):
            train(device, job(seed=seed, backbone_size=1024, epochs=2))
        gc.collect()
        return torch.cuda.memory_reserved()

    # PyTorch keeps a cuBLAS workspace for each of its 32 streams, so those are all used first.
    assert left_after(34) >= left_after(10) - 2**22


@pytest.mark.parametrize("device", GPUS)
def test_running_out_of_gpu_memory_spares_the_rest(device):
    class Greedy(MPLite):
        def train_epoch(self, epoch):
            self.hoard = torch.empty(2**42, dtype=torch.uint8, device="cuda")

    reports = train(device, job("a"), job("greedy", build=Greedy), job("b"))
    assert reports["greedy"][-1].state == "out of memory"
    assert losses(reports["a"]) == close_to(losses(reports["b"]), device)
    assert 0 < reports["a"][0].gpu_share < 0.1
