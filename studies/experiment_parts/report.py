"""The experiments as one page with its exports, and as summary.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from ehr_models.storage import digest
from studies.engine.folder import Folder
from studies.engine.options import RunOptions
from studies.engine.report.content import Page, Section
from studies.engine.report.page import write_page
from studies.engine.report.words import counted
from studies.engine.session import Session
from studies.experiment_parts.bench import Bench
from studies.experiment_parts.models import public_name

if TYPE_CHECKING:
    from studies.ipdm_experiments import Options

TASKS = {"ad_diagnosis": "AD diagnosis", "ad_progression": "AD progression", "icu_death": "ICU death", "table": "Table"}


def write(session: Session, benches: Sequence[Bench], sections: Mapping[tuple[str, Any], Section]) -> dict[str, Any]:
    """`sections` are by task and experiment."""
    options, synthetic = benches[0].options, any(bench.usual.data.synthetic for bench in benches)
    notes = list(dict.fromkeys(f"{TASKS[bench.task]}: {note}" for bench in benches for note in bench.notes))
    if synthetic:
        notes.append("Scores on synthetic data show that the experiments run. They say nothing about real patients.")
    if options.seeds == 1:
        notes.append("With one seed, intervals cover patients only and no difference is clear. Raise --seeds.")
    if any(one.settings.get("wording") == "embedded" for bench in benches for one in bench.results.values()):
        notes.append(
            "IPDM + record vector is not the paper's model: it is also given the record's numbers as a vector, which "
            "may be doing the work. Text-only IPDM is the paper's."
        )
    notes += [
        f"{TASKS[bench.task]}: test was scored under {_looks(bench)} choices of data, budget or model, so choosing "
        "among them would flatter the choice."
        for bench in benches
        if _looks(bench) > 1
    ]
    notes.append("Intervals cover patients and seeds, on one split. Each is 95% alone, not jointly.")
    summary = {
        "name": session.folder.name,
        "synthetic": synthetic,
        **{flag: getattr(options, flag) for flag in ("protocol", "split_seed", "trials", "epochs", "seeds")},
        "plm": public_name(str(options.plm)),
        "flags_digest": _flags_digest(options),
        "notes": notes,
        "tasks": {
            bench.task: _of_task(bench, {name: one for (task, name), one in sections.items() if task == bench.task})
            for bench in benches
        },
    }
    session.folder.write_summary(summary)
    shown = [_titled(task, section) for (task, _), section in sections.items()]
    budget = ", ".join(counted(summary[f"{noun}s"], noun) for noun in ("trial", "epoch", "seed"))
    page = Page(
        title="IPDM's experiments",
        subtitle=f"Study {session.folder.name}: {summary['plm']}, {options.protocol} protocol; {budget}.",
        verdict=[f"{section.title}. {section.finding}" for section in shown],
        notes=notes,
        sections=shown,
        synthetic=synthetic,
    )
    write_page(page, session.folder)
    return summary


def reported(folder: Folder, options: "Options") -> list[Any]:
    """The experiments of the present report, if it was made with these flags. They need no more training."""
    summary = json.loads(folder.summary.read_text()) if folder.summary.exists() else {}
    same = summary.get("flags_digest") == _flags_digest(options)
    return [name for task in summary["tasks"].values() for name in task["experiments"]] if same else []


def _flags_digest(options: "Options") -> str:
    placement = {one.name for one in fields(RunOptions)} - {"epochs", "split_file"}  # or part of the study's identity
    return digest({name: str(value) for name, value in vars(options).items() if name not in {"experiment", *placement}})


def _looks(bench: Bench) -> int:
    return sum(look.startswith(bench.task) for look in bench.session.test_looks)


def _titled(task: str, section: Section) -> Section:
    return replace(
        section,
        title=f"{TASKS[task]}: {section.title}",
        figures=[replace(one, name=f"{task}_{one.name}") for one in section.figures],
        tables=[replace(one, name=f"{task}_{one.name}") for one in section.tables],
    )


def _of_task(bench: Bench, sections: Mapping[str, Section]) -> dict[str, Any]:
    data = bench.usual.data
    return {
        "data": data.source,
        "data_fingerprint": data.fingerprint,
        "times_test_was_scored": _looks(bench),
        "cohort": dict(data.counts),
        "objective": bench.objective,
        "experiments": {
            name: {
                "finding": section.finding,
                "tables": {
                    table.name: [dict(zip(table.columns, row, strict=True)) for row in table.rows]
                    for table in section.tables
                },
            }
            for name, section in sections.items()
        },
        "cells": [
            {
                "model": result.model.label,
                "condition": result.condition.label,
                "settings": dict(result.settings),
                "runs": [run.id for run in result.runs],
                "test": {metric: estimate.summary() for metric, estimate in result.test.items()},
            }
            for result in bench.results.values()
        ],
    }
