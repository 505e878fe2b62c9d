import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from sklearn.metrics import accuracy_score

from ehr_models.errors import InputError
from ehr_models.ipdm.settings import PAPER_RATES
from ehr_models.protocol import silent
from studies import ipdm_search
from studies.engine.run import run_study
from studies.engine.storage.answers import load_answers, predictions_of
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from tests.ehr_models.ipdm.miniature import SMALL, save_model
from tests.studies.inline import inline

SPACES = Path(ipdm_search.__file__).with_name("spaces")


@pytest.fixture(scope="module")
def electra(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("electra"), **SMALL)


def search(out, **flags):
    with inline():
        return run_study(ipdm_search.Options(out=out, name="s", confirm=False, **flags), ipdm_search.study)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "flags", "patients"),
    [
        (None, {"task": "ad_diagnosis"}, None),
        (None, {"task": "ad_progression"}, None),
        ("mimic-iii-clinical-database-demo-1.4", {"task": "icu_death", "stride_hours": 8}, 100),
        ("mimic-iv-clinical-database-demo-2.2", {"task": "icu_death", "stride_hours": 8}, 100),
        ("physionet-challenge-2012/icu_stays.csv", {"label": "outcome"}, 4000),
        ("paquid/paquid.csv", {"label": "HIER", "subject": "ID", "leave_out": ("dem", "agedem")}, 500),
    ],
    ids=str,
)
def test_every_task_runs(request, tmp_path, electra, data, flags, patients):
    path = request.getfixturevalue("real_data") / data if data else None
    summary = search(tmp_path, data=path, plm=electra, trials=1, epochs=1, final_seeds=1, **flags)
    assert summary["trials"]["complete"] == 1
    assert summary["synthetic"] == (data is None)
    assert patients in (None, summary["cohort"]["patients"])
    assert {"majority", "logistic_regression", "boosted_trees"} <= summary["baselines"].keys()
    folder = Folder(tmp_path / "s")
    labels = load_answers(folder)[1].labels
    for arm, scores in {"winner": summary["test"], **summary["baselines"]}.items():
        (chances,) = predictions_of(folder, summary["final_runs"][arm])
        assert scores["accuracy"]["mean"] == pytest.approx(accuracy_score(labels, chances.argmax(1))), arm
    assert summary["baselines"]["majority"]["auroc"]["mean"] == pytest.approx(0.5)
    trial = Record.in_file(tmp_path / "s/optuna.journal").runs[0]
    assert trial.curve[0]["train_load_0"] + trial.curve[0]["train_load_1"] == pytest.approx(1)


@pytest.mark.slow
def test_hopeless_rates_stop_within_the_first_epoch_unless_pruning_is_off(tmp_path, electra):
    (tmp_path / "space.toml").write_text("lr = [1e-3, 1e-7]")
    flags = {"plm": electra, "space": tmp_path / "space.toml", "sampler": "grid", "epochs": 1, "final_seeds": 0}
    assert search(tmp_path / "on", task="ad_progression", **flags)["epochs_trained"] == 1
    assert search(tmp_path / "off", task="ad_progression", prune=False, **flags)["epochs_trained"] == 2


@pytest.mark.slow
def test_a_grid_of_rates_starts_with_the_likeliest(tmp_path, electra):
    flags = {"plm": electra, "space": SPACES / "ipdm_rates.toml", "sampler": "grid", "epochs": 1, "final_seeds": 0}
    search(tmp_path, task="ad_progression", trials=2, **flags)
    assert [run.settings["lr"] for run in Record.in_file(tmp_path / "s/optuna.journal").runs] == [5e-4, 1e-3]


@pytest.mark.slow
def test_the_ready_spaces_try_one_setting_at_rates_that_can_learn(tmp_path, electra):
    sizes = {}
    for path in SPACES.glob("ipdm_*.toml"):
        space = ipdm_search.study(ipdm_search.Options(out=tmp_path, plm=electra, space=path), silent).space
        key = next(iter(space.dimensions))
        assert set(space.dimensions) == {key, "lr"} and 5e-4 in space.dimensions["lr"]
        sizes[key] = len(space.dimensions[key])
    assert sizes == {"lr": 14, "template": 3 * 18, "hard_cap": 6, "soft_weight": 5, "wording": 3}
    assert tomllib.loads((SPACES / "ipdm_rates.toml").read_text())["lr"] == list(PAPER_RATES)


@pytest.mark.slow
def test_a_stored_study_goes_on_with_the_wordings_that_it_began_with(tmp_path, electra, monkeypatch):
    flags, before = (
        {"task": "ad_progression", "plm": electra, "epochs": 1, "final_seeds": 0},
        ["digits", "levels", "both"],
    )
    with monkeypatch.context() as patch:
        patch.setitem(ipdm_search.SPACE, "wording", before)
        search(tmp_path, trials=1, **flags)
    assert sum(search(tmp_path, trials=3, **flags)["trials"].values()) == 3
    assert {run.settings["wording"] for run in Record.in_file(tmp_path / "s/optuna.journal").runs} <= set(before)
    assert search(tmp_path / "new", trials=1, **flags)["best"]["params"]["wording"] == "embedded"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"task": "table"}, "needs --data FILE and --label"),
        ({"task": "icu_death", "subject": "id"}, "--subject has no"),
    ],
)
def test_flags_that_do_not_fit_the_task_are_named(tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        search(tmp_path, **flags)


@pytest.mark.slow
def test_a_model_that_cannot_be_loaded_is_an_error_before_any_trial(tmp_path):
    with pytest.raises(InputError, match="could not be loaded"):
        search(tmp_path, plm=str(tmp_path))
    assert not (tmp_path / "s/optuna.journal").exists()


@pytest.mark.gpu
@pytest.mark.slow
def test_trials_share_a_gpu_under_ray(tmp_path, electra):
    flags = f"--task ad_progression --name s --gpus 1 --cpus 2 --trials 4 --epochs 2 --final-seeds 0 --plm {electra}"
    command = [sys.executable, ipdm_search.__file__, "--out", tmp_path, "--no-prune", *flags.split()]
    assert "1 GPU" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert [run.state for run in Record.in_file(tmp_path / "s/optuna.journal").runs] == ["complete"] * 4
