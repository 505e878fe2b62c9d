"""The experiments that compare models on the usual data."""

import math
from collections.abc import Sequence

from studies.engine.intervals import difference, judge
from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.words import counted, listed, metric_name, with_interval
from studies.experiment_parts.bench import Bench, NotRun, Result
from studies.experiment_parts.charts import PAPER_METRICS, UNDEFINED, best, intervals, score
from studies.experiment_parts.models import Model, one_expert, without_input_prompts


def baselines(bench: Bench) -> Section:
    return _compared(bench, "Baselines", bench.models)


def ablations(bench: Bench) -> Section:
    text = bench.text
    models = [
        text,
        without_input_prompts(text),
        text.changed("Without prompt-tuning", head="cls"),
        one_expert(text),
        one_expert(text.changed("", head="cls"), "Without the last two"),
    ]
    return _compared(bench, "Ablations", models, "Without prompt-tuning, a new layer on [CLS] classifies. ")


def language_models(bench: Bench) -> Section:
    not_run = [name for name, model in bench.language_models.items() if model is None]
    missing = f"These could not be loaded: {listed(not_run)}. " if not_run else ""
    if not (models := [one_expert(model, name) for name, model in bench.language_models.items() if model]):
        raise NotRun(missing.strip())
    return _compared(bench, "Language models", models, f"Each has one expert and reads text only. {missing}", not_run)


def radar(bench: Bench) -> Section:
    results = bench.score([(model, bench.usual) for model in bench.models])
    angles = [2 * math.pi * place / len(PAPER_METRICS) for place in range(len(PAPER_METRICS) + 1)]

    def around(result: Result, bound: str) -> list[float]:
        return [score(result, metric)[bound] for metric in (*PAPER_METRICS, PAPER_METRICS[0])]

    panels = [
        Panel(
            series=[
                Series(angles, around(results[0], "mean"), "dashed", results[0].model.label, None),
                Series(angles, around(result, "low"), "band", until=around(result, "high")),
                Series(angles, around(result, "mean"), "joined"),
            ],
            x_label=result.model.label,
            spokes=[metric_name(metric) for metric in PAPER_METRICS],
        )
        for result in results
    ]
    leaders = [
        f"{best({one.model.label: score(one, metric) for one in results})} in {metric_name(metric)}"
        for metric in PAPER_METRICS
    ]
    return Section(
        "The four metrics",
        f"The highest means are those of {listed(leaders)}.",
        [Figure("radar", panels)],
        caption="Test scores of the likeliest class, from 0 at the centre to 1. The band is the 95% interval.",
    )


def _compared(bench: Bench, title: str, models: list[Model], caption: str = "", not_run: Sequence[str] = ()) -> Section:
    """Each model's test scores, and its paired difference from the first."""
    results = bench.score([(model, bench.usual) for model in models])
    first, metric, name = results[0], bench.metric, title.lower().replace(" ", "_")
    scores = {one.model.label: score(one, metric) for one in results}
    gains = {
        one.model.label: difference(one.test[metric], first.test[metric]) if one.test and first.test else UNDEFINED
        for one in results[1:]
    }
    others = [one for one in ("auroc", "auprc", *PAPER_METRICS) if one != metric]
    rows: list[list[Cell]] = [
        [one.model.label, score(one, metric), gains.get(one.model.label), *(score(one, other) for other in others)]
        for one in results
    ]
    rows += [[f"{label} (not run)", None, None, *[None] * len(others)] for label in not_run]
    table = Table(name, ["model", metric_name(metric), "minus the first's", *map(metric_name, others)], rows)
    finding = f"The highest test {metric_name(metric)} is {with_interval(scores[best(scores)])}: {best(scores)}."
    panels = [intervals(f"test {metric_name(metric)}", {"": scores})]
    if gains:
        above, below = (
            listed([label for label, gain in gains.items() if judge(gain) == outcome] or ["none"])
            for outcome in ("clear gain", "clear loss")
        )
        finding += f" Clearly above {first.model.label}: {above}. Clearly below: {below}."
        panels.append(intervals(f"minus {first.model.label}", {"": gains}, marks=[0]))
    budget = f"Each was tuned on validation with {counted(bench.options.trials or 0, 'trial')}."
    return Section(title, finding, [Figure(name, panels)], [table], caption + budget)
