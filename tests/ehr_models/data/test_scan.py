import gzip
import re
import subprocess
import sys
import zlib
from datetime import datetime

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ehr_models.data.files import scan
from ehr_models.data.files.scan import connect
from ehr_models.data.files.tables import open_table
from ehr_models.data.files.values import Column
from ehr_models.data.tabular.reading import read_table
from ehr_models.errors import InputError

COLUMNS = [Column("id", "integer"), Column("at", "time"), Column("code", "text", optional=True)]
CLEAN = "id,secret,at,code\n1,Smith,2150-01-02 03:04:00,042\n2,Smith,2150-01-03 00:00:00,\n"


def read(path):
    with connect() as scanner:
        rows = scanner.read(open_table(path, COLUMNS), 'SELECT id, "at", code FROM source ORDER BY id')
    return {name: values.tolist() for name, values in rows.items()}


def stream(path):
    with connect() as scanner:
        return list(scanner.stream(open_table(path, COLUMNS), 'SELECT id, epoch("at") FROM source'))


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.upper(),
        CLEAN.replace(",\n", ",NA\n").replace("\n1,", "\n1.0,"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "An export\n\n" + CLEAN,
        CLEAN.replace("\n2", "\n\n,,,\n  \n,\n2") + "\n",
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("\n", "\r\r\n"),
        "An export\r\n" + CLEAN,
        "An export,,,\n" + CLEAN.replace("\n2", "\n\ufeffid,secret,at,code\n2"),
        CLEAN.replace("Smith", r'"5\" tall, \"Smith\""'),
        CLEAN.replace("Smith", '"C:\\"'),
        *(CLEAN.replace(",\n", f",{mark}\n") for mark in ("N/A", "null", "\\N", "#N/A", ".", "?")),
        CLEAN.replace("042", '" 042 "').replace("Smith", '"Smith, ""J""\nJr"'),
        CLEAN.replace("2150-01-02 03:04:00", "2150/1/2 3:04").replace("2150-01-03 00:00:00", "2150-01-03"),
    ],
)
def test_ways_of_saving_a_table_read_alike(tmp_path, content):
    clean = read(saved(tmp_path, CLEAN))
    assert clean["code"] == ["042", None]
    assert read(saved(tmp_path, content)) == clean


def test_numbers_as_spreadsheets_save_them(tmp_path):
    path = saved(tmp_path, "id;dose\n50,001;37,5\n50\N{NO-BREAK SPACE}002;0,125\n7,0;?\n")
    with connect() as scanner:
        table = open_table(path, [COLUMNS[0], Column("dose", "number", optional=True)])
        rows = scanner.read(table, "FROM source ORDER BY id")
    assert (rows["id"].tolist(), rows["dose"].tolist()) == ([7, 50001, 50002], [None, 37.5, 0.125])


def test_a_path_is_neither_sql_nor_a_pattern(tmp_path):
    saved(tmp_path, CLEAN.replace("\n1", "\n7"), "it's 1.csv")
    assert read(saved(tmp_path, CLEAN, "it's [1].csv"))["id"] == [1, 2]


@pytest.mark.parametrize("reader", [read, stream])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '\n3,"Smith\nJr",2150-01-01,\n4,Smith,soon,\n', "line 7: at is 'soon'"),
        (CLEAN + "3,Smith,01/02/03,\n", "line 4: at is '01/02/03'.*YYYY-MM-DD"),
        (CLEAN + ",Smith,2150-01-01,\n", "line 4: id is empty"),
        (CLEAN + "50.806,Smith,2150-01-01,\n", "line 4: id is '50.806'"),
        (CLEAN + "3,Smith,21", "line 4 has fewer values"),
        (CLEAN + "3,Smith,2150-01-01,1,2\n", "line 4 has more values"),
        (CLEAN + '3,"Smith,2150-01-01,\n', "line 4 has a quotation mark"),
        (CLEAN.replace("at,", "when,"), "no column at"),
        (CLEAN.replace("secret", "ID"), "more than one column that could be id: id, ID"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "is empty"),
    ],
)
def test_a_bad_file_gets_a_message_without_the_patients_row(tmp_path, reader, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}") as raised:
        reader(saved(tmp_path, content))
    assert "Smith" not in str(raised.value)
    assert raised.value.__context__ is None or raised.value.__suppress_context__


@pytest.mark.parametrize("reader", [read, stream])
def test_a_gzip_is_noticed_to_be_cut_off_even_between_lines(tmp_path, reader):
    content = (CLEAN + "3,Smith,2150-01-01,\n" * 20_000).encode()
    packer = zlib.compressobj(wbits=31)
    between_lines, whole = packer.compress(content) + packer.flush(zlib.Z_FULL_FLUSH), gzip.compress(content)
    assert reader(saved(tmp_path, whole, "t.CSV.GZ"))
    for cut in (between_lines, whole[:30], whole[: len(whole) // 2], whole[:-4]):
        with pytest.raises(InputError, match="cut off"):
            reader(saved(tmp_path, cut, "t.csv.gz"))


def test_no_flipped_bit_of_a_gzip_changes_the_data(tmp_path):
    random = np.random.default_rng(0)
    rows = "".join(f"{n},Smith,2150-01-01,{code}\n" for n, code in enumerate(random.integers(10**6, size=300)))
    packed = gzip.compress((CLEAN + rows).encode())
    clean, refused = read(saved(tmp_path, packed, "t.csv.gz")), 0
    for bit in random.integers(8 * len(packed), size=40):
        flipped = bytearray(packed)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            assert read(saved(tmp_path, bytes(flipped), "t.csv.gz")) == clean
        except InputError:
            refused += 1
    assert refused > 35


@pytest.mark.parametrize(
    ("written", "time"),
    [
        *((day, "2014-01-14") for day in ("20140114", "14JAN2014", "14-Jan-2014", "January 14, 2014", "2014.01.14")),
        *(
            (time, "2014-01-14 21:05")
            for time in ("201401142105", "14JAN2014:21:05:00", "2014-01-14 09:05 PM", "Jan 14 2014  9:05PM")
        ),
        *((f"2014-01-14{time}", "2014-01-14 21:05") for time in ("T21:05Z", " 16:05:00 -0500", "T22:05:00.000+01:00")),
        *(
            (none, None)
            for none in ("1900-01-01", "1899-12-30", "9999-12-31", "0001-01-01", "0000-00-00", "1970-01-01")
        ),
        *((odd, InputError) for odd in ("14-01-14", "41653", "201411", "140114", "01/02/2014", "2014-02-30")),
    ],
)
def test_dates(tmp_path, written, time):
    table = open_table(saved(tmp_path, f'id,at\n1,"{written}"\n'), [COLUMNS[0], Column("at", "time", optional=True)])
    with connect() as scanner:
        if time is InputError:
            with pytest.raises(InputError, match="year of four digits"):
                scanner.read(table)
        else:
            assert scanner.read(table)["at"].tolist() == [time and datetime.fromisoformat(time)]


def test_all_of_a_files_problems_come_at_once(tmp_path):
    lines = [
        '3,"Smith\nJr",2150-01-01,',
        "4,Smith",
        "x,Smith,2150-01-01,",
        "5,Smith,1,2,3",
        "6,Smith,soon,",
        "7,Smith,later,",
    ]
    with pytest.raises(InputError) as raised:
        read(saved(tmp_path, "Title\n" + CLEAN + "\n".join(lines)))
    found = re.findall(r"line (\d+):? (has \w+|\w+ is '\w+')(?:.*\((\d) such)?", str(raised.value))
    assert found == [("7", "has fewer", ""), ("9", "has more", ""), ("8", "id is 'x'", ""), ("10", "at is 'soon'", "2")]


CELL = st.text(' ,;"\n\\', max_size=4).map(lambda text: re.sub("\n[ ,;]+\n", "", f"x{text}x"))


@settings(max_examples=20)
@given(
    st.lists(st.tuples(CELL, CELL, st.sampled_from(["\n", "\r\n", "\n\n", "\r", "\n \n"])), min_size=1, max_size=5),
    st.sampled_from(["", "Title\n", '"Title, 2024",\r\n\r\n', "\n\n"]),
    st.sampled_from(",;\t"),
)
def test_a_table_and_a_scan_give_the_cells_that_were_written(tmp_path_factory, rows, title, separator):
    text, lines = title + separator.join("ab") + "\n", []
    for *cells, ending in rows:
        lines.append(len(text.splitlines()) + 1)
        text += separator.join('"' + cell.replace('"', '""') + '"' for cell in cells) + ending
    path = saved(tmp_path_factory.mktemp("cells"), text)
    table = read_table(path, having="a")
    assert (table.cells.to_numpy().tolist(), table.cells.index.tolist()) == ([list(row[:2]) for row in rows], lines)
    with connect() as scanner:
        scanned = scanner.read(open_table(path, [Column("b", "text")]), "FROM source ORDER BY row", numbered=True)
    assert scanned["b"].tolist() == [row[1] for row in rows]


def test_r_numbers_rows_in_a_column_that_the_header_lacks(tmp_path):
    rows = "".join(f"{n},{70 - n},{n % 2}\n" for n in range(1, 6))
    cells = read_table(saved(tmp_path, gzip.compress(f"age,died\n{rows}".encode()), "t.csv.gz"), having="died").cells
    assert (list(cells), cells.age.tolist()[:2]) == (["Unnamed: 0", "age", "died"], ["69", "68"])
    with pytest.raises(InputError, match="more values"):  # these could be decimal commas
        read_table(saved(tmp_path, f"patient_id,dose\n{rows}"), having="dose")


UNDER_A_CAP = """
import pathlib, resource, sys
from ehr_models.data.tabular.reading import read_table
from ehr_models.data.tabular.reading import read_table
from ehr_models.errors import InputError
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27,) * 2)
for path in sys.argv[1:]:
    try:
        read_table(pathlib.Path(path), having="a")
    except InputError as error:
        print(error)
"""


def test_files_past_a_limit_are_refused_in_little_memory(tmp_path):
    """Joined gzip members are one file, so these unpack to gigabytes."""
    files = {
        "rows.csv.gz": gzip.compress(b"a,b\n") + gzip.compress(b"1,2\n" * 2**20) * 1000,
        "line.csv.gz": gzip.compress(b"a,b\n") + gzip.compress(b"1" * 2**22) * 1000,
        "columns.csv": ",".join(f"a{n}" for n in range(10_001)),
    }
    paths = [saved(tmp_path, content, name) for name, content in files.items()]
    shown = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, check=True)
    for line, limit in zip(shown.stdout.splitlines(), ("10,000,000 rows", "2,000,000 bytes", "is 10,000"), strict=True):
        assert limit in line


def test_parquet_is_checked_too(tmp_path):
    path = tmp_path / "t.parquet"
    duckdb.sql("""FROM (VALUES (1, '2150-01-01', 'a'), (2, 'soon', 'b')) t(ID, "AT", CODE)""").to_parquet(str(path))
    with pytest.raises(InputError, match="row 2: AT is 'soon'"):
        read(path)
    with pytest.raises(InputError, match="cut off"):
        read(saved(tmp_path, path.read_bytes()[:-20], "t.parquet"))


def test_the_database_stays_offline_and_within_its_limits(tmp_path):
    with connect(tmp_path, cpus=1) as scanner:
        settings = dict(scanner.database.execute("SELECT name, value FROM duckdb_settings()").fetchall())
    assert settings["autoinstall_known_extensions"] == settings["autoload_known_extensions"] == "false"
    assert settings["threads"] == "1"
    assert settings["temp_directory"].startswith(str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_stream_reports_progress_and_loses_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "BATCH_ROWS", 4096)
    path, shares = saved(tmp_path, CLEAN + "3,Smith,2150-01-01,\n" * 800_000), []
    with connect(cpus=1, progress=lambda doing, share: shares.append(share)) as scanner:
        batches = scanner.stream(open_table(path, COLUMNS), "SELECT id FROM source")
        assert sum(batch["id"].sum() for batch in batches) == 2_400_003
    assert (shares[0], shares[-1]) == (0, 1)
    assert any(0 < share < 1 for share in shares)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_line", "cut", "message"),
    [("4,Smith", None, "line 2000004 has fewer"), ("4,Smith,soon,", None, "line 2000004: at"), ("", -20, "cut off")],
)
def test_a_stream_starts_before_the_end_of_the_file_and_still_checks_it(tmp_path, last_line, cut, message):
    content = CLEAN + f"3,{'Smith' * 10},2150-01-01,\n" * 2_000_000 + last_line  # more than DuckDB reads ahead
    path = saved(tmp_path, gzip.compress(content.encode(), 1)[:cut], "t.csv.gz")
    sizes = []
    with pytest.raises(InputError, match=message), connect(cpus=1) as scanner:
        for batch in scanner.stream(open_table(path, COLUMNS), 'SELECT id, id + 1, epoch("at") FROM source'):
            sizes.append(len(batch["id"]))
    assert sizes
