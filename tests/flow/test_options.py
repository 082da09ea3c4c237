"""The optional settings of steps."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from packtrain.errors import DefinitionError
from packtrain_flow.execution.flow_resources import FlowResources


async def test_write_default_for_null_uses_table_defaults(flow, db, project_directory):
    db.run_sql("CREATE TABLE t (n INT DEFAULT 7, a TEXT DEFAULT 'x', b TEXT)")
    project_directory.write("in.csv", "n,a,b\n1,,\n,y,z\n3,,\n")
    read = "a: {read: {file: in.csv, columns: {n: int}}}\n"
    await flow.run(read + "b: {write: {connection: dw, table: t, default_for_null: true}}")
    assert db.run_sql("SELECT * FROM t ORDER BY n") == [
        (1, "x", None),
        (3, "x", None),
        (7, "y", "z"),
    ]
    db.run_sql("DELETE FROM t")
    await flow.run(
        read + "b: {write: {connection: dw, table: t, default_for_null: true, columns: a}}"
    )
    assert db.run_sql("SELECT n, a FROM t ORDER BY a") == [(7, "x"), (7, "x"), (7, "y")]


@pytest.mark.parametrize(("identity", "expected_id"), [("generate", 1), ("keep", 5)])
async def test_write_generates_or_keeps_identity(
    flow, project_directory, postgres_database, identity, expected_id
):
    flow.url = postgres_database.url
    postgres_database.run_sql("CREATE TABLE t (id INT GENERATED ALWAYS AS IDENTITY, a TEXT)")
    project_directory.write("in.csv", "id,a\n5,x\n")
    await flow.run(
        f"a: {{read: in.csv}}\nb: {{write: {{connection: dw, table: t, identity: {identity}}}}}"
    )
    assert postgres_database.run_sql("SELECT * FROM t") == [(expected_id, "x")]


async def test_write_by_position_ignores_column_names(flow, project_directory):
    project_directory.run_sql("CREATE TABLE t (x INT, y TEXT)")
    steps = "a: {read: in.csv}\nb: {write: {connection: dw, table: t, by_position: true}}"
    project_directory.write("in.csv", "y,x\n1,a\n")
    await flow.run(steps)
    assert project_directory.run_sql("SELECT * FROM t") == [(1, "a")]
    project_directory.write("in.csv", "x\n1\n")
    assert "has 2 columns, but the rows have 1" in await flow.expect_failure(steps)


@pytest.mark.parametrize("target", ["variable: other", "file: out.csv"])
async def test_write_unique_rejects_duplicate_key(flow, project_directory, target):
    project_directory.write("in.csv", "k,v\na,1\nb,2\na,3\n")
    steps = f"""
        a: {{read: {{file: in.csv, batch_rows: 2}}}}
        b: {{write: {{{target}, unique: k}}, on_error: redirect}}
        c: {{input: b.errors, write: {{variable: out, columns: [v, error_reason]}}}}
    """
    assert await flow.run(steps) == [("3", "an earlier row has k = 'a' too")]
    assert len(flow.get_rows("other") or project_directory.read("out.csv").split()[1:]) == 2


@pytest.mark.parametrize(
    ("source", "text", "target", "expected"),
    [
        ("float", "59.99999999999999999", "decimal(5,2)", Decimal("60.00")),
        ("float", "1.239", "decimal(5,2)", Decimal("1.23")),
        ("float", "0.30000000000000004", "string", "0.30000000000000004"),
        ("float", "12345678901", "string", "12345678901"),
        ("float", "1e30", "int", None),
        ("decimal(5,2)", "3.5", "int", 4),
        ("bool", "true", "int", -1),
        ("int", "2", "bool", True),
        ("int", "46418", "date", date(2027, 1, 31)),
        ("string", "Jan 31 27", "date", date(2027, 1, 31)),
        ("string", "2027-01-31 23:30:00.123456789-01:00", "date", date(2027, 2, 1)),
        ("string", "31/31/2027", "date", None),
        ("string", "-1", "bool", True),
        ("string", "1.5", "int", None),
        ("string", "1239e-3", "decimal(5,2)", Decimal("1.23")),
        ("string", "1000.1", "decimal(5,2)", None),
    ],
)
async def test_convert_lenient_follows_cast_rules(
    flow, project_directory, source, text, target, expected
):
    project_directory.write("in.csv", f"v\n{text}\n")
    steps = f"""
        a: {{read: {{file: in.csv, columns: {{v: "{source}"}}, decimal_mark: "."}}}}
        b: {{convert: {{v: {{type: "{target}", lenient: true}}}}, on_error: ignore}}
        c: {{write: {{variable: out}}}}
    """
    assert await flow.run(steps) == [(expected,)]


async def test_lookup_can_share_source_with_reference(flow, project_directory):
    project_directory.write(
        "in.csv", "id,boss\n" + "".join(f"{n},{(n + 1) % 80}\n" for n in range(80))
    )
    steps = """
        a: {read: {file: in.csv, batch_rows: 1}}
        b: {lookup: {with: a, keys: {boss: id}, columns: {above: boss}, types: {boss: int}}}
        c: {write: {variable: out, columns: above}}
    """
    assert await flow.run(steps) == [((n + 2) % 80,) for n in range(80)]


async def test_lookup_for_each_queries_by_row(flow, db, project_directory):
    db.run_sql("CREATE TABLE band (most INT, name TEXT)")
    db.run_sql("INSERT INTO band VALUES (10, 'small'), (100, 'large')")
    project_directory.write("in.csv", "n\n50\n5\n500\n")
    steps = """
        a: {read: {file: in.csv, columns: {n: int}}}
        b: {lookup: {connection: dw, query: "SELECT name FROM band WHERE most >= ? ORDER BY most", for_each: n, columns: name, on_miss: ignore}}
        c: {write: {variable: out}}
    """
    assert await flow.run(steps) == [(50, "large"), (5, "small"), (500, None)]
    strict = steps.replace("on_miss: ignore", "on_miss: ignore, on_duplicate: fail")
    assert "in.csv, line 3: the query returned 2 rows, not one" in await flow.expect_failure(strict)


async def test_changes_routes_by_difference_from_stored_rows(flow, db, project_directory):
    db.run_sql("CREATE TABLE dim (id INT, name TEXT, rate DECIMAL(5,2))")
    db.run_sql("INSERT INTO dim VALUES (1, NULL, 1.5), (2, 'b', 1.5), (3, 'c', 1.5)")
    project_directory.write("in.csv", "id,name,rate\n1,,1.50\n2,B,1.5\n3,C,2\n4,d,1\n")
    steps = """
        a: {read: {file: in.csv, columns: {id: int, rate: "decimal(9,3)"}}}
        b: {changes: {connection: dw, table: dim, keys: id, type1: name, type2: rate}}
        c: {union: [b.new, b.type2, b.type1, b]}
        d: {write: {variable: out, columns: id}}
    """
    assert await flow.run(steps) == [(4,), (3,), (2,), (1,)]
    with pytest.raises(DefinitionError, match=r"nothing reads b\.type1"):
        await flow.run(steps.replace(" b.type1,", ""))


async def test_pivot_consecutive_groups_span_batches(flow, project_directory):
    project_directory.write("in.csv", "g,k,v\na,x,1\na,y,2\nb,x,3\na,x,4\na,y,5\n")
    steps = """
        a: {read: {file: in.csv, batch_rows: 2}}
        b: {pivot: {names: k, values: v, columns: [x, y], consecutive: true}}
        c: {write: {variable: out}}
    """
    assert await flow.run(steps) == [("a", "1", "2"), ("b", "3", None), ("a", "4", "5")]


async def test_function_can_be_source_or_take_whole_input(flow, project_directory):
    project_directory.write(
        "steps.py",
        """
        async def numbers():
            for n in range(3):
                yield [{"n": str(n)}]

        def size(batch):
            return [{"size": len(batch)}]
        """,
    )
    steps = """
        a: {read: {function: "steps:numbers", columns: {n: int}}}
        b: {filter: n > 0}
        c: {python: {function: "steps:size", returns: {size: int}, whole: true}}
        d: {write: {variable: out}}
    """
    assert await flow.run(steps) == [(2,)]
    assert await flow.run(steps.replace("n > 0", "n > 9")) == [(0,)]


async def test_read_function_applies_column_notation_and_redirects_errors(flow, project_directory):
    project_directory.write(
        "steps.py", "def rows(): return [('02/01/2027', 1), ('03/01/2027', 1.5)]"
    )
    steps = """
        a:
          read: {function: "steps:rows", columns: {day: {type: date, date_format: "%d/%m/%Y"}, n: int}}
          on_error: redirect
        b: {write: {variable: out}}
        c: {input: a.errors, write: {variable: other, columns: [day, n, error_line, error_column]}}
    """
    assert await flow.run(steps) == [(date(2027, 1, 2), 1)]
    assert flow.get_rows("other") == [("03/01/2027", "1.5", 2, "n")]


async def test_aggregate_accepts_column_name_with_brackets(flow, project_directory):
    project_directory.write("in.csv", "price [EUR]\n1\n2\n")
    assert await flow.run("""
        a: {read: in.csv}
        b: {aggregate: {columns: {least: "min(price [EUR])", most: "max([price [EUR]])"}}}
        c: {write: {variable: out}}
    """) == [("1", "2")]


async def test_join_treats_time_without_offset_as_utc(flow, duckdb_database, monkeypatch):
    # DuckDB reads the system time zone once for each process.
    open_duckdb = FlowResources.open_duckdb
    set_time_zone = "SET TimeZone = 'Asia/Tokyo'"
    monkeypatch.setattr(
        FlowResources,
        "open_duckdb",
        lambda *args, **kwargs: open_duckdb(*args, **kwargs).execute(set_time_zone),
    )
    flow.url = duckdb_database.url
    assert await flow.run("""
        a: {read: {connection: dw, query: "SELECT TIMESTAMP '2027-01-01 10:00' AS k"}}
        b: {read: {connection: dw, query: "SELECT TIMESTAMPTZ '2027-01-01 10:00:00Z' AS k, 1 AS v"}}
        c: {input: a, join: {with: b, keys: k, type: full}}
        d: {write: {variable: out}}
    """) == [(datetime(2027, 1, 1, 10, tzinfo=UTC), 1)]
