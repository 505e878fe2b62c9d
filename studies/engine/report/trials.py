"""A study's trials, a row each."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from studies.engine.storage.folder import Folder
from studies.engine.storage.record import Record, Run

if TYPE_CHECKING:
    import pandas as pd


def trials_frame(study: str | Path) -> "pd.DataFrame":
    """The trials of the study in this folder, best first. It may still be running.

    Columns: trial, state, valid_METRIC at the best epoch, each searched setting, best_epoch, epochs_run, seconds,
    seed and error. An error's text may quote patients' values.
    """
    import pandas as pd

    folder = Folder(Path(study))
    with Record.reading(folder) as record:
        trials = _best_first([run for run in record.runs if run.kind == "trial" and not run.fold])
    errors = [path.read_text("utf-8") if (path := folder.error(run.id)).exists() else "" for run in trials]
    return pd.DataFrame(trial_rows(trials)).assign(error=errors)


def trial_rows(trials: Sequence[Run]) -> list[dict[str, Any]]:
    """Rows with the same keys, best first."""
    metrics = dict.fromkeys(metric for run in trials for metric in run.valid)
    searched = dict.fromkeys(key for run in trials for key in run.params)
    rows = []
    for run in _best_first(trials):
        first = {"trial": run.label, "state": run.state}
        first |= {f"valid_{metric}": run.valid.get(metric) for metric in metrics}  # type: ignore[misc]
        best_epoch = None if run.best_epoch is None else run.best_epoch + 1
        last = {"best_epoch": best_epoch, "epochs_run": len(run.curve), "seconds": run.seconds, "seed": run.seed}
        settings = {f"setting_{key}" if key in first | last else key: run.params.get(key) for key in searched}
        rows.append(first | settings | last)
    return rows


def _best_first(trials: Sequence[Run]) -> list[Run]:
    return sorted(trials, key=lambda run: (run.state == "complete", run.sort_key if run.valid else ()), reverse=True)
