"""Brings what earlier releases stored up to date."""

import csv
import html
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

READING = 2  # the version of the rules by which data is read. What was stored up to 0.3.0 names none.
READ_OTHERWISE = (
    "It was begun before release 0.4.0, which mended how data is read, so the same files may now give other labels, "
    "features or splits. Its results still open, but other data cannot be added to them. See the changelog."
)
RESULTS = ("summary.json", "report.html", "verdict.md", "exports/table.md")
MODEL_FILES = (
    *("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt", "pyfunc_model.py", "origin.json"),
    *("input_example.json", "serving_input_example.json", "code/ehr_models/**/*.py", "code/ehr_models/**/*.toml"),
    *("trained/facts.json", "trained/weights.safetensors", "trained/language-model-*/*"),
)
_EXPERIMENTS = (
    "baselines|radar|ablations|language_models|templates|stability|tsne|neighbours|unknown_features|zero_shot|"
    "few_(features|samples)(_(auroc|auprc|f1|accuracy|sensitivity|specificity))?"
)
EXPORTS = re.compile(
    "budget|calibration|cells|cohort|curves|decay_schedules|expert_load|gains|importance|isolation|seeds|settings|splits|"
    r"subgroups|templates|test_scores|threshold|time|trials|(table|gains)_data\d+_(sound|paper)_(plain|history)|"
    f"(ad_diagnosis|ad_progression|icu_death|table)_({_EXPERIMENTS})"
)


def results_without_inventory(study: Path) -> Iterator[Path]:
    """Up to 0.2.0 a study listed no results. An export is known by its name and its twin in the report."""
    for pattern in (*RESULTS, *(f"model/{name}" for name in MODEL_FILES)):
        yield from study.glob(pattern)
    report = "".join(path.read_text("utf-8", "replace") for path in study.glob("report.html"))
    headers = {html.unescape(re.sub("<.*?>", "", row)) for row in re.findall("<tr><th.*?</tr>", report)}
    exports = [path for path in study.glob("exports/*") if EXPORTS.fullmatch(path.stem)]
    for table in (path for path in exports if path.suffix == ".csv"):
        with table.open(encoding="utf-8", errors="replace") as file:
            columns = next(csv.reader([file.readline(10_000)]))
        bounds = {f"{column} {end}" for column in columns for end in ("low", "high")}  # the report has them in one cell
        header = "".join(column for column in columns if column not in bounds)
        if header in headers and table.with_suffix(".tex").exists():
            yield from (table, table.with_suffix(".tex"))
    sizes = [f"/MediaBox [ {box} ]".encode() for box in re.findall('viewBox="(.*?)"', report)]
    for figure in (path for path in exports if path.suffix == ".pdf"):
        if any(map(figure.read_bytes().__contains__, sizes)):
            yield figure


def doubt_about_labels(stored: Mapping[str, Any]) -> str:
    """What must be said of a summary, or of a model's facts, that an earlier release made from visits."""
    sources = " ".join([*stored.get("cohorts", ()), *[stored.get("data", "")] * (stored.get("model") == "MPLite")])
    if "reading" in stored:
        return ""
    if "MIMIC-IV" in sources or stored.get("cohort", {}).get("unmapped_icd10_rows"):
        return (
            "WRONG LABELS: this was made before release 0.4.0, which mapped some ICD-10 codes to the wrong ICD-9 codes "
            "and dropped others. Run the study again under a new --name before you rely on it."
        )
    if "plain tables" in sources or "MEDS" in sources:
        return (
            "This was made before release 0.4.0, and its labels are wrong if its data mixed ICD-9 with ICD-10, or had "
            "another fault that the changelog lists. The study's command resumes it only if the data reads as it did."
        )
    return ""


def with_label(run: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0 a trial's short name was stored only as the start of its long one."""
    return {"label": run["name"].partition(":")[0] if run["kind"] == "trial" else ""} | run
