"""The cases are model-written from Microsoft's reference. None was run on SSIS."""

import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from packtrain.errors import ExpressionError
from packtrain.expressions import Expr, Variable, coerce, parse_type

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()
]


def evaluate(case):
    expression = Expr(case["expr"])
    types = []
    values = []
    for reference in expression.references:
        declared = case.get("vars", {}).get(reference.name)
        if declared is None or not isinstance(reference, Variable):
            raise ExpressionError(f"{reference} is not in scope")
        types.append(parse_type(declared["type"]))
        values.append(coerce(declared["value"], types[-1]))
    return expression.evaluate(types, values)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["expr"][:60])
def test_evaluator_matches_reference_case(case):
    if case.get("error"):
        with pytest.raises(ExpressionError):
            evaluate(case)
        return
    value = evaluate(case)
    expected = case["expect"]
    if isinstance(value, date):
        assert datetime.fromisoformat(value.isoformat()).isoformat() == expected
    elif isinstance(expected, float):
        assert isinstance(value, float | Decimal)
        assert float(value) == pytest.approx(expected)
    else:
        assert (type(value), value) == (type(expected), expected)
