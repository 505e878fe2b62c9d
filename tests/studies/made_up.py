"""Trials with chosen scores, for testing what the report makes of them."""

import numpy as np

from studies.engine.report.evidence import Evidence
from studies.engine.space import Space
from studies.engine.storage.record import Run
from studies.engine.study import Study


def trial(params, score, state="complete", objective="auroc", **curves):
    curve = [{"seconds": 1.0, f"valid_{objective}": score, **curves}] * 4
    facts = {"id": "", "key": "", "kind": "trial", "name": "", "search": "search", "seed": 0, "epochs": 4}
    scores = {"valid": {objective: score}, "best_epoch": 3} if np.isfinite(score) else {}
    return Run(**facts, **scores, settings=params, params=params, objective=objective, state=state, curve=curve)


def evidence_of(searched, trials):
    for number, run in enumerate(trials):
        run.id, run.label = f"trial-{number}", f"trial {number}"
    study = Study(model="Made up", build=None, data=None, space=Space(trials[0].settings, searched))
    return Evidence(study=study, objective=trials[0].objective, runs=trials)
