"""A snapshot of a study's progress, which the terminal shows and `status.json` keeps."""

import socket
import time
from typing import Any

from studies.engine.execution.dispatch import Dispatcher
from studies.engine.storage.record import count_states, leaders


def snapshot(title: str, dispatcher: Dispatcher) -> dict[str, Any]:
    sources, record = dispatcher.sources, dispatcher.record
    runs = [run for source in sources for run in source.runs]
    ended = [run for run in runs if run.state != "running"]
    trials = [run for run in record.runs if run.kind == "trial"]
    fold = runs[-1].fold if runs and dispatcher.busy else 0  # two folds' scores are of different patients
    return {
        "state": "running",
        "host": socket.gethostname(),
        "stage": title,
        "time": time.time(),
        "workers": len(dispatcher.packing.groups),
        "runs": sum(source.size for source in sources),
        "ended": len(ended),
        # A run under way counts for the share of its epochs that it has trained.
        "done": len(ended) + sum(len(run.curve) / run.epochs for run in runs if run.state == "running"),
        "states": count_states(runs),
        "trials": count_states(trials),
        "training": [
            {
                "name": run.name,
                "kind": run.kind,
                "epoch": len(run.curve),
                "epochs": run.epochs,
                "time": run.curve[-1]["time"] if run.curve else None,
            }
            for run in dispatcher.training
        ],
        "leaders": [
            {"name": run.name, "objective": run.objective, "score": run.valid[run.objective]}
            for run in leaders(run for run in trials if run.fold == fold)[:3]
        ],
    }
