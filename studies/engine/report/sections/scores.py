"""The sections that follow from a study's summary: test scores, seeds, settings and cohort."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ehr_models.metrics import ERRORS
from studies.engine.evaluation.intervals import Interval
from studies.engine.evaluation.summary import WINNER
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.verdict import headline_metric, in_sentence
from studies.engine.report.words import counted, in_points, listed, metric_name, number, spaced, value_text

ENOUGH_SEEDS = 5


def on_test(evidence: Evidence) -> Section | None:
    summary = evidence.summary
    if not summary.get("test"):
        return None
    metric, everyone = headline_metric(summary), {WINNER: summary["test"], **summary["baselines"]}
    labels = summary["labels"]
    models = {labels[name]: scores for name, scores in everyone.items() if scores}
    gains = summary["claims"]
    name = metric_name(metric)
    panels = [interval_panel(f"test {name}", {"": {model: scores[metric] for model, scores in models.items()}})]
    tables = [_by_metric("test_scores", "test score", models)]
    if gains:
        over = {f"over {labels[model]}": gain for model, gain in gains.items()}
        axis = f"the winner's gain: the fall in {name}" if metric in ERRORS else "the winner's gain, in points"
        panels.append(interval_panel(axis, {"": over}, [0], in_points(metric)))
    if summary["gains"]:
        tables.append(_by_metric("gains", "gain over", {labels[k]: v for k, v in summary["gains"].items()}))
    beaten, ahead = (
        [in_sentence(summary, model) for model, gain in gains.items() if gain["claim"] == outcome]
        for outcome in ("clear gain", "clear loss")
    )
    finding, advice = (
        f"By {name}, the winner clearly beats {len(beaten)} of {counted(len(gains), 'other model')} that learned",
        "",
    )
    if ahead:
        finding += f", and clearly loses to {listed(ahead)}"
        advice = f"Prefer {listed(ahead)} to the winner, or search a different space."
    elif higher := [
        in_sentence(summary, model) for model, gain in summary["gains"].items() if gain[metric]["mean"] < 0
    ]:
        finding += f", and scores worse, though not clearly, than {listed(higher)}"
        advice = f"Do not prefer the winner to {listed(higher)} on this evidence."
    if not summary["learned"][WINNER]:
        advice = f"The winner was not shown to learn: check the labels, or add patients or --epochs. {advice}".strip()
    return Section(
        "Test scores",
        f"{finding}.",
        [Figure("test_scores", panels)],
        tables,
        "Means over fresh seeds, with 95% intervals that cover both patients and seeds. Gains are paired on the same "
        "patients. The figure's gains are the verdict's, and hold together at 95%; each in the table holds alone. "
        + "A point is 0.01."
        * (metric not in ERRORS),
        advice,
    )


def seeds(evidence: Evidence) -> Section | None:
    summary, panels, clauses = evidence.summary, [], []
    reruns = {evidence.by_id[one["run"]].label: one["valid"] for one in summary.get("finalists", ()) if one["valid"]}
    if reruns:
        searched = [evidence.score(evidence.by_id[one["run"]]) for one in summary["finalists"]]
        first = Series(searched, np.arange(len(reruns)) - 0.3, "rings", "score in the search", None)
        panels.append(Panel(series=[first, *_seed_rows(reruns)], x_label=evidence.score_name, y_names=list(reruns)))
        winner, leader = evidence.winner.label, evidence.leaders[0].label
        clauses.append(f"{winner} kept its lead" if winner == leader else f"{winner} overtook {leader}")
    if summary.get("test"):
        metric, labels, default = headline_metric(summary), summary["labels"], summary["default_arm"]
        scale, form, unit = (1, ".3g", "") if metric in ERRORS else (100, ".1f", " points")
        tested = {
            labels[name]: [evidence.by_id[run].test.get(metric, math.nan) for run in runs]
            for name, runs in summary["final_runs"].items()
        }
        panels.append(Panel(series=_seed_rows(tested), x_label=f"test {metric_name(metric)}", y_names=list(tested)))
        spread = summary["test"][metric]["sd"]
        clause = f"the winner's test score has a standard deviation of {number(scale * spread, form)}{unit}"
        clauses.append("the winner's spread on test is unknown" if math.isnan(spread) else clause)
        if default in summary["gains"]:
            gain = number(scale * summary["gains"][default][metric]["mean"], f"+{form}")
            clauses[-1] += f", beside a gain of {gain} over the {labels[default]}"
    if not panels:
        return None
    final_seeds = len(summary["final_runs"].get(WINNER, ())) // (len(evidence.study.folds) or 1)
    return Section(
        "Seed reruns",
        f"Over fresh seeds {', and '.join(clauses)}.",
        [Figure("seeds", panels)],
        caption="The leading trials are trained again, and the best mean on validation wins. Their scores in the "
        "search do not count, because luck helped to select them. Only then is test scored."
        if reruns
        else "Only one trial was a finalist, so its score in the search chose it.",
        advice=f"Add seeds: --final-seeds {ENOUGH_SEEDS} trains only the new ones." * (0 < final_seeds < ENOUGH_SEEDS),
    )


def settings(evidence: Evidence) -> Section:
    space, chosen = evidence.study.space, evidence.winner.settings
    defaults, searched = space.default_settings(chosen), {key.rpartition(".")[2] for key in evidence.winner.params}
    rows: list[list[Cell]] = [
        [key, value_text(value), value_text(defaults.get(key, "")), "searched" if key in searched else "fixed"]
        for key, value in sorted(chosen.items(), key=lambda item: item[0] not in searched)
    ]
    fixed = {"epochs": evidence.study.epochs, **evidence.study.facts}
    rows += [[key, value_text(value), None, "fixed"] for key, value in fixed.items() if key not in chosen]
    changed = sum(value != defaults.get(key) for key, value in chosen.items())
    return Section(
        "Settings",
        f"The {evidence.role} differs from the {evidence.study.default_label} in {changed} of "
        f"{counted(len(chosen), 'value')}; the findings assume the {len(rows) - len(searched)} that are fixed below.",
        tables=[Table("settings", ["setting", evidence.role, evidence.study.default_label, "role"], rows)],
    )


def cohort(evidence: Evidence) -> Section:
    data = evidence.study.data
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    if evidence.study.folds:
        splits = {"the saved model's training": data.train, "its validation": data.valid}
    sizes = {name: len(np.unique(split.patients)) for name, split in splits.items()}
    read = f"Of {data.counts['patients']:,} patients read, " if "patients" in data.counts else "In all, "
    return Section(
        "Cohort flow",
        f"{read}{sum(sizes.values()):,} are in a split: {listed(f'{n:,} in {name}' for name, n in sizes.items())}.",
        tables=[
            Table("splits", ["split", "patients", "samples"], [[k, sizes[k], len(splits[k].targets)] for k in splits]),
            Table("cohort", ["step", "count"], [[spaced(step), count] for step, count in data.counts.items()]),
        ],
        caption="Counts as read, then what each rule left.",
    )


def _by_metric(name: str, corner: str, models: Mapping[str, Mapping[str, Interval]]) -> Table:
    metrics = next(iter(models.values()))
    rows: list[list[Cell]] = [[metric_name(metric), *(one[metric] for one in models.values())] for metric in metrics]
    return Table(name, [corner, *models], rows)


def _seed_rows(scores: Mapping[str, Sequence[float]]) -> list[Series]:
    rows = [row + 0.3 * seed / len(values) for row, values in enumerate(scores.values()) for seed in range(len(values))]
    return [Series([value for values in scores.values() for value in values], rows, "dots", "one fresh seed")]
