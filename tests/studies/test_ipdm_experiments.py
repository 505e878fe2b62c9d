from collections import Counter
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehr_models.data.adni_synthetic import write_adni
from ehr_models.errors import InputError
from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record
from studies.ipdm.experiments.catalogue import EXPERIMENTS
from studies.ipdm.experiments.maps import centres
from studies.ipdm.experiments.methods import RIVALS
from studies.ipdm.experiments.options import ModelName
from studies.ipdm_experiments import Experiment, Options, run_experiments
from tests.ehr_models.ipdm.miniature import SMALL, save_model
from tests.ehr_models.ipdm.test_rivals import endpoint
from tests.studies.inline import inline


@pytest.fixture(scope="module")
def every(tmp_path_factory):
    """Every experiment, as small as it goes."""
    folder = tmp_path_factory.mktemp("experiments")
    write_adni(folder / "ADNIMERGE.csv", subjects=150)
    plm = save_model(folder / "electra", **SMALL | {"num_hidden_layers": 1})
    with endpoint(lambda question: (200, "Normal." if "female" in question.lower() else "Perhaps", {})) as (url, asked):
        options = Options(
            data=(folder / "ADNIMERGE.csv",),
            features="easy",
            keep=("MMSE",),
            out=folder / "out",
            model=("ipdm", "logistic_regression"),
            plm=plm,
            language_models=(plm, str(folder)),
            chat_model="doctor",
            chat_endpoint=url,
            **{"trials": 2, "epochs": 1, "seeds": 2, "templates": 3},
        )
        with inline():
            summary = run_experiments(options)
    return options, summary["tasks"]["ad_diagnosis"], asked


def runs_of(options):
    return Record.in_file(Folder(options.folder).journal).runs


def test_the_flags_name_what_there_is():
    assert set(get_args(Experiment)) == set(EXPERIMENTS)
    assert set(get_args(ModelName)) == {"ipdm", "ipdm_text", *RIVALS}


@pytest.mark.slow
def test_every_experiment_gives_a_figure_and_scores_with_intervals(every):
    options, task, _ = every
    assert list(task["experiments"]) == list(EXPERIMENTS)
    assert not [name for name, one in task["experiments"].items() if one["finding"].startswith("Not run")]
    assert len(list(Folder(options.folder).exports.glob("*.pdf"))) == len(EXPERIMENTS)
    assert all(cell["test"]["accuracy"]["low"] < cell["test"]["accuracy"]["high"] for cell in task["cells"][:8])
    cells = {(cell["model"], cell["condition"]): cell for cell in task["cells"]}
    logistic = {condition: cell for (model, condition), cell in cells.items() if model == "Logistic regression"}
    assert logistic["All features"]["test"]["auroc"]["mean"] > logistic["Bio features"]["test"]["auroc"]["mean"] + 0.1
    assert "All but the defining scales" in logistic
    assert len(logistic["10% of patients"]["runs"]) == 2 > len(logistic["all the data"]["runs"])
    assert logistic["Easy features"]["runs"] == logistic["all the data"]["runs"]
    assert cells["Without input prompts", "all the data"]["settings"]["wording"].startswith("bare")
    assert cells["Without the last two", "all the data"]["settings"].items() >= {("head", "cls"), ("experts", 1)}
    (models,) = task["experiments"]["language_models"]["tables"].values()
    assert [row["model"].endswith("(not run)") for row in models] == [False, True]

    accuracies = [cell["test"]["accuracy"]["mean"] for cell in logistic.values()]
    (falls,) = task["experiments"]["stability"]["tables"].values()
    assert falls[1]["fall in accuracy"]["mean"] == pytest.approx(1 - min(accuracies) / max(accuracies))


@pytest.mark.slow
def test_budgets_are_equal_and_only_final_seeds_see_test(every):
    options, task, asked = every
    runs = runs_of(options)
    assert set(Counter(run.search for run in runs if run.kind == "trial").values()) == {2}
    assert all(bool(run.test) == (run.kind == "final") for run in runs)
    assert sum("template" in run.name and run.kind == "finalist" for run in runs) == 3 * 2
    assert 0 < len(asked) <= 2 * task["cohort"]["test_samples"]
    (chat, _), *_ = task["experiments"]["zero_shot"]["tables"].values()
    assert 0 < chat["unparseable"] < 1 - chat["accuracy"]["mean"]
    assert all(options.chat_endpoint.encode() not in path.read_bytes() for path in Folder(options.folder).published())
    assert str(options.out.parent) not in Folder(options.folder).report.read_text()


@pytest.mark.slow
def test_a_part_again_trains_and_drops_nothing_and_another_task_says_what_does_not_apply(every, tmp_path):
    options, task, _ = every
    before = len(runs_of(options))
    with inline():
        again = run_experiments(replace(options, experiment=("few_samples", "zero_shot")))["tasks"]["ad_diagnosis"]
        assert len(runs_of(options)) == before
        assert repr(again) == repr(task)
        icu = Options(out=tmp_path, task=("icu_death",), plm=options.plm, experiment=("few_features", "zero_shot"))
        skipped = run_experiments(replace(icu, chat_model=str(tmp_path)))["tasks"]["icu_death"]["experiments"]
    assert [one["finding"][:7] for one in skipped.values()] == ["Not run"] * 2


@pytest.mark.slow
def test_other_features_on_the_same_patients_count_as_another_look(every, tmp_path):
    flags = {"out": tmp_path, "experiment": ("few_samples",), "model": ("svm",), "objective": "loss"}
    with inline():
        first, second = (run_experiments(replace(every[0], features=name, **flags)) for name in ("easy", "bio"))
    assert [one["tasks"]["ad_diagnosis"]["times_test_was_scored"] for one in (first, second)] == [1, 2]
    assert "under 2 choices" in " ".join(second["notes"])
    assert "Training on 1% of patients was not run" in " ".join(first["notes"])


@given(st.integers(0, 99), st.integers(0, 60), st.integers(1, 6))
def test_a_dot_of_the_published_map_stands_for_five_patients_at_least(seed, count, visits):
    patients = np.arange(count) // visits
    dots = centres(np.random.default_rng(seed).normal(size=(count, 2)), patients)
    assert bool(len(dots)) == (len(set(patients)) >= 5)
    assert len(dots) <= count / 5
    # With every record of a patient in one place, no dot can lean on one patient alone.
    alone = centres(np.stack([10.0**patients, patients], 1), patients)
    assert not np.isin(alone[:, 0], 10.0**patients).any()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"chat_endpoint": "http://localhost:1/v1"}, "needs --chat-model"),
        ({"chat_endpoint": "https://me:secret@localhost/v1", "chat_model": "m"}, "holds a password"),
        ({"template": "no slot"}, "template is 'no slot'"),
        ({"seeds": 0}, "--seeds is 0"),
        ({"task": ("table", "table")}, "each --task once"),
        ({"subject": "id"}, "--subject has no meaning"),
    ],
)
def test_a_mistake_is_named(tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        run_experiments(Options(out=tmp_path, **flags))
