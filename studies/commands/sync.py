"""`ehr-study sync`."""

from dataclasses import dataclass
from pathlib import Path

from ehr_models.errors import InputError
from studies.engine.command import command
from studies.engine.errors import StudyFailed
from studies.engine.options import RunOptions
from studies.engine.storage.folder import folders_under, only_one, write_json


@dataclass(frozen=True)
class Options:
    """Copy a stored study's runs, report and kept weights to MLflow. It needs no data, and sends no patient's."""

    out: Path = Path("runs")
    """The folder that the study was given as --out."""
    name: str | None = None
    """The study. Needed if --out holds several."""
    tracking_uri: str | None = None
    """An MLflow server. Default: MLFLOW_TRACKING_URI, else mlflow.db under --out."""
    storage: str | None = None
    """The PostgreSQL database that holds the study's record, if it has moved."""


def sync(flags: Options) -> None:
    from studies.engine.storage.record import Record
    from studies.engine.tracking.mirror import STUDY_STATUSES, Mirror

    options = RunOptions(**vars(flags))
    options.check()
    folder = only_one(folders_under(options.out.resolve(), options.name))
    manifest = folder.read_manifest()
    with folder.locked(), Record.of(folder, manifest, options.storage) as record:
        if not record.runs:
            raise InputError(f"The study {folder.name!r} has no runs yet. Run it first.")
        status = folder.read_status()
        ending = STUDY_STATUSES.get(status.get("state", ""), "KILLED")
        if problem := Mirror(record, folder, options.mlflow_uri).close(ending):
            raise StudyFailed(f"MLflow could not be written: {problem}")
        if status.pop("unsent", False):
            write_json(folder.status, status)
    if folder.model_origin() and not folder.model_files():
        print("The model was not sent, as one of its files was edited or deleted. The study's command saves it anew.")
    print(f"MLflow is up to date with {folder.name!r}.")


def main(argv: list[str] | None = None) -> None:
    command(Options, sync, argv)
