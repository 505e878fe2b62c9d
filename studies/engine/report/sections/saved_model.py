"""The one model that is saved, beside the mean that the verdict gives."""

from collections.abc import Mapping

import numpy as np

from ehr_models.protocol import Split
from studies.engine.evaluation.intervals import Interval, estimates
from studies.engine.report.content import Cell, Section, Table
from studies.engine.report.words import counted, metric_name, number, with_interval


def saved_model(
    test: Split, predictions: np.ndarray, means: Mapping[str, Interval], seeds: int, metric: str
) -> Section:
    own = means
    if seeds > 1:
        measured = estimates(test.targets, test.patients, [predictions], seeded=False)
        own = {name: estimate.summary() for name, estimate in measured.items()}
    rows: list[list[Cell]] = [[metric_name(name), own[name], means[name]] for name in means]
    return Section(
        "The saved model",
        f"The saved model scores {metric_name(metric)} {with_interval(own[metric])} on test, beside a mean of "
        f"{number(means[metric]['mean'])} over {counted(seeds, 'seed')}.",
        tables=[Table("saved_model", ["test score", "saved model", "mean over seeds"], rows)],
        caption="It is the winner's first final seed, whatever its score, and its own interval covers patients alone."
        + " As in the test scores, F1, accuracy, sensitivity and specificity here take the likeliest class."
        * ("f1" in means),
    )
