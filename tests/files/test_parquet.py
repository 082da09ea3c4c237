import struct
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packtrain.errors import TaskError
from packtrain_flow.files import WriteFile, prepare_writer
from packtrain_sql.arrow.logical_types import tag_array
from packtrain_sql.arrow.precise_times import join_nanoseconds

FILE = "in.parquet"


async def test_columns_keep_their_types_unless_declared(files, project_directory):
    table = {
        "ID": pa.array([7], pa.int16()),
        "code": pa.array(["007"]).dictionary_encode(),
        "price": [1.125],
        "day": [datetime(2024, 1, 31)],
        "qty": pa.array(["12"], pa.large_string()),
        "weight": [0.5],
    }
    pq.write_table(pa.table(table), project_directory / FILE)
    columns = {"id": "int", "price": "decimal", "day": "date", "qty": "int"}
    rows = await files.read_tuples(None, FILE, columns=columns, decimal_mark=",")
    assert rows == [(7, "007", Decimal("1.125"), date(2024, 1, 31), 12, 0.5)]


async def test_conversion_error_reports_row_number(files, project_directory):
    pq.write_table(
        pa.table({"n": [1.0, 2.0, 2.5, 4.0]}), project_directory / FILE, row_group_size=2
    )
    assert "row 3, column n: '2.5'" in await files.expect_read_error(
        None, FILE, columns={"n": "int"}
    )
    valid_rows, rejected_rows = await files.read_with_rejects(
        None, FILE, columns={"n": "int"}, batch_rows=1
    )
    assert (valid_rows, [row["n"] for row in rejected_rows]) == ([(1,), (2,), (4,)], ["2.5"])


async def test_non_parquet_file_is_rejected(files):
    assert "cannot be read as Parquet" in await files.expect_read_error("a,b\n1,2\n", FILE)


async def test_small_batches_do_not_become_small_row_groups(project_directory):
    project_directory.write("in.csv", "a\n" + "1\n" * 50)
    await project_directory.expect_success("""
        tasks:
          copy:
            flow:
              source: {read: {file: in.csv, batch_rows: 1}}
              save: {write: out.parquet}
    """)
    metadata = pq.read_metadata(project_directory / "out.parquet")
    assert (metadata.num_rows, metadata.num_row_groups) == (50, 1)


async def copy_file(project_directory, target, read=FILE):
    await project_directory.expect_success(
        f"tasks: {{copy: {{flow: {{source: {{read: {read}}}, save: {{write: {target}}}}}}}}}"
    )
    return project_directory / target


def write_uncompressed(path, table, **options):
    pq.write_table(
        pa.table(table),
        path,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        store_schema=False,
        **options,
    )


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize("columns", [{}, {"t": "datetime"}])
async def test_int96_has_full_range(files, project_directory, columns):
    values = [datetime.max, datetime.min, None]
    table = {"t": values, "nested": [[value] for value in values]}
    write_uncompressed(project_directory / FILE, table, use_deprecated_int96_timestamps=True)
    rows = await files.read_tuples(None, FILE, columns=columns)
    assert rows == [(value, [value]) for value in values]


@pytest.mark.parametrize("columns", ["{}", "{t: DT_DBTIMESTAMP2(7)}"])
async def test_int96_has_nanoseconds_in_any_year(files, project_directory, columns):
    path = project_directory / FILE
    table = {"t": [datetime.max, datetime.min]}
    write_uncompressed(path, table, use_deprecated_int96_timestamps=True)
    day_end = 86_400 * 10**9
    replace_bytes(path, struct.pack("<q", day_end - 1000), struct.pack("<q", day_end - 100))
    expected = ["9999-12-31 23:59:59.9999999", "0001-01-01 00:00:00"]
    read = f"{{file: {FILE}, columns: {columns}}}"
    output = await copy_file(project_directory, "out.csv", read)
    assert output.read_text().splitlines() == ["t", *expected]
    output = await copy_file(project_directory, "out.parquet", read)
    assert pq.read_table(output)["t"].to_pylist() == expected
    message = await files.expect_read_error(None, FILE, columns={"t": "datetime"})
    assert "row 1, column t: '9999-12-31 23:59:59.9999999' is finer" in message


async def test_copy_retains_logical_nested_and_nanosecond_types(files, project_directory):
    identifier = UUID("6f1c2a34-0000-4000-8000-00000000abcd")
    table = pa.table(
        {
            "id": pa.array([None, identifier.bytes], pa.uuid()),
            "document": pa.array(['{"a": 1.10}', None], pa.json_()),
            "items": [[{"n": 1}], None],
            "at": pa.array([1_800_000_000_123_456_789, -1], pa.timestamp("ns")),
        }
    )
    pq.write_table(table, project_directory / FILE)
    assert pq.read_table(await copy_file(project_directory, "out.parquet")).equals(table)
    pq.write_table(table.select(["id"]), project_directory / FILE)
    assert await files.read_tuples(None, FILE) == [(None,), (str(identifier),)]


async def test_interval_is_iso_text(files, project_directory):
    with duckdb.connect() as database:
        database.sql("select interval '1 month 2 days 3.5 seconds'").write_parquet(
            str(project_directory / FILE)
        )
    assert await files.read_tuples(None, FILE) == [("P1M2DT3.500S",)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array(["{"], pa.json_()), "row 1, column v: '{' is not valid JSON"),
        (pa.array([b"\xff"]).view(pa.string()), "the column 'v' is not valid UTF-8"),
    ],
)
async def test_invalid_text_is_rejected(files, project_directory, values, expected):
    pq.write_table(pa.table({"v": values}), project_directory / FILE)
    assert expected in await files.expect_read_error(None, FILE)


async def test_page_checksum_is_written_and_verified(files, project_directory):
    await files.write("n\n1234567890123456789\n", FILE, {"n": "int"})
    value = struct.pack("<q", 1234567890123456789)
    replace_bytes(project_directory / FILE, value, value[::-1])
    assert "checksum" in await files.expect_read_error(None, FILE)


async def test_row_count_is_checked_against_footer(files, project_directory):
    write_uncompressed(project_directory / FILE, {"n": range(50)})
    # Thrift's encoding of the footer's row count, followed by its list of one row group.
    replace_bytes(project_directory / FILE, b"\x16\x64\x19\x1c", b"\x16\x66\x19\x1c")
    assert "lists 51 rows, but 50 were read" in await files.expect_read_error(None, FILE)


def write_batches(path, schema, columns):
    with closing(prepare_writer(path, schema, WriteFile())) as writer:
        writer.open(path)
        for values in columns:
            writer.write(pa.record_batch([values], schema=schema))
        writer.finish()


def test_array_literal_is_written_as_list(tmp_path):
    field = tag_array(pa.field("v", pa.string()), pa.field("item", pa.int32()))
    write_batches(tmp_path / FILE, pa.schema([field]), [pa.array(["{1,NULL}", None])])
    assert pq.read_table(tmp_path / FILE)["v"].to_pylist() == [[1, None], None]


def test_unsupported_type_is_rejected_by_column_name(tmp_path):
    with pytest.raises(TaskError, match="cannot store the column 'v'"):
        write_batches(tmp_path / FILE, pa.schema({"v": pa.month_day_nano_interval()}), [])


def test_timestamp_outside_type_of_first_row_group_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("packtrain_flow.files.parquet.writer._ROW_GROUP_BYTES", 1)
    values = join_nanoseconds(pa.array([datetime(2027, 1, 1), datetime.max]), pa.array([100, 0]), 7)
    with pytest.raises(TaskError, match="row 2, column 'v': 9999-12-31"):
        write_batches(tmp_path / FILE, pa.schema({"v": values.type}), [values[:1], values[1:]])
