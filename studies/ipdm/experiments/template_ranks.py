"""Template selection: a template should be accurate, and be so under every seed. It sees validation only."""

from dataclasses import replace
from typing import Any

import numpy as np

from ehr_models.ipdm.templates import templates as templates_of
from studies.engine.evaluation.intervals import estimates
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Figure, Section, Table
from studies.engine.report.words import counted, metric_name, number, with_interval
from studies.ipdm.experiments.cells import Comparisons, NotRun, probed
from studies.ipdm.experiments.methods import one_expert

SHOWN = 12


def templates(task: Comparisons) -> Section:
    model, valid, metric = one_expert(task.text), task.usual.data.valid, task.metric
    known = templates_of(task.name)
    spread = np.linspace(0, len(known) - 1, min(task.options.templates or len(known), len(known))).astype(int)
    tried = list(dict.fromkeys([model.start["template"], *(known[place] for place in spread)]))
    (tuned,) = task.tuned([model], [task.usual])
    cells = [
        replace(task.cell(model.changed(f'template "{one}"'), task.usual), settings={**tuned.settings, "template": one})
        for one in tried
    ]
    untested = {"test": None, "kind": "finalist"}
    results = task.train(
        [(cell, probed(task.jobs(cell), _nothing_more, "validation only", **untested)) for cell in cells]
    )
    scores = {
        template: estimates(valid.targets, valid.patients, result.predictions("valid"))[metric].summary()
        for template, result in zip(tried, results, strict=True)
        if result.complete
    }
    if not scores:
        raise NotRun("Every seed diverged.")
    steady = {template: one["mean"] - float(np.nan_to_num(one["sd"])) for template, one in scores.items()}
    ranked = sorted(scores, key=lambda template: -steady[template])
    label, top = f"validation {metric_name(metric)}", scores[ranked[0]]
    return Section(
        "Templates",
        f'Of {counted(len(ranked), "template")}, "{ranked[0]}" ranks first, with {label} {with_interval(top)} and a '
        f"spread of {number(top['sd'])}.",
        [Figure("templates", [interval_panel(label, {"": {one: scores[one] for one in ranked[:SHOWN]}})])],
        [
            Table(
                "templates",
                ["template", label, "sd over seeds", "mean - sd"],
                [[one, scores[one], scores[one]["sd"], steady[one]] for one in ranked],
                SHOWN,
            )
        ],
        "One expert reads text only, at the settings tuned for the usual template. Templates are ranked by mean minus "
        "standard deviation, so the first one's score is flattered. To use it elsewhere, give it as --template.",
    )


def _nothing_more(model: Any, split: Any) -> dict[str, np.ndarray]:
    """Any probe makes a job keep its predictions."""
    return {}
