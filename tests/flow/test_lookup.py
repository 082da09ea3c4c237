"""The `lookup` step."""

from textwrap import dedent

import pytest


def build_steps(settings, columns="{}"):
    return dedent(f"""
        a: {{read: {{file: in.csv, columns: {columns}, null_values: "-", trim: false}}}}
        b: {{lookup: {{connection: dw, table: ref, columns: [n], {settings}}}}}
        c: {{write: {{variable: out, columns: n}}}}
    """)


@pytest.fixture
def code_reference(project_directory):
    project_directory.run_sql("CREATE TABLE ref (code TEXT, n INT)")
    project_directory.run_sql("INSERT INTO ref VALUES ('Ab', 1), (NULL, 2), ('é ', 3)")
    project_directory.write("in.csv", "code\nAb\nab\nAb \n-\nÉ\n")


@pytest.mark.usefixtures("code_reference")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [1, None, None, None, None]),
        ("ignore_case: true", [1, 1, None, None, None]),
        ("ignore_trailing_spaces: true", [1, None, 1, None, None]),
        ("match_nulls: true", [1, None, None, 2, None]),
        ("ignore_case: true, ignore_trailing_spaces: true", [1, 1, 1, None, 3]),
    ],
)
async def test_lookup_comparison_is_exact_by_default(flow, options, expected):
    assert await flow.run(build_steps(f"keys: code, on_miss: ignore, {options}")) == [
        (n,) for n in expected
    ]


@pytest.mark.usefixtures("code_reference")
async def test_lookup_miss_fails_by_default(flow):
    assert await flow.expect_failure(build_steps("keys: code")) == (
        "step 'b': in.csv, line 3, column code: table ref has no row for code = 'ab'"
    )


async def test_lookup_reports_duplicate_keys_and_uses_first_row(flow, project_directory):
    project_directory.run_sql("CREATE TABLE ref (a INT, b TEXT, n INT)")
    project_directory.run_sql(
        "INSERT INTO ref VALUES (1, 'x', 1), (1, 'y', 2), (1, 'y', 3), (2, 'x', 4)"
    )
    project_directory.write("in.csv", "a,b\n1,y\n2,x\n2,y\n")
    settings = "keys: [a, b], on_miss: ignore"
    assert await flow.run(build_steps(settings, "{a: int}")) == [(2,), (4,), (None,)]
    warning = "table ref has 1 duplicate key, such as a = 1, b = 'y'"
    assert any(warning in line for line in project_directory.log)
    assert warning in await flow.expect_failure(
        build_steps(f"{settings}, on_duplicate: fail", "{a: int}")
    )


async def test_lookup_matches_numeric_keys_by_value_only(flow, project_directory):
    project_directory.run_sql("CREATE TABLE ref (id INT, n INT)")
    project_directory.run_sql("INSERT INTO ref VALUES (7, 1), (NULL, 2)")
    project_directory.write("in.csv", "id\n007\n7.5\n")
    settings = "keys: id, on_miss: ignore, match_nulls: true"
    assert await flow.run(build_steps(settings, "{id: 'decimal(5,1)'}")) == [(1,), (None,)]
    assert "cannot match 'id' (string) with 'id' (int)" in await flow.expect_failure(
        build_steps(settings)
    )


@pytest.mark.parametrize("row_count", [0, 300])
async def test_lookup_accepts_empty_or_large_reference(flow, project_directory, row_count):
    project_directory.run_sql("CREATE TABLE ref (code TEXT, n INT)")
    project_directory.run_sql(
        "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 300) "
        f"INSERT INTO ref SELECT 'c' || n, n FROM s LIMIT {row_count}"
    )
    project_directory.write("in.csv", "code\nc99\nzzz\n-\na\nc1\n")
    actual = await flow.run(build_steps("keys: code, on_miss: ignore"))
    assert [n for (n,) in actual] == ([99, None, None, None, 1] if row_count else [None] * 5)


async def test_lookup_as_of_finds_version_in_effect(flow, project_directory, db):
    db.run_sql("CREATE TABLE ref (code VARCHAR(5), n INT, since DATE, till DATE)")
    db.run_sql("""INSERT INTO ref VALUES ('a', 9, '2021-01-01', '2021-01-01'),
        ('a', 2, '2021-01-01', '2022-01-01'), ('a', 1, NULL, '2021-01-01'),
        ('a', 3, '2023-01-01', NULL), ('b', 4, '2021-06-01', NULL)""")
    days = ["a,2020-12-31", "a,2021-01-01", "a,2022-01-01", "a,2030-01-01", "b,2021-05-31", "a,"]
    project_directory.write("in.csv", "\n".join(["code,day", *days, "b,2021-06-01"]))
    settings = "keys: code, on_miss: ignore, as_of: {date: day, from: since, to: till}"
    actual = await flow.run(build_steps(settings, "{day: date}"))
    assert [n for (n,) in actual] == [1, 2, None, 3, None, None, 4]
    assert not project_directory.log
