"""What each fold of a cross-validation chose, and scored."""

import math

from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Section, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.sections.subgroups import SMALLEST_GROUP
from studies.engine.report.verdict import headline_metric
from studies.engine.report.words import metric_name, number, value_text


def folds(evidence: Evidence) -> Section | None:
    summary = evidence.summary
    if not (summary.get("folds") and summary["test"]):
        return None
    metric, each = headline_metric(summary), {f"fold {n}": fold for n, fold in enumerate(summary["folds"], 1)}
    name, keys = metric_name(metric), list(dict.fromkeys(k for one in each.values() for k in one["best"]["searched"]))
    choices: list[list[Cell]] = [
        [label, *(value_text(one["best"]["searched"].get(key, "")) for key in keys)]
        for label, one in (each | {"everyone": summary}).items()
    ]
    tables = [Table("fold_settings", ["search", *keys], choices)]
    scores = {label: fold["test"][metric] for label, fold in each.items()}
    means = [score["mean"] for score in scores.values() if not math.isnan(score["mean"])]
    if not means or min(fold["test_patients"] for fold in each.values()) < SMALLEST_GROUP:
        return Section("Folds", f"The {len(each)} folds are too small for their own scores to be shown.", tables=tables)
    rows: list[list[Cell]] = [[label, fold["test_patients"], scores[label]] for label, fold in each.items()]
    return Section(
        "Folds",
        f"The {len(each)} folds' winners score from {number(min(means))} to {number(max(means))} by {name}, and "
        f"{number(summary['test'][metric]['mean'])} on average.",
        [Figure("folds", [interval_panel(f"test {name}", {"": scores | {"all folds": summary["test"][metric]}})])],
        [Table("folds", ["fold", "test patients", name], rows), *tables],
        "Each fold chose its winner without its test patients. The interval of the mean is widened, because the folds "
        "share training patients. The sections on trials and settings describe the search on everyone.",
    )
