import importlib
import inspect
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.svm import LinearSVC
from torch import nn

import studies
from ehr_models.mplite.backbones import Backbone
from ehr_models.protocol import Setup, silent
from studies.api.frames import as_files
from studies.commands import compare, predict
from studies.engine.run import run_study
from studies.engine.storage.record import Record
from tests import servers
from tests.studies import faults, toy
from tests.studies.inline import inline
from tests.studies.serving import winners

RANDOM = np.random.default_rng(0)
INPUTS, PATIENTS = RANDOM.normal(size=(600, 4)), np.arange(600) // 2
AMOUNTS = 500 + 100 * INPUTS[:, 0] + RANDOM.normal(0, 10, 600)  # so the best RMSE is 10, and the mean's about 100


class Line(studies.Regressor):
    def make_network(self, settings, train):
        return nn.Linear(train.inputs.shape[1], 1)


class Threshold(ClassifierMixin, BaseEstimator):
    def __init__(self, column=0):
        self.column = column

    def fit(self, inputs, labels):
        self.cut_ = float(np.median(inputs[:, self.column]))
        return self

    def decision_function(self, inputs):
        return inputs[:, self.column] - self.cut_


class Mean(Backbone):
    def __init__(self, vocabulary, settings):
        super().__init__(vocabulary, settings)
        self.width, self.embedding = 8, nn.Embedding(len(vocabulary.codes), 8)

    def forward(self, batch):
        return batch.patients.mean(batch.visits.mean(self.embedding(batch.codes_N)))


def run(recipe, out, *, mlflow=False, **flags):
    """As `studies.run`, without its own process and Ray."""
    recipe = recipe.with_flags(out=out, **{"final_seeds": 2, "finalists": 1} | flags)
    with as_files(recipe.options.data, recipe.options.make_cache()) as data, inline(mlflow=mlflow):
        run_study(replace(recipe.options, data=data), recipe.describing())
    return studies.load(recipe.options.folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "space", "best"),
    [(Line, {"lr": [1e-5, 0.03]}, {"lr": 0.03}), (Ridge(), {"alpha": [1e6, 1, 1e4]}, {"alpha": 1.0})],
)
@pytest.mark.filterwarnings("ignore:480 of the 600 samples")
def test_a_regression_minimises_its_error_in_the_labels_unit(tmp_path, model, space, best, capsys):
    sexes = np.where(PATIENTS % 2, "f", "m")
    table = pd.DataFrame(INPUTS).round(3).add_prefix("x").assign(who=PATIENTS, sex=sexes, cost=AMOUNTS.round(1))
    study = studies.model_study(model, space=space, data=table, label="cost", subject="who")
    result = run(study, tmp_path, sampler="grid", name="a")
    assert result.summary["best"]["searched"] == best and result.optuna_study.best_params == best
    assert 8 < result.test["rmse"]["low"] < result.test["rmse"]["high"] < 20 and result.test["r2"]["mean"] > 0.97
    gain, mean = result.summary["gains"]["mean"]["rmse"], result.summary["baselines"]["mean"]["rmse"]["mean"]
    assert 60 < gain["low"] < gain["mean"] == pytest.approx(mean - result.test["rmse"]["mean"])
    claim = result.summary["claims"]["ridge_regression"]
    assert f"{claim['mean']:+.3g} (a {'fall' if claim['mean'] > 0 else 'rise'} in RMSE)" in capsys.readouterr().out
    assert result.summary["learned"]["winner"] and not result.summary["learned"]["mean"]
    assert f"scores RMSE {result.test['rmse']['mean']:.3f} on test" in repr(result)
    assert np.abs(result.predict(table).prediction - AMOUNTS).mean() < 10
    indexed = result.predict(table.set_index(["who", "x0"]).assign(who=PATIENTS))
    assert indexed.prediction.tolist() == result.predict(table).prediction.tolist()

    table.to_csv(tmp_path / "new.csv", index=False)
    for _ in range(2):  # the second replaces the first's file
        scores = predict.predict(
            predict.Options(model=str(result.path), data=tmp_path / "new.csv", out=tmp_path / "p.csv")
        )
    unseen = table[table.who.isin(pd.read_csv(result.path / "private/split.csv").query("split == 'test'").patient)]
    assert scores["mae"]["mean"] == pytest.approx(np.abs(result.predict(unseen).prediction - unseen.cost).mean())
    run(study, tmp_path, sampler="grid", name="b", trials=1)
    fall = studies.load(tmp_path / "b").test["rmse"]["mean"] - result.test["rmse"]["mean"]
    assert fall > 50 and f"{fall:+.3g} (a fall in RMSE)" in compare.compare(compare.Options("a", "b", tmp_path))


@pytest.mark.slow
def test_shuffled_labels_give_no_gain_over_the_mean(tmp_path):
    data = studies.split_arrays(INPUTS, RANDOM.permutation(AMOUNTS), PATIENTS, source="noise", regression=True)
    result = run(studies.model_study(Line, data=data), tmp_path, trials=6)
    assert result.summary["gains"]["mean"]["rmse"]["low"] < 0
    with pytest.raises(studies.InputError, match=r"each sample has the shape \(4,\)"):
        result.predict(INPUTS[:, :3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "space", "best"),
    [
        (KNeighborsClassifier(), {"n_neighbors": [1, 25]}, 25),
        (LinearSVC(), {"class_weight": [None]}, None),
        (Threshold(), {"column": [1, 0, 2]}, 0),
    ],
)
def test_an_estimator_predicts_and_its_fit_stays_out_of_mlflow(tmp_path, model, space, best):
    data = studies.split_arrays(INPUTS, np.where(AMOUNTS > 500, "yes", "no"), PATIENTS, source="points")
    result = run(studies.model_study(model, space=space, data=data), tmp_path, mlflow=True, sampler="grid")
    assert result.best_params[next(iter(space))] == best
    predicted = result.predict(data.test.inputs)
    assert (predicted.prediction == np.array(["no", "yes"])[data.test.targets.labels]).mean() > 0.9
    uploaded = {path.suffix for path in (tmp_path / "artifacts").rglob("*")}
    assert ".html" in uploaded and ".safetensors" not in uploaded


@pytest.mark.slow
def test_a_network_that_cannot_be_rebuilt_without_its_data_is_not_saved(tmp_path, capsys):
    class Shifted(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs - self.shift)

    class Centred(studies.Regressor):
        def make_network(self, settings, train):
            network = Shifted(4, 1)
            network.shift = float(train.inputs.mean())
            return network

    data = studies.split_arrays(INPUTS + 5, AMOUNTS, PATIENTS, source="points", regression=True)
    result = run(studies.model_study(Centred, data=data), tmp_path, trials=1, final_seeds=0)
    assert "Keep such numbers in the network's buffers" in capsys.readouterr().out
    with pytest.raises(studies.InputError, match="saved no model"):
        result.predict(INPUTS)


@pytest.mark.slow
def test_tables_as_frames_are_the_same_cohort_and_an_own_backbone_predicts(tmp_path):
    folder = winners.write_visits(tmp_path / "visits")
    frames = {path.stem: pd.read_csv(path, dtype={"code": str}) for path in folder.iterdir()}
    frames["visits"]["admitted"] = pd.to_datetime(frames["visits"].admitted)
    study = studies.mplite_study(backbones={"mean": Mean}, task="heart_failure", epochs=2, pretrain_epochs=1, trials=1)
    result = run(study, tmp_path, data=frames)
    from_files = study.with_flags(data=folder, out=tmp_path)
    assert result.summary["data_fingerprint"] == from_files.describe(from_files.options, silent).data.fingerprint
    with pytest.warns(UserWarning, match="65 of the 72 samples"):
        risks = result.predict(frames).set_index("patient").probability
    patients, trained = winners.Done(result._folder, folder, result.summary).stored_predictions()
    np.testing.assert_allclose(risks[patients], trained[:, 1], atol=1e-6)


OWN_MODULE = """
from torch import nn
import studies

SLOPE, WIDTHS = 0.1, [8]

class Block(nn.Linear):
    def forward(self, inputs):
        return super().forward(nn.functional.leaky_relu(inputs, SLOPE))

class Base(studies.Regressor):
    def make_network(self, settings, train):
        return nn.Sequential(*map(nn.LazyLinear, WIDTHS * self.depth), Block(8, 1))

class Net(Base):
    depth = 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        ("0.1", "0.25"),
        ("[8]", "[4, 8]"),
        ("depth = 1", "depth = 2"),
        ("leaky_relu", "softplus"),
        ("Block(8, 1)", "nn.Tanh(), Block(8, 1)"),
    ],
)
def test_an_edit_to_any_code_that_the_model_uses_is_noticed(tmp_path, monkeypatch, edit):
    def study_of(source):
        (tmp_path / "own_net.py").write_text(source)
        monkeypatch.delitem(sys.modules, "own_net", raising=False)
        return studies.model_study(importlib.import_module("own_net").Net, data=data, epochs=2, trials=1)

    monkeypatch.syspath_prepend(tmp_path)
    data = studies.split_arrays(INPUTS, AMOUNTS, PATIENTS, source="points", regression=True)
    assert len(run(study_of(OWN_MODULE), tmp_path, final_seeds=0).predict(INPUTS)) == 600
    with pytest.raises(studies.InputError, match="started differently: code"):
        run(study_of(OWN_MODULE.replace(*edit)), tmp_path, final_seeds=0)
    with pytest.raises(studies.InputError, match="differs from what was trained"):
        studies.load(tmp_path / "net").predict(INPUTS)


@pytest.mark.slow
def test_a_script_without_a_guard_is_never_run_to_find_its_estimator(tmp_path):
    source = "from sklearn.base import *\nimport numpy as np, studies\n" + inspect.getsource(Threshold)
    (tmp_path / "train.py").write_text(
        source + "print('started')\n"
        "data = studies.split_arrays(np.arange(60.0)[:, None], np.arange(60) // 30, np.arange(60), source='line')\n"
        "result = studies.run(studies.model_study(Threshold(), data=data), final_seeds=1, cpus=1)\n"
        "print(result.predict([[3], [50]]).prediction.tolist())\n"
    )
    use = "import studies; print(studies.load('runs/threshold').predict([[3], [50]]).prediction.tolist())"
    (tmp_path / "use.py").write_text(source + use)
    for words, status, said in (
        (["train.py"], 0, "['0', '1']"),
        (["use.py"], 0, "['0', '1']"),
        (["-c", use], 1, "needs your class Threshold"),
    ):
        with faults.started([sys.executable, *words], {"PYTHONPATH": str(servers.ROOT)}, tmp_path) as script:
            assert script.process.wait(faults.PATIENCE) == status and said in script.output, script.output
            assert script.output.count("started") == (words == ["train.py"])


@pytest.mark.parametrize(("died", "lived"), [(0, 1), ("die", "live")])
def test_class_weights_follow_the_users_labels(tmp_path, died, lived):
    table = pd.DataFrame(INPUTS).round(2).add_prefix("x").assign(outcome=np.where(AMOUNTS > 620, died, lived))
    risks = []
    for weight in (1, 20):
        recipe = studies.model_study(LogisticRegression(C=0.01, class_weight={died: weight, lived: 1}), label="outcome")
        with as_files(table, tmp_path) as file:
            study = recipe.describing()(replace(recipe.options, data=file), silent)
        (model := study.build(Setup(settings={}, train=study.data.train))).train_epoch(0)
        risks.append(model.predict(study.data.valid)[:, study.data.valid.targets.classes.index(str(died))].mean())
    assert risks[1] > 2 * risks[0]


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (Line, {"split_seed": 3}, "split_seed has no effect"),
        (Line, {"defaults": {"epochs": 2}}, "epochs is a flag"),
        (Line, {"defaults": {"layer": nn.ReLU}}, "cannot hold layer"),
        (Ridge(), {"space": {"alpha": [1, 1.0]}}, "cannot tell apart"),
        (MLPRegressor(), {"space": {"hidden_layer_sizes": [(8,), (8, 8)]}}, "it must be a number, text"),
        (LogisticRegression(), {}, "predicts a class"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(model, keywords, message):
    data = studies.split_arrays(INPUTS, AMOUNTS, PATIENTS, source="points", regression=True)
    recipe = studies.model_study(model, data=data, **keywords)
    with pytest.raises(studies.InputError, match=message):
        recipe.describing()(recipe.options, silent)


def test_an_estimators_choices_keep_their_types():
    data = studies.split_arrays(INPUTS, AMOUNTS, PATIENTS, source="points", regression=True)
    recipe = studies.model_study(RandomForestRegressor(), data=data, space={"max_features": [1, 3, "sqrt"]})
    space = recipe.describing()(recipe.options, silent).space
    assert repr(space.choices("max_features")) == "[1, 3, 'sqrt']" and space.default_point() is None  # which is 1.0


POINTS = {"lr": [0.001, 0.01, 0.1], "width": [4, 8]}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    ("sampler", "pruner"),
    [
        (lambda: optuna.samplers.GridSampler(POINTS), optuna.pruners.MedianPruner(n_startup_trials=1)),
        (optuna.samplers.BruteForceSampler, optuna.pruners.HyperbandPruner(1, 3)),
        (optuna.samplers.NSGAIISampler, optuna.pruners.PercentilePruner(25, n_startup_trials=1)),
        (optuna.samplers.QMCSampler, optuna.pruners.ThresholdPruner(lower=2.0)),
    ],
)
def test_optunas_samplers_and_pruners_search_a_space_once_through_and_resume(tmp_path, sampler, pruner, monkeypatch):
    monkeypatch.setattr("studies.engine.run.write_report", lambda *arguments: None)
    for trials in (2, 50):
        with inline():
            options = toy.Options(
                out=tmp_path, space=POINTS, sampler=sampler(), pruner=pruner, trials=trials, epochs=3, final_seeds=0
            )
            summary = run_study(options, toy.study)
    runs = [run for run in Record.in_file(tmp_path / "study/optuna.journal").runs if run.kind == "trial"]
    assert sorted(tuple(run.params.values()) for run in runs) == [
        (lr, width) for lr in POINTS["lr"] for width in (4, 8)
    ]
    assert summary["trials"]["pruned"] == 5 or not isinstance(pruner, optuna.pruners.ThresholdPruner)


def test_keywords_are_read_as_flags_are():
    options = studies.mplite_study(
        data="~/mimic", backbone="gru", outcome=[250, "E11"], timeout=5, seed=np.int64(3)
    ).options
    assert (options.data, options.backbone, options.outcome) == (Path.home() / "mimic", ("gru",), ("250", "E11"))
    assert (options.timeout, options.seed) == (5.0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: studies.ipdm_study(trails=3), "'trails' is not a flag of this study. Did you mean trials"),
        (lambda: studies.mplite_study(task="death"), "Give 'diagnosis' or 'heart_failure'"),
        (lambda: studies.mplite_study(trials="3"), "trials cannot be '3'. Give int"),
        (lambda: studies.run(studies.mplite_study(), trials=0), "at least 1"),
        (lambda: studies.run(studies.mplite_study(), sampler=optuna.samplers.TPESampler), "as an object"),
        (lambda: studies.model_study(nn.Linear), "subclass of Classifier or Regressor"),
        (lambda: studies.run("mplite"), "must come from"),
        (lambda: studies.load("no-such-study"), "holds no study"),
    ],
)
def test_a_mistake_raises_at_once(call, message):
    with pytest.raises(studies.InputError, match=message):
        call()


@pytest.mark.slow
def test_a_script_gets_the_drivers_errors_and_takes_its_study_along_when_killed(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import studies\n"
        "try:\n"
        "    studies.run(studies.mplite_study(space={'dropout': [None, 0.1]}))\n"
        "except studies.InputError as error:\n"
        "    print('caught:', error)\n"
        "studies.run(studies.mplite_study(name='long', trials=500, cpus=1))\n"
    )
    with faults.started([sys.executable, "mine.py"], {"PYTHONPATH": str(servers.ROOT)}, tmp_path) as script:
        script.until(lambda: "Ray Tune: 1 worker" in script.output)
        family = script.family()
        script.process.kill()
        assert "caught: The space gives dropout the value None" in script.output
    faults.wait_for(lambda: not any(map(faults.alive, family)), "the study to end with its caller")
    assert faults.Audit(tmp_path / "runs", name="long").folder.read_status()["state"] == "stopped"


def test_importing_it_loads_nothing_heavy():
    code = "import sys, studies; print(studies.__version__, {'torch', 'numpy', 'ray', 'optuna'} & set(sys.modules))"
    version = subprocess.check_output([sys.executable, "-m", "studies.cli", "--version"], text=True).split()[1]
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{version} set()\n"
    assert all(getattr(studies, name) for name in studies.__all__)


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("mplite-", "mplite-search mplite-table"),
        ("mplite-search --trial", "--trial-timeout --trials --trials-per-gpu"),
        ("status --", "--help --name --out"),
    ],
)
def test_bash_completes_commands_and_flags(words, offered):
    typed = f"COMP_WORDS=(ehr-study {words}); COMP_CWORD={len(words.split())}"
    script = f'eval "$(ehr-study completion)"; {typed}; _ehr_study; echo "${{COMPREPLY[@]}}"'
    path = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    assert sorted(subprocess.check_output(["bash", "-c", script], env=path, text=True).split()) == offered.split()
