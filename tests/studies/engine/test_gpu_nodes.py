"""How trials spread over a real cluster's GPUs. These are only declared, so the trials train on CPUs."""

import json
import stat
from collections import Counter

import pytest

from tests.studies import clusters, faults

pytestmark = pytest.mark.slow


def grid(cluster, name, trials, epochs):
    (cluster.home / "space.toml").write_text(f"lr = {[0.001 * number for number in range(1, trials + 1)]}")
    flags = "--space", cluster.home / "space.toml", "--sampler", "grid", "--no-prune", "--final-seeds", 0
    return *flags, "--name", name, "--epochs", epochs, "--pause", 0.01, "--trials-per-gpu", 32


def spread(cluster, job, trials, cards):
    """How many trials each card trained last, once all are under way on so many cards."""

    def settled():
        latest = {one["job"]: (one["node"], one["gpu"]) for one in cluster.witness.seen("trial", since=job.began)}
        counts = Counter(latest.values())
        return len(latest) == trials and len(counts) == cards and counts

    return job.until(settled)


@pytest.mark.exhaustive
def test_trials_spread_evenly_over_gpus_and_nodes_even_one_that_joins_late():
    with clusters.cluster() as cluster:
        cluster.add_node(cpus=8, gpus=4)
        with cluster.submit_watched(*grid(cluster, "refused", 4, 2), "--gpus", 2) as job:
            assert "--gpus asks for a GPU, but CUDA cannot start: Torch not compiled" in job.ends_with(2)
        assert not cluster.witness.seen("pretraining")

        cluster.witness.hold("trial", 1)
        with cluster.submit_watched(*grid(cluster, "four", 4, 2)) as job:
            counts = spread(cluster, job, trials=4, cards=4)
            assert {gpu: count for (_, gpu), count in counts.items()} == {"0": 1, "1": 1, "2": 1, "3": 1}
            cluster.witness.release()
            assert "Trials run on CPUs in place of a GPU, because CUDA cannot start" in job.ends_with(0)
        assert {one["threads"] for one in cluster.witness.seen("trial")} == {2}  # all of the node's cores

        cluster.witness.hold("trial", 1)
        with cluster.submit_watched(*grid(cluster, "late", 32, 20)) as job:
            assert list(spread(cluster, job, trials=32, cards=4).values()) == [8] * 4
            cluster.add_node(cpus=4, gpus=4)
            job.until(lambda: json.loads((cluster.home / "runs/late/status.json").read_text())["workers"] == 8)
            cluster.witness.release()
            job.until(lambda: set(spread(cluster, job, trials=32, cards=8).values()) <= {3, 4, 5})
            job.ends_with(0)
        # Those that moved went on from their checkpoints, so no epoch was trained twice.
        epochs = Counter((one["job"], one["epoch"]) for one in cluster.witness.seen("trial", since=job.began))
        assert len(epochs) == 32 * 20 and set(epochs.values()) == {1}

        cluster.witness.hold("trial", 1)
        with cluster.submit_watched(*grid(cluster, "both", 32, 2)) as job:
            counts = spread(cluster, job, trials=32, cards=8)
            assert list(counts.values()) == [4] * 8 and len({node for node, _ in counts}) == 2
            cluster.witness.release()
            job.ends_with(0)
        assert json.loads((cluster.home / "runs/both/summary.json").read_text())["trials"]["complete"] == 32

        spilled = list(cluster.home.glob("*/session_latest/ray_spilled_objects_*"))
        assert [stat.S_IMODE(folder.stat().st_mode) for folder in spilled] == [0o700] * 3


def test_of_a_gpus_trials_only_those_that_hang_or_crash_fail(tmp_path):
    (tmp_path / "space.toml").write_text('fault = ["hang", "crash", "none"]\nlr = [0.01, 0.02]')
    with clusters.cluster() as cluster:
        cluster.add_node(cpus=1, gpus=1)
        flags = "--space", tmp_path / "space.toml", *faults.EXHAUSTIVE, "--final-seeds", 0, "--trials", 6
        with cluster.submit_watched(*flags, "--trials-per-gpu", 6, "--trial-timeout", 5) as job:
            job.ends_with(0)
        runs = [run for run in faults.Audit(cluster.home / "runs").record.runs if run.kind == "trial"]
    assert Counter((run.settings["fault"], run.state, len(run.curve)) for run in runs) == {
        ("hang", "failed", 2): 2,
        ("crash", "failed", 4): 2,
        ("none", "complete", 9): 2,
    }


def test_actors_are_still_reused_once_the_first_node_has_changed_what_trials_ask_for():
    with clusters.cluster() as cluster, cluster.submit_watched("--cpus", 1, "--final-seeds", 0) as job:
        job.until(lambda: "waiting for a worker" in job.output)
        cluster.add_node(cpus=4, memory=10**9)
        job.ends_with(0)
        seen = [one for one in cluster.witness.seen() if one["job"]]
    assert (len({one["tune_trial"] for one in seen}), len({one["pid"] for one in seen})) == (8, 1)
