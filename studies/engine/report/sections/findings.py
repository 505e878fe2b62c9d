"""Which settings matter, as the confirmation found."""

import math
from collections.abc import Mapping
from typing import Any

from ehr_models.metrics import ERRORS
from studies.engine.evaluation.findings import MATTERS, NO_EFFECT, UNSETTLED
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Section, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.words import in_points, listed, metric_name, settings_text, value_text

UNCONFIRMED = "The trials alone cannot tell an effect from luck, and no confirmation has been run."


def headline(summary: Mapping[str, Any]) -> str:
    """
    >>> headline({"findings": {"lr": {"finding": MATTERS}, "dropout": {"finding": UNSETTLED, "why": ""}}})
    'Of the searched settings, lr matters, and there is too little evidence on dropout.'
    """
    findings = summary.get("findings")
    if not findings:
        return ""
    kinds = {
        kind: [key for key, one in findings.items() if one["finding"] == kind]
        for kind in (MATTERS, NO_EFFECT, UNSETTLED)
    }
    reasons = {findings[key]["why"] for key in kinds[UNSETTLED]}
    phrases = {
        MATTERS: lambda keys: f"{listed(keys)} matter{'s' * (len(keys) == 1)}",
        NO_EFFECT: lambda keys: f"{listed(keys)} {'has' if len(keys) == 1 else 'have'} no detectable effect",
        UNSETTLED: lambda keys: f"there is too little evidence on {listed(keys)}",
    }
    *others, last = (phrases[kind](keys) for kind, keys in kinds.items() if keys)
    because = f": {min(reasons)}" if len(reasons) == 1 and all(reasons) else ""
    return f"Of the searched settings, {'; '.join(others)}{', and ' * bool(others)}{last}{because}."


def finding_sentence(evidence: Evidence, key: str) -> str:
    if not (one := evidence.summary.get("findings", {}).get(key)):
        return UNCONFIRMED
    return f"Finding for {key}: {one['finding']}" + f", as {one['why']}" * bool(one["why"]) + "."


def findings(evidence: Evidence) -> Section | None:
    summary, title = evidence.summary, "Which settings matter"
    if not summary or not evidence.study.space.dimensions:
        return None
    if not summary.get("findings"):
        return Section(title, UNCONFIRMED, advice="For findings, give --final-seeds 5 and leave out --no-confirm.")
    metric = summary.get("confirmation", {}).get("metric", evidence.objective)
    effects = {
        f"{key}: {value_text(one['winner'])} against {value_text(one['against'])}": one["effect"]
        for key, one in summary["findings"].items()
        if not math.isnan(one.get("effect", {}).get("low", math.nan))
    }
    rows: list[list[Cell]] = [
        [
            key,
            one["finding"] + f" ({one['why']})" * bool(one["why"]),
            *(value_text(one[side]) if side in one else None for side in ("winner", "against")),
            one.get("effect"),
            one.get("seeds"),
        ]
        for key, one in summary["findings"].items()
    ]
    worse = {
        key: one["against"] for key, one in summary["findings"].items() if one.get("effect", {}).get("high", 0) < 0
    }
    axis = f"the winner's lead in validation {metric_name(metric)}" + ", in points" * (metric not in ERRORS)
    return Section(
        title,
        headline(summary),
        [Figure("findings", [interval_panel(axis, {"": effects}, [0], in_points(metric))])] if effects else [],
        [Table("findings", ["setting", "finding", "winner", "against", "effect", "seeds"], rows)],
        "The winner was trained again beside a variant with one setting changed, over shared fresh seeds. The "
        "intervals cover validation patients and seeds, and hold jointly at 95%. No detectable effect means that the "
        "interval lies within a tenth of the winner's lead over chance. A finding holds for these two values, at the "
        "winner's other settings.",
        f"The winner did clearly worse than with {settings_text(worse)}: search there." if worse else "",
    )
