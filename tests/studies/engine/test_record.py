import json
import math
import os
import resource
import signal
import socket
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehr_models.errors import InputError
from studies.commands import sync
from studies.engine.errors import StudyFailed
from studies.engine.evaluation.arms import final_seeds
from studies.engine.jobs import Job
from studies.engine.run import run_study
from studies.engine.storage import folder as folders
from studies.engine.storage.checkpoints import Checkpoints
from studies.engine.storage.folder import Folder, write_json
from studies.engine.storage.record import Record
from tests import servers
from tests.studies import faults, toy
from tests.studies.inline import inline


def job(key):
    return Job(key=key, kind="final", name=key, build=toy.Toy, settings={"lr": 0.1}, seed=1, epochs=2, train=None)


def opened(folder, database=None):
    folder.path.mkdir(exist_ok=True)
    return Record.of(folder, folder.claim({"model": "Toy"}), database)


def fill(record, keys="ab"):
    for key in keys:
        run = record.begin(job(key))
        record.add_epoch(run, {"valid_auroc": math.nan, "valid_loss": 0.5, "time": 1.0, "seconds": 2.0})
        run.best_epoch, run.valid = 0, {"loss": 0.5}
        record.end(run, "complete")


def run_toy(out, **options):
    with inline(), mock.patch.dict(os.environ), mock.patch("studies.engine.run.write_report"):
        return run_study(toy.Options(out=out, **{"final_seeds": 0} | options), toy.study)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "study")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("stored") / "study")
    with opened(folder) as record:
        fill(record)
    return folder, folder.journal.read_bytes()


@given(st.floats(0, 1))
def test_a_journal_cut_anywhere_opens_and_goes_on(stored, share):
    folder, whole = stored
    first_line = whole.index(b"\n") + 1
    cut = whole[: first_line + round(share * (len(whole) - first_line))]
    folder.journal.write_bytes(cut)
    ended = sum(b'"state":1' in line for line in cut.split(b"\n")[:-1])
    with opened(folder) as record:
        record.tidy()
        fill(record, "c")
    runs = Record.in_file(folder.journal).runs
    assert [run.key for run in runs if run.state == "complete"] == [*"ab"[:ended], "c"]
    assert len({run.id for run in runs}) == len(runs)
    assert math.isnan(runs[-1].curve[0]["valid_auroc"])


def test_half_a_line_is_taken_back_when_the_disk_refuses_the_rest(folder):
    with opened(folder) as record:
        run, limits = record.begin(job("a")), resource.getrlimit(resource.RLIMIT_FSIZE)
        assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
        resource.setrlimit(resource.RLIMIT_FSIZE, (folder.journal.stat().st_size + 20, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                record.add_epoch(run, {"seconds": 1.0})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        record.add_epoch(run, {"seconds": 2.0})
    assert Record.in_file(folder.journal).runs[0].curve == [{"seconds": 2.0}]


def test_optuna_itself_reads_the_journal(stored, tmp_path):
    (tmp_path / "journal").write_bytes(stored[1])
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "journal")))
    assert [trial.value for trial in optuna.load_study(study_name=None, storage=storage).trials] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: folder.journal.unlink(), "record of 'study' is missing"),
        (lambda folder: folder.manifest.unlink(), "study.json is missing"),
        (lambda folder: folder.manifest.write_text("{"), "study.json is damaged"),
        (lambda folder: folder.journal.write_bytes(folder.journal.read_bytes().replace(b"\n", b"\n\0", 1)), "Line 2 "),
        (lambda folder: folder.write_manifest({"format": folders.FORMAT + 1}), "later release"),
    ],
)
def test_a_harmed_study_is_never_silently_started_afresh(folder, harm, message):
    with opened(folder) as record:
        fill(record)
    harm(folder)
    with pytest.raises(InputError, match=message), opened(folder):
        pass


def test_a_record_in_a_file_is_not_swapped_for_a_database(folder):
    with opened(folder):
        pass
    with pytest.raises(InputError, match="Leave out --storage"), opened(folder, "postgresql://ada@127.0.0.1/records"):
        pass


def test_a_driver_on_another_machine_is_noticed_where_locks_stay_local(folder, monkeypatch):
    monkeypatch.setattr(folders, "HEARTBEAT_SECONDS", 0.125)
    status, sleep = {"state": "running", "host": f"not-{socket.gethostname()}", "time": 0}, folders.time.sleep
    folder.write_manifest(folder.claim({}))
    write_json(folder.status, status)
    with folder.locked():  # its last word is old
        pass

    def beat(seconds):
        write_json(folder.status, status | {"time": 1}) if seconds == 0.125 else sleep(seconds)

    monkeypatch.setattr(folders.time, "sleep", beat)
    with pytest.raises(InputError, match="already running"), folder.locked():
        pass


@pytest.mark.slow
def test_interrupted_seeds_that_are_no_longer_needed_are_cancelled_and_those_that_never_began_have_no_run(folder):
    out, train_epoch = folder.path.parent, toy.Toy.train_epoch

    def interrupted(model, epoch):
        if (model.setup.seed, epoch) == (final_seeds(0, 3)[2], 4):
            raise InputError("interrupted")
        return train_epoch(model, epoch)

    with mock.patch.object(toy.Toy, "train_epoch", interrupted), pytest.raises(InputError, match="interrupted"):
        run_toy(out, trials=1, final_seeds=100)
    with Record.of(folder, folder.read_manifest()) as record:
        assert [run.state for run in record.runs if run.kind == "final"] == ["complete", "complete", "running"]
        record.begin(job("as 0.2.0 stored a job that never began"))
    (folder.checkpoints / f"{record.runs[-2].id}.zip").touch()

    run_toy(out, trials=1, final_seeds=2)
    assert [run.state for run in Record.in_file(folder.journal).runs].count("cancelled") == 2
    assert not list(folder.checkpoints.iterdir())
    sync.sync(sync.Options(out=out))
    statuses = Counter(run.info.status for run in faults.mlflow_runs(faults.mlflow_client(out), folder))
    assert statuses == {"FINISHED": 6, "KILLED": 1}


def test_only_unfinished_runs_keep_their_latest_checkpoint(folder, tmp_path):
    with opened(folder):
        pass
    checkpoints = Checkpoints(folder, str(tmp_path / "shared"), [])
    for content in (b"old", b"new"):
        for run_id in ("trial-0", "trial-1", "trial-2"):
            checkpoints.save(run_id, content)
    checkpoints.delete("trial-1")
    assert (checkpoints.load("trial-0"), checkpoints.load("trial-1")) == (b"new", None)
    checkpoints.close()
    assert sorted(path.name for path in tmp_path.glob("shared/*/*")) == ["trial-0.zip", "trial-2.zip"]

    runs = [SimpleNamespace(id="trial-0", state="running"), SimpleNamespace(id="trial-2", state="pruned")]
    checkpoints = Checkpoints(folder, str(tmp_path / "shared"), runs)
    assert checkpoints.load("trial-0") == b"new"
    checkpoints.close()
    assert [path.name for path in tmp_path.glob("shared/*/*")] == ["trial-0.zip"]


def test_a_slow_or_failing_checkpoint_store_does_not_stop_training(folder):
    with opened(folder):
        pass
    checkpoints, go_on = Checkpoints(folder, None, []), threading.Event()

    def write(name, content):
        go_on.wait()
        raise OSError("the bucket is gone")

    checkpoints.store.write = write
    checkpoints.save("trial-0", b"first")
    checkpoints.save("trial-0", b"second")
    assert checkpoints.load("trial-0") == b"second"
    go_on.set()
    checkpoints.close()
    assert "could not be stored" in checkpoints.problem


def test_checkpoints_that_cannot_be_written_are_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"--checkpoints .* cannot be written"):
        run_toy(tmp_path, checkpoints=str(tmp_path / "file"))


@pytest.mark.slow
def test_studies_share_a_database_and_outlive_its_loss(tmp_path, monkeypatch):
    with faults.no_route(), servers.postgres() as database:
        monkeypatch.setenv("PGPASSWORD", "not-the-password")
        with pytest.raises(InputError, match="password authentication failed"):
            run_toy(tmp_path, name="a", storage=database.url)
        monkeypatch.setenv("PGPASSWORD", database.password)
        in_file = run_toy(tmp_path, name="file", trials=4)
        assert run_toy(tmp_path, name="a", trials=4, storage=database.url)["best"] == in_file["best"]
        with pytest.raises(InputError, match="is missing from"):
            run_toy(tmp_path, name="a", storage=database.create("empty").url)

        class Cutting(toy.Toy):
            def train_epoch(self, epoch):
                if epoch == 5 and self.setup.pretrained:
                    admit(False)
                return super().train_epoch(epoch)

        def admit(allowed):
            with replace(database, name="postgres").connect() as admin:
                admin.execute(f"ALTER DATABASE mlflow ALLOW_CONNECTIONS {allowed}")
                admin.execute("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = 'mlflow'")

        with mock.patch.object(toy, "Toy", Cutting), pytest.raises(StudyFailed, match="the same command resumes"):
            run_toy(tmp_path, name="b", trials=4, storage=database.url)
        admit(True)
        assert run_toy(tmp_path, name="b", trials=4)["best"] == in_file["best"]  # the manifest names the database

        storage = optuna.storages.RDBStorage(database.url.replace("postgresql", "postgresql+psycopg"))
        prefix = json.loads((tmp_path / "b/study.json").read_text())["prefix"]
        assert len(optuna.load_study(study_name=f"{prefix}search", storage=storage).trials) == 4
        storage.engine.dispose()
    assert not (tmp_path / "a/optuna.journal").exists()
    assert not any(database.password.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
