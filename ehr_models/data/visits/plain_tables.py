"""A folder of plain tables: visits and diagnoses, and perhaps labs and patients."""

from dataclasses import replace
from itertools import product
from pathlib import Path

from ehr_models.data.files.mimic import FORMATS, files_in
from ehr_models.data.files.scan import Column, Scanner, TableFile, connect, open_table, stamp_of
from ehr_models.data.visits.assembly import NO_TIME
from ehr_models.data.visits.events import FLAG, IS_ABNORMAL, UNKNOWN_TIME, timelines_from
from ehr_models.data.visits.timelines import Protocol, Timelines
from ehr_models.errors import InputError
from ehr_models.protocol import Progress
from ehr_models.storage import Arrays, cached

REVISION = 2  # part of the cache key: raise it with any change to what is read


def _column(kind: str, headings: str, *, optional: bool = False, absent: bool = False) -> Column:
    name, *_ = names = tuple(headings.split())
    return Column(name, kind, optional or absent, headings=names, may_be_absent=absent)  # type: ignore[arg-type]


def _as_written(column: Column) -> Column:
    return replace(column, name="written", kind="text")


PATIENT = _column("name", "patient patient_id subject_id person_id subject mrn")
VISIT = _column("name", "visit visit_id encounter_id admission_id hadm_id encounter")
ADMITTED = _column("time", "admitted admittime admission_date admit_date start start_date visit_date date")
DISCHARGED = _column("time", "discharged dischtime discharge_date end end_date stop", absent=True)
TAKEN = _column("time", "time charttime result_time result_date lab_date datetime date", optional=True)
COLUMNS = {
    "visits": [PATIENT, VISIT, ADMITTED, DISCHARGED, _as_written(DISCHARGED)],
    "diagnoses": [
        replace(PATIENT, optional=True, may_be_absent=True),
        VISIT,
        _column("text", "code icd_code diagnosis_code icd9_code icd10_code icd diagnosis", optional=True),
        _column("text", "system code_system icd_version version", absent=True),
    ],
    "labs": [PATIENT, _column("name", "item item_id test test_name lab loinc code"), TAKEN, _as_written(TAKEN), FLAG],
    "patients": [
        PATIENT,
        _column("text", "sex gender", absent=True),
        _column("time", "born birth_date date_of_birth dob", absent=True),
        _column("integer", "birth_year year_of_birth", absent=True),
    ],
}
REQUIRED = ("visits", "diagnoses")

# A date without a time of day stands for the day's end, and for a lab its last second. So a result is never taken
# for earlier than it was, and one from the day of discharge still counts.
DAY = "CASE WHEN contains(written, ':') THEN 0 ELSE {} * 1000000::BIGINT END"
QUERIES = {
    "visits": f"""SELECT patient, visit, epoch_us(admitted) AS admitted,
        coalesce(epoch_us(discharged) + {DAY.format(86_400)}, {UNKNOWN_TIME}) AS discharged FROM source""",
    "diagnoses": """SELECT coalesce(patient, '') AS patient, visit, coalesce(code, '') AS code,
        coalesce("system", '') AS "system" FROM source""",
    "labs": f"""SELECT patient, item, coalesce(epoch_us("time") + {DAY.format(86_399)}, {NO_TIME}) AS "time",
        {IS_ABNORMAL} AS abnormal FROM source""",
    "patients": f"""SELECT patient, coalesce(sex, '') AS sex,
        coalesce(epoch_us(coalesce(born, try(make_timestamp(birth_year, 1, 1, 0, 0, 0)))), {UNKNOWN_TIME}) AS born
        FROM source""",
}

NAMED_DAYS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
NUMBERED_DAYS = {None: (), True: ("%d %m %Y",), False: ("%m %d %Y",)}  # by whether the day comes first
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
NUMBERED_DATE = r"^(\d\d?)[-./] ?(\d\d?)[-./] ?\d{4}"


def holds_plain_tables(folder: Path) -> bool:
    return any(name.partition(".")[0] in REQUIRED for name in files_in(folder))


def read_plain_tables(
    folder: Path, protocol: Protocol, cache: Path | None, cpus: int | None, progress: Progress
) -> Timelines:
    tables = {name: open_table(path, columns) for name, columns in COLUMNS.items() if (path := _find(folder, name))}

    def read() -> Arrays:
        with connect(cache, cpus, progress) as scanner:
            streams = {name: scanner.stream(table, QUERIES[name]) for name, table in _dated(scanner, tables).items()}
            return timelines_from(
                folder,
                people=streams.get("patients", ()),
                visits=streams["visits"],
                diagnoses=streams["diagnoses"],
                labs=streams.get("labs"),
                protocol=protocol,
            ).to_arrays()

    key = {"files": [stamp_of(table.path) for table in tables.values()], "protocol": protocol, "revision": REVISION}
    return Timelines.from_arrays(cached(cache, "plain-timelines", key, read))


def _find(folder: Path, name: str) -> Path | None:
    files = files_in(folder)
    if found := next((files[name + ending] for ending in FORMATS if name + ending in files), None):
        return found
    if other := next((path for known, path in files.items() if known.partition(".")[0] == name), None):
        raise InputError(f"{other} is of a kind that cannot be read. Save it as {name}.csv (UTF-8) or {name}.parquet.")
    if name in REQUIRED:
        raise InputError(f"{folder} has no {name} table. Put {name}.csv or {name}.parquet there.")
    return None


def _dated(scanner: Scanner, tables: dict[str, TableFile]) -> dict[str, TableFile]:
    """The tables with formats for their dates. A column in which 01/02/2024 could be either day follows the others."""
    times = [(name, one) for name, table in tables.items() for one in table.columns if one.kind == "time"]
    samples = {time: sample for time in times if (sample := _numbered_date(scanner, tables[time[0]], time[1]))}
    orders = {time: first > 12 for time, (first, second) in samples.items() if max(first, second) > 12}
    shared = set(orders.values())
    for name, column in (time for time in samples if time not in orders):
        if len(shared) != 1:
            raise InputError(
                f"{tables[name].path}: the dates in {tables[name].heading(column)} could have the day or the month "
                "first, and the other columns do not settle it. Write them as YYYY-MM-DD."
            )
        (orders[name, column],) = shared

    def with_formats(name: str, column: Column) -> Column:
        days = NUMBERED_DAYS[orders.get((name, column))] + NAMED_DAYS
        return replace(column, dates=tuple(map("".join, product(days, CLOCKS)))) if column.kind == "time" else column

    return {
        name: replace(table, columns=tuple(with_formats(name, column) for column in table.columns))
        for name, table in tables.items()
    }


def _numbered_date(scanner: Scanner, table: TableFile, column: Column) -> tuple[int, int] | None:
    """If the column's first dates end in the year: the two numbers before it, with one over 12 if any date has."""
    parts = ", ".join(f"try_cast(regexp_extract(written, '{NUMBERED_DATE}', {n}) AS INT) AS n{n}" for n in (1, 2))
    text, found = replace(table, columns=(replace(_as_written(column), optional=True),)), None
    for rows, wanted in (
        ("(FROM source WHERE written NOTNULL LIMIT 1000)", "n1 NOTNULL"),
        ("source", "n1 > 12 OR n2 > 12"),
    ):
        first = scanner.read(text, f"FROM (SELECT {parts} FROM {rows}) WHERE {wanted} LIMIT 1")
        if not len(first["n1"]):
            break
        found = int(first["n1"][0]), int(first["n2"][0])
    return found
