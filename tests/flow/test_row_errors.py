"""Dispositions by column, separate dispositions for truncation, and error codes."""

import random

import pytest

from packtrain.errors import DefinitionError

READ = "a: {read: {file: in.csv, columns: {n: int}}}"
WRITE_MAIN = "c: {input: b, write: {variable: out}}"
WRITE_ERRORS = "d: {input: b.errors, write: {variable: other, columns: [error_line, error_code, error_position]}}"


@pytest.fixture(autouse=True)
def input_file(project_directory):
    project_directory.write("in.csv", "n,t\n1,12\n0,x\n1,123\n")


@pytest.mark.parametrize(
    "step",
    [
        "convert: {m: {from: t, type: int}, s: {from: t, type: string(2)}}",
        "derive: {m: (DT_I8)t, s: '(DT_WSTR,2)t'}",
    ],
)
@pytest.mark.parametrize(
    ("keys", "expected_rows", "expected_errors"),
    [
        ("on_error: redirect", [(12, "12")], [(3, 1, 1), (4, 2, 2)]),
        ("on_error: redirect, on_truncation: cut", [(12, "12"), (123, "12")], [(3, 1, 1)]),
        ("on_error: ignore, on_truncation: redirect", [(12, "12"), (None, "x")], [(4, 2, 2)]),
        ("on_error: ignore", [(12, "12"), (None, "x"), (123, None)], []),
    ],
)
async def test_on_truncation_defaults_to_on_error(flow, step, keys, expected_rows, expected_errors):
    tested_step = f"b: {{{step}, {keys}, error_codes: {{error: 1, truncation: 2}}}}"
    rows = await flow.run("\n".join([READ, tested_step, WRITE_MAIN, WRITE_ERRORS]))
    assert ([row[2:] for row in rows], flow.get_rows("other")) == (expected_rows, expected_errors)


async def test_column_on_error_overrides_step(flow):
    tested_step = (
        "b: {derive: {m: 1 / n, s: {expr: t, type: string(2), on_error: fail}}, on_error: ignore}"
    )
    assert "line 4, column s" in await flow.expect_failure(
        "\n".join([READ, tested_step, WRITE_MAIN])
    )


async def test_split_case_on_error_overrides_step(flow):
    tested_step = "b: {split: {x: {when: 1 / n < 0, on_error: ignore}, y: (DT_I4)t > 99}, on_error: redirect, error_codes: 7}"
    sinks = ["x: {input: b.x, count: {}}", "y: {input: b.y, count: n}"]
    assert await flow.run("\n".join([READ, tested_step, WRITE_MAIN, WRITE_ERRORS, *sinks])) == [
        (1, "12")
    ]
    assert (flow.get_rows("other"), flow.variables["n"]) == ([(3, 7, 0)], 1)


async def test_read_truncates_or_ignores_by_column(flow, project_directory):
    project_directory.write("in.csv", "n,t\nx,abc\n")
    read = "b: {read: {file: in.csv, columns: {n: {type: int, on_error: ignore}, t: string(2)}}, on_truncation: cut}"
    assert await flow.run(f"{read}\n{WRITE_MAIN}") == [(None, "ab")]


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ("{convert: {t: string(1)}, on_truncation: redirect}", "nothing reads b.errors"),
        ("{sort: t, on_truncation: cut}", "takes no 'on_truncation'"),
        ("{sort: t, error_codes: 1}", "takes no 'error_codes'"),
        ('{sort: {by: t, collation: "x\'"}}', "expected a language"),
        (
            "{python: {function: 'a:b', whole: true}, on_error: redirect}",
            "whole: true needs on_error: fail",
        ),
        ("{lookup: {with: a, table: t, keys: n}}", "'table' cannot be used together with 'with'"),
        ("{lookup: {connection: dw, table: t, for_each: n}}", "'for_each' needs a 'query'"),
        ("{unpivot: {names: x}}", "expected 'columns'"),
        ("{write: {file: x.csv, types: {t: DT_GUID}}}", "'types' needs lenient"),
    ],
)
async def test_step_definition_rejects_invalid_settings(flow, step, problem):
    with pytest.raises(DefinitionError, match=problem):
        await flow.run(f"{READ}\nb: {step}\n{WRITE_MAIN}")


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ("{convert: {t: {type: int, on_error: redirect}}}", "set on_error: redirect on the step"),
        ("{write: {file: x.csv, quote_columns: [z]}}", "'quote_columns' has an unknown column"),
    ],
)
async def test_validation_reports_settings_that_need_a_plan(flow, step, problem):
    assert problem in (await flow.validate(f"{READ}\nb: {step}\n{WRITE_MAIN}"))[0]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
async def test_dispositions_and_raw_lines_are_correct_in_large_batches(
    flow, project_directory, line_ending
):
    rng = random.Random(line_ending)
    parsed_by_raw_text = {
        "ab": "ab",
        '"a,""b"': 'a,"b',
        f'"x{line_ending}y"': f"x{line_ending}y",
        "long," * 3: "long," * 3,
    }
    rows = [
        (rng.choice(["x", "0", "5", "100"]), rng.choice(list(parsed_by_raw_text)))
        for _ in range(9000)
    ]
    project_directory.write(
        "in.csv", "".join(f"{n},{t}{line_ending}" for n, t in [("n", "t"), *rows]).encode()
    )
    steps = """
        a: {read: {file: in.csv, lenient: true, raw_line: line, columns: {n: int, t: string}}, on_error: redirect}
        b: {derive: {t: "(DT_STR,3,1252)t", m: "(DT_WSTR,1)(100 / n)"}, on_error: ignore, on_truncation: cut}
        c: {write: {variable: out, columns: [t, m]}}
        d: {input: a.errors, write: {variable: other, columns: line}}
    """
    quotients = {"0": None, "5": "2", "100": "1"}
    assert await flow.run(steps) == [
        (parsed_by_raw_text[t][:3], quotients[n]) for n, t in rows if n != "x"
    ]
    assert flow.get_rows("other") == [(f"{n},{t}",) for n, t in rows if n == "x"]
