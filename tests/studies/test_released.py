"""Everything that a user of a release stored goes on working: see `tests.studies.released`."""

import json
import shutil
import tarfile

import pandas as pd
import pytest

import studies
from ehr_models.errors import InputError
from studies.commands import predict, status
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from tests import servers
from tests.studies import faults, released

pytestmark = pytest.mark.slow
RELEASES = sorted(servers.ROOT.glob("tests/fixtures/release-*.tar.xz"))
LARGER = {"mplite": "--trials 4", "ipdm": "--trials 3 --no-confirm", "table": "--seeds 3", "experiments": "--seeds 3"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def home(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def python(home, words):
    return released.python(home, words, servers.ROOT)


def runs_of(folder):
    return {run.id: run for run in Record.in_file(folder.journal).runs}


def in_mlflow(home, folder):
    runs = faults.mlflow_runs(faults.mlflow_client(home / "runs"), folder)
    assert {run.info.status for run in runs} == {"FINISHED"}
    return sorted((run.data.tags["record_id"], run.info.run_id) for run in runs)


@pytest.mark.parametrize("study", released.COMMANDS)
def test_it_is_extended_without_training_anything_again(home, study):
    folder = Folder(home / "runs" / study)
    before, logged, exports = runs_of(folder), in_mlflow(home, folder), set(folder.exports.iterdir())
    python(home, f"{released.COMMANDS[study]} --name {study} --cpus 1 {LARGER[study]}")

    after = runs_of(folder)
    assert all(repr(after[name]) == repr(run) for name, run in before.items())
    added = [run for name, run in after.items() if name not in before]
    assert added and not {run.key for run in added} & {run.key for run in before.values()}
    assert "pretraining" not in {run.kind for run in added}
    now = in_mlflow(home, folder)
    assert set(logged) < set(now) and [name for name, _ in now] == sorted(["study", *after])
    # Its files were known for the product's own, so they were replaced, and not set aside as the user's.
    dropped = {path for path in exports if path.stem in ("isolation", "importance")}
    assert exports - dropped <= set(folder.published()) and not list(folder.path.rglob("*.yours*"))


@pytest.mark.parametrize(("study", "data"), released.PREDICTED.items())
def test_its_model_predicts_the_same_from_the_folder_and_from_mlflow(home, study, data):
    run_id = dict(in_mlflow(home, Folder(home / "runs" / study)))["study"]
    expected = pd.read_csv(home / f"{study}-predictions.csv")
    for model in (study, f"runs:/{run_id}/model"):
        python(home, f"-m studies.cli predict {model} --data {data} --out {study}-predictions.csv")
        pd.testing.assert_frame_equal(pd.read_csv(home / f"{study}-predictions.csv"), expected, atol=1e-5)


@pytest.mark.parametrize("study", released.PREDICTED)
def test_its_winner_is_trained_again_from_its_mlflow_id(home, study):
    folder = Folder(home / "runs" / study)
    best = json.loads(folder.summary.read_text())["best"]
    shown = python(home, f"-m studies.cli rerun {dict(in_mlflow(home, folder))[best['run']]}")
    recorded, now = next(map(float, line.split()[1:]) for line in shown.splitlines() if line.startswith("  loss "))
    # Another kind of processor rounds otherwise.
    assert recorded == round(best["valid"]["loss"], 6) and now == pytest.approx(recorded, rel=2e-3)


def test_a_study_and_a_model_with_the_earlier_labels_open_and_say_so(home, capsys):
    folder = Folder(home / "runs/mplite")
    for path in (folder.summary, folder.model / "trained/facts.json"):
        path.write_text(path.read_text().replace("plain tables", "MIMIC-IV"))
    status.show(status.Options(out=home / "runs"))
    predict.predict(predict.Options(model=str(folder.path), data=home / "visits", out=home / "new.csv"))
    assert capsys.readouterr().out.count("WRONG LABELS") == 2
    with pytest.warns(UserWarning, match="WRONG LABELS"):
        assert studies.load(folder.path).best_params
    identity = folder.read_manifest()["identity"]
    with pytest.raises(InputError, match=r"before release 0\.4\.0"):
        folder.claim(identity | {"data_fingerprint": "mended"})


def test_a_new_server_gets_its_results_and_none_of_the_users_files(home):
    folder = Folder(home / "runs/mplite")
    ours = {path.name for path in (*folder.exports.iterdir(), *folder.model.rglob("*.*"))}
    predictions = pd.read_csv(home / "mplite-predictions.csv")
    for place in (folder.exports, folder.model):
        predictions.to_csv(place / "mine.csv")
        predictions.to_latex(place / "mine.tex")
        predictions.plot(y="probability").figure.savefig(place / "mine.pdf")
    for path in list(folder.exports.glob("test_scores.*")):
        shutil.copy(path, path.with_stem("for_paper"))
    python(home, "-m studies.cli sync --name mplite --tracking-uri sqlite:///new.db")
    sent = {path.name for path in (home / "mlruns").rglob("*.*")}
    assert ours <= sent and not [name for name in sent if name.startswith(("mine.", "for_paper."))]
