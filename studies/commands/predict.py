"""`ehr-study predict`."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from ehr_models.errors import InputError
from studies.commands.outputs import refuse_to_replace, refuse_to_replace_page, signed
from studies.engine.command import command
from studies.engine.options import refuse_password
from studies.engine.storage.folder import ORIGIN, Folder

if TYPE_CHECKING:
    import pandas as pd

    from studies.serving.scored import Labelled, Request, Scored
    from studies.serving.seen import Seen

Metrics = dict[str, dict[str, float]]
# A column that a user has added shows that the file holds work of theirs.
OUR_HEADER = (
    r"patient,predicts,(rank,code,description,)?probability,(prediction,)?unknown_codes(,observed)?"
    r"|((line|row|patient|visit|stay|hours_in_icu),)+prediction,(probability_.*,)?unknown_categories(,observed)?"
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Score new patients on this machine with a study's winner, and measure it where the data has the answers."""

    model: Positional[str]
    """A study's folder or name, a model's folder, or an MLflow URI such as models:/NAME/1 or runs:/ID/model."""
    data: Path
    """The patients, in any form that the model's search reads."""
    out: Path
    """The CSV file to write. It holds patient data."""
    report: Path | None = None
    """An HTML file to write: an external validation, on the patients who are new to the model."""
    label: str | None = None
    """A table's column of answers, if the study's data called it otherwise."""
    top: int = 20
    """Next-visit diagnoses: how many codes to list for each patient."""
    next_visit: bool = False
    """MPLite: forecast everyone's next visit. Otherwise a returning patient's last visit is held out and predicted."""
    studies: Path = Path("runs")
    """The folder that the study was given as --out. Names, URIs and the model's own patients are looked up there."""
    tracking_uri: str | None = None
    """An MLflow server. Default: MLFLOW_TRACKING_URI, else mlflow.db under --studies."""
    cpus: int | None = None
    """CPU cores for reading the data. Default: all."""


def predict(options: Options) -> Metrics:
    """Write the predictions, and return each metric with its interval, for the patients who are new to the model."""
    _check(options)
    # Imported here so that --help is quick.
    from ehr_models.trained.folder import load_trained
    from studies.engine.session.display import Display
    from studies.engine.storage.split import load_split
    from studies.serving.scored import Request
    from studies.serving.seen import find_seen

    with Display() as display:
        with _trained_folder(options) as folder:
            model, study = load_trained(folder), _study_of(folder.parent, options.studies)
        facts = model.facts
        display.say(f"{facts['model']} for {facts['task']}, from {facts['data']}{_label(facts['synthetic'])}.")
        request = Request(
            data=options.data,
            top=options.top,
            next_visit=options.next_visit,
            label=options.label,
            describe=bool(options.report),
            cpus=options.cpus,
            progress=display.progress,
        )
        scored = score(model, request)
        _write_csv(scored.rows, options.out)
        display.say(f"Predictions for {scored.samples:,} samples{_label(scored.synthetic)}: {options.out}")
        seen, metrics, lines = None, Metrics(), ["There are no answers to score."]
        if scored.labelled:
            seen = find_seen(scored.labelled, load_split(study) if study else None)
            metrics, lines = _measured(scored.labelled, seen, facts)
        display.say("\n".join([*scored.notes, *scored.caveats, *scored.warnings, *lines]))
        if options.report:
            _write_report(scored, seen, facts, metrics, options.report)
            display.say(f"Report: {options.report}")
    return metrics


def score(model: Any, request: Request) -> Scored:
    from ehr_models.trained.mplite import TrainedMPLite
    from studies.ipdm.new_rows import score_rows
    from studies.mplite.new_visits import score_visits

    return score_visits(model, request) if isinstance(model, TrainedMPLite) else score_rows(model, request)


def _label(synthetic: bool) -> str:
    return " (SYNTHETIC data)" * synthetic


def _check(options: Options) -> None:
    refuse_password("--tracking-uri", options.tracking_uri, "set MLFLOW_TRACKING_PASSWORD")
    for flag in ("top", "cpus"):
        if (value := getattr(options, flag)) is not None and value < 1:
            raise InputError(f"--{flag} is {value}; give at least 1.")
    if options.out.is_dir() or options.out.suffix.lower() != ".csv":
        raise InputError(f"--out is {options.out}. Name a file that ends in .csv, such as predictions.csv.")
    if options.out.exists() and options.out.resolve().is_relative_to(options.data.resolve()):
        raise InputError(f"--out would replace {options.out}, which is part of --data. Name another file.")
    refuse_to_replace(options.out, "--out", lambda header: bool(re.fullmatch(OUR_HEADER, ",".join(header))))
    if options.report and (options.report.is_dir() or options.report.suffix.lower() != ".html"):
        raise InputError(f"--report is {options.report}. Name a file that ends in .html, such as validation.html.")
    if options.report:
        refuse_to_replace_page(options.report, "--report")


@contextmanager
def _trained_folder(options: Options) -> Iterator[Path]:
    """Only a model's JSON and safetensors are read, by the installed code. Its own code is never run."""
    from ehr_models.trained.folder import FACTS
    from studies.engine.tracking.client import Client
    from studies.serving.packaging import TRAINED

    with TemporaryDirectory() as scratch:
        if options.model.startswith(("models:/", "runs:/")):
            uri = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
            with Client(uri, options.studies).reading() as link:
                path = link.download(options.model, Path(scratch))
        else:
            path = next(filter(Path.is_dir, (Path(options.model), options.studies / options.model)), Path(scratch))
        if (study := Folder(path)).manifest.exists():
            path = study.saved_model()
        if (path / TRAINED / FACTS).exists():
            yield path / TRAINED
        elif (path / "MLmodel").exists():
            raise InputError(
                f"{options.model} was not saved by one of this product's searches, and loading it would run its code. "
                "If you trust it, use mlflow.pyfunc.load_model."
            )
        else:
            raise InputError(
                f"{options.model} is no model. Give a study's folder, such as runs/mplite-diagnosis, its model folder, "
                "or a URI that starts with models:/ or runs:/."
            )


def _write_csv(rows: pd.DataFrame, path: Path) -> None:
    from ehr_models.storage import replacing
    from studies.engine.report.tables import spreadsheet_cell

    for name in rows.select_dtypes(exclude="number"):
        rows[name] = rows[name].map({cell: spreadsheet_cell(cell) for cell in rows[name].dropna().unique()})
    with replacing(path) as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
        rows.to_csv(text, index=False)


def _study_of(model: Path, studies: Path) -> Folder | None:
    """The study that saved the model: the one around it, or one under `studies`."""
    if not (model / ORIGIN).exists():
        return None
    wanted = json.loads((model / ORIGIN).read_text())["study_id"]
    for study in map(Folder, (*model.resolve().parents[:2], *sorted(studies.glob("*/")))):
        with suppress(InputError, OSError):  # no study, or another user's
            if study.read_manifest().get("id") == wanted and study.private.is_dir():
                return study
    return None


def _measured(labelled: Labelled, seen: Seen, facts: Mapping[str, Any]) -> tuple[Metrics, list[str]]:
    """The metrics of the patients who are new to the model, and lines that also show the others'."""
    if seen.samples is None:
        metrics, lines = _scores(labelled, facts, "with an answer")
        return metrics, [*lines, _how_new(seen)]
    metrics, lines = {}, ["\nNo patient with an answer is new to the model, so there is no fair score."]
    if not seen.samples.all():
        metrics, lines = _scores(labelled.take(~seen.samples), facts, "of patients who are new to the model")
    if not seen.samples.any():
        return metrics, [*lines, _how_new(seen)]
    flattering = _scores(labelled.take(seen.samples), facts, "of its training and validation patients")[1]
    return metrics, [
        *lines,
        *flattering,
        f"These scores are too high for new patients. The patients were found {seen.how}.",
    ]


def _how_new(seen: Seen) -> str:
    if seen.samples is None:
        return (
            f"The patients whom the model was trained or chosen on cannot be told apart: {seen.how}.\n"
            "If any are among these, the scores are too high."
        )
    if not seen.samples.any():
        return f"None of the study's training or validation patients was found {seen.how}."
    return (
        f"Some of the study's training or validation patients were found {seen.how}, and are left out. "
        "The data overlaps the study's own, so this is not an independent validation."
    )


def _scores(labelled: Labelled, facts: Mapping[str, Any], which: str) -> tuple[Metrics, list[str]]:
    from studies.engine.evaluation.intervals import estimates
    from studies.engine.evaluation.risks import measure_risks
    from studies.engine.report.words import with_interval
    from studies.serving.validation import risks_of

    measured = estimates(labelled.targets, labelled.patients, [labelled.predictions], seeded=False)
    metrics, alarm = {name: estimate.summary() for name, estimate in measured.items()}, ""
    if risks := risks_of(labelled, facts):
        metrics |= measure_risks(labelled, risks)
        alarm = f", with an alarm from a risk of {risks.threshold or 0.5}"
    return metrics, [
        f"\nScores on the {len(labelled.targets):,} samples {which} (95% intervals over patients){alarm}:",
        *(f"  {name:22}{with_interval(one)}" for name, one in metrics.items()),
    ]


def _write_report(scored: Scored, seen: Seen | None, facts: Mapping[str, Any], metrics: Metrics, path: Path) -> None:
    from ehr_models.storage import replacing
    from studies.engine.report.page import render
    from studies.serving.validation import validation_page

    if not (scored.labelled and seen and metrics):
        why = "no patient with an answer is new to the model" if seen else "the data holds no answers"
        remedy = "Give other patients" if seen else "For a table, name their column with --label"
        raise InputError(f"The predictions are written, but there is no report: {why}. {remedy}.")
    new = scored.labelled if seen.samples is None else scored.labelled.take(~seen.samples)
    page = validation_page(new, facts, metrics, [_how_new(seen), *scored.caveats, *scored.warnings], scored.synthetic)
    with replacing(path) as file:
        file.write(signed(render(page)[0].encode()))


def main(argv: list[str] | None = None) -> None:
    command(Options, predict, argv)
