import pytest

from ehr_models.errors import InputError
from ehr_models.mplite.baselines import outcome_history
from ehr_models.protocol import silent
from studies.engine.run import run_study
from studies.mplite_search import Options, study
from tests.ehr_models.data.own_files import tables
from tests.studies.inline import inline


def options(folder, **flags):
    return Options(data=folder, out=folder / "runs", split_file=folder / "split.csv", **flags)


def test_the_outcome_names_the_study_and_guides_the_history_baseline(tmp_path):
    typed = options(tables(tmp_path, ("250.00", "428.0")), outcome=("250.0",))
    assert typed.default_name == options(tmp_path, outcome=("2500",)).default_name == "mplite-outcome_2500"
    made = study(typed, silent)
    assert made.facts["task"] == "outcome_2500"
    train = made.data.train
    assert train.targets.labels.tolist() == [1] * 5 + [0]
    assert outcome_history(train).tolist() == [2] * 5 + [0]


def test_without_labs_nothing_of_theirs_is_searched(tmp_path):
    made = study(options(tables(tmp_path, labs=False)), silent)
    assert "hidden_size" not in made.space.dimensions
    assert made.stage(made.space.settings({})) is made.stage(made.space.default_settings({})) is None
    assert made.baselines.keys() == {"logistic_regression", "history", "frequency"}
    (tmp_path / "space.toml").write_text("hidden_size = [100, 200]")
    with pytest.raises(InputError, match="hidden_size, which has no effect"):
        study(options(tmp_path, space=tmp_path / "space.toml"), silent)


@pytest.mark.slow
def test_a_search_runs_without_labs_on_codes_that_are_not_icd(tmp_path):
    folder = tables(tmp_path, ("H33..|G58..", "G58.."), labs=False)
    with inline():
        summary = run_study(options(folder, backbone=("gram",), trials=1, epochs=2, final_seeds=1), study)
    assert summary["best"]["params"]["lab_input"] == "none"
    assert summary["test"]["recall_at_10"]["mean"] == 1
    assert any("backbone's alone" in note for note in summary["notes"])
