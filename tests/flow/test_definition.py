"""Errors that loading and validation report before a flow runs."""

from unittest.mock import AsyncMock, Mock

import pytest

from packtrain import Package, Task
from packtrain.errors import DefinitionError, UnresolvedValueError
from packtrain_flow.task import Flow

READ = "a: {read: in.csv}\n"
LOOKUP = "b: {lookup: {connection: dw, table: t, keys: id%s}}\n"


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("a: {derive: {x: 1}}", "there is no step above"),
        (READ + "b: {input: aa, write: o.csv}", "unknown step 'aa'; did you mean 'a'?"),
        (READ + "b: {input: a.rest, write: o.csv}", "unknown output 'a.rest'"),
        (READ + "b: {input: a.errors, write: o.csv}", "unless it sets on_error: redirect"),
        (READ + LOOKUP % "" + "c: {input: b.misses, count: n}", "sets on_miss: redirect"),
        (READ + LOOKUP % ", on_miss: redirect", "nothing reads b.misses"),
        (READ + "b: {split: {big: id > 1}}\nc: {count: n}", "nothing reads b.big"),
        ("a: {read: in.csv, on_error: redirect}", "nothing reads a.errors"),
        ("a: {read: {file: {expr: '@later'}, on_error: redirect}}", "nothing reads a.errors"),
        (READ + "b: {input: c, sort: id}\nc: {sort: id}", "in a cycle"),
        (READ + "b: {sort: id, count: n}", "exactly one type, but this has sort and count"),
        (READ + "b: {derve: {x: 1}}", "did you mean 'derive'?"),
        (READ + "b: {sort: id, on_error: ignore}", "on_error of a sort step can be fail"),
        (READ + "b: {input: a, union: [a, a]}", "takes no 'input'"),
        ("a.b: {read: in.csv}", "cannot contain a dot"),
        ("a: {read: {file: in.csv, table: t}}", "not file and table"),
        ("a: {read: {table: t}}", "needs a 'connection'"),
        ("a: {read: {connection: dw, table: t, sheet: s}}", "'sheet' cannot be used with a table"),
        (READ + "b: {write: {file: o.csv, mode: upsert}}", "an upsert needs"),
        (READ + "b: {write: {file: o.csv, columns: [a, a]}}", "listed twice"),
        (READ + "b: {aggregate: {columns: {x: summ(a)}}}", "did you mean 'sum'?"),
        (READ + "b: {derive: {x: 1 +}}", "expected a value"),
    ],
)
async def test_definition_error_has_line_number(flow, steps, message):
    with pytest.raises(DefinitionError) as raised:
        await flow.run(steps)
    assert message in str(raised.value)
    assert all(problem.line >= 10 for problem in raised.value.problems)


async def test_validation_reports_every_step_at_once(flow, project_directory):
    project_directory.write("in.csv", "id,name\n1,a\n")
    project_directory.run_sql("CREATE TABLE t (id INT)")
    problems = await flow.validate("""
        a: {read: in.csv}
        b: {derive: {x: nme + "!", y: name * 2}}
        c: {write: {connection: dw, table: missing}}
        d: {input: a, lookup: {connection: dw, table: t, keys: id}}
        e: {input: a, write: {connection: dw, table: t}}
        f: {read: absent.csv}
    """)
    expected = [
        "step 'b': column x: unknown column 'nme'; did you mean 'name'?",
        "step 'b': column y: operator *: cannot mix text with a number",
        "step 'c': there is no table missing",
        "step 'd': cannot match 'id' (string) with 'id' (int)",
        "step 'e': table t: unknown column 'name'",
        "step 'f': ",
    ]
    assert len(problems) == len(expected)
    for prefix in expected:
        assert any(problem.startswith(prefix) for problem in problems), prefix
    assert sum("delay_validation" in problem for problem in problems) == 2


async def test_offline_validation_still_checks_what_needs_no_database(flow, project_directory):
    project_directory.write("in.csv", "id\n1\n")
    steps = """
        a: {read: {connection: dw, table: missing}}
        b: {read: in.csv}
        c: {sort: idd}
    """
    assert await flow.validate(steps, offline=True) == [
        "step 'c': unknown column 'idd'; did you mean 'id'?"
    ]


async def test_validation_warns_of_unread_step(flow, project_directory):
    project_directory.write("in.csv", "id\n1\n")
    assert await flow.validate(READ + "b: {sort: id}") == ["step 'b': nothing reads its rows"]


async def test_flow_accepts_yaml_keys_in_python(runtime, project_directory):
    source = project_directory.write("in.csv", "id\n1\n2\n")
    steps = Flow(
        rows={"read": {"file": source, "columns": {"id": "int"}}},
        doubled={"python": {"function": lambda rows: {"n": rows["id"]}, "adds": {"n": "float"}}},
        save={"write": project_directory / "out.csv"},
    )
    (await runtime.run(Package(name="p", tasks={"copy": Task(steps)}))).raise_for_status()
    assert project_directory.read("out.csv").split()[0] == "id,n"


async def test_validation_rejects_zero_byte_file(flow, project_directory):
    project_directory.write("in.csv", "")
    [message] = await flow.validate(READ + "b: {count: n}")
    assert message.startswith(
        f"step 'a': {project_directory / 'in.csv'} is empty: it has no header"
    )


async def test_planner_raises_unresolved_value_unchanged_with_other_errors():
    unresolved = UnresolvedValueError("dw")
    task_context = Mock()
    task_context.connection_settings = AsyncMock(side_effect=unresolved)
    task_context.variables = {"source_rows": None}
    flow = Flow.model_validate(
        {
            "a": {"read": {"connection": "dw", "table": "t"}},
            "b": {"read": {"variable": "source_rows"}},
        }
    )
    with pytest.raises(ExceptionGroup) as raised:
        await flow.check(task_context)
    first_error, second_error = raised.value.exceptions
    assert first_error is unresolved
    assert str(unresolved) == "dw"
    assert not hasattr(unresolved, "__notes__")
    assert str(second_error).startswith("step 'b': the variable source_rows")
