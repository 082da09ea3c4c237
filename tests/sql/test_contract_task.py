"""The `sql` task, on every database."""

import threading
from datetime import date, datetime
from decimal import Decimal

import pytest

CREATE_TABLE = "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(40))"


def build_package(database, tasks, variables="{}", settings=""):
    header = f'connections: {{dw: {{url: "{database.url}", {settings}}}}}\nvariables: {variables}\n'
    return f"{header}tasks:\n{tasks}"


def build_single_task_package(database, settings, variables="{}", connection=""):
    return build_package(
        database, f"  work: {{sql: {{connection: dw, {settings}}}}}", variables, connection
    )


async def test_script_binds_positional_parameters_and_counts_rows(project_directory, database):
    project_directory.write(
        "load.sql",
        "\ufeff-- what's this?; nothing\r\n"
        f"{CREATE_TABLE}\r\nGO\r\n"
        "INSERT INTO t VALUES (?, 'a;?:x%s'), (?, ?); /* ; ? */\r\n"
        "UPDATE t SET id = id + ? WHERE name LIKE 'a%';;\r\n"
        'SELECT id AS "Id;?", name FROM t ORDER BY id -- last\r\n',
    )
    settings = 'file: load.sql, parameters: [1, 2, "x\'); --", 10], rows: all, row_count: n'
    result = await project_directory.expect_success(
        build_single_task_package(database, settings, "{all: {type: object}, n: 0}")
    )
    assert result.variables["all"] == [
        {"Id;?": 2, "name": "x'); --"},
        {"Id;?": 11, "name": "a;?:x%s"},
    ]
    assert result.variables["n"] == 3


async def test_named_parameters_preserve_types(project_directory, database):
    database.run_sql(
        "CREATE TABLE t (d DECIMAL(12,2), day DATE, moment TIMESTAMP, ok BOOL, no INT)"
    )
    query = "INSERT INTO t VALUES (:d, :day, :at, :ok, :no); SELECT * FROM t WHERE day = :day"
    values = '{d: {expr: "@d"}, day: {expr: "@day"}, at: {expr: "@at"}, ok: true, no: null}'
    variables = """{
        d: {type: decimal, value: 1234567890.12}, day: {type: date, value: 2027-01-31},
        at: {type: datetime, value: "2027-01-31 01:02:03.000456"}, d2: {type: decimal},
        day2: {type: date}, at2: {type: datetime}, ok: false, no: 5}"""
    into = "{d2: D, day2: 1, at2: Moment, ok: ok, no: 4}"
    settings = f'query: "{query}", parameters: {values}, into: {into}'
    final_variables = (
        await project_directory.expect_success(
            build_single_task_package(database, settings, variables)
        )
    ).variables
    assert (final_variables["d2"], final_variables["ok"], final_variables["no"]) == (
        Decimal("1234567890.12"),
        True,
        None,
    )
    assert (final_variables["day2"], final_variables["at2"]) == (
        date(2027, 1, 31),
        datetime(2027, 1, 31, 1, 2, 3, 456),
    )


async def test_script_failure_names_statement_and_rolls_back(project_directory, database):
    database.run_sql(CREATE_TABLE)
    script = "CREATE TABLE u (n INT);\nINSERT INTO t VALUES (1, 'a\nb');\n\n-- again\n  "
    project_directory.write("load.sql", script + "INSERT INTO t\nVALUES (1, 'b')")
    assert "statement 3 (INSERT, line 6)" in await project_directory.expect_failure(
        build_single_task_package(database, "file: load.sql")
    )
    assert database.run_sql("SELECT * FROM t") == []
    database.run_sql("CREATE TABLE u (n INT)")


async def test_autocommit_commits_each_statement(project_directory, database):
    script = f"{CREATE_TABLE}; INSERT INTO t VALUES (1, 'a'); INSERT INTO t VALUES (1, 'b')"
    await project_directory.expect_failure(
        build_single_task_package(database, f'query: "{script}", autocommit: true')
    )
    assert database.run_sql("SELECT * FROM t") == [(1, "a")]


async def test_transaction_control_requires_autocommit(project_directory, database):
    database.run_sql(CREATE_TABLE)
    script = "BEGIN; INSERT INTO t VALUES (1, 'a'); /* now */ commit; VACUUM"
    message = await project_directory.expect_failure(
        build_single_task_package(database, f'query: "{script}"')
    )
    assert "BEGIN on line 1" in message
    assert "autocommit: true" in message
    assert database.run_sql("SELECT * FROM t") == []
    await project_directory.expect_success(
        build_single_task_package(database, f'query: "{script}", autocommit: true')
    )
    assert database.run_sql("SELECT * FROM t") == [(1, "a")]


async def test_open_transaction_fails_task_and_is_rolled_back(project_directory, database):
    database.run_sql(CREATE_TABLE)
    tasks = """
      open: {sql: {connection: dw, autocommit: true, query: "BEGIN; INSERT INTO t VALUES (1, 'a')"}}
      next:
        after: [{task: open, outcome: completion}]
        sql: {connection: dw, query: "INSERT INTO t VALUES (2, 'b')"}
    """
    assert "leaves a transaction open" in await project_directory.expect_failure(
        build_package(database, tasks)
    )
    assert database.run_sql("SELECT * FROM t") == [(2, "b")]


@pytest.mark.parametrize(("last", "rows"), [(2, [(1,), (2,)]), (1, [])])
async def test_transaction_is_shared_by_tasks(project_directory, database, last, rows):
    database.run_sql(CREATE_TABLE)
    tasks = f"""
      all:
        transaction: required
        isolation: serializable
        sequence:
          tasks:
            a: {{sql: {{connection: dw, query: "INSERT INTO t VALUES (1, 'a')"}}}}
            b: {{after: [a], sql: {{connection: dw, query: SELECT id FROM t, into: {{n: 0}}}}}}
            c: {{after: [b], sql: {{connection: dw, query: "INSERT INTO t VALUES ({last}, 'c')"}}}}
    """
    result = await project_directory.run(build_package(database, tasks, "{n: 0}"))
    assert result.status == ("succeeded" if rows else "failed")
    assert "main/all/c" in project_directory.started
    assert database.run_sql("SELECT id FROM t ORDER BY id") == rows


async def test_temporary_table_is_scoped_to_task(project_directory, database):
    tasks = """
      twice:
        foreach:
          items: [1, 2]
          as: n
          tasks: {make: {sql: {connection: dw, query: "CREATE TEMP TABLE scratch (n INT)"}}}
    """
    await project_directory.expect_success(build_package(database, tasks))
    assert len([path for path in project_directory.started if path.endswith("make")]) == 2


async def test_read_only_is_enforced(project_directory, database):
    database.run_sql(CREATE_TABLE)
    read_package = build_single_task_package(
        database, "query: SELECT count(*) FROM t, into: {n: 0}", "{n: 5}", "read_only: true"
    )
    assert (await project_directory.expect_success(read_package)).variables["n"] == 0
    implicit_write = "ANALYZE" if database.kind == "sqlite" else "EXPLAIN ANALYZE DELETE FROM t"
    for write in ("DROP TABLE t", implicit_write):
        message = await project_directory.expect_failure(
            build_single_task_package(database, f"query: {write}", "{}", "read_only: true")
        )
        assert "readonly" in message.replace("_", "").replace("-", "")


async def test_timeout_interrupts_statement_and_rolls_back(project_directory, database):
    database.run_sql(CREATE_TABLE)
    endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT count(*) FROM r"
    script = f"INSERT INTO t VALUES (1, 'a'); {endless}"
    tasks = f'  work: {{timeout: 150ms, sql: {{connection: dw, query: "{script}"}}}}'
    threads = set(threading.enumerate())
    assert "timed out" in await project_directory.expect_failure(build_package(database, tasks))
    assert set(threading.enumerate()) <= threads
    database.run_sql("INSERT INTO t VALUES (1, 'free')")
    assert database.run_sql("SELECT name FROM t") == [("free",)]


async def test_child_process_joins_parent_transaction(project_directory, database):
    database.run_sql(CREATE_TABLE)
    project_directory.write(
        "child.yaml",
        """
        tasks:
          add: {sql: {connection: dw, query: "INSERT INTO t VALUES (1, 'a')"}}
          again:
            after: [add]
            sql: {connection: dw, query: "INSERT INTO t VALUES (1, 'a'); SELECT 1"}
        """,
    )
    tasks = "  call: {transaction: required, package: {file: child.yaml, executor: process}}"
    assert "statement 1 (INSERT, line 1)" in await project_directory.expect_failure(
        build_package(database, tasks)
    )
    assert database.run_sql("SELECT * FROM t") == []
