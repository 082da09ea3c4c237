"""Reading and writing tables, on every kind of database."""

import subprocess
import sys
from datetime import date
from decimal import Decimal

import pytest

ORDERS = "id,customer,qty,price\n1,007,2,1.25\n2,NA,1,10.00\n3,zz,5,0.10\n"


async def test_flow_reads_derives_looks_up_and_writes(flow, project_directory, db):
    db.run_sql("CREATE TABLE customer (code VARCHAR(9), customer_key INT)")
    db.run_sql("INSERT INTO customer VALUES ('007', 70), ('NA', 80)")
    db.run_sql("CREATE TABLE staging (id INT, customer_key INT, total NUMERIC)")
    project_directory.write("in.csv", ORDERS)
    await flow.run("""
        orders: {read: {file: in.csv, columns: {id: int, qty: int, price: "decimal(12,2)"}}}
        priced: {derive: {total: "qty * PRICE"}}
        keyed:
          lookup:
            {connection: dw, table: customer, keys: {customer: code}, columns: [customer_key],
             on_miss: redirect}
        save: {write: {connection: dw, table: staging, columns: [id, customer_key, total]}}
        unknown: {input: keyed.misses, write: {file: rejects.csv, mode: append}}
    """)
    assert db.run_sql("SELECT * FROM staging ORDER BY id")[1][2] == 10
    assert [tuple(row[:2]) for row in db.run_sql("SELECT * FROM staging")] == [(1, 70), (2, 80)]
    assert project_directory.read("rejects.csv").split() == [
        "id,customer,qty,price,total",
        "3,zz,5,0.10,0.50",
    ]
    assert flow.counts == {
        "orders": 3,
        "priced": 3,
        "keyed": 2,
        "keyed.misses": 1,
        "save": 2,
        "unknown": 1,
    }


async def test_write_creates_and_upserts_table(flow, project_directory, db):
    steps = """
        a: {read: {file: in.csv, columns: {id: int, day: date, price: "decimal(5,2)", ok: bool}}}
        b: {write: {connection: dw, table: t, create: true, mode: upsert, keys: ID}}
    """
    project_directory.write("in.csv", "id,day,price,ok\n1,2027-01-02,1.50,true\n2,,2,false\n")
    await flow.run(steps)
    project_directory.write("in.csv", "id,day,price,ok\n2,,3,true\n3,,4,\n3,,5,\n")
    await flow.run(steps)
    assert await flow.run("""
        a:
          read: {connection: dw, query: "SELECT * FROM t WHERE id > ? ORDER BY id", parameters: [0]}
        b: {write: {variable: out}}
    """) == [(1, date(2027, 1, 2), Decimal("1.5"), True), (2, None, 3, True), (3, None, 5, None)]


@pytest.mark.parametrize(("mode", "ids"), [("append", [1, 2, 11, 12]), ("replace", [11, 12])])
@pytest.mark.parametrize("autocommit", ["true", "false"])
async def test_read_sees_written_table_as_of_flow_start(flow, db, mode, ids, autocommit):
    db.run_sql("CREATE TABLE t (id INT)")
    db.run_sql("INSERT INTO t VALUES (1), (2)")
    await flow.run(f"""
        a: {{read: {{connection: dw, table: t, batch_rows: 1}}}}
        b: {{derive: {{id: id + 10}}}}
        c: {{write: {{connection: dw, table: t, mode: {mode}, autocommit: {autocommit}}}}}
    """)
    assert [row[0] for row in db.run_sql("SELECT id FROM t ORDER BY id")] == ids


async def test_write_redirects_rows_that_table_rejects(flow, project_directory, db):
    db.run_sql(
        "CREATE TABLE t (id INT PRIMARY KEY, qty INT, price NUMERIC(4,2), name TEXT NOT NULL)"
    )
    rows = ["1,1,1,a", "2,1.5,1,a", "1,1,1,again", "3,1,1.234,a", "x,1,1,a", "4,1,100,a", "5,2,2,b"]
    project_directory.write("in.csv", "\n".join(["id,qty,price,name", *rows]))
    steps = """
        a: {read: {file: in.csv, columns: {qty: float, price: "decimal(9,3)"}}}
        save: {write: {connection: dw, table: t}, on_error: redirect}
        passed: {count: n}
        bad: {input: save.errors, write: {variable: out, columns: [error_line, error_column]}}
    """
    errors = await flow.run(steps)
    assert [row[0] for row in db.run_sql("SELECT id FROM t ORDER BY id")] == [1, 5]
    assert [line for line, _ in errors] == [3, 4, 5, 6, 7]
    assert [errors[index][1] for index in (0, 2, 3, 4)] == ["qty", "price", "id", "price"]
    assert flow.variables["n"] == 2


async def test_flow_failure_on_last_row_rolls_back_tables_and_files(flow, project_directory, db):
    db.run_sql("CREATE TABLE t (id INT CHECK (id < 50))")
    db.run_sql("INSERT INTO t VALUES (-1)")
    project_directory.write("in.csv", "id\n" + "".join(f"{n}\n" for n in range(1, 51)))
    project_directory.write("out/new.csv", "id\nold\n")
    project_directory.write("out/log.csv", "id\nold\n")
    message = await flow.expect_failure("""
        a: {read: {file: in.csv, batch_rows: 10}}
        replaced: {write: out/new.csv}
        appended: {write: {file: out/log.csv, mode: append}}
        created: {write: {connection: dw, table: fresh, create: true}}
        sorted: {convert: {id: int}}
        save: {write: {connection: dw, table: t, mode: replace}}
    """)
    assert message.startswith("step 'save': in.csv, line 51")
    assert [row[0] for row in db.run_sql("SELECT id FROM t")] == [-1]
    with pytest.raises(Exception, match="fresh"):
        db.run_sql("SELECT * FROM fresh")
    assert {file.name: file.read_text() for file in (project_directory / "out").iterdir()} == {
        "new.csv": "id\nold\n",
        "log.csv": "id\nold\n",
    }


async def test_sql_step_executes_query_for_each_row(flow, project_directory, db):
    db.run_sql("CREATE TABLE t (id INT, qty INT CHECK (qty >= 0))")
    db.run_sql("INSERT INTO t VALUES (1, 5), (2, 5)")
    project_directory.write("in.csv", "id,sold\n1,2\n2,9\n1,1\n")
    steps = """
        a: {read: {file: in.csv, columns: {id: int, sold: int}}}
        b:
          sql:
            connection: dw
            query: UPDATE t SET qty = qty - ? WHERE id = ?
            parameters: [sold, id]
            autocommit: %s
          on_error: redirect
        c: {input: b.errors, write: {variable: out, columns: [id, error_line]}}
    """
    # DuckDB has no savepoints, so inside a transaction it cannot continue after a failed statement.
    errors = await flow.run(steps % (db.kind == "duckdb"))
    assert errors == [(2, 3)]
    assert [row[0] for row in db.run_sql("SELECT qty FROM t ORDER BY id")] == [2, 5]


async def test_autocommit_keeps_the_batches_before_a_failure(flow, project_directory):
    project_directory.run_sql("CREATE TABLE t (id INT CHECK (id < 3))")
    project_directory.write("in.csv", "id\n1\n2\n3\n")
    await flow.expect_failure("""
        a: {read: {file: in.csv, batch_rows: 1}}
        b: {write: {connection: dw, table: t, autocommit: true}}
    """)
    assert project_directory.run_sql("SELECT id FROM t") == [(1,), (2,)]


async def test_autocommit_must_match_for_equal_connections(project_directory):
    project_directory.write("in.csv", "id\n1\n")
    message = await project_directory.expect_failure("""
        connections: {one: "sqlite:///dw.db", two: "sqlite:///dw.db"}
        tasks:
          copy:
            flow:
              a: {read: in.csv}
              b: {write: {connection: one, table: t, create: true, autocommit: true}}
              c: {write: {connection: two, table: u, create: true}}
    """)
    assert "'one' and 'two' are the same connection" in message


async def test_flow_in_child_process_joins_parent_transaction(project_directory):
    project_directory.run_sql("CREATE TABLE t (id INT PRIMARY KEY)")
    project_directory.write("in.csv", "id\n1\n1\n2\n")
    project_directory.write(
        "child.yaml",
        """
        connections: {dw: "sqlite:///dw.db"}
        tasks:
          copy:
            flow:
              a: {read: {file: in.csv, columns: {id: int}}}
              b: {derive: {id: id + @offset}}
              known: {lookup: {connection: dw, table: t, keys: id, on_miss: ignore}}
              c: {write: {connection: dw, table: t}, on_error: redirect}
              d: {input: c.errors, count: bad}
        """,
    )
    result = await project_directory.expect_success("""
        variables: {offset: 10, bad: 0}
        tasks:
          child: {transaction: required, package: {file: child.yaml, executor: process}}
    """)
    assert project_directory.run_sql("SELECT id FROM t ORDER BY id") == [(11,), (12,)]
    assert result.variables["bad"] == 1


def test_plain_load_imports_neither_pandas_nor_duckdb(tmp_path, sqlite_database):
    """Either import takes longer than a small flow. Only the benchmark environment has pandas."""
    sqlite_database.run_sql("CREATE TABLE names AS SELECT 1 AS id, 'one' AS name")
    (tmp_path / "in.csv").write_text("id,price\n" + "1,2.5\n" * 30_000)
    (tmp_path / "load.yaml").write_text(
        f"""
        connections: {{dw: "{sqlite_database.url}"}}
        tasks:
          load:
            flow:
              a: {{read: {{file: in.csv, columns: {{id: int, price: float}}}}}}
              b: {{derive: {{total: id * price}}}}
              c: {{lookup: {{connection: dw, table: names, keys: id, columns: [name]}}}}
              d: {{write: {{connection: dw, table: t, create: true}}}}
        """
    )
    command = [sys.executable, "-X", "importtime", "-m", "packtrain", "run", "load.yaml"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert sqlite_database.run_sql("SELECT sum(total), max(name) FROM t") == [(75_000, "one")]
    assert not {"pandas", "duckdb"} & set(process.stderr.split())
