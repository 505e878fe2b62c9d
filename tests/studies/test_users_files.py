"""We delete, overwrite and upload only files that we wrote."""

import shutil

import pytest

from ehr_models.errors import InputError
from studies import mplite_search
from studies.commands import describe, predict, rerun
from studies.engine.run import run_study
from studies.engine.storage.inventory import Inventory
from tests.studies import toy
from tests.studies.inline import inline
from tests.studies.serving import winners

MINE = "patient,note\nMRN1,mine\n"


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(MINE)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    ["checkpoints/epoch3.pt", "model/net.py", "exports/a.csv", "weights/w", "private/x", "report.html", "study.log"],
)
def test_a_folder_that_is_no_study_is_left_as_it_is(tmp_path, name):
    plant(tmp_path / "exp1", name)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"not a study, and a study would write to its {name.partition('/')[0]}"):
        run_study(toy.Options(out=tmp_path, name="exp1"), toy.study)
    assert contents(tmp_path) == before


def test_another_programs_study_file_is_refused(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/study.json").write_text('{"title": "My trial"}')
    with pytest.raises(InputError, match="another program's file"):
        run_study(toy.Options(out=tmp_path), toy.study)


def test_other_files_may_lie_in_a_studys_folder(tmp_path):
    names = "notes.txt", ".lock", ".draft.partial", "data/.rows.1.partial", "../cache/.mine.partial"
    plant(tmp_path / "study", *names)
    with inline():
        run_study(toy.Options(out=tmp_path, trials=1, final_seeds=0), toy.study)
    assert [(tmp_path / "study" / name).read_text() for name in names] == [MINE] * len(names)
    written = [*tmp_path.glob("study/private/*.*"), *tmp_path.glob("study/weights/*"), *tmp_path.glob("cache/*.zip")]
    assert len(written) == 5 and {path.stat().st_mode & 0o777 for path in written} == {0o600}


def test_an_inventory_replaces_and_removes_only_what_it_lists(tmp_path):
    inventory, table = Inventory(tmp_path), tmp_path / "exports/table.csv"
    for content in (b"first", b"second"):
        inventory.write(table, content)
    assert inventory.files(tmp_path) == [table] and not inventory.set_aside
    for number in (1, 2):
        table.write_text(f"edit {number}")
        assert not inventory.files(tmp_path)
        inventory.write(table, b"third")
    inventory.remove(tmp_path)
    left = {path.name: path.read_text() for path in table.parent.iterdir()}
    assert left == {"table.yours-1.csv": "edit 1", "table.yours-2.csv": "edit 2"}


@pytest.mark.slow
def test_files_among_the_results_outlive_a_new_winner_and_stay_out_of_mlflow(tmp_path, capsys):
    data, out = winners.write_visits(tmp_path / "visits"), tmp_path / "out"
    folder = winners.search(mplite_search, out, data=data, pretrain_epochs=1, final_seeds=0).folder
    added = "exports/rows.csv", "exports/sub/rows.pdf", "model/rows.csv", "model/code/mine.py", "checkpoints/mine.zip"
    plant(folder.path, *added, "exports/trials.csv", ".model.old/mine")
    predict.predict(predict.Options(model=str(folder.path), data=data, out=folder.exports / "predictions.csv"))
    origin = (folder.model / "origin.json").read_text()

    winners.search(mplite_search, out, data=data, pretrain_epochs=1, mlflow=True)
    assert (folder.model / "origin.json").read_text() != origin
    assert {(folder.path / name).read_text() for name in (*added, ".model.old/mine")} == {MINE}
    assert (folder.exports / "trials.yours-1.csv").read_text() == MINE != (folder.exports / "trials.csv").read_text()
    assert "It is now" in capsys.readouterr().out
    uploaded = contents(out / "artifacts")
    assert {"trials.csv", "MLmodel", "weights.safetensors"} <= {path.name for path in uploaded}
    assert not any(path.is_symlink() or b"MRN" in content for path, content in uploaded.items())

    plant(tmp_path, ".saved.new/mine", ".saved.old/mine")
    rerun.rerun(rerun.Options(run_id="trial-0", out=out, save_model=tmp_path / "saved"))
    assert (tmp_path / "saved/MLmodel").exists() and len(list(tmp_path.glob(".saved.*/mine"))) == 2

    shutil.copy(data / "visits.csv", tmp_path)
    scored = folder.exports / "predictions.csv"
    scored.write_text(scored.read_text().replace("\n", ",reviewed\n"))
    for taken in (tmp_path / "visits.csv", folder.private / "split.csv", scored):
        with pytest.raises(InputError, match="which this command did not write"):
            predict.predict(predict.Options(model=str(folder.path), data=data, out=taken))


def test_describe_replaces_only_a_cohort_table(tmp_path):
    data = winners.write_table(tmp_path / "data/t.csv")
    rows, flags = data.read_bytes(), {"data": data, "label": "outcome", "subject": "mrn", "out": tmp_path}
    with pytest.raises(InputError, match="which this command did not write"):
        describe.describe(describe.Options(**flags, csv=data))
    assert data.read_bytes() == rows
    tables = []
    for split_seed in (0, 1):
        describe.describe(describe.Options(**flags, split_seed=split_seed))
        tables.append((tmp_path / "cohort-table.csv").read_text())
    assert tables[0] != tables[1]
