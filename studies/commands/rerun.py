"""`ehr-study rerun`."""

from __future__ import annotations

import os
import re
from contextlib import chdir, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from ehr_models.errors import InputError
from studies.engine.command import command
from studies.engine.options import refuse_password
from studies.engine.storage.folder import ORIGIN, Folder, folders_under, only_one, write_json

if TYPE_CHECKING:
    from studies.engine.storage.record import Run


@dataclass(frozen=True, kw_only=True)
class Options:
    """Train a search's run again on this machine, and compare its validation scores. The study is unchanged."""

    run_id: Positional[str]
    """MLflow's run id, or the run's record_id tag, such as trial-7."""
    out: Path = Path("runs")
    """The folder that the study was given as --out."""
    name: str | None = None
    """The study. Needed for a record id, if --out holds several."""
    tracking_uri: str | None = None
    """An MLflow server. Default: MLFLOW_TRACKING_URI, else mlflow.db under --out."""
    data: Path | None = None
    """The study's data, if it has moved."""
    save_model: Path | None = None
    """A new folder, in which to save the run as an MLflow model."""


def rerun(options: Options) -> dict[str, float]:
    """Returns the validation scores."""
    refuse_password("--tracking-uri", options.tracking_uri, "set MLFLOW_TRACKING_PASSWORD")
    if options.save_model and options.save_model.exists():
        raise InputError(f"{options.save_model} exists. Give --save-model a new folder.")
    # Imported here so that --help is quick.
    from studies.engine.rerun import retrain
    from studies.engine.session.display import Display
    from studies.engine.storage.invocation import load_invocation

    folder, run = _find(options)
    if options.save_model and run.fold:
        raise InputError(
            f"{run.id} is a run of fold {run.fold}, and is only scored. Save one of the search on everyone."
        )
    invocation = load_invocation(folder)
    flags = replace(invocation.options, data=options.data.absolute()) if options.data else invocation.options
    model = options.save_model and options.save_model.absolute()
    with Display() as display, chdir(invocation.started_in) if invocation.started_in.is_dir() else nullcontext():
        if getattr(flags, "data", None) and not flags.data.exists():
            raise InputError(f"The study's data is not at {flags.data}. Say where it is with --data.")
        study = invocation.describe(flags, display.progress)
        folder.check_data(same := study.data.fingerprint == folder.read_manifest()["identity"]["data_fingerprint"])
        if not same:
            raise InputError("This is not the data, or the split, that the study had. Give --data the original.")
        if run.fold:
            study = invocation.describe(replace(flags, fold=run.fold), display.progress)
        display.say(f"{folder.name}, {run.name}{' (SYNTHETIC data)' * study.data.synthetic}")
        state, valid = retrain(study, flags, run, display.progress, model)
        display.say("\n".join(_comparison(run, state, valid)))
        if model:
            write_json(model / ORIGIN, {"study_id": folder.read_manifest()["id"], "record_id": run.id})
            display.say(f"Model: {model}")
    return valid


def _find(options: Options) -> tuple[Folder, Run]:
    from studies.engine.jobs import KINDS
    from studies.engine.storage.record import Record
    from studies.engine.tracking.client import Client

    folders = [one for one in folders_under(options.out.resolve(), options.name) if one.manifest.exists()]
    record_id = options.run_id
    if not re.fullmatch(r"[a-z]+-\d+", record_id):
        with Client(options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"), options.out).reading() as link:
            tags = link.get_run(options.run_id).data.tags
        record_id = tags.get("record_id", "")
        folders = [one for one in folders if one.read_manifest()["id"] == tags.get("study_id")]
    if not folders:
        raise InputError(f"No study under {options.out} has that run. Give --out the folder that its study was given.")
    with Record.reading(folder := only_one(folders)) as record:
        for run in record.runs:
            if run.id == record_id and run.kind in KINDS:
                return folder, run
    raise InputError(f"{options.run_id} is no trial, finalist or final seed of {folder.name!r}. Give the id of one.")


def _comparison(run: Run, state: str, valid: dict[str, float]) -> list[str]:
    lines = [f"{'Validation':24}{'recorded':>12}{'now':>12}"] if valid else []
    lines += [f"  {name:22}{run.valid.get(name, float('nan')):12.6f}{score:12.6f}" for name, score in valid.items()]
    if state != run.state:
        return [*lines, f"The run is recorded as {run.state}, and is now {state}."]
    if repr(valid) == repr(run.valid):  # undefined scores are equal too
        return [*lines, f"The run is {state} again" + ", with the same scores" * bool(valid) + "."]
    return [*lines, "The scores differ. They repeat exactly only on a CPU, with the same code, libraries and cores."]


def main(argv: list[str] | None = None) -> None:
    command(Options, rerun, argv)
