"""A column that is computed from a secret appears in no error message or log line."""

import json

import pytest

SECRET = "qzx7wvk3jhg9"
PARAMETERS = {
    "key": {"default": SECRET, "sensitive": True},
    "pin": {"default": 7919, "sensitive": True},
}
TO_INT = {"convert": {"t": "int"}}


async def run_flow(project_directory, steps, *, row_count=1, executor="coroutine"):
    """Return the message of the flow's error, and the JSON of all its events."""
    project_directory.write(
        "in.csv", "id,city\n" + "".join(f"{n},Berlin\n" for n in range(1, row_count + 1))
    )
    source = {"read": {"file": "in.csv", "columns": {"id": "int", "city": "string"}}}
    flow = {"source": source} | {f"step{index}": step for index, step in enumerate(steps)}
    flow["target"] = {"write": "out.csv"}
    child = {"parameters": PARAMETERS, "tasks": {"load": {"flow": flow}}}
    project_directory.write("child.yaml", json.dumps(child))
    message = await project_directory.expect_failure(
        f"tasks: {{c: {{package: {{name: child, executor: {executor}}}}}}}"
    )
    return message, json.dumps([event.as_dict() for event in project_directory.events])


@pytest.mark.parametrize(
    "expression",
    [
        "UPPER(@key)",
        "REVERSE(@key)",
        "SUBSTRING(@key, id, 5)",
        "SUBSTRING(@key, 2, 2)",
        "city + REVERSE(@key)",
        'REPLACE(@key, "7", city)',
    ],
)
async def test_derived_column_is_masked_in_a_conversion_error(project_directory, expression):
    message, _ = await run_flow(project_directory, [{"derive": {"t": expression}}, TO_INT])
    assert message == "step 'step1': in.csv, line 2, column t: '***' is not a valid int"


async def test_derived_column_is_masked_through_later_steps(project_directory, executor):
    steps = [
        {"derive": {"a": "SUBSTRING(@key, 2, 7)"}},
        {"select": {"id": "id", "b": "a"}},
        {"aggregate": {"by": ["id"], "columns": {"c": "max(b)"}}},
        {"derive": {"t": "REVERSE(c)"}},
        TO_INT,
    ]
    message, events = await run_flow(project_directory, steps, executor=executor)
    assert message.endswith("column t: '***' is not a valid int")
    assert SECRET[1:8][::-1] not in events


@pytest.mark.parametrize(
    "step", [{"derive": {"n": "(DT_I4)REVERSE(a)"}}, {"filter": "(DT_I4)REVERSE(a) > id"}]
)
async def test_expression_error_hides_intermediate_values(project_directory, step):
    message, events = await run_flow(project_directory, [{"derive": {"a": "LEFT(@key, 6)"}}, step])
    assert message.endswith("the values are not shown, since the expression reads a secret")
    assert SECRET[:6][::-1] not in events


async def test_failing_row_is_masked_among_many_distinct_values(project_directory):
    steps = [{"derive": {"t": "id * @pin"}}, {"filter": "id == 5000"}, {"convert": {"t": "DT_I2"}}]
    message, events = await run_flow(project_directory, steps, row_count=5000)
    assert "line 5001, column t: ***" in message
    assert str(5000 * 7919) not in events


async def test_python_step_cannot_log_a_derived_column(project_directory, executor):
    source = """
        def inspect(rows, ctx):
            value = rows["t"][0].as_py()
            ctx.log.info(f"value {value}")
            raise ValueError(f"rejected {value}")
    """
    project_directory.write("steps.py", source)
    steps = [{"derive": {"t": "REVERSE(@key)"}}, {"python": "steps:inspect"}]
    message, events = await run_flow(project_directory, steps, executor=executor)
    assert "rejected ***" in message
    assert "value ***" in project_directory.log
    assert SECRET[::-1] not in events


async def test_other_columns_stay_visible_in_errors(project_directory):
    steps = [{"derive": {"a": "REVERSE(@key)", "t": "UPPER(city)"}}, TO_INT]
    message, _ = await run_flow(project_directory, steps)
    assert message.endswith("column t: 'BERLIN' is not a valid int")


async def test_derived_column_is_written_unchanged(project_directory):
    project_directory.write("in.csv", "id\n1\n")
    flow = {
        "a": {"read": "in.csv"},
        "b": {"derive": {"t": "REVERSE(@key)"}},
        "c": {"write": "o.csv"},
    }
    await project_directory.expect_success(
        json.dumps({"parameters": PARAMETERS, "tasks": {"load": {"flow": flow}}})
    )
    assert project_directory.read("o.csv").split() == ["id,t", f"1,{SECRET[::-1]}"]
