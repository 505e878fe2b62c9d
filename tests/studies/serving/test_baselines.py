import numpy as np
import pandas as pd
import pytest

from ehr_models.mplite.count_models import BoostedTrees
from ehr_models.protocol import Setup
from studies.commands import predict
from studies.engine.storage.answers import predictions_of
from tests.ehr_models.mplite.cohorts import histories


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "name"),
    [("mplite", name) for name in ("logistic_regression", "history", "frequency", "without_mplite")]
    + [("ipdm", name) for name in ("logistic_regression", "boosted_trees", "majority", "one_expert")],
)
def test_a_saved_baseline_scores_new_patients_as_it_did_in_the_study(request, tmp_path, study, name):
    done = request.getfixturevalue(study)
    options = predict.Options(model=str(done.folder.baselines / name), data=done.data, out=tmp_path / "out.csv")
    metrics = predict.predict(options)
    metric = done.summary["objective"]
    assert metrics[metric]["mean"] == pytest.approx(done.summary["baselines"][name][metric]["mean"])
    assert len(pd.read_csv(options.out)) > len(predictions_of(done.folder, done.summary["final_runs"][name])[0])


@pytest.mark.slow
def test_no_estimator_is_among_the_files_that_go_to_mlflow(ipdm):
    assert not ipdm.folder.weights(ipdm.summary["final_runs"]["boosted_trees"][0]).exists()
    assert not [path for path in ipdm.folder.published() if path.is_relative_to(ipdm.folder.baselines)]


def test_the_trees_on_counts_are_restored():
    train = histories(task="outcome")
    trees = BoostedTrees(Setup(settings={}, train=train))
    np.testing.assert_array_equal(BoostedTrees.restored(trees.saved()).predict(train), trees.predict(train))
