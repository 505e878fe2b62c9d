"""The mirror against a real store and a real team server. Outages of a live study are in test_faults.py."""

import os
import shutil
from dataclasses import replace
from unittest import mock
from urllib.parse import quote

import pytest

from studies.commands import sync
from studies.engine.errors import StudyFailed
from studies.engine.run import run_study
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record, leaders
from studies.engine.tracking.mirror import Mirror
from tests import servers
from tests.studies import faults, toy
from tests.studies.inline import inline

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a database given as the tracking URI keeps its artifacts in ./mlruns
    with mock.patch.dict(os.environ):
        yield


def run_toy(out, *, mlflow=True, **options):
    with inline(mlflow=mlflow):
        run_study(toy.Options(out=out, final_seeds=0, **options), toy.study)
    return Folder(out / "study")


def by_id(client, folder):
    return {run.data.tags["record_id"]: run for run in faults.mlflow_runs(client, folder)}


def test_an_extended_study_keeps_only_its_leaders_weights_and_each_runs_own_provenance(tmp_path):
    (tmp_path / "rising.toml").write_text("lr = [0.0001, 0.0002, 0.0003, 0.03, 0.05, 0.1]")
    options = {"space": tmp_path / "rising.toml", "sampler": "grid", "prune": False}

    def with_weights():
        trials = [run for run in by_id(client, folder).values() if run.data.tags["kind"] == "trial"]
        tagged = {run.data.tags["record_id"] for run in trials if "weights" in run.data.tags}
        assert tagged == {path.stem for path in tmp_path.glob("artifacts/**/trial-*.safetensors")}
        return tagged

    with mock.patch("studies.engine.session.session.provenance", lambda: {"version.python": "old"}):
        folder = run_toy(tmp_path, trials=3, **options)
    client = faults.mlflow_client(tmp_path)
    before = with_weights()
    run_toy(tmp_path, trials=6, **options)
    best = {run.id for run in leaders(run for run in Record.in_file(folder.journal).runs if run.kind == "trial")[:3]}
    assert with_weights() == best != before
    faults.Audit(tmp_path).check(6)

    shutil.rmtree(folder.kept_weights)
    sync.sync(sync.Options(out=tmp_path))
    assert with_weights() == best

    (tmp_path / "mlflow.db").unlink()
    sync.sync(sync.Options(out=tmp_path, tracking_uri=f"sqlite:///{quote(str(tmp_path))}/./mlflow.db"))
    runs = by_id(faults.mlflow_client(f"sqlite:///{quote(str(tmp_path))}/./mlflow.db"), folder)
    assert {name for name in (*before, *best) if runs[name].data.tags["version.python"] == "old"} == before


def test_lost_answers_lost_epochs_and_deleted_runs_leave_no_duplicates(tmp_path):
    folder = run_toy(tmp_path, trials=3, mlflow=False)
    record = Record.in_file(folder.journal)
    first = record.runs[0]
    # MLflow has epochs that a power cut took from the record, which were then trained again.
    earlier = [epoch | {"time": epoch["time"] - 60} for epoch in first.curve[:4]]
    record.runs[0] = replace(first, state="running", curve=earlier)
    assert not Mirror(record, folder, None).close("KILLED")
    client = faults.mlflow_client(tmp_path)
    sent = by_id(client, folder)[first.id]
    client.create_run(sent.info.experiment_id, tags=sent.data.tags)  # by a request that timed out
    sync.sync(sync.Options(out=tmp_path))
    faults.Audit(tmp_path).check(3)

    for name in ("study", first.id):
        client.delete_run(by_id(client, folder)[name].info.run_id)
    sync.sync(sync.Options(out=tmp_path))
    assert set(by_id(client, folder)) == {"study", *(run.id for run in record.runs[1:])}


def test_sync_to_a_team_server_explains_refusals_and_shows_no_password(tmp_path, capsys, caplog):
    from mlflow.server.auth.client import AuthServiceClient

    folder = run_toy(tmp_path / "here", trials=3, mlflow=False)
    moved = tmp_path / "elsewhere"
    shutil.copytree(folder.path, moved / "study", ignore=shutil.ignore_patterns("private"))
    password = "ada's p@ss:word/1"
    with faults.no_route(), servers.postgres() as database, servers.s3() as bucket:
        with servers.team(database, bucket) as server:
            os.environ.update(server.environment)
            faults.mlflow_client(server.url).create_experiment("ehr-studies")
            AuthServiceClient(server.url).create_user("ada", password)

            def sync_as(password):
                os.environ["MLFLOW_TRACKING_URI"] = server.url.replace("//", f"//ada:{quote(password, safe='')}@")
                sync.sync(sync.Options(out=moved))

            with pytest.raises(StudyFailed, match="refused the login"):
                sync_as("mistyped")
            with pytest.raises(StudyFailed, match="Another user may own the experiment 'ehr-studies'"):
                sync_as(password)
            os.environ["MLFLOW_EXPERIMENT_NAME"] = "ada"
            sync_as(password)
            sync_as(password)
            faults.Audit(moved).check(3, server.url)
            stored = {name.rpartition("/")[2] for name in bucket.objects()}
            assert {"summary.json", "trial-0.safetensors"} <= stored
        with pytest.raises(StudyFailed) as failure:
            sync_as(password)
    shown = str(failure.value) + caplog.text + "".join(capsys.readouterr())
    assert server.url in shown
    assert not any(secret in shown for secret in ("mistyped", password, quote(password, safe="")))
