import csv
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.linalg import null_space

from ehr_models.data.next_visit import load_next_visit
from ehr_models.errors import InputError
from studies.commands.describe import Options, describe
from studies.engine.report.cohort.cells import HIDDEN, Cells
from tests.ehr_models.data.mimic_files import Patient, ordinary, write_download


def described(folder, **flags):
    describe(Options(out=folder, csv=folder / "table.csv", **flags))
    with (folder / "table.csv").open(newline="") as file:
        return {(section, name): cells for section, name, *cells in csv.reader(file)}


@given(st.lists(st.lists(st.sampled_from([0, 1, 4, 10, 11, 30]), min_size=3, max_size=3), min_size=2, max_size=4))
@example([[0, 0, 0], [10, 0, 0]])
def test_no_small_cell_is_shown_or_follows_from_the_totals(table):
    counts = np.array([*table, [20, 20, 20]])
    kinds = [np.repeat(np.arange(len(counts)), column) for column in counts.T]
    cells = Cells([1000 * split + np.arange(len(members)) for split, members in enumerate(kinds)])
    shown = np.array([*cells.counts(np.concatenate(kinds), len(counts)), cells.totals(cells.samples_S)])
    truth = np.pad(counts, (0, 1))
    truth[-1] = truth.sum(0)
    truth[:, -1] = truth.sum(1)
    hidden = shown == HIDDEN
    assert [int(cell.split()[0]) for cell in shown[~hidden]] == truth[~hidden].tolist()
    assert hidden[(truth > 0) & (truth < 11)].all()
    # A cell follows from the others if no change to the hidden cells can move it and keep every sum.
    rows, columns = (np.r_[np.ones(size - 1), -1] for size in truth.shape)
    sums = np.vstack([np.kron(np.eye(len(rows)), columns), np.kron(rows, np.eye(len(columns)))])
    movable = np.abs(null_space(sums[:, hidden.ravel()])).sum(1) > 1e-9
    assert movable[(truth[hidden] > 0) & (truth[hidden] < 11)].all()
    for hides, column in zip(hidden.T, truth.T, strict=True):
        assert hides[-1] or not 0 < column[hides].sum() < 11


def test_many_samples_of_few_patients_are_a_small_cell():
    cells = Cells([np.repeat(np.arange(10), 50), np.arange(100, 140), np.arange(200, 260)])
    assert cells.totals(cells.samples_S) == [HIDDEN, HIDDEN, "60", "600"]
    assert cells.quartiles(np.r_[np.zeros(540), np.arange(60)])[::2] == [HIDDEN, "29.5 (14.75 to 44.25)"]


def test_the_table_is_that_of_the_searchs_cohort(tmp_path, capsys):
    patients = {s: ordinary(["25000" if s % 3 else "4019"]) for s in range(1, 1001)}
    download = write_download(
        tmp_path / "mimic", patients | dict.fromkeys([1, 2, 3], Patient([(0, 5, []), (9, 12, [])]))
    )
    table = described(tmp_path, data=download, outcome=("250",), split_seed=4)
    data = load_next_visit(download, task="diagnosis", outcome=["250"], split_seed=4)
    labels = [split.targets.labels for split in (data.train, data.valid, data.test)]
    assert table["outcome", "code 250"] == [f"{one.sum()} ({one.mean():.1%})" for one in (*labels, np.hstack(labels))]
    assert table["size", "patients, as published"] == ["6,000", "493", "1,000", "7,493"]
    assert (table["size", "patients"][-1], table["cohort flow", "returning patients"][-1]) == ("997", HIDDEN)
    assert table["outcome", "code 250"][0] in capsys.readouterr().out


def test_a_table_of_ones_own(tmp_path):
    rows = np.arange(1000)
    columns = {"y": rows % 2, "=dose": np.where(rows % 4, 2.5 + rows % 3, np.nan), "smokes": (rows < 300) * 1}
    pd.DataFrame(columns | {"ward": np.where(rows < 9, "Smith's", "east")}).to_csv(tmp_path / "own.csv", index=False)
    table = described(tmp_path, data=tmp_path / "own.csv", label="y")
    assert (table["'=dose", "missing"][-1], table["smokes", "1"][-1]) == ("250 (25.0%)", "300 (30.0%)")
    assert table["ward", "rare values"][-1] == table["ward", "east"][-1] == HIDDEN
    assert "Smith" not in str(table)
    assert "published" not in str(table)
    with pytest.raises(InputError, match="--outcome has no meaning for --task table"):
        describe(Options(label="y", outcome=("250",)))


@pytest.mark.slow
def test_every_demo_is_labelled_and_needs_no_torch(tmp_path):
    program = """if True:
        import sys
        from studies.commands.describe import main
        for task in ("diagnosis", "ad_progression", "icu_death"):
            main(["--task", task])
        print({"torch", "ray"} & set(sys.modules))"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ran.stdout.endswith("set()\n")
    tables = [path.read_text() for path in tmp_path.glob("runs/cohort-*-demo.csv")]
    assert [("SYNTHETIC" in table, "published" in table) for table in tables] == [(True, False)] * 3
