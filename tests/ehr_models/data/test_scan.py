import gzip
import zlib

import duckdb
import pytest

from ehr_models.data.files import scan
from ehr_models.data.files.scan import Column, connect, open_table
from ehr_models.errors import InputError

COLUMNS = [Column("id", "integer"), Column("at", "time"), Column("code", "text", optional=True)]
CLEAN = "id,secret,at,code\n1,Smith,2150-01-02 03:04:00,042\n2,Smith,2150-01-03 00:00:00,\n"


def read(path):
    with connect() as scanner:
        rows = scanner.read(open_table(path, COLUMNS), "FROM source ORDER BY id")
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
        CLEAN.replace("\n2", "\n\n,,,\n2") + "\n",
        CLEAN.replace("042", '" 042 "').replace("Smith", '"Smith, ""J""\nJr"'),
        CLEAN.replace("2150-01-02 03:04:00", "2150/1/2 3:04").replace("2150-01-03 00:00:00", "2150-01-03"),
    ],
)
def test_ways_of_saving_a_table_read_alike(tmp_path, content):
    clean = read(saved(tmp_path, CLEAN))
    assert clean["code"] == ["042", None]
    assert read(saved(tmp_path, content)) == clean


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
        (CLEAN + "3,Smith,21", "line 4, has fewer values"),
        (CLEAN + "3,Smith,2150-01-01,1,2\n", "line 4, has more values"),
        (CLEAN + '3,"Smith,2150-01-01,\n', "line 4, has a quote"),
        (CLEAN.replace("at,", "when,"), "no column at"),
        (CLEAN.replace("secret", "ID"), "more than one column id"),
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


def test_parquet_is_checked_too(tmp_path):
    path = tmp_path / "t.parquet"
    duckdb.sql("""FROM (VALUES (1, '2150-01-01', 'a'), (2, 'soon', 'b')) t(ID, "AT", CODE)""").to_parquet(str(path))
    with pytest.raises(InputError, match="row 2: at is 'soon'"):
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
    [("4,Smith", None, "line 2000004, has fewer"), ("4,Smith,soon,", None, "line 2000004: at"), ("", -20, "cut off")],
)
def test_a_stream_starts_before_the_end_of_the_file_and_still_checks_it(tmp_path, last_line, cut, message):
    content = CLEAN + f"3,{'Smith' * 10},2150-01-01,\n" * 2_000_000 + last_line  # more than DuckDB reads ahead
    path = saved(tmp_path, gzip.compress(content.encode(), 1)[:cut], "t.csv.gz")
    with connect(cpus=1) as scanner:
        batches = scanner.stream(open_table(path, COLUMNS), 'SELECT id, id + 1, epoch("at") FROM source')
        assert len(next(batches)["id"])
        with pytest.raises(InputError, match=message):
            list(batches)
