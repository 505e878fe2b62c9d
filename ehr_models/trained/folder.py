"""A trained model's files."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from ehr_models.errors import InputError

if TYPE_CHECKING:
    from ehr_models.trained.mplite import TrainedMPLite
    from ehr_models.trained.tabular import TrainedOnTable

FORMAT = 1
FACTS, WEIGHTS = "facts.json", "weights.safetensors"


def save_trained(folder: Path, facts: Mapping[str, Any], weights: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / FACTS).write_text(json.dumps({"format": FORMAT, **facts}))
    shutil.copyfile(weights, folder / WEIGHTS)


def load_trained(folder: Path, classes: Iterable[type] = ()) -> "TrainedMPLite | TrainedOnTable":
    """A user's own class is taken from `classes` if it is there, and else imported."""
    try:
        facts = json.loads((folder / FACTS).read_text())
        if facts["format"] > FORMAT:
            raise InputError("The model was saved by a later release. Upgrade ehr-studies to use it.")
        weights = load_file(folder / WEIGHTS)
        # Each kind needs libraries that the others' requirements lack.
        if "own" in facts:
            from ehr_models.trained.own import TrainedOwn

            return TrainedOwn(facts, weights, classes)
        if "baseline" in facts:
            from ehr_models.trained.baselines import TableBaseline, VisitsBaseline

            return TableBaseline(facts, weights) if "columns" in facts else VisitsBaseline(facts, weights)
        if facts["model"] == "MPLite":
            from ehr_models.trained.mplite import TrainedMPLite

            return TrainedMPLite(facts, weights, classes)
        from ehr_models.trained.ipdm import TrainedIPDM

        return TrainedIPDM(facts, weights, folder)
    except (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(
            f"The model is damaged, or does not fit this release ({reason}). Copy it again, or delete the study's "
            "model folder and repeat the study's command, which saves it anew."
        ) from error
