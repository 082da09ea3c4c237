"""Behaviour specific to SQLite and DuckDB."""

import asyncio
import logging
import sqlite3
import sys
import threading
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain_sql.arrow.logical_types import is_placeholder
from packtrain_sql.errors import DatabaseError, RejectedRowError


def build_package(query, url="sqlite:///dw.db", settings="", keys="", sql=""):
    return f"""
        connections: {{dw: {{url: "{url}", {settings}}}}}
        tasks:
          work: {{sql: {{connection: dw, query: "{query}", {sql}}}, {keys}}}
    """


@pytest.fixture
def other_connection(project_directory):
    """A connection to the database file from outside the run."""
    with closing(sqlite3.connect(project_directory / "dw.db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE t (n)")
        yield connection


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sqlite:///:memory:", ":memory:"),
        ("sqlite://", ":memory:"),
        ("sqlite://dw.db", "three slashes"),
        ("sqlite:///dw.db?mode=ro", "read_only"),
        ("sqlite:///absent/dw.db", "absent does not exist"),
        ("sqlite:///main.yaml", "not a database"),
        ("sqlite:///.", "is a directory"),
        ("duckdb:///:memory:", ":memory:"),
        ("duckdb:///main.yaml", "not a valid DuckDB database"),
        ("duckdb:///data.csv", "not a valid DuckDB database"),
    ],
)
async def test_invalid_url_is_rejected(project_directory, url, message):
    project_directory.write("data.csv", "a,b\n1,2\n")
    threads = threading.active_count()
    assert message in await project_directory.expect_failure(build_package("SELECT 1", url))
    assert threading.active_count() <= threads


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
async def test_database_file_is_created_only_by_write(
    request, run_in_session, kind, read_table, tmp_path
):
    database = request.getfixturevalue(f"{kind}_database")

    async def use_session(session):
        assert await session.table_schema("t") is None
        assert len(await read_table(session, "SELECT 1 + 1")) == 1
        assert not list(tmp_path.iterdir())
        database.run_sql("CREATE TABLE t (n INT)")
        return await session.table_schema("t")

    assert (await run_in_session(database, use_session, writes=False)).names == ["n"]


async def test_file_name_may_contain_url_characters(project_directory):
    await project_directory.expect_success(
        build_package("CREATE TABLE t (n)", "sqlite:///a b#%41.db")
    )
    assert project_directory.run_sql("SELECT * FROM t", database="a b#%41.db") == []


async def test_sqlite_supports_triggers_and_foreign_keys_in_default_journal_mode(project_directory):
    script = (
        "CREATE TABLE p (id INTEGER PRIMARY KEY, [a;b]); CREATE TABLE c (p REFERENCES p);"
        "CREATE TRIGGER copy AFTER INSERT ON p BEGIN INSERT INTO c SELECT CASE WHEN 1 THEN new.id "
        "END; INSERT INTO c VALUES (new.id); END; PRAGMA foreign_keys = ON;"
        "INSERT INTO p VALUES (1, 0)"
    )
    await project_directory.expect_success(build_package(script))
    assert project_directory.run_sql("SELECT * FROM c") == [(1,), (1,)]
    assert "FOREIGN KEY" in await project_directory.expect_failure(
        build_package("INSERT INTO c VALUES (2)")
    )
    assert project_directory.run_sql("PRAGMA journal_mode") == [("delete",)]


@pytest.mark.parametrize(
    "statement", ["PRAGMA foreign_keys=OFF", "pragma main.journal_mode = wal", "VACUUM", "END"]
)
async def test_non_transactional_statement_is_rejected_in_transaction(project_directory, statement):
    assert "autocommit: true" in await project_directory.expect_failure(
        build_package(f"CREATE TABLE t (n); {statement}")
    )


async def test_savepoint_opens_transaction_only_with_autocommit(
    project_directory, other_connection
):
    script = "SAVEPOINT a; INSERT INTO t VALUES (1); ROLLBACK TO a; INSERT INTO t VALUES (2)"
    assert "leaves a transaction open" in await project_directory.expect_failure(
        build_package(script, sql="autocommit: true")
    )
    await project_directory.expect_success(build_package(script))
    assert project_directory.run_sql("SELECT * FROM t") == [(2,)]


async def test_write_lock_times_out_writes_but_not_reads(project_directory, other_connection):
    other_connection.execute("BEGIN IMMEDIATE")
    await project_directory.expect_success(
        build_package("WITH a AS (SELECT * FROM t) SELECT * FROM a")
    )
    write = "WITH a AS (SELECT 1) INSERT INTO t SELECT * FROM a"
    assert "'lock_timeout'" in await project_directory.expect_failure(
        build_package(write, settings="lock_timeout: 50ms")
    )
    assert "timed out" in await project_directory.expect_failure(
        build_package(write, keys="timeout: 50ms")
    )


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
async def test_lock_wait_releases_slot(project_directory, other_connection, runtime, lock):
    other_connection.execute(f"BEGIN {lock}")
    package = """
        max_parallel: 1
        connections: {dw: "sqlite:///dw.db"}
        tasks:
          write: {sql: {connection: dw, query: INSERT INTO t VALUES (1)}}
          meanwhile: {wait: 0}
    """
    run = await runtime.start(project_directory.write("main.yaml", package))
    async for event in run.events():
        if event.event == "task_finished" and event.path == "main/meanwhile":
            other_connection.execute("ROLLBACK")
    assert (await run.wait()).status == "succeeded"
    assert project_directory.run_sql("SELECT * FROM t") == [(1,)]


async def test_interrupted_write_prevents_partial_commit(sqlite_database, run_in_session):
    sqlite_database.run_sql("CREATE TABLE t (n)")
    endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT max(n) FROM r"

    async def use_session(session):
        await session.execute("INSERT INTO t VALUES (1)")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.execute(f"INSERT INTO t {endless}"), 0.05)
        await session.execute("INSERT INTO t VALUES (2)")

    with pytest.raises(DatabaseError, match="rolled the transaction back"):
        await run_in_session(sqlite_database, use_session)
    assert sqlite_database.run_sql("SELECT * FROM t") == []


async def test_debug_log_contains_no_sql_values(sqlite_database, run_in_session, caplog):
    async def use_session(session):
        await session.execute("SELECT ?, 'hunter2'", ["hunter2"])
        with pytest.raises(DatabaseError, match="hunter2"):
            await session.execute("SELECT hunter2")

    with caplog.at_level(logging.DEBUG):
        await run_in_session(sqlite_database, use_session)
    assert "hunter2" not in caplog.text


async def test_parameter_equals_value_written_by_batch(sqlite_database, run_in_session):
    row = [date(2027, 1, 2), datetime(2027, 1, 2, 3), datetime(2027, 1, 2, 3, 4, 5, 60)]
    row += [Decimal("0.07"), True]

    async def use_session(session):
        await session.execute("CREATE TABLE t (a, b, c, d, e)")
        await session.insert("t", pa.record_batch([[value] for value in row], list("abcde")))
        query = "SELECT ?, d * 2 > ? FROM t WHERE (a, b, c, d, e) = (?, ?, ?, ?, ?)"
        return await session.execute(query, [UUID(int=1), Decimal("0.1"), *row])

    assert (await run_in_session(sqlite_database, use_session)).values == [(str(UUID(int=1)), 1)]


@given(
    st.integers(1, 22).flatmap(lambda digits: st.integers(-(10**digits), 10**digits)),
    st.sampled_from([0, 2, 8, 18]),
    st.integers(0, 12),
)
async def test_decimal_is_stored_exactly_or_rejected(
    sqlite_database, run_in_session, read_table, n, scale, zeros
):
    value = Decimal(f"{n}e{zeros - scale}")
    column = pa.array([value], pa.decimal128(38, scale))

    async def use_session(session):
        await session.execute(f"CREATE TEMP TABLE t (a DECIMAL(38,{scale}), b TEXT)")
        await session.insert("t", pa.record_batch({"b": column}))
        try:
            await session.insert("t", pa.record_batch({"a": column}))
        except RejectedRowError:
            assert len(str(abs(n)).strip("0")) > 15
        return (await read_table(session, "SELECT * FROM t")).to_pylist()

    as_text, *as_number = await run_in_session(sqlite_database, use_session)
    assert Decimal(as_text["b"]) == value
    assert as_number in ([], [{"a": value, "b": None}])


async def test_long_decimal_parameter_is_rejected(sqlite_database, run_in_session):
    with pytest.raises(DatabaseError, match="15 digits"):
        await run_in_session(
            sqlite_database,
            lambda session: session.execute("SELECT ?", [Decimal("1.0000000000000001")]),
        )


@pytest.mark.parametrize("value", ["1234567890123456.78", float("nan")])
async def test_insert_rejects_value_that_column_would_change(
    sqlite_database, run_in_session, value
):
    sqlite_database.run_sql("CREATE TABLE t (n NUMERIC)")
    with pytest.raises(RejectedRowError) as rejection:
        await run_in_session(
            sqlite_database, lambda session: session.insert("t", pa.record_batch({"n": [value]}))
        )
    assert rejection.value.column == "n"


async def test_duckdb_waits_for_file_locked_by_other_process(project_directory):
    lock_script = (
        "import duckdb; connection = duckdb.connect('dw.duckdb'); print(flush=True); input()"
    )
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    holder = await asyncio.create_subprocess_exec(
        sys.executable, "-c", lock_script, cwd=project_directory.path, **pipes
    )
    try:
        await holder.stdout.readline()
        package = build_package("CREATE TABLE t (n INT)", "duckdb:///dw.duckdb", "lock_timeout: %s")
        assert "'lock_timeout'" in await project_directory.expect_failure(package % "10ms")
        blocked_run = asyncio.ensure_future(project_directory.expect_success(package % "1m"))
    finally:
        await holder.communicate(b"\n")
    await blocked_run


async def test_schema_inference_scans_all_rows_of_undeclared_column(
    sqlite_database, run_in_session, read_table
):
    query = """
        WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < ?)
        SELECT n, iif(n < 9000, n, 0.5) AS a, iif(n < 9000, n, '007') AS b,
            iif(n < 9000, NULL, 1) AS c, NULL AS d FROM r
    """
    table = await run_in_session(
        sqlite_database, lambda session: read_table(session, query, [9000])
    )
    assert table.slice(8998).to_pylist() == [
        {"n": 8999, "a": 8999.0, "b": "8999", "c": None, "d": None},
        {"n": 9000, "a": 0.5, "b": "007", "c": 1, "d": None},
    ]


async def test_schema_inference_uses_sql_text_for_empty_result(sqlite_database, run_in_session):
    sqlite_database.run_sql("CREATE TABLE t (d DECIMAL(9,2), day DATE, n NUMERIC, x)")
    query = """
        SELECT d, day, n, count(*) AS a, sum(abs(d)) b, d * 2 AS c, CAST(x AS INT) AS e, x
        FROM (SELECT * FROM t) GROUP BY 1
    """

    async def use_session(session):
        return await session.query_schema(query), await session.table_schema("t")

    schema, table = await run_in_session(sqlite_database, use_session)
    assert list(map(str, schema.types)) == [
        "decimal128(9, 2)", "date32[day]", "double", "int64", "double", "double", "int64", "string",
    ]  # fmt: skip
    assert [is_placeholder(column) for column in table] == [False, False, True, True]


async def test_schema_cache_is_invalidated_by_data_change(
    sqlite_database, run_in_session, read_table
):
    async def use_session(session):
        await session.execute("CREATE TABLE t (x); INSERT INTO t VALUES (1)")
        before = await read_table(session, "SELECT x FROM t")
        sqlite_database.run_sql("INSERT INTO t VALUES (0.5)")
        return before["x"].to_pylist(), (await read_table(session, "SELECT x FROM t"))[
            "x"
        ].to_pylist()

    assert await run_in_session(sqlite_database, use_session, autocommit=True) == ([1], [1, 0.5])


@pytest.mark.parametrize(
    ("declared_type", "stored", "value"),
    [
        ("DECIMAL(9,2)", "0.1 + 0.2", Decimal("0.30")),
        ("DATE", "'2027-01-31 00:00:00'", date(2027, 1, 31)),
        ("DATETIME", "'2027-01-31T02:00:00+02:00'", datetime(2027, 1, 31)),
        ("BOOLEAN", "'true'", True),
        ("BLOB", "x'00'", b"\0"),
        ("INT", "1.5", None),
        ("INT", "'n/a'", None),
        ("REAL", "''", None),
        ("NUMERIC", "9007199254740993), (0.5", None),
        ("DECIMAL(9,2)", "1.005", None),
        ("DECIMAL(3,2)", "10", None),
        ("DATE", "'01/02/2027'", None),
        ("DATE", "'2027-01-31 10:00'", None),
        ("DATE", "20270131", None),
        ("BOOLEAN", "2", None),
        ("TEXT", "x'00'), ('a'", None),
    ],
)
async def test_read_converts_value_exactly_or_fails(
    sqlite_database, run_in_session, read_table, declared_type, stored, value
):
    async def use_session(session):
        await session.execute(
            f"CREATE TABLE t (c {declared_type}); INSERT INTO t VALUES ({stored})"
        )
        return (await read_table(session, "SELECT * FROM t"))["c"].to_pylist()

    if value is not None:
        assert await run_in_session(sqlite_database, use_session) == [value]
        return
    with pytest.raises(DatabaseError, match="the column 'c' holds"):
        await run_in_session(sqlite_database, use_session)
