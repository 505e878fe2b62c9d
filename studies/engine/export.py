"""Saves a study's winner as a model that works without the study."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ehr_models.errors import InputError
from ehr_models.storage import partial_name
from studies.engine.session.session import Session
from studies.engine.storage.folder import ORIGIN, write_json
from studies.engine.storage.record import Run
from studies.engine.study import Study


def export_winner(session: Session, study: Study, run: Run) -> None:
    folder = session.folder
    origin = {"study_id": folder.read_manifest()["id"], "record_id": run.id}
    if study.export is None or (folder.model_origin().items() >= origin.items() and folder.model_files()):
        return
    with staging(folder.model) as staged:
        try:
            study.export(run.settings, folder.weights(run.id), staged)
            files = [*filter(Path.is_file, staged.rglob("*")), staged / ORIGIN]
            write_json(staged / ORIGIN, origin | {"files": len(files)})
        except InputError as error:  # the study's answer stands without a model, but not beside a former winner's
            session.display.say(f"No model was saved. {error}")
            files = []
        # A model without its origin is saved again, so that file goes first and comes last.
        folder.inventory.remove(folder.model / ORIGIN)
        folder.inventory.remove(folder.model)
        for path in files:
            folder.inventory.move_in(path, folder.model / path.relative_to(staged))


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A new folder beside `path`, in which to complete what is then moved there."""
    staged = partial_name(path)
    staged.mkdir(parents=True)
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)
