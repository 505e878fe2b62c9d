"""Whether 01/02/2024 has the day first, as the other dates of a set of tables show."""

from collections.abc import Mapping
from dataclasses import replace

from ehr_models.data.files.errors import refuse
from ehr_models.data.files.scan import Scanner
from ehr_models.data.files.tables import TableFile
from ehr_models.data.files.values import Column
from ehr_models.protocol import silent

NUMBERED_DATE = r"^(\d\d?)[-./] ?(\d\d?)[-./] ?\d{4}"


def with_day_order(scanner: Scanner, tables: Mapping[str, TableFile]) -> dict[str, TableFile]:
    """A column in which every date could be either day follows the others, if they agree."""
    scanner = replace(scanner, progress=silent)
    dates = [(name, one) for name, table in tables.items() for one in table.columns if _may_be_numbered(table, one)]
    samples = {date: sample for date in dates if (sample := _numbered_date(scanner, tables[date[0]], date[1]))}
    orders = {date: first > 12 for date, (first, second) in samples.items() if max(first, second) > 12}
    shared = set(orders.values())
    unsettled = [date for date in samples if date not in orders]
    if len(shared) != 1:
        for name, column in unsettled:
            headings = ", ".join(str(tables[name].heading(one)) for other, one in unsettled if other == name)
            problem = f"the dates in {headings} could have the day or the month first, and no other column settles it."
            refuse(
                tables[name].path,
                [problem],
                f"Write them as YYYY-MM-DD{f', or {column.remedy}' * bool(column.remedy)}.",
            )
    orders |= dict.fromkeys(unsettled, any(shared))
    return {
        name: replace(table, columns=tuple(replace(one, day_first=orders.get((name, one))) for one in table.columns))
        for name, table in tables.items()
    }


def _may_be_numbered(table: TableFile, column: Column) -> bool:
    as_text = "string" in table.values(column).stored_as
    return column.is_date and as_text and not column.date_format and table.place(column) is not None


def _numbered_date(scanner: Scanner, table: TableFile, column: Column) -> tuple[int, int] | None:
    """If the column's first dates end in the year: the two numbers before it, with one over 12 if any date has."""
    written = Column("written", "text", optional=True, headings=tuple(column.spellings), missing=column.missing)
    parts = ", ".join(f"try_cast(regexp_extract(written, '{NUMBERED_DATE}', {n}) AS INT) AS n{n}" for n in (1, 2))
    # A placeholder such as 12/31/9999 may be written in another order than the real dates.
    real = "written NOTNULL AND NOT regexp_matches(written, '9999|2999|1899')"
    text, found = replace(table, columns=(written,)), None
    for rows, wanted in (("LIMIT 1000", "n1 NOTNULL"), ("", "n1 > 12 OR n2 > 12")):
        query = f"FROM (SELECT {parts} FROM (FROM source WHERE {real} {rows})) WHERE {wanted} LIMIT 1"
        first = scanner.peek(text, query)
        if not len(first["n1"]):
            break
        found = int(first["n1"][0]), int(first["n2"][0])
    return found
