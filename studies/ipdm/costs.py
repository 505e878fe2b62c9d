"""What an IPDM search can tell before it starts: whether its language models load, and what they will cost."""

from dataclasses import dataclass
from datetime import timedelta
from itertools import product
from typing import Literal

import torch

from ehr_models.data.tabular.records import Records
from ehr_models.ipdm.survey import survey
from ehr_models.nn.devices import cuda_problem
from ehr_models.protocol import Dataset
from studies.engine.options import RunOptions
from studies.engine.space import Space

Size = Literal["small", "large"]
LONGEST_FIRST = ("both", "digits", "embedded", "levels", "bare_digits", "bare_levels")
SMALL_MODEL_BYTES = 100e6
# Weights, gradients, Adam's two averages, the best epoch's copy, the loaded model, and a checkpoint twice over.
COPIES_IN_MEMORY = 14


@dataclass(frozen=True, kw_only=True)
class Costs:
    size: Size
    weight_bytes: int
    trial_bytes: int
    export_bytes: int
    notes: list[str]
    forecast: str


def estimate_costs(space: Space, data: Dataset[Records], options: RunOptions, epochs: int) -> Costs:
    """Survey each language model and head of the space, with the wording that makes the longest prompts."""
    wording = min(space.choices("wording"), key=LONGEST_FIRST.index)
    surveys = [
        survey(space.settings({"plm": plm, "head": head, "wording": wording}), data.train, data.valid, data.test)
        for plm, head in product(space.choices("plm"), space.choices("head"))
    ]
    largest = max(surveys, key=lambda one: one.weights_bytes)
    on_gpu = options.gpus != 0 and not cuda_problem()
    trial = timedelta(seconds=round(epochs * largest.seconds_per_epoch("cuda" if on_gpu else "cpu")))
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    return Costs(
        size="small" if largest.weights_bytes < SMALL_MODEL_BYTES else "large",
        weight_bytes=largest.weights_bytes,
        trial_bytes=COPIES_IN_MEMORY * largest.weights_bytes,
        export_bytes=max(one.checkpoint_bytes for one in surveys),
        notes=list(dict.fromkeys(f'With wording "{wording}", {note}' for one in surveys for note in one.notes)),
        forecast=f"On this machine ({hardware}), each trial or final seed that runs to its end adds roughly {trial}.",
    )
