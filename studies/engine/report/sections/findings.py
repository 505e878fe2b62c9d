"""Which settings matter, as the confirmation found."""

import math

from ehr_models.metrics import ERRORS
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Section, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.verdict import findings_sentence
from studies.engine.report.words import in_points, metric_name, settings_text, value_text

UNCONFIRMED = "The trials alone cannot tell an effect from luck, and no confirmation has been run."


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
        findings_sentence(summary),
        [Figure("findings", [interval_panel(axis, {"": effects}, [0], in_points(metric))])] if effects else [],
        [Table("findings", ["setting", "finding", "winner", "against", "effect", "seeds"], rows)],
        "The winner was trained again beside a variant with one setting changed, over shared fresh seeds. The "
        "intervals cover validation patients and seeds, and hold jointly at 95%. No detectable effect means that the "
        "interval lies within a tenth of the winner's lead over chance. A finding holds for these two values, at the "
        "winner's other settings.",
        f"The winner did clearly worse than with {settings_text(worse)}: search there." if worse else "",
    )
