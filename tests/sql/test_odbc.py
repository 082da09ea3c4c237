"""Values, keys and session state through ODBC.

`generic` uses PostgreSQL as a database that packtrain knows only from the driver's metadata.
"""

import re
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from packtrain.expressions.nanoseconds import with_nanosecond
from packtrain_sql.arrow.logical_types import LogicalType, tag_logical_type
from packtrain_sql.arrow.write_tags import allow_rounding
from packtrain_sql.errors import DatabaseError, ReferencedTableError, RejectedRowError
from packtrain_sql.odbc import Odbc

pyodbc = pytest.importorskip("pyodbc")
generic_session = pytest.importorskip("packtrain_sql.odbc.generic_session")
queries = pytest.importorskip("packtrain_sql.odbc.queries")
type_mapping = pytest.importorskip("packtrain_sql.odbc.type_mapping")

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


@pytest.fixture
async def postgres_session(odbc_database, tmp_path):
    session = await Odbc(url=odbc_database.url).open(tmp_path)
    yield session
    await session.close()


@pytest.fixture(params=["postgres", "generic"])
async def session(request, odbc_database, postgres_session):
    if request.param == "postgres":
        yield postgres_session
        return
    connection_string = Odbc(url=odbc_database.url).build_connection_string()
    connection = pyodbc.connect(connection_string, autocommit=True)
    session = generic_session.GenericOdbcSession(connection, read_only=False)
    yield session
    await session.close()


def make_batch(values):
    return pa.record_batch({"id": range(len(values)), "amount": values})


async def test_value_that_column_would_alter_is_rejected(session, subtests):
    cases = [
        ("text", ["a\0b"]),
        ("varchar(4)", ["abcd  "]),
        ("real", [16777217.0]),
        ("numeric(6,2)", [Decimal("2.999")]),
        ("timestamp(0)", [datetime(2027, 12, 31, 23, 59, 59, 600_000)]),
        ("timestamp(3)", [datetime(2027, 1, 1, microsecond=100)]),
        ("timestamp", pa.array([100], pa.timestamp("ns"))),
        ("timestamp", pa.array([2**63 - 1], pa.timestamp("us"))),
        ("time(0)", [time(1, 2, 3, 500_000)]),
        ("time", pa.array([86_400 * 10**6], pa.time64("us"))),
        ("date", pa.array([3_000_000], pa.date32())),
    ]
    for column_type, values in cases:
        with subtests.test(column_type):
            await session.execute(
                f"DROP TABLE IF EXISTS t; CREATE TABLE t (id int, amount {column_type})"
            )
            with pytest.raises(RejectedRowError, match="'amount'") as insert_error:
                await session.insert("t", make_batch(values))
            with pytest.raises(RejectedRowError, match="'amount'"):
                await session.upsert("t", make_batch(values), ["id"])
            assert insert_error.value.column == "amount"


async def test_value_that_fits_is_stored_unchanged(session, subtests):
    cases = [
        ("char(4)", ["abcd  "], "abcd"),
        ("varchar(4)", ["😀é  "], "😀é  "),
        ("text", ["a" * 9000], "a" * 9000),
        ("text", pa.array([100], pa.timestamp("ns")), "1970-01-01 00:00:00.0000001"),
        ("real", [0.1], "0.1"),
        ("numeric(20,0)", pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
        ("numeric(6,2)", [Decimal("2.990")], "2.99"),
        ("timestamp", [datetime.max], "9999-12-31 23:59:59.999999"),
        ("time(3)", [time(1, 2, 3, 4000)], "01:02:03.004"),
    ]
    for column_type, values, expected in cases:
        with subtests.test(column_type):
            await session.execute(
                f"DROP TABLE IF EXISTS t; CREATE TABLE t (id int, amount {column_type})"
            )
            await session.insert("t", make_batch(values))
            assert (await session.execute("SELECT amount::text FROM t")).values == [(expected,)]


async def test_lenient_batch_is_rounded(session):
    await session.execute("CREATE TABLE t (id int, amount numeric(6,2))")
    await session.insert("t", allow_rounding(make_batch([Decimal("2.999")])))
    assert (await session.execute("SELECT amount FROM t")).values == [(Decimal("3.00"),)]


async def test_parameter_is_unchanged_or_rejected(session):
    precise = with_nanosecond(datetime(2027, 1, 31), 100)
    result = await session.execute("SELECT ?::text, ?::text", [precise, 2**64])
    assert result.values == [("2027-01-31 00:00:00.0000001", str(2**64))]
    with pytest.raises(RejectedRowError, match="NUL"):
        await session.execute("SELECT ?::text", ["a\0b"])
    with pytest.raises(RejectedRowError, match=r"'amount'.*NUL"):
        await session.execute_each("SELECT ?::int, ?::text", make_batch(["a\0b"]))


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
async def test_emptying_table_does_not_change_its_child(session, action):
    await session.execute(f"""
        CREATE TABLE parent (id int PRIMARY KEY, owner int REFERENCES parent ON DELETE CASCADE);
        CREATE TABLE child (id int CONSTRAINT child_key REFERENCES parent ON DELETE {action});
        INSERT INTO parent VALUES (1, 1); INSERT INTO child VALUES (1)
    """)
    with pytest.raises(ReferencedTableError, match=f"child_key has ON DELETE {action}"):
        await session.delete_all_rows("public.parent")
    assert (await session.execute("SELECT * FROM child")).values == [(1,)]
    await session.delete_all_rows("child")
    await session.delete_all_rows("parent")
    assert (await session.execute("SELECT * FROM parent")).values == []


async def test_upsert_compares_keys_as_table_does(session, subtests):
    cases = [("char(3)", "a", "a "), ("uuid", UUID, UUID.upper()), ("interval", "1 hour", "60 min")]
    for key_type, *keys in cases:
        with subtests.test(key_type):
            await session.execute(
                f"DROP TABLE IF EXISTS t; CREATE TABLE t (id int, amount {key_type})"
            )
            await session.upsert("t", make_batch(keys), ["amount"])
            assert (await session.execute("SELECT id FROM t")).values == [(1,)]


async def test_created_table_follows_logical_types(session):
    schema = pa.schema(
        [
            tag_logical_type(pa.field("id", pa.string()), LogicalType.UUID),
            tag_logical_type(pa.field("amount", pa.decimal128(19, 0)), LogicalType.NUMERIC),
        ]
    )
    await session.create_table("t", schema)
    await session.insert("t", pa.record_batch({"id": [UUID], "amount": [Decimal("1.5")]}))
    result = await session.execute("SELECT pg_typeof(id)::text, amount FROM t")
    assert result.values == [("uuid", Decimal("1.5"))]


async def test_unrepresentable_time_fails_read(postgres_session, read_table, subtests):
    cases = [
        ("date", "infinity"),
        ("date", "10000-01-01"),
        ("date", "0044-03-15 BC"),
        ("timestamp", "-infinity"),
        ("timestamptz", "infinity"),
        ("time", "24:00:00"),
    ]
    for column_type, text in cases:
        query = f"SELECT '{text}'::{column_type} AS due"
        message = re.escape(f"the column 'due' holds '{text}'")
        with subtests.test(query):
            with pytest.raises(DatabaseError, match=message):
                await read_table(postgres_session, query)
            with pytest.raises(DatabaseError, match=message):
                await postgres_session.execute(query)


async def test_reads_are_exact_in_any_time_zone(postgres_session, read_table):
    await postgres_session.execute("SET TimeZone = 'Europe/Berlin'")
    expected = {
        "instant": datetime(2027, 10, 31, 1, 30, tzinfo=UTC),  # an ambiguous local time
        "day": date(1, 1, 1),
        "clock": time(23, 59, 59, 999_999),
        "small": Decimal("1e-20"),
        "id": UUID,
    }
    query = (
        "SELECT '2027-10-31 01:30Z'::timestamptz AS instant, '0001-01-01'::date AS day, "
        "'23:59:59.999999'::time AS clock, 1e-20 AS small"
    )
    table = await read_table(postgres_session, f"{query}, ?::uuid AS id", [UUID])
    assert table.to_pylist() == [expected]
    result = await postgres_session.execute(f"{query}, ?::text AS id", [UUID])
    assert result.as_dicts() == [expected]


async def test_dimension_keys_are_grouped_by_server(postgres_session):
    await postgres_session.execute("CREATE TABLE t (span interval)")
    batch = pa.record_batch({"span": ["1 hour", "1 day", "60 minutes"]})
    assert await postgres_session.group_equal_keys("t", batch) == [0, 1, 0]


async def test_explicit_identity_values_advance_sequence(postgres_session):
    await postgres_session.execute("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY)")
    await postgres_session.insert("t", pa.record_batch({"id": [7]}))
    result = await postgres_session.execute("INSERT INTO t DEFAULT VALUES RETURNING id")
    assert result.values == [(8,)]


async def test_read_only_is_scoped_to_each_transaction(odbc_database, tmp_path, read_table):
    odbc_database.run_sql("CREATE SEQUENCE counter")
    write = "SELECT nextval('counter')"
    session = await Odbc(url=odbc_database.url, read_only=True).open(tmp_path)
    try:
        for script in (write, f"BEGIN; {write}; COMMIT", f"BEGIN; SELECT 1; COMMIT; {write}"):
            with pytest.raises(DatabaseError, match="read-only transaction"):
                await session.execute(script)
        with pytest.raises(DatabaseError, match="read-only transaction"):
            await read_table(session, write)
        await session.begin("serializable")
        result = await session.execute(
            "SELECT current_setting(name) FROM unnest(ARRAY["
            "'transaction_read_only', 'transaction_isolation', "
            "'default_transaction_read_only', 'default_transaction_isolation']) AS name"
        )
    finally:
        await session.close()
    assert result.values == [("on",), ("serializable",), ("off",), ("read committed",)]


async def test_read_only_leaves_pooled_connection_writable(
    odbc_database, pooled_database, postgres, run_in_session, read_table
):
    pooler_port = urlsplit(pooled_database.url).port
    url = odbc_database.url.replace(f"Port={postgres.port}", f"Port={pooler_port}")

    async def use_session(session):
        await session.execute("SELECT ?::int", [1])
        return await read_table(session, "SELECT 1.5 AS amount")

    database = replace(odbc_database, url=url)
    table = await run_in_session(database, use_session, settings={"read_only": True})
    assert table.to_pylist() == [{"amount": Decimal("1.5")}]
    pooled_database.run_sql("CREATE TABLE t AS SELECT name FROM pg_prepared_statements")
    assert odbc_database.run_sql("SELECT * FROM t") == []


async def test_booleans_are_text_with_default_driver_setting(
    odbc_database, run_in_session, read_table
):
    odbc_database.run_sql("CREATE TABLE t (active bool)")

    async def use_session(session):
        await session.insert("t", pa.record_batch({"active": ["true", "0"]}))
        return await session.table_schema("t"), await read_table(session, "SELECT * FROM t")

    database = replace(odbc_database, url=odbc_database.url.replace("&BoolsAsChar=0", ""))
    schema, table = await run_in_session(database, use_session)
    assert (schema.types, table["active"].to_pylist()) == ([pa.string()], ["1", "0"])


@pytest.mark.parametrize(
    ("type_name", "scale", "exact", "inexact"),
    [
        ("datetime", 3, "13:05:00.997", "13:05:00.999"),
        ("smalldatetime", 0, "13:05:00", "13:05:30"),
        ("datetime2", 7, "13:05:00.1234567", "13:05:00.12345678"),
    ],
)
def test_time_that_sql_server_would_round_is_rejected(type_name, scale, exact, inexact):
    columns = [queries.Column("amount", datetime, 27, scale, type_name)]
    times = pa.array([f"2027-01-31 {exact}", f"2027-01-31 {inexact}"]).cast(pa.timestamp("ns"))
    type_mapping.check_values(make_batch(times[:1]), columns)
    with pytest.raises(RejectedRowError, match=re.escape(inexact)):
        type_mapping.check_values(make_batch(times), columns)
