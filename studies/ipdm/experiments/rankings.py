"""The experiments that compare models on the usual data."""

import math
from collections.abc import Sequence

from studies.engine.evaluation.arms import UNDEFINED, ArmResult
from studies.engine.evaluation.intervals import judge
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Panel, Section, Series, Table
from studies.engine.report.words import counted, listed, metric_name, with_interval
from studies.ipdm.experiments.cells import PAPER_METRICS, Comparisons, NotRun, best
from studies.ipdm.experiments.methods import Method, one_expert, without_input_prompts


def baselines(task: Comparisons) -> Section:
    return _compared(task, "Baselines", task.methods)


def ablations(task: Comparisons) -> Section:
    text = task.text
    models = [
        text,
        without_input_prompts(text),
        text.changed("Without prompt-tuning", head="cls"),
        one_expert(text),
        one_expert(text.changed("", head="cls"), "Without the last two"),
    ]
    return _compared(task, "Ablations", models, "Without prompt-tuning, a new layer on [CLS] classifies. ")


def language_models(task: Comparisons) -> Section:
    not_run = [name for name, model in task.language_models.items() if model is None]
    missing = f"These could not be loaded: {listed(not_run)}. " if not_run else ""
    if not (models := [one_expert(model, name) for name, model in task.language_models.items() if model]):
        raise NotRun(missing.strip())
    return _compared(task, "Language models", models, f"Each has one expert and reads text only. {missing}", not_run)


def radar(task: Comparisons) -> Section:
    results = task.score(task.methods)
    angles = [2 * math.pi * place / len(PAPER_METRICS) for place in range(len(PAPER_METRICS) + 1)]

    def around(result: ArmResult, bound: str) -> list[float]:
        return [result.score(metric)[bound] for metric in (*PAPER_METRICS, PAPER_METRICS[0])]

    panels = [
        Panel(
            series=[
                Series(angles, around(results[0], "mean"), "dashed", results[0].arm.method.label, None),
                Series(angles, around(result, "low"), "band", until=around(result, "high")),
                Series(angles, around(result, "mean"), "joined"),
            ],
            x_label=result.arm.method.label,
            spokes=[metric_name(metric) for metric in PAPER_METRICS],
        )
        for result in results
    ]
    leaders = [
        f"{best({one.arm.method.label: one.score(metric) for one in results})} in {metric_name(metric)}"
        for metric in PAPER_METRICS
    ]
    return Section(
        "The four metrics",
        f"The highest means are those of {listed(leaders)}.",
        [Figure("radar", panels)],
        caption="Test scores of the likeliest class, from 0 at the centre to 1. The band is the 95% interval.",
    )


def _compared(
    task: Comparisons, title: str, models: list[Method], caption: str = "", not_run: Sequence[str] = ()
) -> Section:
    """Each model's test scores, and its paired difference from the first."""
    results = task.score(models)
    first, metric, name = results[0], task.metric, title.lower().replace(" ", "_")
    scores = {one.arm.method.label: one.score(metric) for one in results}
    gains = {one.arm.method.label: one.gains_over(first).get(metric, UNDEFINED) for one in results[1:]}
    others = [one for one in ("auroc", "auprc", *PAPER_METRICS) if one != metric]
    rows: list[list[Cell]] = [
        [
            one.arm.method.label,
            one.score(metric),
            gains.get(one.arm.method.label),
            *(one.score(other) for other in others),
        ]
        for one in results
    ]
    rows += [[f"{label} (not run)", None, None, *[None] * len(others)] for label in not_run]
    table = Table(name, ["model", metric_name(metric), "minus the first's", *map(metric_name, others)], rows)
    finding = f"The highest test {metric_name(metric)} is {with_interval(scores[best(scores)])}: {best(scores)}."
    panels = [interval_panel(f"test {metric_name(metric)}", {"": scores})]
    if gains:
        above, below = (
            listed([label for label, gain in gains.items() if judge(gain) == outcome] or ["none"])
            for outcome in ("clear gain", "clear loss")
        )
        finding += f" Clearly above {first.arm.method.label}: {above}. Clearly below: {below}."
        panels.append(interval_panel(f"minus {first.arm.method.label}", {"": gains}, marks=[0]))
    budget = f"Each was tuned on validation with {counted(task.options.trials or 0, 'trial')}."
    return Section(title, finding, [Figure(name, panels)], [table], caption + budget)
