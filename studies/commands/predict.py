"""`ehr-study predict`."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from ehr_models.errors import InputError
from studies.commands.outputs import refuse_to_replace
from studies.engine.command import command
from studies.engine.options import refuse_password
from studies.engine.storage.folder import ORIGIN, Folder

if TYPE_CHECKING:
    import pandas as pd

    from studies.serving.scored import Labelled, Request, Scored

# A column that a user has added shows that the file holds work of theirs.
OUR_HEADER = (
    r"patient,predicts,(rank,code,description,)?probability,unknown_codes(,observed)?"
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


def predict(options: Options) -> dict[str, dict[str, float]]:
    """Write the predictions, and return each metric with its interval, for the patients who are new to the model."""
    _check(options)
    # Imported here so that --help is quick.
    from ehr_models.trained.folder import load_trained
    from studies.engine.session.display import Display
    from studies.serving.scored import Request

    with Display() as display:
        with _trained_folder(options) as folder:
            model, study = load_trained(folder), _study_of(folder.parent, options.studies)
        facts = model.facts
        display.say(f"{facts['model']} for {facts['task']}, from {facts['data']}{_label(facts['synthetic'])}.")
        request = Request(
            data=options.data,
            top=options.top,
            next_visit=options.next_visit,
            cpus=options.cpus,
            progress=display.progress,
        )
        scored = score(model, request)
        _write_csv(scored.rows, options.out)
        display.say(f"Predictions for {scored.samples:,} samples{_label(scored.synthetic)}: {options.out}")
        labelled = scored.labelled
        metrics, lines = _measured(labelled, study) if labelled else ({}, ["There are no answers to score."])
        display.say("\n".join([*scored.notes, *scored.warnings, *lines]))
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


def _measured(labelled: Labelled, study: Folder | None) -> tuple[dict[str, dict[str, float]], list[str]]:
    """The metrics of the patients who are new to the model, and lines that also show the others'."""
    from studies.engine.storage.split import load_split
    from studies.serving.seen import find_seen

    seen = find_seen(labelled, load_split(study) if study else None)
    if seen.samples is None:
        metrics, lines = _scores(labelled, "with an answer")
        unknown = f"The patients whom the model was trained or chosen on cannot be told apart: {seen.how}."
        return metrics, [*lines, unknown, "If any are among these, the scores are too high."]
    metrics, lines = {}, ["\nNo patient with an answer is new to the model, so there is no fair score."]
    if not seen.samples.all():
        metrics, lines = _scores(labelled.take(~seen.samples), "of patients who are new to the model")
    if not seen.samples.any():
        return metrics, [*lines, f"None of the study's training or validation patients was found {seen.how}."]
    flattering = _scores(labelled.take(seen.samples), "of its training and validation patients")[1]
    return metrics, [
        *lines,
        *flattering,
        f"These scores are too high for new patients. The patients were found {seen.how}.",
    ]


def _scores(labelled: Labelled, which: str) -> tuple[dict[str, dict[str, float]], list[str]]:
    from studies.engine.evaluation.intervals import estimates
    from studies.engine.report.words import with_interval

    measured = estimates(labelled.targets, labelled.patients, [labelled.predictions], seeded=False)
    metrics = {name: estimate.summary() for name, estimate in measured.items()}
    return metrics, [
        f"\nScores on the {len(labelled.targets):,} samples {which} (95% intervals over patients):",
        *(f"  {name:22}{with_interval(one)}" for name, one in metrics.items()),
    ]


def main(argv: list[str] | None = None) -> None:
    command(Options, predict, argv)
