import numpy as np
import pytest

from ehr_models.data.codes.icd import ICD9, billable
from ehr_models.data.next_visit import load_next_visit
from ehr_models.data.synthetic import DEMO, FULL_SIZE, demo_folder, write_mimic
from ehr_models.errors import InputError


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_seed_decides_the_files_and_shuffling_touches_only_labs(tmp_path):
    first, again, other, shuffled = (
        contents(write_mimic(tmp_path / str(place), patients=30, labs_per_visit=20, **options))
        for place, options in enumerate([{}, {}, {"seed": 1}, {"shuffle_labs": True}])
    )
    assert first == again != other
    assert [name for name in first if first[name] != shuffled[name]] == ["LABEVENTS.csv"]


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "PATIENTS.csv").write_text("real")
    with pytest.raises(InputError, match="empty folder"):
        write_mimic(tmp_path, patients=10, labs_per_visit=1)
    assert contents(tmp_path) == {"PATIENTS.csv": b"real"}


def ridge_score(data, with_labs):
    def dense(rows, names):
        table = np.zeros((len(rows), len(names)))
        known = rows.keep(rows.values < len(names))
        table[known.owners, known.values] = 1
        return table

    def inputs(split):
        codes = dense(split.codes.take(split.visits.offsets[1:] - 1), split.vocabulary.codes)
        return np.hstack([codes, dense(split.labs, split.vocabulary.labs) * with_labs, np.ones((len(codes), 1))])

    x, y = inputs(data.train), dense(data.train.targets.codes, data.train.vocabulary.codes)
    weights = np.linalg.solve(x.T @ x + 30 * np.eye(x.shape[1]), x.T @ y)
    ranking = np.argsort(-inputs(data.test) @ weights)[:, : data.test.targets.depth]
    return data.test.targets.scores(ranking)["weighted_f1"]


def test_the_demo_is_labelled_and_its_labs_know_what_codes_do_not(tmp_path):
    folder = demo_folder(tmp_path / "cache")
    written = (folder / "LABEVENTS.csv").stat().st_mtime_ns
    assert list((tmp_path / "cache").iterdir()) == [demo_folder(tmp_path / "cache")]
    assert (folder / "LABEVENTS.csv").stat().st_mtime_ns == written

    data = load_next_visit(folder, task="diagnosis")
    shuffled = load_next_visit(write_mimic(tmp_path / "shuffled", **DEMO, shuffle_labs=True), task="diagnosis")
    assert (data.synthetic, data.source, data.notes) == (True, "synthetic MIMIC-III", ())
    assert set(data.pool.vocabulary.codes) <= set(billable(ICD9))
    codes_alone = ridge_score(data, with_labs=False)
    assert ridge_score(data, with_labs=True) > codes_alone + 0.03
    assert ridge_score(shuffled, with_labs=True) < codes_alone + 0.01


@pytest.mark.slow
def test_the_full_size_has_the_real_databases_shape(tmp_path):
    data = load_next_visit(write_mimic(tmp_path, **FULL_SIZE | {"labs_per_visit": 5}), task="diagnosis")
    assert [data.counts[name] for name in ("patients", "returning_patients", "lab_items")] == [46_520, 7_500, 697]
    assert data.counts["admissions"] * FULL_SIZE["labs_per_visit"] == pytest.approx(27.8e6, rel=0.01)
    assert data.counts["codes"] == pytest.approx(4_900, abs=100)
    assert data.train.codes.lengths.mean() == pytest.approx(13, abs=1)
    assert data.train.visits.lengths.max() > 25
