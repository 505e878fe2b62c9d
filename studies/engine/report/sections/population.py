"""What is predicted, and for whom."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from studies.engine.report.cohort.cells import HIDING, Cells, Row
from studies.engine.report.cohort.people import people_rows
from studies.engine.report.content import Section, Table
from studies.engine.report.words import listed
from studies.engine.study import Profile

ROWS_SHOWN = 80


def what_is_predicted(profile: Profile | None) -> Section | None:
    if profile is None:
        return None
    left_out = f" Left out on request: {listed(profile.left_out)}." if profile.left_out else ""
    return Section(
        "What is predicted",
        f"The label is {profile.label}. The subject is {profile.subject}. The inputs are {profile.features}.{left_out}",
        caption="The notes under the verdict name whatever else was left out when the data was read.",
    )


def table_one(
    splits: Mapping[str, Any], input_rows: Callable[[Cells], Iterable[Row]] | None, *, exported: bool = True
) -> Section:
    """`input_rows` describes the inputs of those `splits` that have samples."""
    splits = {name: split for name, split in splits.items() if len(split.targets)}
    cells = Cells([split.patients for split in splits.values()])
    samples = cells.samples_S[-1] > cells.patients_S[-1]
    rows = [*people_rows(list(splits.values()), cells, samples=samples), *(input_rows(cells) if input_rows else ())]
    outcomes = "; ".join(f"{name}: {counts[-1]}" for section, name, *counts in rows if section == "outcome")
    columns = ["variable", "value", *splits, *["all"] * (len(splits) > 1)]
    cut = exported and len(rows) > ROWS_SHOWN
    return Section(
        "Table 1: patients, outcomes and missing values",
        f"Over all samples the outcome is {outcomes}." if outcomes else "The table describes the patients.",
        tables=[Table("table_1", columns, [row[: len(columns)] for row in rows], ROWS_SHOWN if cut else None)],
        caption=f"Counts are of samples, unless they say patients. {HIDING} A whole split's scores can still give "
        "away its number of events." + f" exports/table_1.csv has all {len(rows):,} rows." * cut,
    )
