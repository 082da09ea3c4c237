"""SQLite and DuckDB store and return each value unchanged, or raise an error that names it."""

import sqlite3
from contextlib import closing
from datetime import date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from packtrain_sql.arrow.logical_types import (
    LogicalType,
    get_logical_type,
    tag_array,
    tag_logical_type,
)
from packtrain_sql.arrow.write_tags import allow_rounding
from packtrain_sql.errors import DatabaseError, RejectedRowError

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
TAGGED_BATCH = pa.record_batch(
    [[UUID], ["1.10"], ["{1,NULL}"], [Decimal(1)]],
    schema=pa.schema(
        [
            tag_logical_type(pa.field("u", pa.string()), LogicalType.UUID),
            tag_logical_type(pa.field("j", pa.string()), LogicalType.JSON),
            tag_array(pa.field("a", pa.string()), pa.field("item", pa.int32())),
            tag_logical_type(pa.field("n", pa.decimal128(19, 0)), LogicalType.NUMERIC),
        ]
    ),
)


async def try_insert(session, values):
    """Insert `values` into the column `c` of `t`, and return the error if they are rejected."""
    await session.begin_attempt()
    try:
        await session.insert("t", pa.record_batch({"c": values}))
    except RejectedRowError as error:
        await session.end_attempt(keep=False)
        return error
    await session.end_attempt(keep=True)
    return None


@given(st.lists(st.text("0123456789.e-+ x", max_size=22), min_size=1, max_size=10))
@example(["007", "1" * 32, "1.10", "1e5", "-0", "7", "1.5", " 1", "9223372036854775807", "0x1"])
async def test_sqlite_rejects_exactly_the_text_that_affinity_changes(
    sqlite_database, run_in_session, texts
):
    async def use_session(session):
        await session.execute("CREATE TEMP TABLE t (c STRING)")
        return [await try_insert(session, [text]) for text in texts]

    errors = await run_in_session(sqlite_database, use_session)
    with closing(sqlite3.connect(":memory:")) as reference:
        reference.execute("CREATE TABLE t (c STRING)")
        for text, error in zip(texts, errors, strict=True):
            ((stored,),) = reference.execute("INSERT INTO t VALUES (?) RETURNING c", [text])
            assert (error is None) == (str(stored) == text)
            assert error is None or f"'{text}' to a number in the column 'c'" in str(error)


@pytest.mark.parametrize(
    ("definition", "values", "expected"),
    [
        ("(c ANY) STRICT", ["007"], "007"),
        ("(c INTERVAL)", ["3 days"], "3 days"),
        ("(c TEXT)", [0.1 + 0.2], "0.30000000000000004"),
        ("(c REAL)", [2**53 + 1], None),
        ("(c REAL)", [2**60], 2.0**60),
        ("(c REAL)", ["9007199254740993"], None),
        ("(c NUMERIC)", ["1e999"], None),
        ("(c)", pa.array([2**64 - 1], pa.uint64()), None),
        ("(c DATE)", pa.array([2**31 - 1], pa.date32()), None),
        ("(c DATETIME)", pa.array([2**62], pa.timestamp("us", "UTC")), None),
        ("(c DATETIME)", pa.array([100], pa.timestamp("ns")), "1970-01-01 00:00:00.0000001"),
        ("(c DATETIME)", pa.array([10**8], pa.timestamp("ns")), "1970-01-01 00:00:00.100000"),
    ],
)
async def test_sqlite_stores_value_exactly_or_rejects_it(
    sqlite_database, run_in_session, definition, values, expected
):
    sqlite_database.run_sql(f"CREATE TABLE t {definition}")
    batch = pa.record_batch({"c": values})
    insertion = run_in_session(sqlite_database, lambda session: session.insert("t", batch))
    if expected is None:
        with pytest.raises(RejectedRowError, match="the column 'c'"):
            await insertion
    else:
        await insertion
        assert sqlite_database.run_sql("SELECT c FROM t") == [(expected,)]


async def test_sqlite_reads_seventh_digit_only_if_declared(
    sqlite_database, run_in_session, read_table
):
    text = "9999-12-31 23:59:59.9999999"
    sqlite_database.run_sql("CREATE TABLE t (a DATETIME2(7), b DATETIME)")
    sqlite_database.run_sql(f"INSERT INTO t VALUES ('{text}', '{text}'), (NULL, NULL)")

    async def use_session(session):
        with pytest.raises(DatabaseError, match=f"'b' holds '{text}'"):
            await read_table(session, "SELECT b FROM t")
        (batch,) = (await read_table(session, "SELECT a FROM t")).to_batches()
        await session.create_table("copy", batch.schema)
        await session.insert("copy", batch)

    await run_in_session(sqlite_database, use_session)
    assert sqlite_database.run_sql("SELECT a FROM copy") == [(text,), (None,)]


async def test_sqlite_creates_and_reads_logical_types(sqlite_database, run_in_session, read_table):
    async def use_session(session):
        await session.create_table("t", TAGGED_BATCH.schema)
        await session.insert("t", TAGGED_BATCH)
        valid = await read_table(session, "SELECT * FROM t")
        await session.execute("INSERT INTO t VALUES ('x', '{', NULL, 1.5)")
        return valid, await read_table(session, "SELECT * FROM t")

    valid, invalid = await run_in_session(sqlite_database, use_session)
    assert list(map(get_logical_type, valid.schema))[:2] == [LogicalType.UUID, LogicalType.JSON]
    assert list(map(get_logical_type, invalid.schema))[:2] == [None, None]
    assert invalid.select(["j", "n"]).to_pydict() == {"j": ["1.10", "{"], "n": [1, 1.5]}


DUCKDB_WRITES = [
    # The column's type, a value that it stores, and one that it would change.
    ("INTEGER", 2.0, 2.5),
    ("INTEGER", "2.0", "2.5"),
    ("TINYINT", 127, 128),
    ("DECIMAL(4,1)", Decimal("1.10"), Decimal("1.15")),
    ("DECIMAL(4,1)", 0.1, 0.15),
    ("DECIMAL(4,1)", "1e-1", "1e-2"),
    ("FLOAT", 0.1, 0.123456789012),
    ("DOUBLE", 2**53, 2**53 + 1),
    ("BIGNUM", "9" * 45, "1.5"),
    ("BOOLEAN", 1, 2),
    ("DATE", datetime(2027, 1, 1), datetime(2027, 1, 1, 0, 0, 1)),
    ("DATE", "2027-01-01 00:00:00", "2027-01-01 00:00:01"),
    ("TIMESTAMP_S", datetime(2027, 1, 1), datetime(2027, 12, 31, 23, 59, 59, 600_000)),
    ("TIMESTAMP_MS", datetime(2027, 1, 1, 0, 0, 0, 1000), datetime(2027, 1, 1, 0, 0, 0, 1)),
    ("TIMESTAMP", "2027-01-01 10:00:00", "2027-01-01 10:00:00+02"),
    ("TIMETZ", "10:00:00+02", "10:00:00.1234567+02"),
    ("INTERVAL", "1 month", "0.0000001 seconds"),
    ("BIT", "0101", "12"),
    ("ENUM('a')", "a", "b"),
    ("UUID", UUID, "007"),
    ("JSON", "1.10", "{"),
    ("INTEGER[]", [1.0], [1.5]),
    ("UUID[]", [UUID], ["x"]),
    ("STRUCT(a INTEGER)", {"a": 1}, {"a": 1, "b": 2}),
]


async def test_duckdb_rejects_value_that_cast_would_change(duckdb_database, run_in_session):
    async def use_session(session):
        for column_type, valid_value, invalid_value in DUCKDB_WRITES:
            await session.execute(f"CREATE OR REPLACE TABLE t (c {column_type})")
            assert await try_insert(session, [valid_value, None]) is None
            error = await try_insert(session, [invalid_value])
            assert "does not fit the column 'c'" in str(error), (column_type, invalid_value)

    await run_in_session(duckdb_database, use_session)


async def test_duckdb_rounds_value_if_allowed(duckdb_database, run_in_session):
    duckdb_database.run_sql("CREATE TABLE t (c TIMESTAMP_S)")
    batch = allow_rounding(pa.record_batch({"c": [datetime(2027, 1, 1, 0, 0, 0, 1)]}))
    await run_in_session(duckdb_database, lambda session: session.insert("t", batch))
    assert duckdb_database.run_sql("FROM t") == [(datetime(2027, 1, 1),)]


async def test_duckdb_reads_value_exactly_or_fails(duckdb_database, run_in_session, read_table):
    expected_values = {
        "'10:00:00+02'::TIMETZ": "10:00:00+02",
        "'0101'::BIT": "0101",
        f"'{'9' * 45}'::BIGNUM": "9" * 45,
        "INTERVAL 3 DAY": "3 days",
        "{'a': [INTERVAL 1 MONTH]}": {"a": ["1 month"]},
        "sum(2)": 2,
        "DATE '9999-12-31'": date.max,
        "TIME '23:59:59.999999'": time.max,
    }
    expected_errors = {
        "'infinity'::DATE": "infinity",
        "['-infinity'::TIMESTAMP_NS]": "-infinity",
        "DATE '10000-01-01'": "a date .* outside the years",
        "TIME '24:00:00'": "the time 24:00:00",
        f"'{2**128 - 1}'::UHUGEINT": str(2**128 - 1),
        f"'{2**127 - 1}'::HUGEINT": str(2**127 - 1),
    }

    async def use_session(session):
        for expression, expected in expected_values.items():
            table = await read_table(session, f"SELECT {expression} AS c")
            assert table["c"].to_pylist() == [expected]
        for expression, message in expected_errors.items():
            with pytest.raises(DatabaseError, match=f"the column 'c' holds {message}"):
                await read_table(session, f"SELECT {expression} AS c")

    await run_in_session(duckdb_database, use_session, writes=False)


async def test_duckdb_copy_retains_types_and_extreme_values_or_fails(
    duckdb_database, run_in_session, read_table
):
    duckdb_database.run_sql(
        'CREATE TABLE source AS SELECT * EXCLUDE (large_enum, medium_enum, "union") '
        "FROM test_all_types()"
    )
    columns = duckdb_database.run_sql("SELECT column_name, column_type FROM (DESCRIBE source)")

    async def use_session(session):
        rejected_names = []
        for name, column_type in columns:
            try:
                table = await read_table(session, f'SELECT "{name}" AS c FROM source')
            except DatabaseError:
                rejected_names.append(name)
                continue
            await session.execute("DROP TABLE IF EXISTS copy")
            await session.create_table("copy", table.schema)
            await session.insert("copy", table.to_batches()[0])
            query = f'SELECT typeof(c), c IS NOT DISTINCT FROM "{name}"'
            result = await session.execute(f"{query} FROM copy POSITIONAL JOIN source")
            assert set(result.values) == {(column_type, True)}
        return rejected_names

    rejected_names = await run_in_session(duckdb_database, use_session, autocommit=True)
    assert all(name.startswith(("date", "time", "huge", "uhuge")) for name in rejected_names)


async def test_duckdb_creates_logical_types(duckdb_database, run_in_session):
    async def use_session(session):
        await session.create_table("t", TAGGED_BATCH.schema)
        await session.insert("t", TAGGED_BATCH)

    await run_in_session(duckdb_database, use_session)
    column_types = duckdb_database.run_sql("SELECT list(column_type) FROM (DESCRIBE t)")
    assert column_types == [(["UUID", "JSON", "INTEGER[]", "DECIMAL(38,18)"],)]
    assert duckdb_database.run_sql("SELECT j, a, n FROM t") == [("1.10", [1, None], 1)]
