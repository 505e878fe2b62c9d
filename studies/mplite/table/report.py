"""The table as summary.json, as a page with its exports, and in the terminal."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from studies.engine.evaluation.arms import ArmResult, caveats
from studies.engine.evaluation.intervals import judge
from studies.engine.report.charts import interval_panel
from studies.engine.report.content import Figure, Page, Panel, Section, Table
from studies.engine.report.page import write_page
from studies.engine.report.tables import as_markdown, cell_text, markdown_text
from studies.engine.report.words import counted, listed, number
from studies.engine.session.session import Session
from studies.engine.storage.migration import READING
from studies.mplite.table.cells import ARM_NAMES, HISTORY, Cell, Row
from studies.mplite.table.published import published

Summary = Mapping[str, Any]
Entry = Mapping[str, Any]  # one of a summary's "cells" or "gains"

# The paper's columns. A task's first decides its verdict.
METRICS = {
    "diagnosis": {"weighted_f1": "w-F1", "recall_at_10": "R@10", "recall_at_20": "R@20"},
    "heart_failure": {"auroc": "HF AUROC", "f1": "HF F1"},
}
PLAIN = "plain head"
RIVAL_NAMES = {
    "no labs": "the backbone alone",
    "raw labs": "raw labs",
    "random encoder": "a random encoder",
    HISTORY.backbone: "the history baseline",
    PLAIN: "the plain head",
}
PUBLISHED_NOTE = (
    "Columns marked published are the paper's own Table III and were not measured here. They come from another split, "
    "and from labs that run up to the predicted admission (--protocol paper). The paper's code also pretrains on test "
    "patients, which is never done here."
)


def write(session: Session, results: list[ArmResult[Cell]], facts: Summary) -> dict[str, Any]:
    cells = []
    for done, result in enumerate(results):
        session.display.progress("Computing intervals", done / len(results))
        cell = result.arm
        cells.append(
            cell.as_json()
            | {
                "data_fingerprint": cell.study.data.fingerprint,
                "settings": dict(cell.settings),
                "seeds": len(result.complete),
                "test": result.scores,
                "published": published(cell),
            }
        )
    summary = {
        "name": session.folder.name,
        **facts,
        "reading": READING,
        "synthetic": any(one.arm.study.data.synthetic for one in results),
        "notes": list(dict.fromkeys(_notes(results, len(session.test_looks)))),
        "cohorts": {one.arm.source: dict(one.arm.study.data.counts) for one in results},
        "cells": cells,
        "gains": list(_gains(results)),
    }
    session.folder.write_summary(summary)
    sections = [_section(summary, *part) for part in _parts(summary)]
    budget = f"each tuned with {counted(facts['tune'], 'trial')}" if facts["tune"] else "at the paper's settings"
    page = Page(
        title="MPLite's table",
        subtitle=f"Study {session.folder.name}: {facts['protocol']} protocol, {counted(facts['seeds'], 'seed')} of "
        f"{counted(facts['epochs'], 'epoch')} a cell, {budget}.",
        verdict=[f"{section.title}: {section.finding}" for section in sections],
        notes=summary["notes"],
        sections=[*sections, _every_number(summary)],
        synthetic=summary["synthetic"],
    )
    parts = [markdown_text(page.subtitle) + "\n", *(as_markdown(section.tables[0]) for section in sections)]
    markdown = "\n".join([*parts, *(markdown_text(note) + "\n" for note in page.notes)])
    write_page(page, session.folder, further={"table.md": markdown.encode()})
    return summary


def show(session: Session, summary: Summary) -> None:
    say = session.display.say
    for part in _parts(summary):
        section = _section(summary, *part)
        (table,) = section.tables
        # Padded by hand, since a table that wraps to a narrow log is harder to read than long lines.
        columns = [list(map(cell_text, one)) for one in zip(["", *table.columns[1:]], *table.rows, strict=True)]
        padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
        say(f"\n{section.title}: mean (sd) on test, in percent.")
        say("\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True)))
        say(section.finding)
    say("\n" + "\n".join(summary["notes"]))
    say(f"Report: {session.folder.report}\nMarkdown, LaTeX, CSV and PDF: {session.folder.exports}")


def _gains(results: list[ArmResult[Cell]]) -> Iterator[dict[str, Any]]:
    """Each +MPLite cell against its other arms, the history baseline and, for the history head, the plain one."""
    by_place = {(one.arm.source, one.arm.task, one.arm.row): one for one in results}
    for (source, task, row), result in by_place.items():
        rivals = {name: row._replace(arm=arm) for arm, name in ARM_NAMES.items()}
        for name, other in (rivals | {HISTORY.backbone: HISTORY, PLAIN: row._replace(head="plain")}).items():
            rival = by_place.get((source, task, other))
            if row.arm == "pretrained" and other != row and rival and (gains := result.gains_over(rival)):
                yield result.arm.as_json() | {"over": name, "test": gains}


def _notes(results: list[ArmResult[Cell]], looks: int) -> Iterator[str]:
    yield from (f"{one.arm.source}: {note}" for one in results for note in one.arm.study.data.notes)
    yield from caveats(results, "--seeds")
    yield from (PUBLISHED_NOTE for one in results if published(one.arm))
    if looks > 1:
        yield f"Test was scored under {looks} tuning budgets, so choosing among the tables would flatter the choice."
    yield "Intervals cover test patients and training seeds, for one lab encoder. Each is 95% alone, not jointly."


def _parts(summary: Summary) -> list[tuple[str, str]]:
    """Each data set and head has a table of its own."""
    return list(dict.fromkeys((cell["data"], cell["head"]) for cell in summary["cells"] if cell["head"]))


def _section(summary: Summary, source: str, head: str) -> Section:
    cells, gains = (
        [entry for entry in summary[kind] if entry["data"] == source and entry["head"] in (head, None)]
        for kind in ("cells", "gains")
    )
    title = f"{source}, {summary['protocol']} protocol, {head} head"
    name = f"data{list(summary['cohorts']).index(source) + 1}_{summary['protocol']}_{head}"
    tasks = list(dict.fromkeys(cell["task"] for cell in cells))
    return Section(
        title,
        " ".join(_finding(task, [gain for gain in gains if gain["task"] == task]) for task in tasks),
        figures=[Figure(f"gains_{name}", [_panel(summary, task, gains) for task in tasks])] if gains else [],
        tables=[_table(f"table_{name}", title, cells)],
        caption="The figure shows MPLite's paired gains with 95% intervals. The table shows the mean (sd) over seeds, "
        f"in percent, on {counted(summary['cohorts'][source]['test_patients'], 'test patient')}. HF is heart failure.",
    )


def _table(name: str, title: str, cells: list[Entry]) -> Table:
    kinds = ["test", "published"] if any(cell["published"] for cell in cells) else ["test"]
    tasks = dict.fromkeys(cell["task"] for cell in cells)
    columns = [(task, metric, kind) for task in tasks for metric in METRICS[task] for kind in kinds]
    rows: dict[Row, dict[str, Entry]] = {}
    for cell in cells:
        rows.setdefault(Row(cell["head"], cell["backbone"], cell["arm"]), {})[cell["task"]] = cell

    def text(cell: Entry, metric: str, kind: str) -> str:
        if not (score := cell[kind].get(metric)):
            return "diverged" if kind == "test" else ""
        spread = f" ({100 * score['sd']:.2f})" if cell["arm"] and not math.isnan(score["sd"]) else ""
        return number(100 * score["mean"], ".2f") + spread

    def label(row: Row) -> str:
        return f"{row.backbone} {ARM_NAMES[row.arm]}" if row.arm not in (None, "none") else row.backbone

    return Table(
        name,
        [title, *(METRICS[task][metric] + " published" * (kind == "published") for task, metric, kind in columns)],
        [[label(row), *(text(by_task[task], *column) for task, *column in columns)] for row, by_task in rows.items()],
    )


def _finding(task: str, gains: list[Entry]) -> str:
    metric, label = next(iter(METRICS[task].items()))
    clauses = []
    for rival in dict.fromkeys(gain["over"] for gain in gains):
        outcomes = Counter(judge(gain["test"][metric]) for gain in gains if gain["over"] == rival)
        rest = {"clearly worse": outcomes["clear loss"], "without an interval": outcomes["cannot tell"]}
        aside = ", ".join(f"{count} {what}" for what, count in rest.items() if count)
        clauses.append(
            f"{RIVAL_NAMES[rival]} for {outcomes['clear gain']} of {counted(outcomes.total(), 'backbone')}"
            + f" ({aside})" * bool(aside)
        )
    if not clauses:
        return f"In {label}, no backbone with MPLite trained to its end."
    return f"In {label}, +MPLite clearly beats {listed(clauses)}."


def _panel(summary: Summary, task: str, gains: list[Entry]) -> Panel:
    metric, label = next(iter(METRICS[task].items()))
    groups: dict[str, dict[str, Any]] = {}
    for gain in gains:
        if gain["task"] == task and gain["over"] in ARM_NAMES.values():
            groups.setdefault(f"gain over {RIVAL_NAMES[gain['over']]}", {})[gain["backbone"]] = gain["test"][metric]
    return interval_panel(f"gain in {label}, points ({summary['protocol']} protocol)", groups, [0], 100)


def _every_number(summary: Summary) -> Section:
    keys = ["data", "task", "head", "backbone", "arm"]

    def table(name: str, more: list[str], values: Any) -> Table:
        rows = [
            [summary["protocol"], *(entry[key] for key in keys), metric, *values(entry, metric, score)]
            for entry in summary[name]
            for metric, score in entry["test"].items()
        ]
        return Table(name, ["protocol", *keys, "metric", *more], rows, shown=5)

    def of_cell(cell: Entry, metric: str, score: Entry) -> list[Any]:
        theirs = cell["published"].get(metric, {})
        return [cell["seeds"], score, score["sd"], theirs.get("mean"), theirs.get("sd")]

    return Section(
        "Every number",
        "These are the first rows of cells.csv and gains.csv, which hold every metric as a fraction with its interval.",
        tables=[
            table("cells", ["seeds", "mean", "sd", "published mean", "published sd"], of_cell),
            table("gains", ["over", "gain"], lambda gain, metric, score: [gain["over"], score]),
        ],
    )
