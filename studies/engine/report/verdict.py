"""The answer, in a few sentences."""

import math
from collections.abc import Mapping
from typing import Any

from studies.engine.evaluation.claims import headline_metric, with_intervals
from studies.engine.evaluation.findings import MATTERS, NO_EFFECT, UNSETTLED
from studies.engine.evaluation.summary import WINNER
from studies.engine.report.words import bounds, counted, gain_sentence, listed, metric_name, number, settings_text

UNLEARNED = "{} not shown to learn: on validation {} not clearly better than chance"


def in_sentence(summary: Mapping[str, Any], arm: str) -> str:
    label = summary["labels"][arm]
    return f"the {label}" if arm in (WINNER, summary["default_arm"]) else f'the baseline "{label}"'


def verdict(summary: Mapping[str, Any]) -> list[str]:
    """The headline, then the comparisons, the winning setting and how often test was scored."""
    best, objective = summary["best"], summary["objective"]
    valid = f"validation {metric_name(objective)} {number(best['valid'][objective])}"
    setting = f"The winning setting is {settings_text(best['searched'])}, with {valid} in the search."
    if not summary["test"]:
        why = "no final seed trained to its end" if summary["final_runs"] else "--final-seeds 5 gives one"
        headline = f"{summary['model']}'s best trial has {valid}, which is partly luck."
        return [headline, f"There is no test score: {why}.", setting, looks_sentence(summary)]
    metric = headline_metric(summary)
    score = summary["test"][metric]
    interval = "from too few patients for an interval" if math.isnan(score["low"]) else f"95% interval {bounds(score)}"
    where = f"over {len(summary['folds'])} held-out folds" if "folds" in summary else "on test"
    headline = f"Tuned {summary['model']} scores {metric_name(metric)} {number(score['mean'])} {where}, {interval}."
    return [headline, *comparisons(summary), f"{setting} {findings_sentence(summary)}".strip(), looks_sentence(summary)]


def comparisons(summary: Mapping[str, Any]) -> list[str]:
    """The claims, the strongest rival's first, then the arms about which none is made."""
    metric, claims, learned = headline_metric(summary), summary["claims"], summary["learned"]
    sentences = [] if learned[WINNER] else [f"The winner {UNLEARNED.format('was', 'it is')}. No gain is claimed."]
    for name, gain in claims.items():
        leads = name == summary["strongest_rival"] and len(claims) > 1
        other = in_sentence(summary, name) + " (the strongest rival on validation)" * leads
        if learned[WINNER] or gain["claim"] == "clear loss":
            sentences.append(gain_sentence(gain, other, metric))
    if with_intervals(claims) > 1 and learned[WINNER]:
        sentences.append(f"These {with_intervals(claims)} intervals hold together at 95%.")
    for name, scores in summary["baselines"].items():
        if not scores:
            why = "failed" if name in summary["failed"] else "did not train to its end"
            sentences.append(f"No comparison with {in_sentence(summary, name)}, which {why}.")
        elif name not in summary["gains"]:
            sentences.append(f"No gain over {in_sentence(summary, name)}: it is the winner.")
    if others := [in_sentence(summary, name) for name in summary["gains"] if name not in claims]:
        how = UNLEARNED.format(*(("were", "they are") if others[1:] else ("was", "it is")))
        sentences.append(f"Nothing is claimed over {listed(others)}, which {how}.")
    if summary["departures"]:
        sentences.append(f"The default setting departs from the paper's: {'; '.join(summary['departures'])}.")
    return sentences


def findings_sentence(summary: Mapping[str, Any]) -> str:
    """
    >>> findings_sentence({"findings": {"lr": {"finding": MATTERS}, "dropout": {"finding": UNSETTLED, "why": ""}}})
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


def looks_sentence(summary: Mapping[str, Any]) -> str:
    looks, elsewhere = summary["times_test_was_scored"], summary["times_test_was_scored_elsewhere"]
    here = {0: "has not been scored", 1: "was scored once, after the choice was frozen"}.get(
        looks, f"was scored {looks} times, for different winners"
    )
    others = (
        f"; other studies under the same --out scored some or all of its patients {counted(elsewhere, 'time')}"
        * bool(elsewhere)
    )
    warning = ", so choosing among these results would flatter the one chosen" * (looks + elsewhere > 1)
    return f"In this study, test {here}{others}{warning}."
