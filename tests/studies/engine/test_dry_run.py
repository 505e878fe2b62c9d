"""A dry run makes the real run's checks, and its budget and estimates hold for the real run."""

import contextlib
import os
import re
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from ehr_models.errors import InputError
from ehr_models.protocol import silent
from studies import ipdm_search, mplite_search
from studies.engine.evaluation.budget import Budget
from studies.engine.execution.placement import WORKER_BYTES, Placement
from studies.engine.plan import show_plan
from studies.engine.run import run_study, with_flags
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from tests import servers
from tests.studies import faults, toy
from tests.studies.inline import inline


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


def test_it_shows_the_whole_budget_and_starts_nothing(tmp_path, capsys):
    places = {"checkpoints": str(tmp_path), "tracking_uri": f"sqlite:///{tmp_path}/new.db"}
    options = toy.Options(out=tmp_path, trials=40, cpus=1, gpus=0, dry_run=True, **places)
    show_plan(options, lambda *arguments: replace(toy.study(*arguments), weight_bytes=10**9))
    shown = capsys.readouterr().out
    for part in (
        *("lr: 0.0001 to 0.3, on a log", "width: 4, 8", "1 worker,", "8.0 GB of check"),
        f"at most {2 * 3 + 40 * 9 + 9 * 9 + 9 + 2 * 2 * 9 + 1} epochs",
        *("pretraining: 2 runs of up to 3", "trials: 40 runs of up to 9", "finalists: 9 runs of up to 9"),
        *("winner, on test: 2 runs", "default setting, on test: 2 runs", "coin, on test: 1 run of up to 1 epoch"),
    ):
        assert part in shown
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"epochs": 4}, "epochs was 9 and is now 4"),
        ({"checkpoints": "/proc/checkpoints"}, "--checkpoints .* cannot be written"),
        ({"storage": "postgresql://ada@127.0.0.1/records"}, "Leave out --storage"),
        ({"name": "taken"}, "is not a study"),
        ({"final_seeds": 20_000}, "--final-seeds is 20,000; give at most 100"),
        ({"cpus": 10**6}, "--cpus asks for"),
    ],
)
def test_it_refuses_what_the_real_run_refuses(tmp_path, flags, message):
    (tmp_path / "taken/model").mkdir(parents=True)
    with inline(), mock.patch("studies.engine.run.write_report"):
        run_study(toy.Options(out=tmp_path, trials=1, final_seeds=0), toy.study)
        for run in (show_plan, run_study):
            with pytest.raises(InputError, match=message):
                run(toy.Options(out=tmp_path, **flags), toy.study)


@pytest.mark.slow
@pytest.mark.parametrize("uri", ["http://127.0.0.1:{port}", "htp://127.0.0.1", "sqlite:///{file}/mlflow.db"])
def test_it_refuses_an_mlflow_that_cannot_be_written(tmp_path, uri):
    uri = uri.format(port=servers.free_ports(1)[0], file=__file__)
    with faults.no_route(), pytest.raises(InputError, match="MLflow cannot be written"):
        show_plan(toy.Options(out=tmp_path, tracking_uri=uri), toy.study)


def test_a_search_that_is_limited_by_time_is_not_charged_for_every_trial():
    options = toy.Options(trials=100_000, timeout=60)
    study = toy.study(options, silent)
    assert Budget.of(study, options).needs(study, options).result_bytes < 50e6


@pytest.mark.parametrize(("weight_bytes", "jobs"), [(30 * 10**6, 64), (880 * 10**6, 18), (10**10, 2)])
def test_a_gpu_has_as_many_checkpoints_as_it_can_hold_trials(weight_bytes, jobs):
    placement = Placement(gpus=1, room=2, most=2, gpu_bytes=80 * 10**9)
    assert placement.jobs_at_once(toy.Options(), weight_bytes) == jobs


@contextlib.contextmanager
def peak_bytes(folder):
    peak, done = [0], threading.Event()

    def size(path):
        with contextlib.suppress(OSError):
            return path.stat().st_size
        return 0

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], sum(size(Path(root, name)) for root, _, names in os.walk(folder) for name in names))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (
            mplite_search,
            {"trials": 32, "trials_per_gpu": 32, "sampler": "random", "prune": False, "pretrain_epochs": 1},
        ),
        (ipdm_search, {"trials": 3, "prune": False, "task": "ad_progression", "finalists": 1}),
    ],
    ids=["32 of MPLite at once", "IPDM"],
)
def test_the_estimate_of_disk_holds_and_is_not_idle(tmp_path, script, flags):
    options = script.Options(out=tmp_path, epochs=2, final_seeds=1, checkpoint_seconds=0, **flags)
    study = with_flags(script.study(options, silent), options)
    budget, at_once = Budget.of(study, options), options.trials_per_gpu or 1
    stated = budget.needs(study, options).check_disk(options, at_once)
    before = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    with peak_bytes(tmp_path) as peak, inline(mlflow=True, packed=at_once > 1):
        run_study(options, script.study)
    assert 0.2 < (peak[0] - before) / (1e6 * sum(map(int, re.findall(r"(\d+) MB", stated)))) < 1
    assert sum(len(run.curve) for run in Record.in_file(Folder(options.folder).journal).runs) <= budget.epochs


@pytest.mark.slow
@pytest.mark.parametrize("space", ["backbone_size = 1024", 'backbone = "gbert"'])
def test_the_estimate_of_memory_holds_for_a_real_worker(tmp_path, space):
    (tmp_path / "space.toml").write_text(space)
    options = mplite_search.Options(out=tmp_path, space=tmp_path / "space.toml")
    stated, peak = mplite_search.study(options, silent).trial_bytes + WORKER_BYTES, 0
    flags = "--space", options.space, "--epochs", 2, "--final-seeds", 0, "--checkpoint-seconds", 0, "--cpus", 1
    with faults.ehr_study("mplite-search", "--out", tmp_path, *flags) as driver:
        while driver.process.poll() is None:
            for pid in driver.family():
                with contextlib.suppress(OSError, TypeError):  # it has just ended
                    if Path(f"/proc/{pid}/cmdline").read_text().startswith("ray::Trainable"):
                        status = Path(f"/proc/{pid}/status").read_text()
                        peak = max(peak, 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]))
            time.sleep(0.1)
        driver.ends_with(0)
    assert 0.25 < peak / stated < 1
