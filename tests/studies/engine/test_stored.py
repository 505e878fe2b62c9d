"""Every release must open and extend the studies that earlier ones stored. Never make a fixture again: add one.

Each is the toy study with `--trials 4 --final-seeds 2`, then `--trials 6 --checkpoint-seconds 0` interrupted in
the last trial's fifth epoch. Their reports are left out.
"""

import os
import shutil
from unittest import mock

import pytest

from studies.commands import status, sync
from studies.engine.run import run_study
from studies.engine.storage.folder import FORMAT, Folder
from studies.engine.storage.record import Record
from tests import servers
from tests.studies import faults, toy
from tests.studies.inline import inline


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request, tmp_path):
    shutil.copytree(servers.ROOT / f"tests/fixtures/format-{request.param}", tmp_path / "study")
    with mock.patch.dict(os.environ):
        yield Folder(tmp_path / "study")


@pytest.mark.slow
def test_it_opens_and_is_extended(folder, capsys):
    status.show(status.Options(out=folder.path.parent))
    assert "study: stopped" in capsys.readouterr().out
    before = Record.in_file(folder.journal).runs
    (interrupted,) = (run for run in before if run.state == "running")

    with inline(), mock.patch.object(toy.Toy, "train_epoch", autospec=True, side_effect=toy.Toy.train_epoch) as trained:
        summary = run_study(toy.Options(out=folder.path.parent, trials=7, final_seeds=2), toy.study)
    assert sum(summary["trials"].values()) == 7
    assert summary["test"]["auroc"]["mean"] > 0.8
    after = {run.id: run for run in Record.in_file(folder.journal).runs}
    assert all(vars(after[run.id]) == vars(run) for run in before if run is not interrupted)
    epochs = [
        epoch for model, epoch in (call.args for call in trained.mock_calls) if model.setup.seed == interrupted.seed
    ]
    assert epochs[0] == len(interrupted.curve) > 0


@pytest.mark.slow
def test_it_is_copied_to_mlflow(folder):
    sync.sync(sync.Options(out=folder.path.parent))
    runs = faults.mlflow_runs(faults.mlflow_client(folder.path.parent), folder)
    assert len(runs) == len(Record.in_file(folder.journal).runs) + 1
    assert sorted(run.data.tags["kind"] for run in runs if run.info.status != "FINISHED") == ["study", "trial"]
