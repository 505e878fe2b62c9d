"""How the dispatcher fills GPUs, with workers that report what each test says."""

from dataclasses import replace

import optuna
import pytest

from studies.engine.execution.dispatch import Dispatcher, Orders
from studies.engine.execution.packing import MOST_PER_GPU
from studies.engine.execution.sources import JobSource
from studies.engine.execution.timeouts import FIRST_EPOCH_SECONDS, LEAST_SECONDS, Clock, Deadline
from studies.engine.jobs import Job, Update
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from studies.engine.tuning.search import Search
from tests.studies import toy


@pytest.fixture
def make(tmp_path):
    made = []

    def dispatcher(jobs, groups="a", on_gpu=True, **flags):
        options = toy.Options(out=tmp_path, **flags)
        made.append(new := Dispatcher(Record(optuna.storages.InMemoryStorage()), Folder(options.folder), options))
        job = Job(key="", kind="final", name="", build=toy.Toy, settings={}, seed=0, epochs=9, train=None)
        new.sources = [JobSource([replace(job, key=str(number)) for number in range(jobs)], new.record)]
        for name in groups:
            new.packing.open(name, on_gpu)
        return new

    yield dispatcher
    for one in made:
        one.checkpoints.close()


def step(dispatcher, rounds=1, **report):
    """Each group reports on its jobs and takes its orders. Returns how many each then holds."""
    groups = dispatcher.packing.groups
    for name in list(groups) * rounds:
        orders = dispatcher.receive(name, [Update(key=key, **report) for key in groups[name].jobs])
        dispatcher.assign(name, orders, len(groups) * groups[name].on_gpu)
        dispatcher.receive(name, [Update(key=key, state="handed back") for key in orders.hand_back])
    return [len(group.jobs) for group in groups.values()]


def test_a_cpu_trial_carries_one_job_and_the_rest_have_no_run_yet(make):
    dispatcher = make(50, "ab", on_gpu=False, trials_per_gpu=8)
    assert step(dispatcher, 3) == [1, 1]
    assert (len(dispatcher.record.runs), dispatcher.demand) == (2, 50)


@pytest.mark.parametrize(("share", "count"), [(None, 1), (0.45, 1), (0.095, 4), (0.001, MOST_PER_GPU)])
def test_measured_memory_decides_how_many_share_a_gpu(make, share, count):
    assert step(make(100, "ab"), 3, gpu_share=share) == [count, count]


def test_the_flag_overrides_the_measure_and_without_streams_a_gpu_holds_one_job(make):
    assert step(make(100, trials_per_gpu=6), 2, gpu_share=0.4) == [6]
    assert step(make(100, fast_gpu=False), 2, gpu_share=0.001) == [1]


@pytest.mark.parametrize(("jobs", "counts"), [(3, [1, 1, 1, 0]), (4, [1] * 4), (32, [8] * 4), (500, [32] * 4)])
def test_gpus_get_even_shares(make, jobs, counts):
    assert step(make(jobs, "abcd"), 3, gpu_share=0.001) == counts


def test_tpe_keeps_two_thirds_of_its_trials_for_later_and_shares_out_the_rest(make):
    dispatcher = make(0, "abcd", trials=36)
    study = replace(toy.study(dispatcher.options, None), stage=lambda settings: None)
    dispatcher.sources = [Search(study, dispatcher.options, dispatcher.record, dispatcher.folder)]
    assert step(dispatcher, 3, gpu_share=0.001) == [3] * 4


def test_gpus_that_join_one_by_one_are_handed_their_share(make):
    dispatcher = make(32)
    assert step(dispatcher, 2, gpu_share=0.001) == [32]
    for name, counts in (("b", [16, 16]), ("c", [11, 11, 10]), ("d", [8] * 4)):
        dispatcher.packing.open(name, on_gpu=True)
        assert step(dispatcher, 2) == counts
    assert len(dispatcher.record.runs) == 32


def test_running_out_of_memory_thins_the_gpu_and_only_a_job_that_is_alone_fails(make):
    dispatcher = make(8, trials_per_gpu=8)
    crowds = [step(dispatcher, state="out of memory")[0] for _ in range(3)]
    assert crowds == [8, 6, 1] and {run.state for run in dispatcher.record.runs} == {"running"}
    step(dispatcher, state="out of memory")
    assert [run.state for run in dispatcher.record.runs].count("failed") == 1


def test_a_lost_workers_jobs_stay_together_once_and_have_their_last_try_alone(make):
    dispatcher, crowds = make(4, trials_per_gpu=4), []
    for _ in range(3):
        dispatcher.packing.open("a", on_gpu=True)
        dispatcher.assign("a", orders := Orders(), 1)
        crowds.append(len(orders.start))
        dispatcher.lose("a", "it crashed")
    assert crowds == [4, 4, 1]
    assert sorted(run.state for run in dispatcher.record.runs) == ["failed", "running", "running", "running"]


def test_after_a_hang_each_job_has_one_epoch_alone_and_then_they_are_packed_again(make):
    dispatcher, crowds = make(4, trials_per_gpu=4), []
    step(dispatcher)
    dispatcher.time_out("a", 5)
    dispatcher.packing.open("a", on_gpu=True)
    for number in range(9):
        crowds += step(dispatcher, epochs={number: {"seconds": 1.0}})
    assert crowds == [1, 0, 1, 0, 1, 0, 1, 4, 4]


def test_by_default_a_run_may_take_far_longer_than_it_has_so_far():
    now = [0]
    deadline = Deadline(lambda: now[0], None)
    allowed = []
    for building, seconds in ((True, 10), (False, 600), (False, 10), (False, 12_001)):
        deadline.renew(training=True, building=building)
        allowed.append(deadline.seconds)
        assert not deadline.passed
        now[0] += seconds
    assert allowed == [FIRST_EPOCH_SECONDS, LEAST_SECONDS, 12_000, 12_000] and deadline.passed


def test_the_hours_that_a_driver_was_suspended_do_not_count(monkeypatch):
    readings = iter([0, 1, 7200, 7202])
    monkeypatch.setattr("studies.engine.execution.timeouts.time.monotonic", lambda: next(readings, 7202))
    clock = Clock()
    assert [clock(), clock(), clock()] == [1, 6, 8]
