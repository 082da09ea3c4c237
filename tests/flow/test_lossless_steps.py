"""No step changes a value silently, and a column's logical type lasts as long as its values."""

import struct
from datetime import timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from packtrain import Package, Task
from packtrain.model.values.fingerprint import compute_fingerprint
from packtrain_flow.task import Flow
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type, tag_logical_type

SAVE = "\nsave: {write: {variable: out}}"


async def run_steps(runtime, table, steps):
    """Run `steps` on `table`, which is the step `a`. Return the result and the last batches."""
    batches = []

    def collect_batch(batch):
        batches.append(batch)

    flow = Flow.using(a={"read": {"variable": "rows"}}, **steps, last={"python": collect_batch})
    variables = {"rows": {"type": "object", "value": table}}
    result = await runtime.run(Package(name="p", variables=variables, tasks={"f": Task(flow)}))
    assert not (result.error and result.error.traceback)
    return result, batches


@pytest.mark.parametrize(
    ("expression", "type_name", "truncated"),
    [
        ("2.999", "decimal(12,2)", "2.99"),
        ("(DT_R8)2.999", "decimal(12,2)", "2.99"),
        ('"2.999"', "decimal(12,2)", "2.99"),
        ("2.6", "int", "3"),
        ("2", "bool", "True"),
        ("16777217", "DT_R4", "16777216.0"),
        ('(DT_DBTIMESTAMP)"2027-01-31 13:05"', "date", "2027-01-31"),
        ('"2027-01-31 13:05:00.1234567"', "datetime", "2027-01-31 13:05:00.123456"),
        ('(DT_DBTIMESTAMP)"2027-01-31 13:05:00.5"', "DT_DBTIMESTAMP2(0)", "2027-01-31 13:05:00"),
    ],
)
async def test_derive_type_truncates_only_if_lenient(flow, expression, type_name, truncated):
    flow.project_directory.write("in.csv", "id\n1\n")
    column = f"expr: '{expression}', type: '{type_name}'"
    steps = f"a: {{read: in.csv}}\nb: {{derive: {{x: {{{column}}}}}}}{SAVE}"
    assert "in.csv, line 2, column x: " in await flow.expect_failure(steps)
    rows = await flow.run(steps.replace(column, f"{column}, lenient: true"))
    assert str(rows[0][1]) == truncated


@pytest.mark.parametrize(
    ("expression", "type_name", "expected"),
    [
        ("ROUND(2.999, 2)", "decimal(12,2)", Decimal("3.00")),
        ("(DT_R8)0.1", "decimal(12,2)", Decimal("0.10")),
        ("(DT_R8)0.1 + (DT_R8)0.2", "string", "0.30000000000000004"),
        ("0.1", "DT_R4", struct.unpack("f", struct.pack("f", 0.1))[0]),
        ("1 == 1", "string", "True"),
        ("NULL(DT_WSTR,1)", "date", None),
    ],
)
async def test_derive_type_accepts_exact_value(flow, expression, type_name, expected):
    flow.project_directory.write("in.csv", "id\n1\n")
    column = f"{{expr: '{expression}', type: '{type_name}'}}"
    rows = await flow.run(f"a: {{read: in.csv}}\nb: {{derive: {{x: {column}}}}}{SAVE}")
    assert rows == [("1", expected)]


@pytest.mark.parametrize("type_name", ["date", "DT_DBTIMESTAMP2(0)"])
async def test_derive_type_truncates_clock_reading(flow, type_name):
    column = f"{{expr: GETDATE(), type: '{type_name}'}}"
    rows = await flow.run(
        f"a: {{read: {{rows: [{{id: 1}}]}}}}\nb: {{derive: {{x: {column}}}}}{SAVE}"
    )
    assert getattr(rows[0][1], "microsecond", 0) == 0


@pytest.mark.parametrize(
    "expression", ["GETDATE()", 'DATEADD("day", -1, GETUTCDATE())', "@[System::StartTime]"]
)
async def test_table_rounds_clock_reading(flow, db, expression):
    db.run_sql("CREATE TABLE t (id integer, loaded timestamp(0))")
    await flow.run(f"""
        a: {{read: {{rows: [{{id: 1}}]}}}}
        b: {{derive: {{now: '{expression}'}}}}
        c: {{select: [id, {{loaded: now}}]}}
        d: {{write: {{connection: dw, table: t}}}}
    """)
    assert db.run_sql("SELECT count(loaded) FROM t") == [(1,)]


@pytest.mark.parametrize("effective", ["GETDATE()", "now"])
async def test_dimension_rounds_clock_reading(flow, db, effective):
    db.run_sql("CREATE TABLE t (id integer, v text, since timestamp(0), until timestamp(0))")
    await flow.run(f"""
        a: {{read: {{rows: [{{id: 1, v: x}}]}}}}
        b: {{derive: {{now: GETDATE()}}}}
        c:
          dimension: {{connection: dw, table: t, keys: id, type2: v, effective: '{effective}',
                      from: since, to: until}}
    """)
    assert db.run_sql("SELECT count(since) FROM t") == [(1,)]


async def test_table_does_not_round_column_compared_with_clock(flow, duckdb_database):
    flow.url = duckdb_database.url
    duckdb_database.run_sql("CREATE TABLE t (x timestamp(0))")
    flow.project_directory.write("in.csv", "x\n2020-12-31 23:59:59.6\n")
    message = await flow.expect_failure("""
        a: {read: {file: in.csv, columns: {x: datetime}}}
        b: {derive: {x: "x < GETDATE() ? x : GETDATE()"}}
        c: {write: {connection: dw, table: t}}
    """)
    assert "line 2, column x: " in message


async def test_single_precision_float_converts_to_decimal_as_it_prints(runtime):
    table = pa.table({"x": pa.array([19.99, 2.0**30, None, 2.999, 0.5], pa.float32())})
    steps = {"b": {"convert": {"x": "decimal(12,2)"}, "on_error": "ignore"}}
    _, batches = await run_steps(runtime, table, steps)
    assert batches[0]["x"].to_pylist() == [Decimal("19.99"), 2**30, None, None, Decimal("0.5")]


@pytest.mark.parametrize(("join_type", "expected"), [("inner", [1]), ("left", [None, 1])])
async def test_join_key_that_other_type_lacks_matches_no_row(runtime, join_type, expected):
    steps = {
        "first": {"filter": "x == 9007199254740992L"},
        "floats": {"derive": {"x": "(DT_R8)x", "found": "1"}},
        "b": {"input": "a", "join": {"with": "floats", "keys": "x", "type": join_type}},
    }
    _, batches = await run_steps(runtime, pa.table({"x": [2**53 + 1, 2**53]}), steps)
    assert pa.concat_batches(batches)["found"].to_pylist() == expected


@pytest.mark.parametrize("kind", ["duckdb", "postgres"])
async def test_durations_and_nested_values_load_into_interval_and_json(runtime, request, kind):
    database = request.getfixturevalue(f"{kind}_database")
    database.run_sql("CREATE TABLE t (duration interval, document json)")
    durations = [timedelta(hours=-37, microseconds=5), timedelta(seconds=10), None]
    table = pa.table({"duration": durations, "document": [{"a": [1, None]}] * 3})
    flow = Flow.using(
        a={"read": {"variable": "rows"}}, b={"write": {"connection": "dw", "table": "t"}}
    )
    package = Package(
        name="p",
        connections={"dw": database.url},
        variables={"rows": {"type": "object", "value": table}},
        tasks={"f": Task(flow)},
    )
    (await runtime.run(package)).raise_for_status()
    rows = database.run_sql("SELECT duration, CAST(document AS text) FROM t")
    assert rows == [(duration, '{"a":[1,null]}') for duration in durations]


async def test_list_for_array_column_is_rejected_in_validation(flow, postgres_database):
    flow.url = postgres_database.url
    postgres_database.run_sql("CREATE TABLE t (x integer[])")
    problems = await flow.validate(
        "a: {read: {rows: [{x: [1]}]}}\nb: {write: {connection: dw, table: t}}"
    )
    assert "to the array column 'x'" in problems[0]


@pytest.mark.parametrize(
    "step",
    [
        {"python": {"function": lambda batch: [1 / 3], "adds": {"x": "DT_R4"}}},
        {"read": {"function": lambda: [{"x": 1 / 3}], "columns": {"x": "DT_R4"}}},
    ],
)
async def test_function_result_is_rounded_to_declared_single_precision(runtime, step):
    _, batches = await run_steps(
        runtime, pa.table({"id": [1]}), {"total": {"count": {}}, "b": step}
    )
    assert batches[0]["x"] == pa.array([1 / 3], pa.float32())


async def test_ssis_datetime_variable_accepts_seventh_digit(flow):
    variable = "since: {type: DT_DATE, value: '2027-01-31 13:05:00.1234567'}"
    await flow.run(f"a: {{read: {{rows: [{{id: 1}}]}}}}{SAVE}", variable)
    assert str(flow.variables["since"]) == "2027-01-31 13:05:00.123456"


async def test_column_derived_from_unconstrained_numeric_is_created_so(flow, postgres_database):
    flow.url = postgres_database.url
    for amount in ("1", "1.125"):
        await flow.run(f"""
            a: {{read: {{connection: dw, query: "SELECT CAST({amount} AS numeric) AS n"}}}}
            b: {{derive: {{twice: n * 2, fixed: "(DT_NUMERIC,9,1)n"}}}}
            c: {{write: {{connection: dw, table: t, create: true}}}}
        """)
    query = "SELECT numeric_scale FROM information_schema.columns WHERE column_name = 'fixed'"
    assert postgres_database.run_sql(query) == [(1,)]
    assert postgres_database.run_sql("SELECT max(twice) FROM t") == [(Decimal("2.25"),)]


def test_lenient_derived_column_keeps_fingerprint():
    column = {"expr": "price / 3", "type": "decimal(4,2)"}
    assert compute_fingerprint(column | {"lenient": True}) == compute_fingerprint(column)


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (pa.array([2**63 - 1, 1]), {"aggregate": {"columns": {"x": "sum(x)"}}}),
        (pa.array([1e308, 1e308]), {"aggregate": {"columns": {"x": "sum(x)"}}}),
        (pa.array([1e308, 1e308]), {"aggregate": {"columns": {"x": "avg(x)"}}}),
        (pa.array([Decimal("6e37")] * 2, pa.decimal128(38)), {"aggregate": {"columns": {"x": "sum(x)"}}}),
        (pa.array([Decimal("9e37")] * 2, pa.decimal128(38)), {"aggregate": {"columns": {"x": "sum(x)"}}}),
        (pa.array([2**53 + 1]), {"union": ["a", "floats"]}),
        (pa.array([Decimal("0.12345678901234567891")]), {"union": ["a", "floats"]}),
        (pa.array([2**53 + 1]), {"input": "a", "join": {"with": "floats", "keys": "x", "type": "full"}}),
        (pa.array([0.123456789]), {"convert": {"x": "DT_R4"}}),
        (pa.array([1e-50]), {"convert": {"x": "DT_R4"}}),
        (pa.array(["1e-400"]), {"convert": {"x": "float"}}),
        (pa.array([1e-50]), {"convert": {"x": "decimal"}}),
        (pa.array([3_000_000], pa.date32()), {"derive": {"x": "YEAR(x)"}}),
        (pa.array([3_000_000], pa.date32()), {"convert": {"x": "datetime"}}),
    ],
)  # fmt: skip
async def test_step_rejects_value_that_would_change(runtime, values, step):
    steps = {"floats": {"derive": {"x": "(DT_R8)9007199254740992L"}}, "b": {"input": "a", **step}}
    if "union" in step:
        del steps["b"]["input"]
    result, _ = await run_steps(runtime, pa.table({"x": values}), steps)
    assert result.status == "failed"
    assert "column x: " in result.error.message


@pytest.mark.parametrize(
    ("steps", "is_retained"),
    [
        ({"b": {"select": {"x": "x"}}}, True),
        ({"b": {"select": {"y": "x"}}, "c": {"derive": {"x": "y"}}}, True),
        ({"b": {"sort": "id"}}, True),
        ({"b": {"filter": "id > 0"}}, True),
        ({"b": {"union": ["a", "a"]}}, True),
        ({"b": {"aggregate": {"by": "x"}}}, True),
        ({"b": {"aggregate": {"columns": {"x": "first(x)"}}}}, True),
        ({"b": {"select": "id"}, "c": {"join": {"with": "a", "keys": "id"}}}, True),
        ({"b": {"join": {"with": "a", "keys": "x", "type": "full", "columns": {}}}}, True),
        ({"b": {"select": "id"}, "c": {"lookup": {"with": "a", "keys": "id", "columns": "x"}}}, True),
        ({"b": {"unpivot": {"columns": "x", "values": "x"}}}, True),
        ({"b": {"pivot": {"names": "id", "values": "x", "columns": {"x": "1"}}}}, True),
        ({"b": {"python": {"function": lambda batch: ["text"], "adds": {"y": "string"}}}}, True),
        (
            {"b": {"derive": {"id": "1 / (id - 1)"}, "on_error": "redirect"},
             "c": {"input": "b.errors", "count": {}}},
            True,
        ),
        ({"b": {"python": lambda batch: {"id": [1], "x": ["masked"]}}}, False),
        ({"b": {"python": lambda batch: None}}, False),
        ({"b": {"derive": {"x": "UPPER(x)"}}}, False),
        ({"b": {"convert": {"x": "string"}}}, False),
        ({"b": {"derive": {"x": '"text"'}}, "c": {"union": ["a", "b"]}}, False),
        ({"b": {"python": {"function": lambda batch: ["text"], "adds": {"x": "string"}}}}, False),
    ],
)  # fmt: skip
async def test_logical_type_lasts_until_column_is_recomputed(runtime, steps, is_retained):
    field = tag_logical_type(pa.field("x", pa.string()), LogicalType.JSON)
    table = pa.table({"id": [1], "x": ["[true]"]}, pa.schema([("id", pa.int64()), field]))
    result, batches = await run_steps(runtime, table, steps)
    result.raise_for_status()
    logical_types = {get_logical_type(batch.schema.field("x")) for batch in batches}
    assert logical_types == {LogicalType.JSON if is_retained else None}
