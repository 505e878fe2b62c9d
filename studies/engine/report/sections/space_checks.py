"""What the trials say about the search space."""

import math
from typing import Any

import numpy as np

from studies.engine.evaluation.findings import MATTERS
from studies.engine.report.content import Figure, Panel, Section, Series
from studies.engine.report.evidence import Evidence
from studies.engine.report.words import listed, value_text
from studies.engine.space import Range, is_ordered

EDGE = 0.1  # of a range
MOST_NAMES = 5  # that fit under a panel
Domain = list[Any] | Range


def edge_of(value: Any, domain: Domain) -> str | None:
    """The end, "lower" or "upper", beyond which a better value may lie. Zero is an end that cannot move."""
    if isinstance(domain, list):
        if not is_ordered(domain) or len(domain) < 3:  # both of two values are ends
            return None
        return "lower" if value == min(domain) != 0 else "upper" if value == max(domain) else None
    low, at, high = (math.log(one) if domain.log else one for one in (domain.low, value, domain.high))
    share = (at - low) / (high - low)
    return "lower" if share <= EDGE and domain.low != 0 else "upper" if share >= 1 - EDGE else None


def slices(evidence: Evidence) -> Section | None:
    dimensions, params = evidence.study.space.dimensions, evidence.winner.params
    if not dimensions or not evidence.scored:
        return None
    sort_keys = [run.sort_key[0] for run in evidence.scored]
    beyond_worst = evidence.sign * (min(sort_keys) - 0.15 * (np.ptp(sort_keys) or 0.1))
    panels, scored = [], set(evidence.scored)
    unscored = [run for run in evidence.trials if run not in scored]
    for key, domain in dimensions.items():
        placed = [(_place(run.params[key], domain), run) for run in evidence.scored if key in run.params]
        lost = [_place(run.params[key], domain) for run in unscored if key in run.params]
        crosses = Series(lost, [beyond_worst] * len(lost), "crosses", "diverged, failed or hopeless", 3)
        if placed:
            series = [*evidence.points(placed), crosses]
            panels.append(Panel(series=series, y_label=evidence.score_name, **_x_axis(key, domain)))
    edges = {key: edge for key, value in params.items() if (edge := edge_of(value, dimensions[key]))}
    widen = [key for key, edge in edges.items() if _could_gain_beyond(evidence, key, edge)]
    found = [f"the {edge} edge of {key} ({value_text(params[key])})" for key, edge in edges.items()]
    return Section(
        "Score against each setting",
        f"The {evidence.role} lies at {listed(found) if found else 'no edge of the searched ranges'}.",
        [Figure("settings", panels)] if panels else [],
        caption="Dotted lines are the bounds. A pruned trial shows its best score before it was stopped; "
        "a trial with no score is drawn just beyond the worst. A pattern here may be luck: see which settings matter.",
        advice=f"Search beyond the edge of {listed(widen)}: give a --space file and a new --name." if widen else "",
    )


def _could_gain_beyond(evidence: Evidence, key: str, edge: str) -> bool:
    """Whether the setting matters, in the winner's favour, and the model takes a value past that edge."""
    found, space = evidence.summary.get("findings", {}).get(key, {}), evidence.study.space
    domain = space.dimensions[key]
    low, high = (domain.low, domain.high) if isinstance(domain, Range) else (min(domain), max(domain))
    end, towards = (high, 1) if edge == "upper" else (low, -1)
    beyond = end + towards * (1 if isinstance(end, int) else abs(end) * 1e-3)
    in_favour = found.get("finding") == MATTERS and found.get("effect", {}).get("mean", 1) > 0
    return in_favour and space.allows({**evidence.winner.params, key: beyond})


def _shown(domain: Domain) -> Domain:
    """The domain as an axis shows it: a long list of numbers becomes a range."""
    if isinstance(domain, Range) or not is_ordered(domain):
        return domain
    low, high = min(domain), max(domain)
    return sorted(domain) if len(domain) <= MOST_NAMES else Range(low, high, log=0 < 30 * low < high)


def _place(value: Any, domain: Domain) -> float:
    shown = _shown(domain)
    return value if isinstance(shown, Range) else shown.index(value)


def _x_axis(key: str, domain: Domain) -> dict[str, Any]:
    shown = _shown(domain)
    if isinstance(shown, Range):
        return {"x_label": key, "x_log": shown.log, "x_marks": (shown.low, shown.high)}
    if len(shown) <= MOST_NAMES:
        return {"x_label": key, "x_names": [value_text(value) for value in shown]}
    return {"x_label": f"{key}, by place in its list", "x_marks": (0, len(shown) - 1)}
