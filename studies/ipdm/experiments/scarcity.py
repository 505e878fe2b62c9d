"""The experiments with fewer features or samples, and how much each model minds."""

from dataclasses import replace

import numpy as np

from ehr_models.data.splits import FEWEST_SHARING
from ehr_models.data.tabular.encoding import fit_columns
from ehr_models.data.tabular.subsets import with_training_share
from studies.engine.evaluation.arms import UNDEFINED, ArmResult
from studies.engine.evaluation.intervals import Estimate, Interval
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Figure, Section, Table
from studies.engine.report.words import counted, listed, metric_name
from studies.ipdm.experiments.cells import Cell, Comparisons, Condition, NotRun, best

SHARES = (0.1, 0.01)
FEWEST_PATIENTS = 2 * FEWEST_SHARING  # with fewer, a model may keep next to nothing of any feature
LONGER = 3  # a subset trains for so many times the epochs, each of which has far fewer steps


def few_features(task: Comparisons) -> Section:
    if not task.feature_sets:
        raise NotRun("The feature sets are ADNI's.")
    return _across(task, "Few features", list(task.feature_sets.values()))


def few_samples(task: Comparisons) -> Section:
    conditions = [task.usual, *_subsets(task)]
    if len(conditions) == 1:
        raise NotRun("There are too few training patients to take a share of.")
    sizes = listed(f"{len(one.data.train.targets):,}" for one in conditions)
    return _across(
        task,
        "Few samples",
        conditions,
        f"The training sets have about {sizes} samples. Each seed draws its own patients, by class, the fewer among "
        "the more. The whole validation split still chooses settings and epochs, which a small study could not afford.",
    )


def stability(task: Comparisons) -> Section:
    conditions = [*(task.feature_sets.values() or [task.usual]), *_subsets(task)]
    if len(conditions) == 1:
        raise NotRun("It needs ADNI's feature sets, or more training patients.")
    grid, metrics = _grid(task, conditions), list(dict.fromkeys(("accuracy", task.metric)))
    falls = {metric: {model: _fall(row, metric) for model, row in grid.items()} for metric in metrics}
    steadiest = (
        f"{best({model: {'mean': -fall['mean']} for model, fall in falls[metric].items()})} in {metric_name(metric)}"
        for metric in metrics
    )
    labels = [f"fall in {metric_name(metric)}" for metric in metrics]
    return Section(
        "Stability",
        f"From its best condition to its worst, the model that falls least is {listed(steadiest)}.",
        [
            Figure(
                "stability",
                [interval_panel(label, {"": falls[one]}) for label, one in zip(labels, metrics, strict=True)],
            )
        ],
        [Table("stability", ["model", *labels], [[model, *(falls[one][model] for one in metrics)] for model in grid])],
        f"A fall is (best - worst) / best over: {listed(one.label for one in conditions)}. A model that is always poor "
        "is stable too. The intervals take the best and the worst condition as given.",
    )


def _subsets(task: Comparisons) -> list[Condition]:
    seeds, conditions = range(task.options.seed, task.options.seed + (task.options.seeds or 1)), []
    for share in SHARES:
        label, draws = f"{share:.0%} of patients", [with_training_share(task.usual.data, share, one) for one in seeds]
        if len(np.unique(draws[0].train.patients)) < FEWEST_PATIENTS:
            task.notes.append(f"Training on {label} was not run, as they are fewer than {FEWEST_PATIENTS}.")
            continue
        conditions.append(Condition(label, draws, LONGER))
        if blank := max(sum(not (one.cuts or one.common) for one in fit_columns(data.train)) for data in draws):
            task.notes.append(
                f"With {label}, up to {counted(blank, 'feature')} had values for fewer than {FEWEST_SHARING} of them. "
                "Every model but the boosted trees reads those values as unknown."
            )
    return conditions


def _grid(task: Comparisons, conditions: list[Condition]) -> dict[str, list[ArmResult[Cell]]]:
    results = task.score(task.methods, conditions)
    return {model.label: [one for one in results if one.arm.method.label == model.label] for model in task.methods}


def _across(task: Comparisons, title: str, conditions: list[Condition], caption: str = "") -> Section:
    grid, name = _grid(task, conditions), title.lower().replace(" ", "_")
    scores = {
        metric: {
            condition.label: {model: row[place].score(metric) for model, row in grid.items()}
            for place, condition in enumerate(conditions)
        }
        for metric in dict.fromkeys((task.metric, "accuracy"))
    }
    leaders = (f"{best(models)} with {label}" for label, models in scores[task.metric].items())
    return Section(
        title,
        f"The highest mean test {metric_name(task.metric)} is that of {listed(leaders)}.",
        [Figure(name, [interval_panel(f"test {metric_name(metric)}", groups) for metric, groups in scores.items()])],
        [
            Table(
                f"{name}_{metric}",
                [metric_name(metric), *groups],
                [[model, *(group[model] for group in groups.values())] for model in grid],
            )
            for metric, groups in scores.items()
        ],
        f"Each model is tuned anew in each condition. {caption}".strip(),
    )


def _fall(results: list[ArmResult[Cell]], metric: str) -> Interval:
    if not all(result.test for result in results):
        return UNDEFINED
    estimates = sorted((result.test[metric] for result in results), key=lambda one: one.scores_S.mean())
    worst, top = estimates[0], estimates[-1]
    # A model without a seed has one score, which stands beside each of the other's.
    seeds = min((len(one.scores_S) for one in (worst, top) if one.seeded), default=1)

    def fall(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return 1 - low[:seeds] / np.where(high[:seeds] > 0, high[:seeds], np.nan)

    fallen: Estimate = replace(
        top,
        scores_S=fall(worst.scores_S, top.scores_S),
        resampled_SR=fall(worst.resampled_SR, top.resampled_SR),
        seeded=worst.seeded or top.seeded,
        limits=(-np.inf, 1),
    )
    return fallen.summary()
