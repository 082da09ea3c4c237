"""Selection and conversion of a script's result for variables."""

from decimal import Decimal

import pytest

VARIABLES = "{n: 0, text: x, flag: false, all: {type: object}, amount: {type: decimal}}"


def build_package(settings, url="sqlite:///dw.db"):
    return f"""
        connections: {{dw: "{url}"}}
        variables: {VARIABLES}
        tasks:
          work: {{sql: {{connection: dw, {settings}}}}}
    """


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        ("query: SELECT 7 UNION ALL SELECT 8, first_row: true, into: {n: 0}", "n", 7),
        ("query: SELECT 1; SELECT 2, into: {n: 0}", "n", 2),
        ("query: CREATE TABLE t (a); SELECT 1; SELECT 2, result: first, into: {n: 0}", "n", 1),
        ("query: SELECT 1 AS a WHERE 0; SELECT 2, result: first, rows: all", "all", []),
        ("query: SELECT 12, into: {text: 0}", "text", "12"),
        ("query: SELECT '12', into: {n: 0}", "n", 12),
        ("query: SELECT NULL, into: {n: 0}", "n", None),
        ("query: SELECT NULL, allow_null: false, into: {text: 0}", "text", ""),
        ("query: SELECT NULL, allow_null: false, into: {all: 0}", "all", None),
    ],
)
async def test_result_is_assigned_to_variable(project_directory, settings, name, value):
    assert (await project_directory.expect_success(build_package(settings))).variables[
        name
    ] == value


async def test_booleans_and_decimals_are_converted(project_directory, postgres_database):
    query = "SELECT true, 0.00000001, true, 1.50"
    settings = f"query: '{query}', into: {{n: 0, text: 1, flag: 2, amount: 3}}"
    variables = (
        await project_directory.expect_success(build_package(settings, postgres_database.url))
    ).variables
    assert [variables[name] for name in ("n", "text", "amount")] == [
        1,
        "0.00000001",
        Decimal("1.50"),
    ]
    assert variables["flag"] is True


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("query: SELECT 1 WHERE 0, first_row: true, into: {n: 0}", "the query gave none"),
        ("query: SELECT NULL, allow_null: false, into: {n: 0}", "holds a number, to NULL"),
        ("query: 'SELECT ? = 1', parameters: [{output: n}]", "SQLite has no output parameters"),
        ("query: 'SELECT ? = 1', parameters: [{output: m}]", "unknown variable"),
    ],
)
async def test_invalid_result_binding_is_reported(project_directory, settings, message):
    assert message in await project_directory.expect_failure(build_package(settings))
