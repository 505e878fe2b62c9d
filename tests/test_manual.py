"""The manual's examples, read from its pages and run on small made-up data. Any that is not run says why here."""

import os
import re
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from string import Template
from unittest import mock

import mlflow
import pandas as pd
import pytest

from ehr_models.data.adni_synthetic import write_adni
from ehr_models.data.icu_synthetic import write_icu
from ehr_models.data.synthetic import write_mimic
from ehr_models.data.table import load_table
from ehr_models.data.visits.description import read_description
from ehr_models.data.visits.plain_columns import ROLE_NAMES, SEVERAL
from studies import cli
from studies.ipdm.experiments.options import FULL, REDUCED
from tests.ehr_models.ipdm.miniature import SMALL, save_model
from tests.studies.inline import inline
from tests.studies.made_up import evidence_of, trial
from tests.studies.serving.winners import write_table, write_visits

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
RUN_ELSEWHERE = {
    "own-models.md": "tests/studies/test_own_models.py",
    "tutorial.md": "tests/studies/api",
    "api.md": "tests/studies/api",
}
NOT_RUN = {
    r"(make|pip|source) ": "installs or tests the project; see tests/test_install.py",
    r"(export|read) ": "sets a variable",
    r"python (-m benchmarks|benchmarks/)": "a benchmark, which takes minutes or a GPU",
    r"ray |\[ -e ~/ray_": "needs a cluster; see tests/studies/engine/test_cluster.py",
    r"python -m mlflow_server |(?s:.*)AuthServiceClient": "starts or needs a server; see tests/mlflow_server",
    r"(sudo -u postgres|pg_dump|pg_restore|aws s3) ": "needs PostgreSQL and S3; see tests/mlflow_server/test_team.py",
    r"(\w+=\w+ )?mlflow |curl |optuna-dashboard ": "another project's command, which starts or needs a server",
    r"patient,split\n": "a file's layout; see tests/ehr_models/data/test_splits.py",
    r"\[CLS\] |\w+ = |K [=>] 1: ": "a prompt or a formula",
}
ONLY_PARSED = {
    r"://|--address |^ehr-study submit": "names a host, which no test may contact",
    r" /\w": "names a path on a cluster; see tests/studies/engine/test_slurm.py",
    r"^ehr-study fetch": "downloads; see tests/studies/engine/test_cluster_plans.py",
    r"^ehr-study ui": "serves until it is stopped; see tests/mlflow_server/test_local.py",
    r"^ehr-study mplite-table$": "the whole demo; see tests/studies/test_mplite_table.py",
    r"^ehr-study ipdm-experiments(?!.* --experiment )": "all eleven; see tests/studies/test_ipdm_experiments.py",
}
SEARCH = "--trials 1 --epochs 1 --finalists 1 --final-seeds 1 --no-confirm"
BUDGETS = {
    "mplite-search": SEARCH,
    "ipdm-search": f"{SEARCH} --final-seeds 0",
    "mplite-table": "--epochs 1 --seeds 1 --backbone gru",
    "ipdm-experiments": "--trials 1 --epochs 1 --seeds 1 --model ipdm logistic_regression",
}
BLOCK = re.compile(r"^ *```(\w*)\n((?s:.*?))^ *```$|(?<=\n\n)((?: {4,}\S.*\n+)+)", re.MULTILINE)


def commands(script):
    """Each as `ehr-study` spells it, with the script's variables filled in. A loop takes its first turn."""
    variables = {}
    for line in map(str.strip, script.replace("\\\n", "").splitlines()):
        if found := re.fullmatch(r'(\w+)="(.*)"', line) or re.fullmatch(r"for (\w+) in (\S+) .*; do", line):
            variables[found[1]] = found[2]
        elif line and line != "done" and not line.startswith("#"):
            line = " ".join(Template(line).safe_substitute(variables).partition(" #")[0].split())
            yield re.sub(r"^python studies/([a-z]+)_(\w+)\.py", r"ehr-study \1-\2", line.removeprefix("exec "))


def examples():
    found = {}
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        if page.name not in RUN_ELSEWHERE:
            for language, fenced, indented in BLOCK.findall(page.read_text()):
                shell = language in ("", "sh", "bash")
                for text in commands(fenced or indented) if shell else [fenced]:
                    name = f"{page.stem}: {text if shell else language}"
                    found.setdefault(text, pytest.param("sh" if shell else language, text, id=name))
    return list(found.values())


def ehr_study(*words):
    with mock.patch.object(sys, "argv", ["ehr-study", *words]), mock.patch("studies.engine.command.prepare_process"):
        cli.main()


def parse(*words):
    with mock.patch("studies.engine.command._explaining") as body:
        ehr_study(*words)
    getattr(body.call_args.args[1], "check", lambda: None)()
    if words[0] == "submit" and "--" in words:
        parse(*words[words.index("--") + 1 :])


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Works in a folder with the files and studies that the manual names, and maps its other words to them."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "RAY_"))}
    with (
        chdir(tmp_path_factory.mktemp("manual")),
        mock.patch.dict(os.environ, ours, clear=True),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        for name in ("mimic", "mimic-iii", "mimic-iv", "mimic-iii-1.4", "mimic-iv-3.1"):
            write_mimic(Path(name), patients=400, labs_per_visit=5, seed=len(name))
        diagnoses = write_visits(Path("my-tables")) / "diagnoses.csv"
        coded = pd.read_csv(diagnoses, dtype=str)
        coded.assign(code=coded.code.map({"25000": "E119", "4019": "I10"}).fillna("N179"), system=10).to_csv(diagnoses)
        write_icu(Path("icu"), stays=60, mean_hours=8)
        write_adni(Path("ADNIMERGE.csv"), subjects=100)
        table = pd.read_csv(write_table(Path("made-up/table.csv"), patients=120))
        table[::2].rename(columns={"mrn": "patient_id"}).assign(length_of_stay=3).to_csv("stays.csv", index=False)
        table.drop(columns="mrn").to_csv("icu_stays.csv", index=False)
        for name in (FULL["plm"], REDUCED["plm"]):  # a folder of that name is read in place of the hub's model
            save_model(Path(name), **SMALL)
        Path("studies").symlink_to(ROOT / "studies")
        search = "mplite-search", *SEARCH.split(), "--data", "mimic"
        with inline(mlflow=True):
            ehr_study(*search)
        with inline():
            for backbone in ("dipole", "gru"):
                ehr_study(*search, "--name", f"with-{backbone}", "--backbone", backbone)
        Path("runs/mplite-diagnosis-demo").symlink_to("with-gru")
        (run,) = mlflow.MlflowClient("sqlite:///runs/mlflow.db").search_runs(["1"], "tags.record_id = 'trial-0'")
        yield {"DIR": "mimic", "NAME": "mplite-diagnosis", "RUN_ID": run.info.run_id}


def run_command(text, stand_ins, out):
    name, *words = (stand_ins.get(word, word) for word in shlex.split(text)[1:])
    parse(name, *words)
    if any(re.search(pattern, text) for pattern in ONLY_PARSED):
        return
    if name in BUDGETS:  # the last of a repeated flag counts
        words += [*BUDGETS[name].split(), "--out", str(out)]
        words += ["--tune", "1"] * ("--tune" in words) + ["--data", "icu"] * ("icu_death" in words)
        words += ["--dry-run"] * ("--data" not in words)  # the demos are larger
    with inline():
        ehr_study(name, *words)
    assert name not in BUDGETS or "--dry-run" in words or list(out.glob("*/report.html"))


def run_python(text):
    names = {"data": load_table(Path("stays.csv"), label="outcome", subject="patient_id")}
    exec(text.replace("trials=30", "trials=3, epochs=3, confirm=False"), names)
    if view := names.get("widths"):
        trials = [trial({"width": 4}, 0.6), trial({"width": 8}, 0.8)]
        assert "0.800 with width 8" in view(evidence_of({"width": [4, 8]}, trials)).finding


def read_toml(text, out):
    (file := out / "example.toml").write_text(text)
    if "[visits]" in text:  # test_exports.py reads tables by each of its keys
        assert read_description(file, ROLE_NAMES, SEVERAL).of("visits")["file"]
        return
    if "[sets]" in text:
        flags = "ipdm-search --data ADNIMERGE.csv --features"
    else:
        flags = "mplite-search --data mimic" + " --backbone dipole" * ("backbone =" not in text) + " --space"
    ehr_study(*flags.split(), str(file), "--out", str(out), "--dry-run")


@pytest.mark.parametrize(("language", "text"), examples())
def test_example(language, text, stand_ins, tmp_path):
    if text.startswith("ehr-study "):
        run_command(text, stand_ins, tmp_path)
    elif language == "toml":
        read_toml(text, tmp_path)
    elif language == "python" and "://" not in text:
        run_python(text)
    elif language != "text":  # a diagram, or output
        assert any(re.match(pattern, text) for pattern in NOT_RUN), "Run this example, or give a reason in NOT_RUN."
