"""The default behaviour of each step type."""

from datetime import date, datetime
from decimal import Decimal
from textwrap import dedent

import pytest

SALES = "city,year,qty,price\nOslo,2020,1,1.50\nriga,2020,,2.00\nOslo,2021,3,0.10\nRome,2021,0,\n"
READ = 'a: {read: {file: in.csv, columns: {year: int, qty: int, price: "decimal(6,2)"}}}\n'


@pytest.fixture(autouse=True)
def sales(project_directory):
    project_directory.write("in.csv", SALES)


def build_flow(steps, columns=""):
    column_setting = f", columns: [{columns}]" if columns else ""
    return f"{READ}{dedent(steps)}\nlast: {{write: {{variable: out{column_setting}}}}}\n"


def build_error_step(step):
    columns = "[error_source, error_line, error_column, error_reason]"
    return f"bad: {{input: {step}.errors, write: {{variable: other, columns: {columns}}}}}"


async def test_derive_reads_input_columns_and_binds_variables(flow):
    steps = """
        b:
          derive:
            QTY: qty + 1
            was: qty
            third: {expr: price / 3, type: "decimal(4,2)", lenient: true}
            note: city + @note
    """
    rows = await flow.run(build_flow(steps, "qty, was, third, note"), 'note: "\') -- {0}"')
    assert rows[0] == (2, 1, Decimal("0.50"), "Oslo') -- {0}")


async def test_getdate_is_evaluated_once_per_flow(flow):
    before = datetime.now()
    rows = await flow.run(build_flow("b: {derive: {now: GETDATE()}}", "now"))
    assert len(set(rows)) == 1
    assert before <= rows[0][0] <= datetime.now()


async def test_row_error_names_origin_after_sort_and_union(flow):
    steps = "b: {sort: qty}\nc: {union: [b, a]}\nd: {derive: {each: 6 / qty}}"
    message = await flow.expect_failure(build_flow(steps))
    assert message == "step 'd': in.csv, line 5, column each: division by zero"


async def test_row_error_is_redirected_or_ignored(flow):
    steps = "b: {derive: {each: 6 / qty}, on_error: %s}"
    assert await flow.run(build_flow(steps % "ignore", "each")) == [(6,), (None,), (2,), (None,)]
    assert len(await flow.run(build_flow(steps % "redirect") + build_error_step("b"))) == 3
    assert flow.get_rows("other") == [("in.csv", 5, "each", "division by zero")]


async def test_read_error_output_contains_raw_text(flow, project_directory):
    project_directory.write("in.csv", "id,name\n1,a\nx1,b\n3\n")
    steps = """
        a: {read: {file: in.csv, columns: {id: int}, on_error: redirect}}
        b: {count: n}
        c: {input: a.errors, write: {variable: out, columns: [id, error_line]}}
    """
    assert await flow.run(steps) == [("x1", 3), ("3", 4)]
    assert flow.variables["n"] == 1


@pytest.mark.parametrize(
    ("value", "source", "target", "expected"),
    [
        ("1.0", "float", "int", 1),
        ("1.5", "float", "int", None),
        ("0.1", "float", "decimal(3,1)", Decimal("0.1")),
        ("0.15", "float", "decimal(3,1)", None),
        ("1e30", "float", "decimal(9,1)", None),
        ("1e300", "float", "DT_R4", None),
        ("0.3", "decimal", "float", 0.3),
        ("1.50", "decimal(5,2)", "decimal(2,1)", Decimal("1.5")),
        ("11.50", "decimal(5,2)", "decimal(2,1)", None),
        ("1.50", "decimal(5,2)", "int", None),
        ("0", "decimal(12,10)", "string", "0.0000000000"),
        ("300", "int", "DT_UI1", None),
        ("300", "int", "decimal(4,2)", None),
        ("9007199254740993", "int", "float", None),
        ("2", "int", "bool", None),
        ("1", "int", "bool", True),
        ("true", "bool", "int", 1),
        ("1234", "int", "string(3)", None),
        ("abcd", "string", "string(3)", None),
        ("2027-01-02 00:00", "datetime", "date", date(2027, 1, 2)),
        ("2027-01-02 10:00", "datetime", "date", None),
        ("2027-01-02 10:00", "datetime", "string", "2027-01-02 10:00:00"),
        ("2027-01-02", "date", "datetime", datetime(2027, 1, 2)),
    ],
)
async def test_convert_is_lossless(flow, project_directory, value, source, target, expected):
    project_directory.write("in.csv", f"x\n{value}\n")
    assert await flow.run(f"""
        a: {{read: {{file: in.csv, columns: {{x: "{source}"}}}}}}
        b: {{convert: {{y: {{from: x, type: "{target}"}}}}, on_error: ignore}}
        c: {{write: {{variable: out, columns: y}}}}
    """) == [(expected,)]


async def test_select_orders_and_renames_columns(flow):
    await flow.run(build_flow("b: {select: [year, {town: city}]}"))
    assert flow.variables["out"][0] == {"year": 2020, "town": "Oslo"}


async def test_filter_null_condition_is_error_unless_ignored(flow):
    assert "line 3: the condition is NULL" in await flow.expect_failure(
        build_flow("b: {filter: qty > 0}")
    )
    steps = "b: {filter: qty > 0, on_error: ignore}"
    assert await flow.run(build_flow(steps, "qty")) == [(1,), (3,)]
    assert flow.counts["b.dropped"] == 2


async def test_split_routes_row_to_first_true_case(flow):
    steps = "b: {split: {none: qty == 0, few: 6 / qty > 2}, on_error: redirect}"
    sinks = "\nc: {input: b.none, count: }\nd: {input: b.few, count: n}"
    assert await flow.run(build_flow(steps, "qty") + build_error_step("b") + sinks) == [(3,)]
    assert (flow.counts["b.none"], flow.variables["n"], flow.get_rows("other")[0][1]) == (1, 1, 3)


async def test_union_matches_columns_by_name(flow, project_directory):
    project_directory.write("more.csv", "QTY,note\n0.5,x\n")
    steps = 'b: {read: {file: more.csv, columns: {QTY: "decimal(3,1)"}}}\nc: {union: [b, a]}'
    rows = await flow.run(build_flow(steps, "qty, note, city"))
    assert rows[:2] == [(Decimal("0.5"), "x", None), (1, None, "Oslo")]
    assert "cannot match" in await flow.expect_failure(
        build_flow("b: {read: more.csv}\nc: {union: [a, b]}")
    )


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("sort: qty", [None, 0, 1, 3]),
        ("sort: [year desc, city]", [3, 0, 1, None]),
        ("sort: city", [1, 3, 0, None]),
        ("sort: {by: city, ignore_case: true}", [1, 3, None, 0]),
        ("sort: {by: year, unique: true}", [1, 3]),
        ("merge: {inputs: [a, a], by: qty desc}", [3, 3, 1, 1, 0, 0, None, None]),
    ],
)
async def test_sort_and_merge_order_rows(flow, step, expected):
    assert await flow.run(build_flow(f"b: {{{step}}}", "qty")) == [(qty,) for qty in expected]


async def test_aggregate_is_exact_and_skips_null(flow):
    steps = """
        b:
          aggregate:
            by: year
            columns: {rows: count(*), known: count(qty), sum: sum(price), mean: avg(price),
                      towns: count(distinct city), most: max(qty), last: last(qty)}
    """
    assert await flow.run(build_flow(steps)) == [
        (2020, 2, 1, Decimal("3.50"), Decimal("1.75"), 2, 1, None),
        (2021, 2, 2, Decimal("0.10"), Decimal("0.10"), 2, 3, 0),
    ]
    empty_input_steps = (
        "b: {filter: year < 0}\nc: {aggregate: {columns: {n: count(*), mean: avg(price)}}}"
    )
    assert await flow.run(build_flow(empty_input_steps)) == [(0, None)]


async def test_aggregate_avg_of_unscaled_decimals_is_exact(flow, project_directory):
    project_directory.write("in.csv", "x\n1000000.1\n2000000.2\n")
    assert await flow.run("""
        a: {read: {file: in.csv, columns: {x: decimal}}}
        b: {aggregate: {columns: {mean: avg(x)}}}
        c: {write: {variable: out}}
    """) == [(Decimal("1500000.15"),)]


async def test_aggregate_sum_overflow_fails(flow, project_directory):
    project_directory.write("in.csv", f"city,year,qty,price\na,1,{2**62},1\na,1,{2**62},1\n")
    assert "out of range" in await flow.expect_failure(
        build_flow("b: {aggregate: {columns: {n: sum(qty)}}}")
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("type: inner", ["Rome IT", "Rome VA"]),
        ("ignore_case: true", ["riga LV", "Rome IT", "Rome VA"]),
        ("type: left", ["Oslo None", "riga None", "Oslo None", "Rome IT", "Rome VA"]),
        ("type: right", ["Rome IT", "Rome VA", "Riga LV"]),
        ("type: full", ["Oslo None", "riga None", "Oslo None", "Rome IT", "Rome VA", "Riga LV"]),
    ],
)
async def test_join_types_and_options(flow, project_directory, options, expected):
    project_directory.write("towns.csv", "town,land\nRome,IT\nRiga,LV\nRome,VA\n")
    steps = "b: {read: towns.csv}\nc: {input: a, join: {with: b, keys: {city: town}, %s}}"
    rows = await flow.run(build_flow(steps % options, "city, land"))
    assert [f"{city} {country}" for city, country in rows] == expected


async def test_join_rejects_conflicting_column_names(flow):
    assert "both inputs have 'year'" in await flow.expect_failure(
        build_flow("b: {join: {with: a, keys: city}}")
    )


async def test_pivot_redirects_unlisted_and_duplicate_labels(flow, project_directory):
    project_directory.write("in.csv", SALES + "Oslo,2020,8,1\nOslo,1999,9,1\n")
    steps = """
        b:
          pivot: {by: city, names: year, values: qty, columns: {old: 2020, new: 2021}}
          on_error: redirect
    """
    rows = await flow.run(build_flow(steps) + build_error_step("b"))
    assert rows == [("Oslo", 1, 3), ("riga", None, None), ("Rome", None, 0)]
    assert [(line, reason) for _, line, _, reason in flow.get_rows("other")] == [
        (7, "year = 1999 is not among the listed 'columns'"),
        (6, "city = 'Oslo', year = 2020 has a value already; aggregate the rows first"),
    ]


async def test_unpivot_loses_no_row(flow, project_directory):
    project_directory.write("in.csv", "city,year,qty,price\nOslo,1,1,1.5\nRiga,1,,2\nRome,1,,\n")
    assert await flow.run(build_flow("b: {unpivot: [qty, price]}", "city, name, value")) == [
        ("Oslo", "qty", 1),
        ("Oslo", "price", Decimal("1.5")),
        ("Riga", "price", 2),
        ("Rome", None, None),
    ]


async def test_python_step_adds_or_returns_columns(flow, project_directory):
    project_directory.write(
        "steps.py",
        """
        def share(rows, whole):
            return {"share": [whole // qty for qty in rows["qty"].to_pylist()]}

        async def letters(rows):
            return [{"letter": city[0]} for city in rows["city"].to_pylist()[:2]]
        """,
    )
    share = "b: {python: {function: 'steps:share', arguments: {whole: 6}, adds: {share: int}}%s}"
    rows = await flow.run(
        build_flow(share % ", on_error: redirect", "city, share") + build_error_step("b")
    )
    assert rows == [("Oslo", 6), ("Oslo", 2)]
    assert [row[1] for row in flow.get_rows("other")] == [3, 5]
    assert (await flow.expect_failure(build_flow(share % ""))).startswith("TypeError")
    letters = "b: {python: {function: 'steps:letters', returns: {letter: string}}}"
    assert await flow.run(build_flow(letters)) == [("O",), ("r",)]


async def test_object_variable_is_source_and_target(flow):
    variables = "given: {type: object, value: [{id: 1, tag: a}, {id: '2'}]}"
    steps = """
        a: {read: {variable: given, columns: {id: int}}}
        b: {write: {variable: out, mode: append}}
    """
    assert await flow.run(steps, variables) == [(1, "a"), (2, None)]
    assert "holds no rows yet" in await flow.expect_failure(
        "a: {read: {variable: out}}\nb: {count: n}"
    )


async def test_write_rejects_row_that_file_cannot_encode(flow, project_directory):
    names = ["é" if n in (3, 4, 19_000) else "ü" if n == 9 else "a" for n in range(20_000)]
    project_directory.write("in.csv", "\n".join(["city", *names]))
    steps = "a: {read: in.csv}\nb: {write: {file: out.csv, encoding: ascii}%s}\n"
    assert (await flow.expect_failure(steps % "")).startswith(
        "step 'b': in.csv, line 5, column city: 'é'"
    )
    await flow.run(steps % ", on_error: redirect" + build_error_step("b"))
    assert [row[1] for row in flow.get_rows("other")] == [5, 6, 11, 19_002]
    assert project_directory.read("out.csv").split() == ["city", *["a"] * 19_996]
