"""The kinds of value that a column may hold, and the SQL that reads each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Literal

MISSING = ("", "na", "n/a", "n.a.", "nan", "<na>", "nat", "null", "\\n", "#n/a")  # in lower case
# Among words these can be values, such as the "-" of a negative test.
MISSING_NUMBER = r"[-.?]+|#[A-Z/0]+[!?]"

Kind = Literal["integer", "number", "text", "name", "time", "birth"]
WANTED = {
    "integer": "a whole number",
    "number": "a number, such as 37.5",
    "text": "text",
    "name": "text",
    "time": "a date with a year of four digits, such as YYYY-MM-DD HH:MM:SS",
    "birth": "a date with a year of four digits, such as YYYY-MM-DD",
}
# Dates that systems write for "unknown": spreadsheets' day 0, SQL Server's first day, SAS's and Unix's 0, "no end".
REAL_DATES = {
    "time": "{0} BETWEEN '1905-01-01' AND '2900-01-01' AND {0} <> '1970-01-01' AND {0} <> '1960-01-01'"
    " AND {0} NOT BETWEEN '2099-12-31' AND '2099-12-31 23:59:59.999'",
    "birth": "{0} BETWEEN '1800-01-02' AND '2900-01-01' AND {0} NOT IN ('1900-01-01', '1899-12-30', '1899-12-31')",
}
# In these formats a space stands for any of "-./, ".
NAMED_DAYS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d%b%Y")
NUMBERED_DAYS = {None: (), True: ("%d %m %Y",), False: ("%m %d %Y",)}
CLOCKS: tuple[str, ...] = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %f", ":%H:%M:%S")
CLOCKS += (" %I:%M%p", " %I:%M:%S%p", ":%H:%M:%S %f")
DIGITS_ONLY = r"^(\d{4})(\d\d)(\d\d)(?:T?(\d\d)(\d\d)(\d\d)?)?(?:\.0)?$"


@dataclass(frozen=True)
class Column:
    name: str  # as `column_key` spells it
    kind: Kind  # a name is text in which NA is sodium
    optional: bool = False  # whether a value may be missing, which SQL sees as NULL
    choices: tuple[str, ...] = ()  # if any, the only texts allowed, which SQL sees in lower case
    headings: tuple[str, ...] = ()  # what a file may call it, if not `name`
    may_be_absent: bool = False  # then all its values are NULL
    only: tuple[str, ...] = ()  # if any, rows are skipped unless the value starts with one of these
    missing: tuple[str, ...] = ()  # the user's own marks for no value
    date_format: str = ""  # the user's, for strptime
    day_first: bool | None = None  # in dates such as 01/02/2024, which are refused until this is known
    remedy: str = ""  # for a value that cannot be read

    @property
    def spellings(self) -> list[str]:
        names = self.headings or [self.name]
        return list(dict.fromkeys(spelling for name in names for spelling in (name, name.replace("_", ""))))

    @property
    def is_date(self) -> bool:
        return self.kind in REAL_DATES


def is_missing(text: str) -> bool:
    """Of a code or an identifier, as `Values.is_missing` has it in SQL."""
    return text.strip().lower() in MISSING or bool(re.fullmatch(MISSING_NUMBER, text.strip()))


def literal(text: str) -> str:
    """
    >>> print(literal("it's"))
    'it''s'
    """
    return "'" + text.replace("'", "''").replace("\0", "") + "'"


def literals(texts: Iterable[str]) -> str:
    return ", ".join(map(literal, texts))


@dataclass(frozen=True)
class Values:
    """SQL about one column of one file. It sees the file's value as raw_NAME, and `parsed` as parsed_NAME."""

    column: Column
    stored_as: str = "string"  # Arrow's name for the type
    separator: str = ""

    @property
    def raw(self) -> str:
        return f"raw_{self.column.name}"

    @property
    def parsed(self) -> str:
        column, text = self.column, self._text
        if column.is_date:
            value = f"try_cast({self.raw} AS TIMESTAMP)" if self._is_stored_date else self._date()
        elif column.kind in ("integer", "number"):
            value = f"try_cast({self.raw} AS DOUBLE)"
        elif column.choices:  # most values are none, or the first choice as it stands
            first = literal(column.choices[0])
            value = f"CASE WHEN {self.raw}::VARCHAR = {first} THEN {first} ELSE rtrim(lower({text}), '.') END"
        else:
            value = text
        return f"CASE WHEN NOT {self._is_marked(column.missing)} THEN {value} END" if column.missing else value

    @property
    def is_good(self) -> str:
        parsed = f"parsed_{self.column.name}"
        if self.column.choices:
            return f"{parsed} IN ({literals(self.column.choices)})"
        if self.column.is_date:
            return REAL_DATES[self.column.kind].format(parsed)
        whole = f"{parsed} = trunc({parsed}) AND abs({parsed}) < 9e15"  # DuckDB's own cast would round 50.8
        # No usual mark begins with a digit, or with a letter but N, and that is far quicker to see.
        plain = f"{parsed} >= '0' AND {parsed} < '{{' AND ascii({parsed}) NOT IN {tuple(map(ord, '<?Nn' + chr(92)))}"
        text = f"CASE WHEN {plain} THEN true ELSE NOT {self.is_missing} END"
        return {"integer": whole, "number": f"isfinite({parsed})"}.get(self.column.kind, text)

    @property
    def second_reading(self) -> str:
        """Of a number that is not good: its value if a spreadsheet has given it thousands or a decimal comma."""
        if self.column.kind not in ("integer", "number"):
            return "NULL"
        # Before three digits a comma may mark either, so a measurement has it only where semicolons part the values.
        decimals = r"\d+" if self.separator == ";" else r"(\d\d?|\d{4,})"
        grouped = r"[1-9]\d{0,2}([, \x{a0}\x{202f}]\d{3})+"
        forms = {grouped: "", r"-?\d+,0+": "."} if self.column.kind == "integer" else {rf"-?\d+,{decimals}": "."}
        text, marked = self._text, self._is_marked(["", *self.column.missing])
        cases = (
            f"WHEN regexp_full_match({text}, '{form}') THEN regexp_replace({text}, '[^-0-9]', '{mark}', 'g')"
            for form, mark in forms.items()
        )
        return f"try_cast(CASE WHEN {marked} THEN NULL {' '.join(cases)} END AS DOUBLE)"

    @property
    def is_missing(self) -> str:
        """Of a value that is not good: whether it stands for none."""
        column = self.column
        usual = [mark for mark in MISSING if not (mark == "na" and column.kind == "name")]
        signs = [f"{self.raw} ISNULL", self._is_marked([*usual, *column.missing])]
        if not column.choices:
            signs.append(f"regexp_full_match({self._text}, '{MISSING_NUMBER}')")
        if column.is_date:
            signs += [f"parsed_{column.name} NOTNULL", f"regexp_full_match({self._text}, '[-0/.: ]{{8,}}|99999999')"]
        return f"({' OR '.join(signs)})"

    @property
    def has_clock(self) -> str:
        """Of a date: whether it gives the time of day."""
        if self._is_stored_date:
            return str(self.stored_as.startswith("timestamp"))
        in_digits = f"regexp_matches({self._text}, '^\\d{{8}}T?\\d{{4}}')"
        told = any(field in self.column.date_format for field in ("%H", "%I"))
        return f"CASE WHEN {told} OR contains({self.raw}::VARCHAR, ':') THEN true ELSE {in_digits} END"

    @property
    def has_zone(self) -> str:
        if self._is_stored_date:
            return str("tz=" in self.stored_as)
        ending = r":\d\d(\.\d+)? ?(Z|[+-]\d|[A-Za-z]{3})"
        return f"CASE WHEN {self._is_plain_date} THEN false ELSE regexp_matches({self._text}, '{ending}') END"

    @property
    def _text(self) -> str:
        return f"trim({self.raw}::VARCHAR)"

    @property
    def _is_stored_date(self) -> bool:
        return self.stored_as.startswith(("timestamp", "date"))

    @property
    def _is_plain_date(self) -> str:
        shapes = "____-__-_____:__:__", "____-__-__", "____-__-_____:__"
        return "(" + " OR ".join(f"{self.raw}::VARCHAR LIKE '{shape}'" for shape in shapes) + ")"

    def _is_marked(self, marks: Iterable[str]) -> str:
        return f"lower({self._text}) IN ({literals(mark.strip().lower() for mark in marks)})"

    def _date(self) -> str:
        """A time with an offset becomes the clock time of the database's zone.

        Only plain dates are cast to TIMESTAMP: that drops an offset or a PM, and puts 01/02/03 in the year 1.
        """
        text, column = self._text, self.column
        if column.date_format:
            return f"try_strptime({text}, {literal(column.date_format)})::TIMESTAMP"
        zoned = f"try(replace(replace({text}, ' +', '+'), ' -', '-')::TIMESTAMPTZ)::TIMESTAMP"
        apart = f"rtrim(regexp_replace({text}, '{DIGITS_ONLY}', '\\1 \\2 \\3 \\4:\\5:\\6'), ' :')"
        formats = literals(map("".join, product(NUMBERED_DAYS[column.day_first] + NAMED_DAYS, CLOCKS)))
        spelled = f"try_strptime(regexp_replace({apart}, '[-./, ]+', ' ', 'g'), [{formats}])"
        # MIMIC's own form is tried first, in the quickest way.
        usual = f"try_strptime({self.raw}::VARCHAR, '%Y-%m-%d %H:%M:%S')"
        return (
            f"coalesce(CASE WHEN strlen({self.raw}::VARCHAR) = 19 THEN {usual} END,"
            f" CASE WHEN {self._is_plain_date} THEN try_cast({self.raw}::VARCHAR AS TIMESTAMP)"
            f" WHEN {text} LIKE '____-__-__%' THEN coalesce({zoned}, {spelled})"
            f" WHEN regexp_matches({text}, '^[^:]*\\d{{4}}') THEN {spelled} END)"
        )
