"""The `sql` task's settings and messages, which are the same on every database."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import DefinitionError


def build_package(settings, url="sqlite:///dw.db"):
    return f"""
        connections: {{dw: "{url}"}}
        variables: {{n: 0, all: {{type: object}}}}
        tasks:
          work: {{sql: {{connection: dw, {settings}}}}}
    """


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("query: SELECT 1 WHERE 0, into: {n: 0}", "the query gave none"),
        ("query: SELECT 1; SELECT 1 WHERE 0, into: {n: 0}", "the query gave none"),
        ("query: SELECT 1 UNION SELECT 2, into: {n: 0}", "the query gave 2"),
        ("query: SELECT 1 AS total, into: {n: totl}", "did you mean 'total'"),
        ("query: SELECT 1, into: {n: 1}", "there is no column 1"),
        ("query: SELECT 1, into: {n: -1}", "there is no column -1"),
        ("query: SELECT 1.5, into: {n: 0}", "1.5 is not a valid"),
        ("query: 'SELECT 1 AS a, 2 AS a', rows: all", "2 columns named 'a'"),
        ("query: CREATE TABLE t (n), rows: all", "no result to put in 'rows'"),
        ("query: 'SELECT ?, ?', parameters: [1]", "2 '?' marker(s), but there are 1"),
        ("query: 'SELECT :dya', parameters: {day: 1}", "unknown SQL parameter 'dya'"),
        ("query: SELECT 1, into: {m: 0}", "unknown variable"),
        ("file: absent.sql", "absent.sql does not exist"),
        ('query: "SELECT 1\\nGO 3"', "'GO 3' cannot repeat"),
    ],
)
async def test_sql_task_reports_runtime_errors(project_directory, settings, message):
    assert message in await project_directory.expect_failure(build_package(settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rows: all", "either a 'query' or a 'file'"),
        ("query: a, file: b", "either a 'query' or a 'file'"),
        ("query: a, parameters: 5", "expected a list"),
    ],
)
async def test_invalid_settings_raise_definition_error(project_directory, settings, message):
    with pytest.raises(DefinitionError, match=message):
        await project_directory.run(build_package(settings))


async def test_validation_neither_parses_sql_nor_creates_file(project_directory):
    assert not await project_directory.validate(build_package("query: INSRT INTO 'nowhere"))
    assert not (project_directory / "dw.db").exists()


async def test_script_decoding_error_names_encoding_setting(project_directory):
    project_directory.write("a.sql", "SELECT length('žąsis')".encode("utf-16"))
    assert "set 'encoding'" in await project_directory.expect_failure(build_package("file: a.sql"))
    result = await project_directory.expect_success(
        build_package("file: a.sql, encoding: utf-16, into: {n: 0}")
    )
    assert result.variables["n"] == 5


async def test_row_count_of_query_is_number_of_rows(project_directory):
    result = await project_directory.expect_success(
        build_package("query: SELECT 1 UNION SELECT 2, row_count: n")
    )
    assert result.variables["n"] == 2


async def test_script_preserves_line_endings_in_strings(project_directory):
    project_directory.write("a.sql", b"SELECT length('a\r\nb')")
    assert (
        await project_directory.expect_success(build_package("file: a.sql, into: {n: 0}"))
    ).variables["n"] == 4


def test_sql_task_imports_no_heavy_library(project_directory):
    project_directory.write("main.yaml", build_package("query: CREATE TABLE t (n)"))
    command = [sys.executable, "-X", "importtime", "-m", "packtrain", "run", "main.yaml"]
    imports = subprocess.run(
        command, cwd=project_directory.path, capture_output=True, text=True, check=True
    )
    assert "packtrain_sql.sqlite.session" in imports.stderr
    assert not any(name in imports.stderr for name in ("pyarrow", "psycopg", "pyodbc", "_duckdb"))


TEXT_WITH_SQL_TOKENS = st.lists(
    st.sampled_from([";", "?", ":x", "'", '"', "--", "/*", "*/", "\nGO\n", "$$", "(", "END", "\\"])
).map("".join)


@given(st.lists(st.tuples(TEXT_WITH_SQL_TOKENS, TEXT_WITH_SQL_TOKENS), min_size=1, max_size=4))
async def test_separators_in_strings_and_comments_do_not_split_script(
    sqlite_database, run_in_session, pairs
):
    script = "DROP TABLE IF EXISTS t; CREATE TABLE t (a, b);"
    for text, comment in pairs:
        literal, comment_text = (
            text.replace("'", "''"),
            comment.replace("*/", "* /").replace("*/", ""),
        )
        script += f"INSERT /* {comment_text} */ INTO t VALUES ('{literal}', ?); --{text.split(chr(10))[0]}\n"
    values = [comment for _, comment in pairs]
    rows = await run_in_session(
        sqlite_database, lambda session: session.execute(f"{script} SELECT * FROM t", values)
    )
    assert rows.values == pairs
