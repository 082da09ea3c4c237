"""Translated connections in a package, and the T-SQL that they reject."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain_ssis.tsql import refusal_of
from packtrain_ssis.tsql.execution.connections import TranslatedPostgres, TranslatedSqlite
from support.project_directory import get_corpus_path

UNSUPPORTED_CONSTRUCTS = {
    "EXEC dbo.load ?": "a procedure call",
    "dbo.load 1": "a procedure call",
    "{? = call load(?)}": "a procedure call",
    "INSERT t EXEC load": "a procedure call",
    "EXEC ('SELECT 1')": "a procedure call",
    "ATTACH 'other.db' AS other": "a procedure call",
    "SELECT 1; VACUUM INTO 'other.db'": "'VACUUM' at this position",
    "SELECT 1; PRAGMA writable_schema = 1": "'PRAGMA' at this position",
    "SELECT load_extension('x')": "the function LOAD_EXTENSION",
    "SELECT * FROM OPENROWSET('a', 'b', 'c')": "the source OPENROWSET",
    "BULK INSERT t FROM 'file'": "BULK",
    "BACKUP DATABASE d TO DISK = 'file'": "BACKUP",
    "SELECT * FROM server.db.dbo.t": "a linked server",
    "SELECT * FROM sys.columns": "the system table sys.columns",
    "SELECT dbo.f(1)": "a user-defined function",
    "SELECT HASHBYTES('MD5', a) FROM t": "the function HASHBYTES",
    "SELECT LEFT('a')": "LEFT with 1 argument",
    "SELECT @@SERVERNAME": "@@SERVERNAME",
    "SELECT USER": "USER",
    "SELECT SCOPE_IDENTITY()": "the identity of another task's INSERT",
    "SELECT TOP 5 PERCENT a FROM t": "TOP with PERCENT or TIES",
    "SELECT TOP 5 WITH TIES a FROM t ORDER BY a": "TOP with PERCENT or TIES",
    "SELECT a FROM t FOR XML PATH('')": "FOR XML",
    "SELECT a FROM t CROSS APPLY (SELECT 1 b) u": "APPLY",
    "SELECT * FROM t PIVOT (SUM(a) FOR b IN ([x])) p": "PIVOT",
    "SELECT a FROM t GROUP BY a WITH ROLLUP": "ROLLUP",
    "SELECT 1 FROM a, b RIGHT JOIN c ON 1 = 1": "a RIGHT JOIN after a comma",
    "SELECT 1 WHERE 'a' = 'A' COLLATE Latin1_General_CS_AS": "the collation",
    "SELECT CAST(a AS XML) FROM t": "the type XML",
    "SELECT CONVERT(VARCHAR, GETDATE(), 131)": "the date style 131",
    "SELECT FORMAT(1.5, 'N2')": "FORMAT",
    "SELECT 8 / -2 * 2": "a minus between",
    "DECLARE @a VARCHAR(9) SELECT @a = @a + b FROM t": "reads a variable while it sets it",
    "DECLARE c CURSOR FOR SELECT 1": "a cursor",
    "DELETE TOP (1) FROM t": "DELETE TOP",
    "UPDATE t SET a = 1 OUTPUT deleted.a": "OUTPUT of anything but inserted",
    "INSERT t OUTPUT inserted.a INTO u VALUES (1)": "INTO",
    "ALTER TABLE t ADD a INT": "ALTER TABLE",
    "CREATE VIEW v AS SELECT 1 a": "CREATE VIEW",
    "CREATE TABLE t (a INT CHECK (a > 0))": "a CHECK constraint",
    "DBCC CHECKIDENT (t, RESEED, 0)": "DBCC",
    "SET DATEFIRST 1": "SET DATEFIRST 1",
    "SET ANSI_NULLS OFF": "SET ANSI_NULLS OFF",
    "BEGIN TRANSACTION": "a transaction that does not end in its batch",
    "INSERT dw.dbo.t SELECT * FROM stage.dbo.t": "the table t of two databases",
    "USE a DELETE t USE b DELETE t": "the table t of two databases",
    "BEGIN " * 2000: "such deep nesting",
}


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_translation_error_names_the_construct(dialect):
    reasons = {
        sql[:60]: (refusal_of(sql, dialect) or "", name)
        for sql, name in UNSUPPORTED_CONSTRUCTS.items()
    }
    assert not {
        sql: reason
        for sql, (reason, name) in reasons.items()
        if not reason or name not in reason.partition(", on line")[0]
    }


def test_translation_error_quotes_the_statement():
    assert refusal_of("DELETE t\n  SELECT SOUNDEX(a)\n  FROM t\nDELETE u", "sqlite") == (
        "cannot translate the function SOUNDEX, on line 2 of the T-SQL: SELECT SOUNDEX(a)\n  FROM t"
    )


def test_validation_defers_checks_that_depend_on_column_types():
    assert not refusal_of("SELECT SUM(COALESCE(a, '0')), a - '1', a + b FROM t", "sqlite")
    assert not refusal_of("CREATE TABLE t (a INT IDENTITY(5, 5))", "postgresql")
    assert "IDENTITY(5,5)" in refusal_of("CREATE TABLE t (a INT IDENTITY(5, 5))", "sqlite")


SQL_TOKENS = """SELECT INSERT UPDATE DELETE MERGE USING SET FROM WHERE IF ELSE BEGIN END WITH AS ( ) , . ; * =
    + - ? @a t 1 'x' CAST CASE WHEN THEN JOIN ON VALUES INTO OVER ORDER BY UNION CREATE TABLE INT IN"""


@settings(max_examples=300)
@given(st.lists(st.sampled_from(SQL_TOKENS.split()), max_size=12).map(" ".join))
def test_validation_never_raises_on_random_tokens(token_text):
    assert isinstance(refusal_of(f"SELECT {token_text}", "sqlite"), str | None)


def make_package(url, tasks):
    return f"""
        connections: {{dw: "tsql+{url}"}}
        variables: {{n: 0, text: ""}}
        tasks:
          make:
            sql: {{connection: dw, query: "CREATE TABLE s.T (id INT IDENTITY, code VARCHAR(2))"}}
{tasks}
    """


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue(f"{request.param}_database")


def make_connection(database):
    connection_class = TranslatedSqlite if database.kind == "sqlite" else TranslatedPostgres
    return connection_class(url=f"tsql+{database.url}")


def fetch_rows(database):
    return database.run_sql(
        f"SELECT * FROM {'s_T' if database.kind == 'sqlite' else 's.t'} ORDER BY 1"
    )


async def test_dimension_matches_keys_that_the_database_normalizes(project_directory, database):
    project_directory.write("in.csv", "code,id\na,a0eebc99-9C0B-4EF8-BB6D-6BB9BD380A11\n")
    tasks = """
          create:
            sql: {connection: dw, query: "CREATE TABLE dim (code CHAR(5), id UNIQUEIDENTIFIER)"}
          twice:
            after: [create]
            delay_validation: true
            foreach:
              items: [1, 2]
              tasks:
                load:
                  flow:
                    rows: {read: {file: in.csv}}
                    save: {dimension: {connection: dw, table: dim, keys: [code, id]}}
    """
    await project_directory.expect_success(make_package(database.url, tasks))
    assert database.run_sql("SELECT count(*) FROM dim") == [(1,)]


async def test_flows_and_output_parameters(project_directory, database):
    project_directory.write("in.csv", "CODE\na\ntoo long\nb\n")
    tasks = """
          load:
            after: [make]
            delay_validation: true
            flow:
              rows: {read: {file: in.csv}}
              save: {write: {connection: dw, table: "[S].[t]", on_error: redirect}}
              bad: {input: save.errors, write: {file: bad.csv}}
          copy:
            after: [load]
            delay_validation: true
            flow:
              rows: {read: {connection: dw, table: db.s.t}}
              update: {sql: {connection: dw, parameters: [code, code], query: "UPDATE s.T SET code = ? + '!' WHERE code = UPPER(?)"}}
          count:
            after: [copy]
            sql:
              connection: dw
              query: SELECT ? = COUNT(*) FROM s.T SET ? += 'b'
              parameters: [{output: n}, {output: text, value: a}]
    """
    result = await project_directory.expect_success(make_package(database.url, tasks))
    assert [code for _, code in fetch_rows(database)] == ["a!", "b!"]
    assert "too long" in project_directory.read("bad.csv")
    assert (result.variables["n"], result.variables["text"]) == (2, "ab")


async def test_rejected_script_runs_no_statement(project_directory, database):
    tasks = """
          fill:
            after: [make]
            sql: {connection: dw, autocommit: true, query: "INSERT s.T VALUES ('a') EXEC p"}
    """
    assert "a procedure call" in await project_directory.expect_failure(
        make_package(database.url, tasks)
    )
    assert fetch_rows(database) == []


async def test_script_commit_is_nested_in_the_task_transaction(project_directory, database):
    tasks = """
          fill:
            after: [make]
            sql: {connection: dw, query: "BEGIN TRAN INSERT s.T VALUES ('a') COMMIT SELECT 1 / 0"}
    """
    assert "division by zero" in await project_directory.expect_failure(
        make_package(database.url, tasks)
    )
    assert fetch_rows(database) == []


async def test_receipt_reports_whether_the_transaction_committed(database, tmp_path):
    connection = make_connection(database)
    for should_commit in (False, True):
        session = await connection.open(tmp_path)
        await session.begin(None)
        await session.execute("SELECT 1 AS a INTO t")
        receipt = await session.prepare("run", f"commit {should_commit}")
        if should_commit:
            await session.commit()
        await session.close()
        assert await connection.was_committed(tmp_path, receipt) is should_commit


async def test_quoted_names_and_strings_preserve_special_characters(database, tmp_path):
    session = await make_connection(database).open(tmp_path)
    name = "[a\"; ATTACH 'x' AS y; -- ? ]]\nGO\n]"
    sql = f"SELECT '''); ?\\' AS {name} INTO {name} SELECT * FROM {name} WHERE 1 = ?"
    rows = await session.execute(sql, [1])
    await session.close()
    assert rows.as_dicts() == [{name[1:-1].replace("]]", "]"): "'); ?\\"}]


def test_sqlglot_is_imported_only_to_translate():
    code = "import sys, packtrain_ssis.tsql.execution.connections; print('sqlglot' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def collect_corpus_sql(pattern):
    texts = set()
    for file in get_corpus_path(".").glob(pattern):
        for element in ElementTree.parse(file).iter():
            texts |= {
                value for name, value in element.items() if name.endswith("SqlStatementSource")
            }
            texts |= {element.text} if element.get("name") == "SqlCommand" else set()
    return sorted(texts - {None})


@pytest.mark.parametrize(
    "pattern",
    [
        "AndreyQC__*/**/Staging_Load_*.dtsx",
        "JonathanPollyn__*/**/*.dtsx",
        "OmarAhmedWahby__*/**/*.dtsx",
    ],
)
def test_corpus_sql_of_runnable_projects_translates(pattern):
    reasons = [
        refusal_of(text, dialect)
        for text in collect_corpus_sql(pattern)
        for dialect in ("sqlite", "postgresql")
    ]
    assert reasons
    assert not any(reasons)


async def test_corpus_audit_statements_run(database, tmp_path):
    texts = collect_corpus_sql("OmarAhmedWahby__*/**/*.dtsx")
    insert, _, select_next_batch, update = texts
    session = await make_connection(database).open(tmp_path)
    await session.execute(
        """CREATE TABLE dim_audit (
            id INT IDENTITY, batch_id INT, package_name VARCHAR(9), file_name VARCHAR(9),
            rows_extracted INT, rows_inserted INT, rows_rejected INT,
            SuccessfulProcessingInd NCHAR(1), updated_at DATETIME)"""
    )
    insert_result = await session.execute(insert, [4, "load", "a.csv"])
    await session.execute(update, [20, 1, 20, 3, 1, 3, 1])
    next_batch_result = await session.execute(select_next_batch)
    await session.close()
    assert (insert_result.as_dicts(), next_batch_result.as_dicts()) == (
        [{"audit_id": 1}],
        [{"batch_id": 5}],
    )
    assert database.run_sql("SELECT * FROM dim_audit")[0][4:8] == (21, 17, 4, "Y")


async def test_table_name_in_two_databases_fails_before_either_task_runs(
    project_directory,
):
    project_directory.run_sql("CREATE TABLE sales AS SELECT 1 AS id")
    message = await project_directory.expect_failure("""
        connections: {dw: "tsql+sqlite:///dw.db"}
        tasks:
          clear: {sql: {connection: dw, query: TRUNCATE TABLE stage.dbo.sales}}
          count: {after: [clear], sql: {connection: dw, query: SELECT id FROM live.dbo.sales}}
    """)
    assert "the table sales of two databases" in message
    assert project_directory.run_sql("SELECT id FROM sales") == [(1,)]
