"""The SQL and connection strings sent to SQL Server, recorded by a fake driver."""

from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain_sql.odbc import Odbc, SqlServer
from packtrain_sql.odbc.connection_strings import parse_sql_server_settings

pyodbc = pytest.importorskip("pyodbc")


class FakeDriver:
    """A connection and its cursor, which answer every batch with `results`."""

    rowcount = -1

    def __init__(self):
        self.sent = []
        self.results = []
        self.logins = []
        self._pending_results = []

    def connect(self, text, **options):
        self.logins.append((text, options["timeout"]))
        return self

    def getinfo(self, _):
        return "Microsoft SQL Server"

    def cursor(self):
        return self

    def execute(self, text, *values):
        self.sent.append((text, *values))
        self._pending_results = list(self.results)

    @property
    def description(self):
        return [(name,) for name in self._pending_results[0]] if self._pending_results else None

    def fetchall(self):
        return [tuple(self._pending_results[0].values())]

    def nextset(self):
        del self._pending_results[:1]
        return bool(self._pending_results)

    def close(self, *_):
        pass

    add_output_converter = commit = rollback = close


@pytest.fixture
def driver(monkeypatch):
    fake_driver = FakeDriver()
    monkeypatch.setattr(pyodbc, "connect", fake_driver.connect)
    return fake_driver


def build_package(settings, connection="mssql://db/dw"):
    return f"""
        connections:
          dw: {connection}
        variables: {{n: {{type: DT_I4}}, big: 0, text: "", amount: {{type: decimal}}}}
        tasks:
          work: {{sql: {{connection: dw, {settings}}}}}
    """


@pytest.mark.parametrize(
    ("query", "parameters", "sent"),
    [
        (
            "EXEC ? = p ?, ? OUTPUT -- or ?",
            "[{output: n}, 5, {output: text, value: a}]",
            (
                "DECLARE @_1 INT, @_2 NVARCHAR(MAX) = ?; EXEC @_1 = p ?, @_2 OUTPUT -- or ?"
                "\n;SELECT @_1 AS _1, @_2 AS _2",
                "a",
                5,
            ),
        ),
        (
            "{? = call dbo.[my p](?, ?)}",
            "[{output: n}, {output: text}, 5]",
            (
                "DECLARE @_1 INT, @_2 NVARCHAR(MAX); EXEC @_1 = dbo.[my p] @_2 OUTPUT, ?"
                "\n;SELECT @_1 AS _1, @_2 AS _2",
                5,
            ),
        ),
        (
            "dbo.p @day = @Day, @n = @n OUT, @t = @t OUT",
            "{'@day': {expr: '(DT_DBDATE)\"2027-01-31\"'}, n: {output: n}, '@t': {output: text}, unused: 1}",
            (
                "DECLARE @day DATE = ?, @n INT, @t NVARCHAR(MAX); "
                "EXEC dbo.p @day = @Day, @n = @n OUT, @t = @t OUT\n;SELECT @n AS _1, @t AS _2",
                date(2027, 1, 31),
            ),
        ),
    ],
)
async def test_outputs_are_declared_and_selected(
    project_directory, driver, query, parameters, sent
):
    driver.results = [{"own": 9}, {"packtrain_output_1": 3, "packtrain_output_2": "b"}]
    settings = f"query: '{query}', parameters: {parameters}, into: {{big: own}}"
    variables = (await project_directory.expect_success(build_package(settings))).variables
    ((text, *values),) = driver.sent
    assert (text.replace("packtrain_output", ""), *values) == sent
    assert (variables["n"], variables["text"], variables["big"]) == (3, "b", 9)


async def test_decimal_output_is_not_limited_to_current_precision(project_directory, driver):
    driver.results = [{"packtrain_output_1": Decimal("12.345")}]
    result = await project_directory.expect_success(
        build_package("query: 'SET ? = 12.345', parameters: [{output: amount}]")
    )
    assert "DECIMAL(38,10)" in driver.sent[0][0]
    assert result.variables["amount"] == Decimal("12.345")


async def test_early_return_before_outputs_is_an_error(project_directory, driver):
    settings = "query: 'SET ? = 1 RETURN', parameters: [{output: n}]"
    assert "returned before its output" in await project_directory.expect_failure(
        build_package(settings)
    )


async def test_colon_parameter_is_not_declared(project_directory, driver):
    await project_directory.expect_success(
        build_package("query: 'DECLARE @a INT = :a', parameters: {a: 1}")
    )
    assert driver.sent == [("DECLARE @a INT = ?", 1)]


async def test_result_first_selects_first_result_of_batch(project_directory, driver):
    driver.results = [{"a": 1}, {"a": 2}]
    result = await project_directory.expect_success(
        build_package("query: EXEC p, result: first, into: {n: a}")
    )
    assert result.variables["n"] == 1


async def test_quote_table_accepts_each_quoting_style(driver, tmp_path):
    session = await SqlServer(url="mssql://db").open(tmp_path)
    names = ["[dbo].[My Table]", '"dbo"."X"', "db.dbo.X", "[a.b].[c]]d]", "db..X", "#t"]
    assert [session.quote_table(name) for name in names] == [
        "[dbo].[My Table]", "[dbo].[X]", "[db].[dbo].[X]", "[a.b].[c]]d]", "[db]..[X]", "[#t]",
    ]  # fmt: skip
    await session.close()


def build_attributes(text, **settings):
    sent = SqlServer(url="mssql://", connection_string=text, **settings).build_connection_string()
    return sent.removeprefix("Driver={ODBC Driver 18 for SQL Server};").replace(
        ";APP=packtrain", ""
    )


@pytest.mark.parametrize(
    ("text", "settings", "sent"),
    [
        (
            r"Data Source=.\SQL1;Initial Catalog=dw;Provider=SQLNCLI11.1;Integrated Security=SSPI;"
            "Auto Translate=False;User ID=ignored;Application Name=SSIS-{1A}a.b;",
            {},
            r"Server=localhost\SQL1;Database=dw;Encrypt=yes;TrustServerCertificate=no;"
            "Trusted_Connection=yes",
        ),
        (
            "server = tcp:db,1444; uid=etl; Password='a;''b'; Encrypt=False; Application Intent="
            "READONLY;Trust Server Certificate=True;Authentication=Active Directory Password",
            {},
            "Server=tcp:db,1444;Encrypt=no;TrustServerCertificate=yes;UID=etl;PWD={a;'b};"
            "Authentication=ActiveDirectoryPassword;ApplicationIntent=ReadOnly",
        ),
        (
            "User ID=a",
            {},
            "Server=localhost;Encrypt=yes;TrustServerCertificate=no;UID=a",
        ),
        (
            'Server=a;Database=b;Integrated Security=true;Initial File Name="";User Instance=False',
            {"server": "(local)", "database": "c", "user": "etl", "password": "x"},
            "Server=localhost;Database=c;Encrypt=yes;TrustServerCertificate=no;UID=etl;PWD=x",
        ),
    ],
)
def test_connection_string_is_converted_to_odbc(text, settings, sent):
    assert build_attributes(text, **settings) == sent


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Extended Properties=x;Provider=OraOLEDB.Oracle.1", "provider 'OraOLEDB.Oracle.1'"),
        ("Server=a;AttachDbFilename=x.mdf", "key 'AttachDbFilename'"),
        ("Server=a;Encrypt=perhaps", "'Encrypt=perhaps'"),
        ("Server=a;Password=one;two", "part 3"),
        (r"Server=(localdb)\v11.0", "LocalDB"),
        ("", "expected a server"),
    ],
)
def test_unsupported_connection_string_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        build_attributes(text)


@given(st.text("a;='\"{} ", min_size=1), st.sampled_from(["''", '""', "{}"]))
def test_quoted_password_is_parsed_unchanged(password, quotes):
    quoted = quotes[0] + password.replace(quotes[1], quotes[1] * 2) + quotes[1]
    assert parse_sql_server_settings(f"PWD={quoted};Server=a") == {
        "password": password,
        "server": "a",
    }


async def test_connection_string_sets_login_timeout(project_directory, driver):
    connection = "{url: 'mssql://', connection_string: 'Server=db;Connect Timeout=42'}"
    await project_directory.expect_success(build_package("query: SELECT 1", connection))
    assert driver.logins[0][1] == 42


def test_odbc_connection_string_is_passed_to_driver():
    settings = Odbc(url="odbc://", connection_string="Dsn=dw;uid=a;pwd={x;}}};UID=b", user="c")
    assert settings.build_connection_string() == "Dsn=dw;UID=c;pwd={x;}}}"


@pytest.mark.parametrize("raw_password", ["s3&cr3t", ' "s3;cr3t" ', "{s3}}cr3t}", "'s3''cr3t'"])
async def test_connection_string_password_is_masked(project_directory, monkeypatch, raw_password):
    text = f"Server=db;User ID=etl;Password ={raw_password};"

    def reject_login(sent, **_):
        raise pyodbc.Error("28000", f"refused {sent} {text} {parse_sql_server_settings(text)}")

    monkeypatch.setattr(pyodbc, "connect", reject_login)
    quoted = text.replace("'", "''")
    connection = f"{{url: 'mssql://', connection_string: '{quoted}'}}"
    assert "refused" in await project_directory.expect_failure(
        build_package("query: SELECT 1", connection)
    )
    assert "cr3t" not in repr(project_directory.events)
