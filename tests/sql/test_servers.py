"""Behaviour specific to PostgreSQL and ODBC."""

import asyncio
import socket
from dataclasses import replace
from datetime import UTC
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from packtrain_sql.errors import DatabaseError, RejectedRowError
from packtrain_sql.odbc import Odbc, SqlServer
from packtrain_sql.postgres import Postgres
from packtrain_sql.script.splitter import parse_statements

PASSWORD = "p@ss/w;rd={x}#?& é"


@pytest.fixture(scope="module")
def loader_role(postgres):
    with postgres.connect() as connection:
        connection.execute(f"CREATE ROLE loader LOGIN PASSWORD '{PASSWORD}'")


@pytest.mark.parametrize("kind", ["postgres", "odbc"])
async def test_password_may_contain_any_character(request, loader_role, run_in_session, kind):
    database = request.getfixturevalue(f"{kind}_database")

    def query_current_user(text, **settings):
        changed = replace(database, url=database.url.replace("postgres@", f"{text}@"))
        return run_in_session(
            changed, lambda session: session.execute("SELECT current_user"), settings=settings
        )

    assert (await query_current_user("loader", password=PASSWORD)).values == [("loader",)]
    assert (await query_current_user(f"loader:{PASSWORD}")).values == [("loader",)]
    with pytest.raises(Exception, match="authentication failed") as rejection:
        await query_current_user(f"loader:{PASSWORD}wrong")
    assert "w;rd" not in str(rejection.value)


async def test_unreachable_server_fails_validation(project_directory):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        problems = await project_directory.validate(
            f"""
            connections: {{dw: "postgresql://127.0.0.1:{unused_socket.getsockname()[1]}/dw"}}
            tasks: {{work: {{sql: {{connection: dw, query: SELECT 1}}}}}}
            """
        )
    assert "refused" in problems[0].message


async def test_postgres_syntax_is_not_parsed_as_markers(postgres_database, run_in_session):
    script = r"""
        CREATE FUNCTION f(n int) RETURNS text LANGUAGE plpgsql
            AS $body$ BEGIN RETURN $$:a;$$ || n; END; $body$;
        CREATE FUNCTION g() RETURNS int
            BEGIN ATOMIC SELECT 1; SELECT CASE WHEN true THEN 2 END; END;
        /* one /* inside; */ another; */
        SELECT f(:n::int), g(), E'\';:n', '{"k": 1}'::jsonb ? 'k', (ARRAY[5, 6])[1:g()], 7 % 4
    """
    rows = await run_in_session(
        postgres_database, lambda session: session.execute(script, {"n": 3})
    )
    assert rows.values == [(":a;3", 2, "';:n", True, [5, 6], 3)]


async def test_postgres_non_transactional_statement_error_suggests_autocommit(
    postgres_database, run_in_session
):
    script = "CREATE TABLE t (n int); CREATE INDEX CONCURRENTLY ON t (n)"
    with pytest.raises(DatabaseError, match="autocommit: true"):
        await run_in_session(postgres_database, lambda session: session.execute(script))


@pytest.mark.parametrize("kind", ["postgres", "odbc"])
@pytest.mark.parametrize(
    ("key", "level"), [("", "read committed"), ("isolation: repeatable_read", "repeatable read")]
)
async def test_isolation_level_defaults_to_server_setting(
    request, project_directory, kind, key, level
):
    result = await project_directory.expect_success(
        f"""
        connections: {{dw: "{request.getfixturevalue(f"{kind}_database").url}"}}
        variables: {{level: ""}}
        transaction: required
        {key}
        tasks:
          ask: {{sql: {{connection: dw, query: SHOW transaction_isolation, into: {{level: 0}}}}}}
        """
    )
    assert result.variables["level"] == level


async def test_postgres_values_are_read_exactly(postgres_database, run_in_session, read_table):
    query = """
        SELECT ? AS marked, sum(n) AS total, 1e40 + 1 AS huge, '{"a": 1}'::jsonb AS j, 1 -? AS n
        FROM (VALUES (1.25), (2.5)) t(n)
    """
    table = await run_in_session(
        postgres_database, lambda session: read_table(session, query, ["\ufeff'\\", -1])
    )
    assert table.to_pylist() == [
        {
            "marked": "\ufeff'\\",
            "total": Decimal("3.75"),
            "huge": f"1{'0' * 39}1",
            "j": '{"a": 1}',
            "n": 2,
        }
    ]
    assert table.schema.field("total").type.scale == 2
    with pytest.raises(DatabaseError, match="the column 'day'"):
        await run_in_session(
            postgres_database, lambda session: read_table(session, "SELECT 'infinity'::date AS day")
        )


async def test_postgres_copy_round_trips_single_null_column(
    postgres_database, run_in_session, read_table
):
    values = [None, "", None, "\\.", None]

    async def use_session(session):
        await session.execute("CREATE TABLE t (a text, n int)")
        await session.insert("t", pa.record_batch({"a": values}))
        result = await read_table(session, "SELECT a FROM t")
        await session.begin_attempt()
        with pytest.raises(RejectedRowError) as rejection:
            await session.insert("t", pa.record_batch({"n": [1.5]}))
        await session.end_attempt(keep=False)
        return result["a"].to_pylist(), rejection.value.column

    assert await run_in_session(postgres_database, use_session) == (values, "n")


def make_decimal_column(digits, scale):
    units = st.integers(1 - 10**digits, 10**digits - 1)
    return pa.decimal128(38, scale), units.map(lambda n: Decimal(f"{n}e-{scale}"))


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
COLUMNS = [
    ("smallint", pa.int64(), st.integers(-(2**15), 2**15 - 1)),
    ("bigint", pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    ("real", pa.float32(), st.floats(width=32, allow_nan=False)),
    ("float8", pa.float64(), st.floats(allow_nan=False)),
    ("bool", pa.bool_(), st.booleans()),
    ("varchar", pa.large_string(), TEXT),
    ("bytea", pa.binary(), st.binary()),
    ("date", pa.date32(), st.dates()),
    ("timestamp", pa.timestamp("us"), st.datetimes()),
    ("timestamptz", pa.timestamp("us", "UTC"), st.datetimes(timezones=st.just(UTC))),
    *(("numeric", *make_decimal_column(15, scale)) for scale in (0, 1, 2, 4, 7, 20)),
]


@hypothesis_settings(max_examples=20)
@given(st.lists(st.tuples(*(st.none() | column[2] for column in COLUMNS)), min_size=1, max_size=4))
async def test_binary_copy_stores_same_values_as_csv_copy(
    postgres_database, run_in_session, read_table, rows
):
    """Large batches are sent in COPY's binary format, and small ones as CSV."""
    types = [column[1] for column in COLUMNS]
    arrays = list(map(pa.array, zip(*rows, strict=True), types, strict=True))
    small = pa.record_batch(arrays, [f"c{n}" for n in range(len(COLUMNS))])
    large = pa.concat_batches([small] * (2002 // len(rows) + 2)).slice(len(rows))

    async def use_session(session):
        columns = ", ".join(f"c{n} {column[0]}" for n, column in enumerate(COLUMNS))
        await session.execute(f"CREATE TEMP TABLE a ({columns}); CREATE TEMP TABLE b (LIKE a)")
        await session.insert("a", small)
        await session.insert("b", large)
        differing = await session.execute("SELECT b::text FROM b EXCEPT SELECT a::text FROM a")
        return differing.values, await read_table(session, "SELECT * FROM b")

    differing, stored = await run_in_session(postgres_database, use_session)
    assert differing == []
    assert stored.slice(len(stored) - len(rows)).to_pylist() == small.to_pylist()
    assert len(stored) == len(large)


@pytest.mark.parametrize(
    ("declared", "value", "stored"),
    [
        ("float8", 3, 3.0),
        ("int", "1234", 1234),
        ("numeric", Decimal("1" * 30), Decimal("1" * 30)),
        ("numeric(5,1)", Decimal("-1.20"), Decimal("-1.2")),
        ("bigint", 1.5, None),
        ("int", 2**40, None),
        ("varchar(2)", "abc", None),
    ],
)
async def test_large_batch_of_other_type_is_converted_or_rejected(
    postgres_database, run_in_session, declared, value, stored
):
    postgres_database.run_sql(f"CREATE TABLE t (n {declared})")
    insertion = run_in_session(
        postgres_database,
        lambda session: session.insert("t", pa.record_batch({"n": [value] * 9000})),
    )
    if stored is None:
        with pytest.raises(RejectedRowError):
            await insertion
    else:
        await insertion
        assert postgres_database.run_sql("SELECT n, count(*) FROM t GROUP BY n") == [(stored, 9000)]


@pytest.mark.parametrize("key", ["UNIQUE", "UNIQUE DEFERRABLE"])
async def test_upsert_of_existing_row_consumes_no_sequence_value(
    postgres_database, run_in_session, key
):
    async def use_session(session):
        await session.execute(
            f"CREATE TABLE t (id serial, code text {key}); CREATE TABLE u (code text {key})"
        )
        for code in "aaab":
            await session.upsert("t", pa.record_batch({"code": [code]}), ["code"])
            await session.upsert("u", pa.record_batch({"code": [code]}), ["code"])

    await run_in_session(postgres_database, use_session)
    assert postgres_database.run_sql("SELECT * FROM t JOIN u USING (code) ORDER BY id") == [
        ("a", 1),
        ("b", 2),
    ]


async def test_commit_status_is_unknown_unless_certain(postgres_database, tmp_path):
    settings = Postgres(url=postgres_database.url)
    session = await settings.open(tmp_path)
    try:
        await session.begin(None)
        await session.execute("CREATE TABLE t (n int)")
        receipt = await session.prepare("run", "commit")
        short_timeout_settings = Postgres(url=postgres_database.url, connect_timeout=0.05)
        status_query = asyncio.ensure_future(settings.was_committed(tmp_path, receipt))
        assert await short_timeout_settings.was_committed(tmp_path, receipt) is None
        await session.commit()
    finally:
        await session.close()
    assert await status_query is True
    assert await settings.was_committed(tmp_path, receipt | {"cluster": "another"}) is None
    assert await settings.was_committed(tmp_path, receipt | {"era": "before a crash"}) is None
    assert await settings.was_committed(tmp_path, receipt | {"transaction": "99999999"}) is False


def test_sql_server_url_has_secure_defaults():
    assert SqlServer(url="mssql://etl:a;b}@db:1433/my%20dw").build_connection_string() == (
        "Driver={ODBC Driver 18 for SQL Server};Server=db,1433;Database={my dw};Encrypt=yes;"
        "TrustServerCertificate=no;APP=packtrain;UID=etl;PWD={a;b}}}"
    )
    relaxed = SqlServer(url=r"mssql://db\SQL1?encrypt=strict", allow_invalid_certificate=True)
    assert relaxed.build_connection_string().split(";")[1:5] == [
        r"Server=db\SQL1", "encrypt=strict", "TrustServerCertificate=yes", "Trusted_Connection=yes",
    ]  # fmt: skip


def test_odbc_url_requires_data_source_or_driver():
    assert Odbc(url="odbc://etl@warehouse").build_connection_string() == "DSN=warehouse;UID=etl"
    with pytest.raises(ValueError, match="data source"):
        Odbc(url="odbc://?Server=db")


async def test_missing_driver_error_lists_installed_drivers(odbc_database, run_in_session):
    with pytest.raises(Exception, match=r"installed drivers are: .*PostgreSQL Unicode"):
        await run_in_session(
            odbc_database,
            lambda session: session.execute(""),
            settings={"driver": "No Such Driver"},
        )


def test_sql_server_script_is_split_only_into_batches():
    vendor_sessions = pytest.importorskip("packtrain_sql.odbc.vendor_sessions")
    script = "DECLARE @n INT = ?; SELECT @n AS [a]];?]\n  go -- next\nSELECT ?;\nGO"
    batches = parse_statements(script, [1, 2], vendor_sessions.SqlServerSession.syntax)
    assert [(batch.text.strip(), batch.values, batch.line) for batch in batches] == [
        ("DECLARE @n INT = ?; SELECT @n AS [a]];?]", (1,), 1),
        ("SELECT ?;", (2,), 3),
    ]


@pytest.mark.parametrize("autocommit", [False, True])
async def test_binary_copy_follows_altered_column_types(
    postgres_database, run_in_session, autocommit
):
    batch = pa.record_batch({"n": range(30_000), "text": ["a", None, ""] * 10_000})

    async def use_session(session):
        await session.execute("CREATE TABLE t (n bigint, text text)")
        await session.insert("t", batch)
        await session.insert("t", batch)
        await session.begin_attempt()
        await session.execute("ALTER TABLE t ALTER n TYPE int")
        await session.insert("t", batch)
        await session.end_attempt(keep=False)
        await session.insert("t", batch)
        await session.execute("ALTER TABLE t ALTER n TYPE float8")
        await session.insert("t", batch)

    await run_in_session(postgres_database, use_session, autocommit=autocommit)
    result = postgres_database.run_sql("SELECT n, text FROM t ORDER BY n")
    assert result == [tuple(row.values()) for row in batch.to_pylist() for _ in range(4)]


@pytest.mark.parametrize(
    ("query", "only_reads"),
    [
        ("SELECT MAX(LastUpdated) FROM dbo.Loads WITH (NOLOCK) WHERE Id = ?", True),
        (";with a as (select 1 as n) select n from a", True),
        ("SELECT 1 EXEC etl.Load", False),
        ("SELECT 1\nGO\netl.Load", False),
        ("SELECT * INTO #work FROM dbo.Loads", False),
        ("SELECT NEXT VALUE FOR dbo.Ids", False),
        ("SELECT Id FROM dbo.Loads WITH (UPDLOCK)", False),
        ("etl.Load", False),
    ],
)
def test_sql_server_detects_read_only_script(query, only_reads):
    assert SqlServer(url="mssql://db.example.com/dw").is_read_only_script(query) is only_reads


@pytest.mark.parametrize("form", ["hex", "escape"])
async def test_bytea_is_read_in_each_output_format(
    postgres_database, run_in_session, read_table, form
):
    async def use_session(session):
        await session.execute(f"SET bytea_output = {form}")
        return await read_table(
            session, r"SELECT unnest('{abcd,\\x005cff,\\x,NULL}'::bytea[]) AS b"
        )

    values = (await run_in_session(postgres_database, use_session))["b"].to_pylist()
    assert values == [b"abcd", b"\0\\\xff", b"", None]


async def test_postgres_copy_does_not_deadlock_on_trigger_notices(
    postgres_database, run_in_session
):
    """Both directions carry more than the socket buffers hold."""
    batch = pa.record_batch({"text": ["x" * 10_000] * 3000})

    async def use_session(session):
        await session.execute("""
            CREATE TABLE t (text text);
            CREATE FUNCTION echo_row() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN RAISE NOTICE '%', NEW.text; RETURN NEW; END $$;
            CREATE TRIGGER echo_row BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION echo_row()
        """)
        await session.insert("t", batch)

    await run_in_session(postgres_database, use_session)
    assert postgres_database.run_sql("SELECT count(*) FROM t") == [(3000,)]
