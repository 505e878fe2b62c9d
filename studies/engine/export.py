"""Saves a study's winner and baselines as models that work without the study."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ehr_models.errors import InputError
from ehr_models.storage import partial_name
from studies.engine.evaluation.arms import SAVED, Arm, ArmResult
from studies.engine.session.session import Session
from studies.engine.storage.answers import valid_predictions
from studies.engine.storage.folder import ORIGIN, Folder, write_json
from studies.engine.storage.record import Run
from studies.engine.study import Export, Study


def export_winner(session: Session, study: Study, run: Run) -> None:
    if study.export:
        _export(session, study.export, run, session.folder.weights(run.id), session.folder.model)


def export_baselines(session: Session, rivals: Sequence[ArmResult[Arm]]) -> None:
    """Each one's first final seed. They stay in the study's folder, since an estimator may quote patients' values."""
    folder = session.folder
    for rival in rivals:
        export, place = rival.arm.study.export_of(rival.arm.baseline), folder.baselines / rival.arm.name
        run = next((run for run in rival.runs[:1] if run in rival.complete), None)
        with staging(folder.private / "baseline") as scratch:
            if export and run and (weights := _weights_of(folder, run, scratch)).exists():
                _export(session, export, run, weights, place)
            else:
                folder.inventory.remove(place)


def _weights_of(folder: Folder, run: Run, scratch: Path) -> Path:
    with np.load(folder.predictions(run.id)) as stored:
        arrays = {name.removeprefix(SAVED): stored[name].copy() for name in stored if name.startswith(SAVED)}
    if not arrays:
        return folder.weights(run.id)
    save_file(arrays, scratch / "weights")
    return scratch / "weights"


def _export(session: Session, export: Export, run: Run, weights: Path, place: Path) -> None:
    folder = session.folder
    origin = {"study_id": folder.read_manifest()["id"], "record_id": run.id}
    if folder.model_origin(place).items() >= origin.items() and folder.model_files(place):
        return
    with staging(place) as staged:
        try:
            export(run.settings, weights, staged, valid_predictions(folder, run.id))
            files = [*filter(Path.is_file, staged.rglob("*")), staged / ORIGIN]
            write_json(staged / ORIGIN, origin | {"files": len(files)})
        except InputError as error:  # the study's answer stands without a model, but not beside a former winner's
            session.display.say(f"No model was saved{f' for {place.name}' * (place != folder.model)}. {error}")
            files = []
        # A model without its origin is saved again, so that file goes first and comes last.
        folder.inventory.remove(place / ORIGIN)
        folder.inventory.remove(place)
        for path in files:
            folder.inventory.move_in(path, place / path.relative_to(staged))


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A new folder beside `path`, in which to complete what is then moved there."""
    staged = partial_name(path)
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)
