"""The experiments as one page with its exports, and as summary.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from ehr_models.storage import digest
from studies.engine.options import RunOptions
from studies.engine.report.content import Page, Section
from studies.engine.report.page import write_page
from studies.engine.report.words import counted
from studies.engine.session.session import Session
from studies.engine.storage.folder import Folder
from studies.ipdm.experiments.cells import Comparisons
from studies.ipdm.experiments.methods import public_name
from studies.ipdm.experiments.options import Options

TASKS = {"ad_diagnosis": "AD diagnosis", "ad_progression": "AD progression", "icu_death": "ICU death", "table": "Table"}


def write(
    session: Session, tasks: Sequence[Comparisons], sections: Mapping[tuple[str, Any], Section]
) -> dict[str, Any]:
    """`sections` are by task and experiment."""
    options, synthetic = tasks[0].options, any(task.usual.data.synthetic for task in tasks)
    notes = list(dict.fromkeys(f"{TASKS[task.name]}: {note}" for task in tasks for note in task.notes))
    if any(one.arm.settings.get("wording") == "embedded" for task in tasks for one in task.results.values()):
        notes.append(
            "IPDM + record vector is not the paper's model: it is also given the record's numbers as a vector, which "
            "may be doing the work. Text-only IPDM is the paper's."
        )
    notes += [
        f"{TASKS[task.name]}: test was scored under {_looks(task)} choices of data, budget or model, so choosing "
        "among them would flatter the choice."
        for task in tasks
        if _looks(task) > 1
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
            task.name: _of_task(task, {name: one for (of, name), one in sections.items() if of == task.name})
            for task in tasks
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


def reported(folder: Folder, options: Options) -> list[Any]:
    """The experiments of the present report, if it was made with these flags. They need no more training."""
    summary = json.loads(folder.summary.read_text()) if folder.summary.exists() else {}
    same = summary.get("flags_digest") == _flags_digest(options)
    return [name for task in summary["tasks"].values() for name in task["experiments"]] if same else []


def _flags_digest(options: Options) -> str:
    placement = {one.name for one in fields(RunOptions)} - {"epochs", "split_file"}  # or part of the study's identity
    return digest({name: str(value) for name, value in vars(options).items() if name not in {"experiment", *placement}})


def _looks(task: Comparisons) -> int:
    return sum(look.startswith(task.name) for look in task.session.test_looks)


def _titled(task: str, section: Section) -> Section:
    return replace(
        section,
        title=f"{TASKS[task]}: {section.title}",
        figures=[replace(one, name=f"{task}_{one.name}") for one in section.figures],
        tables=[replace(one, name=f"{task}_{one.name}") for one in section.tables],
    )


def _of_task(task: Comparisons, sections: Mapping[str, Section]) -> dict[str, Any]:
    data = task.usual.data
    return {
        "data": data.source,
        "data_fingerprint": data.fingerprint,
        "times_test_was_scored": _looks(task),
        "cohort": dict(data.counts),
        "objective": task.objective,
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
                "model": result.arm.method.label,
                "condition": result.arm.condition.label,
                "settings": dict(result.arm.settings),
                "runs": [run.id for run in result.complete],
                "test": result.scores,
            }
            for result in task.results.values()
        ],
    }
