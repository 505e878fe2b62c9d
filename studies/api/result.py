"""A stored study, as Python objects."""

import html
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ehr_models.errors import InputError
from studies.api.frames import as_files
from studies.engine.storage.folder import ORIGIN, Folder

if TYPE_CHECKING:
    import optuna

FEWEST_SCORED = 20  # fewer samples are predicted to be looked at, not to be scored


class Result:
    """What a study has found. It reads the study's folder whenever it is asked, and changes nothing there."""

    def __init__(self, path: Path, classes: tuple[type, ...] = ()) -> None:
        self.path, self._folder, self._classes = path, Folder(path), classes
        self._origin = ""
        self._folder.read_manifest()

    @property
    def summary(self) -> dict[str, Any]:
        if not self._folder.summary.exists():
            raise InputError(
                f"The study {self._folder.name!r} has not finished. Run it again; `trials` works meanwhile."
            )
        return json.loads(self._folder.summary.read_text())

    @property
    def best_params(self) -> dict[str, Any]:
        """Every setting of the winner."""
        return self._of_search("best")["params"]

    @property
    def test(self) -> dict[str, dict[str, float]]:
        """Each metric's "mean", "sd", "low" and "high", for the winner."""
        return self._of_search("test")

    @property
    def trials(self) -> pd.DataFrame:
        from studies.engine.report.trials import trials_frame

        return trials_frame(self.path)

    @property
    def optuna_study(self) -> "optuna.Study":
        """A copy of the search in memory, for Optuna's plots and analyses."""
        from studies.engine.storage.record import Record

        with Record.reading(self._folder) as record:
            return record.copy_of("search")

    def predict(self, data: Any, *, top: int = 20, next_visit: bool = False) -> pd.DataFrame:
        """The winner's predictions for a DataFrame or an array, or for files as `ehr-study predict` reads them."""
        from ehr_models.trained.mplite import TrainedMPLite
        from studies.commands.predict import score
        from studies.engine.storage.split import load_split
        from studies.ipdm.new_rows import score_frame
        from studies.serving.scored import Request
        from studies.serving.seen import find_seen

        model = self._trained()
        if isinstance(data, str | os.PathLike | Mapping):
            with as_files(data, self.path) as path:
                scored = score(model, Request(data=Path(path), top=top, next_visit=next_visit))
        elif isinstance(model, TrainedMPLite):
            return model.answer(data, top)
        elif model.features:
            scored = score_frame(model, pd.DataFrame(data))
        else:
            return model.answer(data)
        for warning in scored.warnings:
            warnings.warn(warning, stacklevel=2)
        seen = find_seen(scored.labelled, load_split(self._folder)).samples if scored.labelled else None
        if seen is not None and len(seen) >= FEWEST_SCORED and seen.any():
            warnings.warn(
                f"{seen.sum():,} of the {len(seen):,} samples with an answer are of the study's training or validation "
                "patients, who flatter any score. `ehr-study predict` scores them apart.",
                stacklevel=2,
            )
        return scored.rows

    def _trained(self) -> Any:
        from ehr_models.trained.folder import load_trained
        from studies.serving.packaging import TRAINED

        origin = (self._folder.saved_model() / ORIGIN).read_text()
        if origin != self._origin:  # the study may have gone on to a new winner
            self._origin, self._model = origin, load_trained(self._folder.model / TRAINED, self._classes)
        return self._model

    def _of_search(self, field: str) -> Any:
        if "best" not in (summary := self.summary):
            raise InputError(f"{self._folder.name!r} is a table or a set of experiments. Its scores are in `summary`.")
        return summary[field]

    def __repr__(self) -> str:
        verdict = self._folder.verdict
        headline = verdict.read_text("utf-8").partition("\n")[0].strip("*") if verdict.exists() else "not finished"
        return f"<Result {self._folder.name!r}: {html.unescape(headline)}>"

    def _repr_html_(self) -> str | None:
        """The report, in a frame that keeps its styles from the notebook's."""
        if not self._folder.report.exists():
            return None
        page = html.escape(self._folder.report.read_text("utf-8"))
        return f'<iframe sandbox title="Report" srcdoc="{page}" style="width: 100%; height: 720px; border: 0"></iframe>'


def load(path: str | os.PathLike[str]) -> Result:
    """The study in this folder, which may still be running."""
    result = Result(Path(path).expanduser().resolve())
    if doubt := Folder(result.path).doubt_about_labels():
        warnings.warn(doubt, stacklevel=2)
    return result
