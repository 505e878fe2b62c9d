"""What each fold of a cross-validation chose, and scored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ehr_models.metrics import ClassTargets
from studies.engine.evaluation.risks import Risks, has_two_classes, truth_of
from studies.engine.evaluation.summary import WINNER
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Cell, Figure, Section, Table
from studies.engine.report.evidence import Evidence
from studies.engine.report.sections.binary import risk_sections
from studies.engine.report.sections.subgroups import subgroups_over
from studies.engine.report.verdict import headline_metric
from studies.engine.report.words import metric_name, number, value_text
from studies.engine.storage.answers import predictions_of
from studies.engine.storage.folder import Folder

POOLED = (
    "Each patient's risk is from the first seed of the fold that held them out, and the folds' risks are pooled, so "
    "the curves may lie a little below the mean scores. These intervals are not widened for shared training patients."
)


@dataclass(frozen=True)
class Everyone:
    """The folds' test samples, one fold after another."""

    patients: np.ndarray
    targets: ClassTargets
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)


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
    if not means:
        return Section("Folds", f"None of the {len(each)} folds has a score by {name}.", tables=tables)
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


def out_of_fold(evidence: Evidence, folder: Folder) -> list[Section]:
    """The sections on risks and subgroups, from each patient's prediction by the fold that held them out."""
    summary, datasets = evidence.summary, [part.data for part in evidence.study.folds]
    tests, sections = [data.test for data in datasets], []

    def seeds_of(arm: str) -> list[list[str]]:
        runs = (fold["final_runs"][arm] for fold in summary["folds"])
        return [[run for run in seeds if evidence.by_id[run].state == "complete"] for seeds in runs]

    def risks_of(arm: str) -> Risks:
        each = []
        for data, seeds in zip(datasets, seeds_of(arm), strict=True):
            test, valid = (predictions_of(folder, seeds[:1], split)[0] for split in ("test", "valid"))
            each.append(Risks.of(test, data.valid.targets, valid))
        return _joined(each)

    if has_two_classes(tests[0].targets):
        labels = np.concatenate([truth_of(test.targets) for test in tests]).astype(np.int64)
        patients = np.concatenate([test.patients for test in tests])
        models = {summary["labels"][arm]: risks_of(arm) for arm in (WINNER, *summary["gains"])}
        sections = risk_sections(Everyone(patients, ClassTargets(labels, tests[0].targets.classes)), models, POOLED)
    parts = [(test, predictions_of(folder, seeds)) for test, seeds in zip(tests, seeds_of(WINNER), strict=True)]
    return [*sections, subgroups_over(parts, headline_metric(summary), "The mean of the folds' winners")]


def _joined(folds: Sequence[Risks]) -> Risks:
    risk_N = np.concatenate([fold.risk_N for fold in folds])
    # A fold with more events leaves fewer to train on, so the folds' constants would show a slope below zero.
    if not any(np.ptp(fold.risk_N) for fold in folds):
        risk_N = np.full(len(risk_N), risk_N.mean())
    if all(fold.threshold is None for fold in folds):
        return Risks(risk_N, None)
    thresholds = [np.full(len(fold.risk_N), 0.5 if fold.threshold is None else fold.threshold) for fold in folds]
    return Risks(risk_N, np.concatenate(thresholds))
