"""The report of a saved model on patients who are new to it."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from studies.cohort_table.inputs import record_rows
from studies.engine.evaluation.intervals import Interval
from studies.engine.evaluation.risks import DECISIONS, Risks, has_two_classes
from studies.engine.report.content import Page, Section, Table
from studies.engine.report.sections.binary import risk_sections
from studies.engine.report.sections.population import table_one
from studies.engine.report.sections.subgroups import subgroups
from studies.engine.report.words import counted, metric_name, with_interval
from studies.serving.scored import Labelled


def risks_of(labelled: Labelled, facts: Mapping[str, Any]) -> Risks | None:
    two_classes = has_two_classes(labelled.targets)
    return Risks(labelled.predictions[:, 1].astype(float), facts.get("threshold")) if two_classes else None


def validation_page(
    new: Labelled, facts: Mapping[str, Any], metrics: Mapping[str, Interval], notes: Sequence[str], synthetic: bool
) -> Page:
    """`notes` begin with how far the patients are known to be new."""
    model, metric, risks = facts["model"], new.targets.metrics[0], risks_of(new, facts)
    # The threshold's own section has the measures of decisions.
    names = [name for name in new.targets.metrics if not (risks and name in DECISIONS)]
    size = f"{counted(len(np.unique(new.patients)), 'patient')}"
    size += f" ({len(new.targets):,} samples)" * (len(new.targets) > len(np.unique(new.patients)))
    headline = f"The saved {model} scores {metric_name(metric)} {with_interval(metrics[metric])} on {size}."
    scores = Table("scores", ["measure", "score"], [[metric_name(name), metrics[name]] for name in names])
    return Page(
        title=f"External validation of {model}: {facts.get('label') or facts['task']}",
        subtitle=f"The model is used as it was saved. Its training data: {facts['data']}. "
        f"Written {time.strftime('%Y-%m-%d %H:%M %Z')}.",
        verdict=[headline, notes[0]],
        notes=notes[1:],
        sections=[
            Section("Scores", headline, tables=[scores], caption="The 95% intervals cover patients."),
            *(risk_sections(new, {model: risks}, "The saved model, on these patients.") if risks else ()),
            subgroups(new, [new.predictions], metric, "The saved model"),
            table_one({"these patients": new}, partial(record_rows, [new]) if new.features else None, exported=False),
        ],
        synthetic=synthetic or facts["synthetic"],
    )
