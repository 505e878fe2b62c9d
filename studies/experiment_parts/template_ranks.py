"""Template selection: a template should be accurate, and be so under every seed. It sees validation only."""

from typing import Any

import numpy as np

from ehr_models.ipdm.templates import templates as templates_of
from studies.engine.intervals import estimates
from studies.engine.report.content import Figure, Section, Table
from studies.engine.report.words import counted, metric_name, number, with_interval
from studies.experiment_parts.bench import Bench, NotRun, probed
from studies.experiment_parts.charts import intervals
from studies.experiment_parts.models import one_expert

SHOWN = 12


def templates(bench: Bench) -> Section:
    model, valid, metric = one_expert(bench.text), bench.usual.data.valid, bench.metric
    known = templates_of(bench.task)
    spread = np.linspace(0, len(known) - 1, min(bench.options.templates or len(known), len(known))).astype(int)
    tried = list(dict.fromkeys([model.start["template"], *(known[place] for place in spread)]))
    (settings,) = bench.tuned([(model, bench.usual)])
    jobs = [
        probed(
            bench.final_jobs(model.changed(f'template "{one}"'), bench.usual, {**settings, "template": one}),
            _nothing_more,
            "validation only",
            test=None,
            kind="finalist",
        )
        for one in tried
    ]
    scores = {
        template: estimates(valid.targets, valid.patients, bench.arrays(runs, "valid"))[metric].summary()
        for template, runs in zip(tried, bench.train(jobs), strict=True)
        if runs
    }
    if not scores:
        raise NotRun("Every seed diverged.")
    merits = {template: one["mean"] - float(np.nan_to_num(one["sd"])) for template, one in scores.items()}
    ranked = sorted(scores, key=lambda template: -merits[template])
    label, top = f"validation {metric_name(metric)}", scores[ranked[0]]
    return Section(
        "Templates",
        f'Of {counted(len(ranked), "template")}, "{ranked[0]}" ranks first, with {label} {with_interval(top)} and a '
        f"spread of {number(top['sd'])}.",
        [Figure("templates", [intervals(label, {"": {one: scores[one] for one in ranked[:SHOWN]}})])],
        [
            Table(
                "templates",
                ["template", label, "sd over seeds", "mean - sd"],
                [[one, scores[one], scores[one]["sd"], merits[one]] for one in ranked],
                SHOWN,
            )
        ],
        "One expert reads text only, at the settings tuned for the usual template. Templates are ranked by mean minus "
        "standard deviation, so the first one's score is flattered. To use it elsewhere, give it as --template.",
    )


def _nothing_more(model: Any, split: Any) -> dict[str, np.ndarray]:
    """Any probe makes a job keep its predictions."""
    return {}
