"""The reference cases again, with their variables as columns of a flow."""

import json
import re
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pytest

from packtrain import Package, Task
from packtrain.errors import DefinitionError, ExpressionError
from packtrain.expressions import Expr, Variable, coerce, parse_type
from packtrain_flow.files import to_arrow_type
from packtrain_flow.task import Flow

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()
]
MIN_ROWS_FOR_SQL = 2001


def get_declarations(case):
    declared = case.get("vars", {}).items()
    return {
        name: {"type": variable["type"], "value": variable["value"]} for name, variable in declared
    }


def evaluate_in_control_flow(case):
    expression = Expr(case["expr"])
    declared = get_declarations(case)
    if not all(
        isinstance(reference, Variable) and reference.name in declared
        for reference in expression.references
    ):
        raise ExpressionError("not in scope")
    types = [parse_type(declared[reference.name]["type"]) for reference in expression.references]
    values = [declared[reference.name]["value"] for reference in expression.references]
    return expression.evaluate(types, list(map(coerce, values, types, strict=True)))


async def evaluate_in_data_flow(runtime, text, variables, columns):
    rows = pa.table({"row": range(MIN_ROWS_FOR_SQL if columns else 1), **columns})
    try:
        flow = Flow.using(
            rows={"read": {"variable": "rows"}},
            derived={"derive": {"answer": text}},
            only={"select": "answer"},
            save={"write": {"variable": "rows"}},
        )
        variables = {**variables, "rows": {"type": "object", "value": rows}}
        result = await runtime.run(Package(name="p", variables=variables, tasks={"f": Task(flow)}))
    except DefinitionError:
        return ExpressionError
    if result.status == "failed":
        assert not result.error.traceback
        return ExpressionError
    (answer,) = {row["answer"] for row in result.variables["rows"]}
    return answer


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["expr"][:60])
async def test_data_flow_matches_control_flow(runtime, case):
    try:
        expected = evaluate_in_control_flow(case)
    except ExpressionError:
        expected = ExpressionError
    expected = str(expected) if isinstance(expected, UUID) else expected
    variables = get_declarations(case)
    assert await evaluate_in_data_flow(runtime, case["expr"], variables, {}) == expected
    referenced_names = set(re.findall(r"@\[?(?:User::)?(\w+)", case["expr"]))
    if referenced_names and referenced_names <= variables.keys():
        columns = {}
        for name, declared in variables.items():
            data_type = parse_type(declared["type"])
            value = pa.scalar(coerce(declared["value"], data_type), to_arrow_type(data_type))
            columns[name] = pa.repeat(value, MIN_ROWS_FOR_SQL)
        column_expression = re.sub(r"@\[?(?:User::)?(\w+)\]?", r"[\1]", case["expr"])
        assert await evaluate_in_data_flow(runtime, column_expression, {}, columns) == expected
