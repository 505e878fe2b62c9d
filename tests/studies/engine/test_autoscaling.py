"""Studies as Ray jobs, on a cluster that has no worker until Ray's own autoscaler starts one.

The other pairs of search and autoscaler run with `pytest -m exhaustive`.
"""

import json

import pytest

from ehr_models.ipdm.language_model import load_language_model
from studies.engine.storage.record import Record
from studies.ipdm_search import DEMO_PLM
from tests.studies import clusters, faults

pytestmark = pytest.mark.slow
SEARCHES = {
    "mplite-search": ("mimic-iv-clinical-database-demo-2.2", "--trials 40 --epochs 30 --no-prune --final-seeds 2"),
    "ipdm-search": (
        "physionet-challenge-2012/icu_stays.csv",
        f"--label outcome --plm {DEMO_PLM} --trials 4 --epochs 1 --finalists 1 --final-seeds 1",
    ),
}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.exhaustive
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_search_of_real_data_runs_from_zero_workers(real_data, search, version):
    data, flags = SEARCHES[search]
    if search == "ipdm-search":
        load_language_model(DEMO_PLM, "auto")  # the cluster has no network
    with clusters.cluster(autoscaler=version, node={"CPU": 1}) as cluster:
        assert not cluster.workers()
        folder = cluster.home / "runs/study"
        with cluster.submit(
            search, "--data", real_data / data, "--name", "study", "--no-confirm", *flags.split()
        ) as job:
            job.until(lambda: (folder / "status.json").exists() and training_at_once(folder) == 2)
            assert len(cluster.workers()) == 2
            assert "wait for the autoscaler" in job.ends_with(0)
        faults.wait_for(lambda: not cluster.workers(), "the nodes to leave")
        summary = json.loads((folder / "summary.json").read_text())
        assert not summary["synthetic"] and summary["test"]
        assert {run.state for run in Record.in_file(folder / "optuna.journal").runs} <= {"complete", "pruned"}


def training_at_once(folder):
    return len(json.loads((folder / "status.json").read_text())["training"])


@pytest.mark.parametrize("version", [1, exhaustive(2)])
def test_idle_nodes_leave_during_a_study_and_come_back(tmp_path, version):
    (tmp_path / "space.toml").write_text("lr = [0.01, 0.02]")
    with clusters.cluster(autoscaler=version, node={"CPU": 1}) as cluster:
        witness, flags = cluster.witness, ("--space", tmp_path / "space.toml", "--finalists", 1, *faults.EXHAUSTIVE)

        def nodes_in(phase):
            return {one["node"] for one in witness.seen(phase, 0)}

        for phase in ("pretraining", "trial"):
            witness.hold(phase, 0)
        with cluster.submit_watched(*flags) as job:
            # Both trials wait for one stage, so one node has nothing to do.
            job.until(lambda: nodes_in("pretraining") and len(cluster.workers()) == 2)
            job.until(lambda: cluster.workers() == nodes_in("pretraining"))
            (witness.path / "hold pretraining 0").unlink()
            job.until(lambda: len(nodes_in("trial")) == 2)
            witness.release()
            job.ends_with(0)
        faults.Audit(cluster.home / "runs", witness).check(2)
