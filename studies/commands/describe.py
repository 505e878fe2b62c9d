"""`ehr-study describe`."""

from __future__ import annotations

import sys
from dataclasses import dataclass, fields
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ehr_models.errors import InputError
from studies.commands.outputs import refuse_to_replace
from studies.engine.command import command
from studies.engine.options import DataOptions, SplitFlags
from studies.ipdm.data import RecordFlags, RecordOptions, load_records
from studies.mplite.data import CohortOptions, load_cohort

if TYPE_CHECKING:
    from ehr_models.protocol import Dataset

NEXT_VISIT_TASKS = ("diagnosis", "heart_failure")
SPLITS = ["train", "valid", "test", "all"]


@dataclass(frozen=True, kw_only=True)
class Options(RecordFlags, SplitFlags, DataOptions):
    """Show the cohort table that a search with these flags would train on, and save it as CSV. Nothing is trained."""

    task: Literal["diagnosis", "heart_failure", "ad_diagnosis", "ad_progression", "icu_death", "table"] | None = None  # type: ignore[assignment]
    """What is predicted. Default: table with --label, else diagnosis."""
    outcome: tuple[str, ...] = ()
    """In place of --task: whether the next admission has a code that starts with one of these."""
    data: Path | None = None
    """The data, as for a search. Without it: the synthetic demo."""
    csv: Path | None = None
    """Where to save the table. Default: cohort-TASK.csv under --out."""


def describe(options: Options) -> None:
    # Imported here so that --help is quick.
    from rich.table import Column
    from rich.table import Table as Grid

    from ehr_models.storage import replacing
    from studies.cohort_table import published
    from studies.cohort_table.rows import cohort_rows
    from studies.engine.report.cohort.cells import HIDING
    from studies.engine.report.content import Table
    from studies.engine.report.tables import as_csv
    from studies.engine.report.words import one_line
    from studies.engine.session.display import Display

    search = _search_options(options)
    search.check()
    search.make_cache()
    task = search.chosen_task
    path = options.csv or search.out / f"cohort-{task}{'' if options.data else '-demo'}.csv"
    refuse_to_replace(path, "--csv", lambda header: header[2:] == SPLITS)
    with Display() as display:
        data: Dataset[Any]
        if isinstance(search, CohortOptions):
            data = load_cohort(search, display.progress)
            counts, caveat = published.NEXT_VISIT.get(data.source, {}), published.NEXT_VISIT_CAVEAT
        else:
            data = load_records(search, display.progress)
            counts, caveat = {} if data.synthetic else published.RECORDS.get(task, {}), published.RECORDS_CAVEAT
        title = f"{data.source}{' (SYNTHETIC data)' * data.synthetic}"
        columns, rows = [title, task, *SPLITS], cohort_rows(data, counts)
        grid = Grid(*(Column(name, overflow="fold") for name in ("", *columns[2:])), box=None)
        for section, members in groupby(rows, lambda row: row[0]):
            grid.add_row(one_line(section), style="bold")
            for _, name, *cells in members:
                grid.add_row(f"  {one_line(name)}", *cells)
        if not display.console.is_terminal:
            display.console.width = 200  # or cells would be cut to fit 80 columns
        display.say(f"{title}, {task}", grid)
        display.say(HIDING + f"\n'As published' is from the paper or its code. {caveat}" * bool(counts))
        with replacing(path) as file:
            file.write(as_csv(Table("cohort", columns, rows)).encode())
        display.say(f"Table: {path}")
    if data.notes:
        print("Notes, which may hold small counts and are not in the table:", *data.notes, sep="\n  ", file=sys.stderr)


def _search_options(options: Options) -> CohortOptions | RecordOptions:
    """The flags as the task's search takes them."""
    given = {one.name: value for one in fields(options) if (value := getattr(options, one.name)) != one.default}
    given.pop("csv", None)
    task = options.task or ("table" if options.label else "diagnosis")
    kind = CohortOptions if task in NEXT_VISIT_TASKS else RecordOptions
    if stray := given.keys() - {one.name for one in fields(kind)}:
        raise InputError(f"--{min(stray).replace('_', '-')} has no meaning for --task {task}; leave it out.")
    return kind(**given)


def main(argv: list[str] | None = None) -> None:
    command(Options, describe, argv)
