"""Planted identifiers and values stay in private/ and the cache, whatever else a study writes, sends or prints."""

import re
import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ehr_models.data.tabular.encoding import fit_columns
from ehr_models.data.tabular.records import Feature, Records
from ehr_models.metrics import ClassTargets
from studies import ipdm_search, mplite_search
from studies.engine.errors import StudyFailed
from studies.engine.storage.record import Record
from tests.studies.serving.winners import OUTLIER, RARE_CATEGORY, SECRET_FOLDER, search

PLANTED = {
    "patient": "MRNQX",
    "visit": "ENCQX",
    "path": SECRET_FOLDER,
    "category": RARE_CATEGORY,
    "outlier": str(int(OUTLIER)),
}


def found_in(content, values=()):
    """The kinds of planted things in these bytes: as text of any case, in NumPy's text, or within a PDF or a zip."""
    for start in re.finditer(rb"stream\r?\n", content):
        with suppress(zlib.error):
            content += zlib.decompressobj().decompress(content[start.end() :])
    text = content.replace(b"\0", b"").lower()
    # A number counts only where it starts one: scores and times have many digits.
    found = {
        kind
        for kind, mark in PLANTED.items()
        if re.search(rb"(?<![\w.])" * mark.isdigit() + mark.lower().encode(), text)
    }
    numbers = set(re.findall(rb"\d+\.\d{5}", text))
    found |= {"value" for value in values if f"{value:.7f}"[:-2].encode() in numbers}
    return found | ({"date"} if re.search(rb"217\d-\d\d-\d\d", text) else set())


def leaks(folder, values=()):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): kinds for path in files if (kinds := found_in(path.read_bytes(), values))
    }


def failing(script, failures):
    """The script's study, but the first trials fail with an error that quotes a patient."""

    def describe(options, progress):
        study, left = script.study(options, progress), iter(range(failures))

        def build(setup):
            if next(left, None) is not None:
                raise ValueError(f"cannot use {setup.train.patients[0]}, whose value is {OUTLIER}")
            return study.build(setup)

        return replace(study, build=build)

    return describe


@pytest.mark.slow
@pytest.mark.parametrize("script", [mplite_search, ipdm_search], ids=["mplite", "ipdm"])
def test_nothing_planted_leaves_the_private_folder(tmp_path, capfd, visits, table_flags, script):
    flags = {"data": visits} if script is mplite_search else table_flags
    values = () if script is mplite_search else pd.read_csv(flags["data"])[["pulse", "ferritin"]].stack().dropna()
    done = search(script, tmp_path, mlflow=True, name="study", describe=failing(script, 1), **flags)
    assert done.summary["trials"]["failed"] == 1
    assert (tmp_path / "mlflow.db").exists()
    assert {"MLmodel", "report.html", "facts.json"} <= {path.name for path in (tmp_path / "artifacts").rglob("*")}

    found = leaks(tmp_path, values)
    assert {name: kinds for name, kinds in found.items() if not name.startswith(("study/private/", "cache/"))} == {}
    assert found_in("".join(capfd.readouterr()).encode(), values) == set()

    # The search does find them where they belong.
    (failed,) = (run for run in Record.in_file(done.folder.journal).runs if run.state == "failed")
    assert found["study/private/split.csv"] == found["study/private/test_answers.npz"] == {"patient"}
    assert found["study/private/invocation.json"] == {"path"}
    assert found[f"study/private/errors/{failed.id}.txt"] == {"patient", "outlier"}
    inputs = set().union(*leaks(visits if script is mplite_search else flags["data"].parent, values).values())
    assert inputs == (
        {"patient", "visit", "date"} if script is mplite_search else {"patient", "category", "outlier", "value"}
    )


@pytest.mark.slow
def test_a_study_whose_trials_all_fail_shows_the_error_only_to_its_user(tmp_path, visits):
    with pytest.raises(StudyFailed, match="cannot use MRNQX"):
        search(mplite_search, tmp_path, mlflow=True, name="study", data=visits, describe=failing(mplite_search, 9))
    assert [name for name in leaks(tmp_path) if not name.startswith(("study/private/", "cache/"))] == []


@pytest.mark.parametrize("patients", [3, 9, 11, 200])
def test_scaling_keeps_no_value_of_a_single_patient(patients):
    values = np.random.default_rng(0).normal(100, 10, (patients, 1))
    values[0] = OUTLIER
    rows = np.repeat(np.arange(patients), 6)  # many rows of one patient are still one patient
    targets = ClassTargets(rows % 2, ("no", "yes"))
    records = Records(patients=rows, values=values[rows], features=(Feature("a", "a"),), targets=targets, groups={})
    (column,) = fit_columns(records)
    kept = np.array([*column.cuts, *column.limits, column.centre, column.scale])
    assert np.abs(kept - values).min() > 1e-6
    assert kept.max() < 200
