"""`ehr-study compare`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import Positional

from ehr_models.errors import InputError
from studies.engine.command import command
from studies.engine.storage.folder import Folder

if TYPE_CHECKING:
    from studies.engine.evaluation.intervals import Estimate

SAME_FOLDS = "Run both on the same patients, with the same --folds and --split-seed."


@dataclass(frozen=True)
class Options:
    """Compare two studies' winners on the test patients that they share. Nothing is trained."""

    first: Positional[str]
    """A study's name under --out, or its folder."""
    second: Positional[str]
    """The study to measure it against."""
    out: Path = Path("runs")
    """The folder that holds the studies."""
    format: Literal["markdown", "csv", "latex"] = "markdown"
    """csv and latex print the table alone."""


def compare(options: Options) -> str:
    # Imported here so that --help is quick.
    from studies.engine.evaluation.intervals import difference
    from studies.engine.report import tables, words
    from studies.engine.report.content import Table

    names = options.first, options.second
    folders = [Folder(options.out / name if (options.out / name).is_dir() else Path(name)) for name in names]
    summaries = [_summary(folder) for folder in folders]
    first, second = _paired_estimates(folders, summaries)
    gains = {metric: difference(first[metric], second[metric]) for metric in first}
    rows: list[Any] = [
        [words.metric_name(metric), first[metric].summary(), second[metric].summary(), gain]
        for metric, gain in gains.items()
    ]
    label = " (SYNTHETIC data)" * summaries[0]["synthetic"]
    table = Table("comparison", [f"test score{label}", *names, "difference"], rows)
    if options.format != "markdown":
        return tables.as_csv(table) if options.format == "csv" else tables.as_latex(table)
    metric = summaries[0]["objective"] if summaries[0]["objective"] in gains else next(iter(gains))
    sentence = f"{names[0]}, by {words.metric_name(metric)}. {words.gain_sentence(gains[metric], names[1], metric)}"
    return f"{tables.markdown_text(sentence)}\n\n{tables.as_markdown(table)}"


def _summary(folder: Folder) -> dict[str, Any]:
    folder.read_manifest()
    summary = json.loads(folder.summary.read_text()) if folder.summary.exists() else {}
    if not summary.get("test"):
        raise InputError(f"The study {folder.name!r} has no test scores. Run it to its end, with --final-seeds 5.")
    if doubt := folder.doubt_about_labels():
        print(f"{folder.name}: {doubt}", file=sys.stderr)
    return summary


def _paired_estimates(folders: list[Folder], summaries: list[dict[str, Any]]) -> list[dict[str, Estimate]]:
    from studies.engine.evaluation.folds import pool

    first, second = (summary.get("folds", []) for summary in summaries)
    if len(first) != len(second):
        raise InputError(f"{folders[0].name!r} and {folders[1].name!r} cannot be paired. {SAME_FOLDS}")
    if not first:
        return _of_one_test(folders, summaries)
    folds = [_of_one_test(folders, pair, fold) for fold, pair in enumerate(zip(first, second, strict=True), 1)]
    return [pool(study) for study in zip(*folds, strict=True)]


def _of_one_test(
    folders: list[Folder], summaries: Sequence[dict[str, Any]], fold: int = 0
) -> list[dict[str, Estimate]]:
    from ehr_models.metrics import CodeTargets
    from studies.engine.evaluation.intervals import estimates
    from studies.engine.evaluation.summary import WINNER
    from studies.engine.storage.answers import load_answers, predictions_of

    answers = [load_answers(folder, fold) for folder in folders]
    first, second = (f"{folder.name!r}" for folder in folders)
    if set(answers[0][0].tolist()) != set(answers[1][0].tolist()):
        same_split = f"Run {second} under a new --name with --split-file {folders[0].private / 'split.csv'}."
        raise InputError(
            f"{first} and {second} were tested on different patients, so they cannot be paired. "
            + (SAME_FOLDS if fold else same_split)
        )
    questions = []
    for patients, targets in answers:
        # Each study numbers codes in its own way, so only how many a sample has can be compared.
        outcomes = targets.codes.lengths if isinstance(targets, CodeTargets) else targets.values
        questions.append((targets.metrics, sorted(zip(patients.tolist(), outcomes.tolist(), strict=True))))
    if questions[0] != questions[1]:
        raise InputError(f"{first} and {second} predict different answers. Compare studies of one task and protocol.")
    measured = []
    for folder, summary, (patients, targets) in zip(folders, summaries, answers, strict=True):
        runs = [run for run in summary["final_runs"][WINNER] if folder.predictions(run).exists()]  # others diverged
        if not runs:
            raise InputError(f"{folder.private} lacks the winner's predictions. Use the folder that the study ran in.")
        measured.append(estimates(targets, patients, predictions_of(folder, runs)))
    return measured


def main(argv: list[str] | None = None) -> None:
    command(Options, lambda options: print(compare(options), end=""), argv)
