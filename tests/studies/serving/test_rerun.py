import shutil
import subprocess
import sys

import pytest

from ehr_models.data.adni_synthetic import write_adni
from ehr_models.errors import InputError
from ehr_models.trained.folder import load_trained
from studies import ipdm_search, mplite_search
from studies.commands.rerun import Options, rerun
from studies.engine.storage.record import Record
from tests.servers import ROOT
from tests.studies.serving.winners import search, write_visits

pytestmark = pytest.mark.slow

OWN_SCRIPT = """
from dataclasses import dataclass
from tests.studies import toy

@dataclass(frozen=True, kw_only=True)
class Mine(toy.Options):
    sizes: tuple[int, ...] = (1, 2)

def describe(options, progress):
    assert options.sizes == (3,)
    return toy.study(options, progress)

if __name__ == "__main__":
    from tests.studies.inline import inline
    with inline():
        toy.launch(Mine, describe)
"""


def test_every_run_repeats_its_scores_from_its_mlflow_id(mplite, runs, capsys):
    import mlflow

    journal = mplite.folder.journal.read_bytes()
    logged = mlflow.MlflowClient(mplite.uri).search_runs(["1"], "tags.study = 'mplite'")
    ids = {run.data.tags["record_id"]: run.info.run_id for run in logged}
    recorded = [run for run in Record.in_file(mplite.folder.journal).runs if run.kind != "pretraining"]
    assert {run.state for run in recorded} == {"complete", "pruned"}
    for run in recorded:
        assert rerun(Options(run_id=ids[run.id], out=runs)) == run.valid
        assert f"{run.state} again, with the same scores" in capsys.readouterr().out
    assert mplite.folder.journal.read_bytes() == journal
    for run_id, message in ((ids["study"], "is no trial"), ("0" * 32, "MLflow could not be read")):
        with pytest.raises(InputError, match=message):
            rerun(Options(run_id=run_id, out=runs))


def test_an_ipdm_trial_repeats_and_can_be_saved(ipdm, runs, tmp_path):
    trial = Record.in_file(ipdm.folder.journal).runs[0]
    assert rerun(Options(run_id=trial.id, out=runs, name="ipdm", save_model=tmp_path / "model")) == trial.valid
    assert load_trained(tmp_path / "model/trained").predictor.description.config.lr == trial.settings["lr"]


def test_an_earlier_adni_study_keeps_the_scores_that_define_the_diagnosis(tmp_path, ipdm_flags):
    write_adni(data := tmp_path / "ADNIMERGE.csv", subjects=60)
    flags = ipdm_flags | {"data": data, "features": "easy", "trials": 1, "final_seeds": 0}
    folder = search(ipdm_search, tmp_path, keep=("MMSE",), **flags).folder
    with pytest.raises(InputError, match="started differently"):
        search(ipdm_search, tmp_path, **flags)
    folder.write_manifest({key: value for key, value in folder.read_manifest().items() if key != "reading"})
    summary = search(ipdm_search, tmp_path, **flags).summary
    assert any("flatter every score: MMSE" in note for note in summary["notes"])
    assert rerun(Options(run_id=summary["best"]["run"], out=tmp_path)) == summary["best"]["valid"]


def test_data_may_move_and_the_cache_and_space_may_go(tmp_path):
    data, space = write_visits(tmp_path / "data"), tmp_path / "space.toml"
    space.write_text("dropout = [0.1, 0.2]")
    done = search(mplite_search, tmp_path / "runs", data=data, space=space, final_seeds=0)
    flags = {"run_id": done.summary["best"]["run"], "out": tmp_path / "runs"}
    shutil.rmtree(tmp_path / "runs/cache")
    space.unlink()
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="Say where it is with --data"):
        rerun(Options(**flags))
    with pytest.raises(InputError, match="not the data"):
        rerun(Options(**flags, data=write_visits(tmp_path / "other", seed=1)))
    assert rerun(Options(**flags, data=moved)) == done.summary["best"]["valid"]


def test_a_users_own_script_is_found_again(tmp_path):
    (tmp_path / "my-study.py").write_text(OWN_SCRIPT)

    def python(*arguments, cwd):
        done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    python("my-study.py", "--sizes", "3", "--trials", "1", "--final-seeds", "0", cwd=tmp_path)
    (journal,) = tmp_path.glob("runs/*/optuna.journal")
    trial = next(run for run in Record.in_file(journal).runs if run.kind == "trial")
    assert "same scores" in python("-m", "studies.cli", "rerun", trial.id, "--out", tmp_path / "runs", cwd=ROOT)
