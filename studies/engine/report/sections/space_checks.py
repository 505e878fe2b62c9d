"""What the trials say about the search space."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
import optuna

from studies.engine.report.content import Figure, Panel, Section, Series, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.words import counted, listed, value_text
from studies.engine.space import Range
from studies.engine.storage.record import Run
from studies.engine.tuning.search import suggest

EDGE = 0.1  # of a range
MOST_NAMES = 5  # that fit under a panel
MOST_ROWS = 16
FEWEST_FOR_IMPORTANCE = 8
Domain = list[Any] | Range


def edge_of(value: Any, domain: Domain) -> str | None:
    """The end, "lower" or "upper", beyond which a better value may lie. Zero is an end that cannot move."""
    if isinstance(domain, list):
        if _is_choice(domain) or len(domain) < 3:  # both of two values are ends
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
    found = [f"the {edge} edge of {key} ({value_text(params[key])})" for key, edge in edges.items()]
    return Section(
        "Score against each setting",
        f"The {evidence.role} lies at {listed(found) if found else 'no edge of the searched ranges'}.",
        [Figure("settings", panels)] if panels else [],
        caption="Dotted lines are the bounds. A pruned trial shows its best score before it was stopped; "
        "a trial with no score is drawn just beyond the worst.",
        advice=f"Search beyond the edge of {listed(edges)}: give a --space file and a new --name." if edges else "",
    )


def isolation(evidence: Evidence) -> Section:
    """Each value of one choice, with the other settings tuned."""
    space, title = evidence.study.space, "Isolating a choice"
    choices: dict[str, Any] = {key: domain for key, domain in space.dimensions.items() if _is_choice(domain)}
    for key in sorted(choices, key=lambda key: (key not in space.identifying, len(choices[key]))):
        groups = evidence.grouped(lambda run, key=key: str(run.params[key]) if key in run.params else None)  # type: ignore[misc]
        if len(groups) < 2:
            continue
        counts = [len(runs) for runs in groups.values()]
        uneven = ", but the values were not tuned equally" * (max(counts) > 2 * min(counts))
        rows: list[Any] = [
            [name, len(runs), sum(run.state == "complete" for run in runs), evidence.score(runs[0])]
            for name, runs in groups.items()
        ]
        return Section(
            title,
            f"For {key}, {evidence.lead(groups)}{uneven}.",
            [Figure("isolation", [evidence.rows_panel(dict(itertools.islice(groups.items(), MOST_ROWS)))])],
            [Table("isolation", [key, "trials", "complete", f"best {evidence.score_name}"], rows, MOST_ROWS)],
            "Each score is one seed's. TPE gives more trials to the value that leads early; "
            "--sampler grid --no-prune tunes every value equally.",
        )
    return Section(title, "The trials compare no choice between named alternatives.")


def importance(evidence: Evidence) -> Section:
    trials, title = evidence.scored, "Importance"
    support = counted(len(trials), "trial")
    if len(trials) < FEWEST_FOR_IMPORTANCE or len(evidence.study.space.dimensions) < 2:
        return Section(title, f"With {support} scored, it is too early to rank the settings, or only one is searched.")
    scores = np.array([run.sort_key[0] for run in trials])
    if np.quantile(scores, 0.75, method="higher") == scores.min():
        return Section(title, f"Of {support} scored, too many tie to rank the settings.")
    shares = _importances(evidence)
    bars = Series([100 * share for share in shares.values()], range(len(shares)), "bars")
    panels = [Panel(series=[bars], x_label="% of the importance", y_names=list(shares), x_marks=[0])]
    panels += [_pair_panel(evidence, scores, *list(shares)[:2])] if len(shares) > 1 else []
    return Section(
        title,
        f"Over {support}, the best quarter differ most from the rest in {next(iter(shares))}, which may be chance.",
        [Figure("importance", panels)],
        caption="Optuna's PED-ANOVA. The shares add up to 100% even if no setting matters, trials that a sampler "
        "proposes are not independent, and pruned trials count by their early scores. Take it as a hint.",
    )


def _importances(evidence: Evidence) -> dict[str, float]:
    study, space = optuna.create_study(direction="maximize"), evidence.study.space
    for run in evidence.scored:
        study.enqueue_trial(dict(run.params))
        space.draw(partial(suggest, trial := study.ask()))
        study.tell(trial, run.sort_key[0])
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _pair_panel(evidence: Evidence, scores: np.ndarray, across: str, up: str) -> Panel:
    dimensions, series = evidence.study.space.dimensions, []
    random = np.random.default_rng(0)

    def places(runs: list[Run], key: str) -> np.ndarray:
        nudge = 0.2 * isinstance(_shown(dimensions[key]), list)  # or trials with equal values would hide each other
        return [_place(run.params[key], dimensions[key]) for run in runs] + random.uniform(-nudge, nudge, len(runs))

    top = scores > np.quantile(scores, 0.75)
    for label, style, colour, wanted in (("other trials", "rings", None, ~top), ("best quarter", "dots", 0, top)):
        runs = [run for run in itertools.compress(evidence.scored, wanted) if {across, up} <= run.params.keys()]
        x, y = (places(runs, key) for key in (across, up))
        series.append(Series(x, y, style, label, colour))  # type: ignore[arg-type]
    upright = _x_axis(up, dimensions[up])
    names = [f"{up} = {name}" for name in upright.get("x_names", ())]
    label = "" if names else upright["x_label"]
    log = upright.get("x_log", False)
    return Panel(series=series, y_label=label, y_log=log, y_names=names, **_x_axis(across, dimensions[across]))


def _is_choice(domain: Domain) -> bool:
    return isinstance(domain, list) and not all(type(one) in (int, float) for one in domain)


def _shown(domain: Domain) -> Domain:
    """The domain as an axis shows it: a long list of numbers becomes a range."""
    if isinstance(domain, Range) or _is_choice(domain):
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
