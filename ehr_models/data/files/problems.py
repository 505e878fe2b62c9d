"""Everything that is wrong in a file's rows, found in one pass once a scan has failed."""

from collections.abc import Callable, Collection
from dataclasses import replace

from ehr_models.data.files.queries import Queries
from ehr_models.data.files.tables import TableFile
from ehr_models.data.files.text import LONGEST_LINE, rows_and_lines
from ehr_models.data.files.values import WANTED, Column

MOST_REJECTS = 10_000
MOST_CHOICES_NAMED = 30
# By DuckDB's names for them.
REJECTS = {
    "MISSING COLUMNS": "has fewer values than the header's {width}",
    "TOO MANY COLUMNS": "has more values than the header's {width}: name every column, and quote values that hold the "
    "separator",
    "UNQUOTED VALUE": "has a quotation mark that does not end its value",
    "INVALID ENCODING": 'is not UTF-8 text: save the file as "CSV UTF-8"',
    "LINE SIZE OVER MAXIMUM": f"is over {LONGEST_LINE:,} bytes long, or opens a quotation that never ends",
}


def problems_in(queries: Queries, run: Callable[[str], list[tuple]]) -> list[str]:
    """`run` gives a query's rows, and must keep their order. No message holds more of a row than one value."""
    table, columns = queries.table, queries.columns
    if table.header.separator:
        queries = replace(queries, options=f", store_rejects = true, rejects_limit = {MOST_REJECTS}")
    bad = run(_bad_values(queries)) if columns else run(f"SELECT count(COLUMNS(*)) FROM {queries.file}")[:0]
    rejects = []
    if table.header.separator:
        rejects = run("SELECT error_type::VARCHAR, list(DISTINCT line) FROM reject_errors GROUP BY ALL ORDER BY 1")
    rejected = {number for _, numbers in rejects for number in numbers}
    rows, lines = _places(table, [row for _, _, row, *_ in bad], [min(numbers) for _, numbers in rejects], rejected)
    found = []
    for kind, numbers in rejects:
        what = REJECTS.get(kind, "cannot be read").format(width=len(table.header.written))
        found.append(f"{lines[min(numbers)]} {what}{_in_all(len(numbers))}.")
    for place, count, row, first, commonest in bad:
        remedy = columns[place].column.remedy
        about = _about(table, columns[place].column, first, commonest)
        found.append(f"{rows[row]}: {about}{_in_all(count)}{f'; {remedy}' * bool(remedy)}.")
    return found


def places_of_rows(table: TableFile, rows: Collection[int]) -> dict[int, str]:
    """Such as "line 7", for rows that are counted from 1."""
    return _places(table, rows, (), ())[0]


def _bad_values(queries: Queries) -> str:
    cells = ", ".join(
        f"CASE WHEN {one.is_good} THEN NULL WHEN {queries.is_bad(one)}"
        f" THEN {{place: {place}, value: coalesce(trim({one.raw}::VARCHAR), '')[:30]}} END"
        for place, one in enumerate(queries.columns)
    )
    return f"""
        SELECT place, sum(n), min(first), arg_min(value, first), arg_max(value, n, {MOST_CHOICES_NAMED})
        FROM (SELECT cell.place, cell.value, count(*) AS n, min(row) AS first
              FROM (SELECT row, unnest([{cells}]) AS cell FROM ({queries.parsed(numbered=True)}))
              WHERE cell NOTNULL GROUP BY ALL)
        GROUP BY place ORDER BY place"""


def _about(table: TableFile, column: Column, first: str, commonest: list[str]) -> str:
    found = f"{table.heading(column)} is {repr(first) if first else 'empty'}"
    if column.choices:
        others = ", ".join(repr(value) for value in sorted(commonest) if value != first)
        return f"{found}, which is unknown{f', as are {others}' * bool(others)}"
    return f"{found}, but must be {f'written as {column.date_format}' if column.date_format else WANTED[column.kind]}"


def _in_all(count: int) -> str:
    return f" ({count:,} such in all)" * (count > 1)


def _places(
    table: TableFile, rows: Collection[int], numbers: Collection[int], rejected: Collection[int]
) -> tuple[dict[int, str], dict[int, str]]:
    """For rows as a query counts them, which skips the `rejected`, and for DuckDB's numbers of lines."""
    of_rows, of_numbers = {row: f"row {row}" for row in rows}, {number: f"line {number}" for number in numbers}
    row, last_row, last_number = 0, max(rows, default=0), max(numbers, default=0)
    try:
        for number, line in rows_and_lines(table.path, table.header) if table.header.separator else ():
            if row >= last_row and number > last_number:
                break
            if number in of_numbers:
                of_numbers[number] = f"line {line}"
            if number not in rejected and (row := row + 1) in of_rows:
                of_rows[row] = f"line {line}"
    except UnicodeDecodeError:  # it is among the problems
        pass
    return of_rows, of_numbers
