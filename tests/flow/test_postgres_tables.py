"""The PostgreSQL type mapping, and writes to tables for which COPY differs from INSERT."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

COLUMN_TYPES = """
    SELECT format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = '{}'::regclass AND attnum > 0 ORDER BY attnum
"""
CASE_INSENSITIVE_TYPES = """
    CREATE SCHEMA extensions;
    CREATE EXTENSION citext SCHEMA extensions;
    CREATE COLLATION folded (provider = icu, locale = 'und-u-ks-level2', deterministic = false)
"""


@pytest.fixture
def db(flow, postgres_database):
    flow.url = postgres_database.url
    return postgres_database


@pytest.fixture(scope="module")
def restricted_role(postgres):
    with postgres.connect() as connection:
        connection.execute("CREATE ROLE restricted LOGIN PASSWORD 'restricted_password'")


@pytest.fixture
def restricted_login(flow, db, restricted_role):
    flow.url = db.url.replace("postgres@", "restricted:restricted_password@")


@pytest.fixture
def build_load(project_directory):
    """Return the steps that write the CSV `text` to `t`, and its rejected rows to `out`."""

    def build_load(text, settings="", source_settings=""):
        project_directory.write("in.csv", text)
        return f"""
            source: {{read: {{file: in.csv, {source_settings}}}}}
            target: {{write: {{connection: dw, table: t, {settings}}}, on_error: redirect}}
            rejects: {{input: target.errors, write: {{variable: out, columns: [id, error_column]}}}}
        """

    return build_load


def set_defaults(db, **settings):
    name = db.url.rpartition("/")[2]
    for setting, value in settings.items():
        db.run_sql(f"ALTER DATABASE {name} SET {setting} = '{value}'")


async def test_value_that_column_would_alter_is_row_error(flow, db, build_load):
    # Each entry has a type, a value that it stores, and a value that it would alter.
    cases = [
        ("numeric(40,2)", "1.50", "1.005"),
        ("numeric(5,-2)", "1200", "1234"),
        ("money", "1.25", "1.005"),
        ("cents", "1.25", "1.005"),
        ("timestamp(0)", "2026-12-31 23:59:59", "2026-12-31 23:59:59.6"),
        ("timestamptz(3)", "2027-01-01 00:00:00.125Z", "2027-01-01 00:00:00.1255Z"),
        ("timestamp", "2027-01-01 00:00:00.123456", "2027-01-01 00:00:00.1234567"),
        ("time(0)", "23:59:59", "23:59:59.6"),
        ("timetz(1)", "10:00:00.5+02", "10:00:00.55+02"),
        ("interval(0)", "00:00:01", "00:00:01.5"),
        ("interval day", "2 days", "2 days 01:00:00"),
        ("varchar(4)", "abcd", "abcd  "),
        ("name", "n" * 63, "n" * 64),
        ("numeric(5,1)[]", "{1.5}", "{1.55}"),
        ("real", "0.1", "16777217"),
        ("money[]", "{1.25}", "{1.255}"),
        ("real[]", "{0.1,NULL}", "{16777217}"),
        ("date[]", "{2027-01-08}", "{2027-01-08 10:00}"),
    ]
    names = [f"c{index}" for index in range(len(cases))]
    definitions = [f"{name} {case[0]}" for name, case in zip(names, cases, strict=True)]
    db.run_sql("CREATE DOMAIN cents AS numeric(50,2)")
    db.run_sql(f"CREATE TABLE t (id int, {', '.join(definitions)})")
    valid_values = [case[1] for case in cases]
    rows = [["id", *names], ["99", *valid_values]]
    for index, (_, _, altered_value) in enumerate(cases):
        rows.append([str(index), *valid_values[:index], altered_value, *valid_values[index + 1 :]])
    text = "\n".join(",".join(f'"{value}"' for value in row) for row in rows)
    rejected_rows = await flow.run(build_load(text))
    assert [(int(row_id), column) for row_id, column in rejected_rows] == list(enumerate(names))
    conditions = [f"{name} = '{value}'" for name, value in zip(names, valid_values, strict=True)]
    assert db.run_sql(f"SELECT id, {' AND '.join(conditions)} FROM t") == [(99, True)]


async def test_text_with_nul_is_row_error_even_if_lenient(flow, db, tmp_path):
    db.run_sql("CREATE TABLE t (id int, note text)")
    rows = pa.table({"id": range(4), "note": ["a", None, "b\0c", "d"]})
    parquet.write_table(rows, tmp_path / "in.parquet")
    assert await flow.run("""
        source: {read: in.parquet}
        target: {write: {connection: dw, table: t, lenient: true}, on_error: redirect}
        rejects: {input: target.errors, write: {variable: out, columns: [id, error_column]}}
    """) == [(2, "note")]
    assert db.run_sql("SELECT note FROM t ORDER BY id") == [("a",), (None,), ("d",)]


@pytest.mark.parametrize("row_count", [1, 3000])  # the larger batch qualifies for binary COPY
async def test_naive_time_is_in_session_zone(flow, db, build_load, row_count):
    set_defaults(db, timezone="America/Los_Angeles")
    db.run_sql("CREATE TABLE t (id int, at timestamptz)")
    text = "id,at\n" + "1,2027-01-15 09:00:00\n" * row_count
    await flow.run(build_load(text, source_settings="columns: {at: datetime}"))
    assert db.run_sql("SELECT at, count(*) FROM t GROUP BY at") == [
        (datetime(2027, 1, 15, 17, tzinfo=UTC), row_count)
    ]


@pytest.mark.parametrize("is_read_only", [False, True])
async def test_read_is_independent_of_server_settings(flow, db, project_directory, is_read_only):
    db.run_sql(r"""
        CREATE TABLE t AS SELECT '2027-01-02'::date AS day,
            '9999-12-31 23:59:59Z'::timestamptz AS last, '1900-01-01Z'::timestamptz AS early,
            '-1 day 02:00'::interval AS span, 0.1::float8 + 0.2::float8 AS ratio,
            '\x00ff'::bytea AS data, 1234.5::money AS price
    """)
    set_defaults(
        db,
        timezone="Europe/Paris",
        datestyle="German",
        intervalstyle="sql_standard",
        extra_float_digits=0,
        bytea_output="escape",
    )
    result = await project_directory.expect_success(f"""
        connections: {{dw: {{url: "{db.url}", read_only: {is_read_only}}}}}
        variables: {{rows: {{type: object}}, selected: {{type: object}}}}
        tasks:
          copy:
            flow:
              source: {{read: {{connection: dw, table: t}}}}
              target: {{write: {{variable: rows}}}}
          select:
            sql: {{connection: dw, query: "SELECT day, ratio, early, data FROM t", rows: selected}}
    """)
    expected_row = {
        "day": date(2027, 1, 2),
        "last": datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
        "early": datetime(1900, 1, 1, tzinfo=UTC),
        "span": "-1 days +02:00:00",
        "ratio": 0.1 + 0.2,
        "data": b"\x00\xff",
        "price": Decimal("1234.50"),
    }
    assert list(result.variables["rows"]) == [expected_row]
    assert list(result.variables["selected"]) == [
        {name: expected_row[name] for name in ("day", "ratio", "early", "data")}
    ]


async def test_create_retains_source_types(flow, db):
    db.run_sql("""
        CREATE TABLE s (amount numeric, id uuid, document jsonb, tags text[], code varchar(5),
            price money, at timestamptz(3), address inet, span interval, wide numeric(50,3),
            prices money[]);
        INSERT INTO s VALUES (1, gen_random_uuid(), '{"a": [1]}', '{x,NULL}', 'ab', 1.5, now(),
            '10.0.0.1/8', '1 mon', 1e45, '{1234.5}')
    """)
    steps = """
        source: {read: {connection: dw, table: s}}
        target: {write: {connection: dw, table: t, create: true, mode: replace}}
    """
    await flow.run(steps)
    db.run_sql("UPDATE s SET amount = 1.5")
    await flow.run(steps)
    assert db.run_sql(COLUMN_TYPES.format("t")) == db.run_sql(COLUMN_TYPES.format("s"))
    assert db.run_sql("TABLE t") == db.run_sql("TABLE s")


async def test_json_and_arrays_are_nested_in_json_lines(flow, db, project_directory):
    set_defaults(db, timezone="Europe/Paris")
    db.run_sql("""
        CREATE TABLE t AS SELECT '{"a": [1]}'::jsonb AS document, '{x,NULL}'::text[] AS tags,
            ARRAY['1900-01-01Z', '2027-01-01Z']::timestamptz[] AS times, '{1.5}'::money[] AS prices
    """)
    await flow.run("""
        source: {read: {connection: dw, table: t}}
        target: {write: out.jsonl}
    """)
    row = json.loads(project_directory.read("out.jsonl"))
    assert row["document"] == {"a": [1]}
    assert row["tags"] == ["x", None]
    assert list(map(datetime.fromisoformat, row["times"])) == [
        datetime(year, 1, 1, tzinfo=UTC) for year in (1900, 2027)
    ]
    assert row["prices"] == [1.5]


async def test_array_with_irregular_literal_is_text(flow, db, project_directory):
    db.run_sql("""
        CREATE DOMAIN numbers AS numeric[];
        CREATE TABLE t AS SELECT '{(1,1),(0,0);(2,2),(0,0)}'::box[] AS boxes,
            ARRAY['{1.5}'::numbers] AS nested
    """)
    await flow.run("""
        source: {read: {connection: dw, table: t}}
        target: {write: out.jsonl}
    """)
    assert json.loads(project_directory.read("out.jsonl")) == {
        "boxes": "{(1,1),(0,0);(2,2),(0,0)}",
        "nested": '{"{1.5}"}',
    }


async def test_create_rejects_name_that_server_would_truncate(flow, db, build_load):
    long_name = "é" * 32
    (message,) = await flow.validate(build_load(f"id,{long_name}\n1,a\n", "create: true"))
    assert f"truncate the name '{long_name}' to 63 bytes" in message


@pytest.mark.parametrize(
    ("key_definition", "first_key", "second_key"),
    [
        ("uuid", "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("extensions.citext PRIMARY KEY", "Ab", "aB"),
        ("extensions.citext", "Ab", "aB"),
        ("text COLLATE folded UNIQUE", "Ab", "aB"),
        ("interval", "1 day", "24:00:00"),
        ("inet PRIMARY KEY", "10.0.0.1", "10.0.0.1/32"),
    ],
)
async def test_keys_are_compared_as_table_compares_them(
    flow, db, build_load, key_definition, first_key, second_key
):
    db.run_sql(CASE_INSENSITIVE_TYPES)
    db.run_sql(f"CREATE TABLE t (k {key_definition}, id int); CREATE TABLE d (LIKE t)")
    settings = "mode: upsert, keys: [k]"
    dimension_steps = """
        source: {read: in.csv}
        target: {dimension: {connection: dw, table: d, keys: [k], type1: [id]}}
    """
    for text, expected_id in [(f"{first_key},1\n{second_key},2", 2), (f"{first_key},3", 3)]:
        assert await flow.run(build_load(f"k,id\n{text}\n", settings)) == []
        await flow.run(dimension_steps)
        assert db.run_sql("SELECT id FROM t") == [(expected_id,)]
        assert db.run_sql("SELECT id FROM d") == [(expected_id,)]


async def test_lenient_upsert_merges_keys_that_are_equal_once_rounded(flow, db, build_load):
    db.run_sql("CREATE TABLE t (at timestamp(0), id int)")
    text = "at,id\n2027-01-01 00:00:00.1,1\n2027-01-01 00:00:00.2,2\n"
    await flow.run(build_load(text, "mode: upsert, keys: [at], lenient: true"))
    assert db.run_sql("TABLE t") == [(datetime(2027, 1, 1), 2)]


@pytest.mark.parametrize(
    ("definition", "settings", "expected_ids"),
    [
        ("serial", "identity: generate", [1, 2, 3]),
        ("serial", "", [50, 60, 61]),
        ("int GENERATED BY DEFAULT AS IDENTITY", "identity: keep", [50, 60, 61]),
        ("int GENERATED ALWAYS AS IDENTITY (START 100)", "identity: keep", [50, 60, 100]),
        ("int GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "mode: upsert, keys: id", [50, 60, 61]),
        ("int GENERATED ALWAYS AS IDENTITY", "mode: upsert, keys: note", [50, 60, 61]),
    ],
)
async def test_next_generated_key_is_unique(
    flow, db, build_load, definition, settings, expected_ids
):
    db.run_sql(f"CREATE TABLE t (id {definition}, note text)")
    assert await flow.run(build_load("id,note\n50,a\n60,b\n", settings)) == []
    db.run_sql("INSERT INTO t (note) VALUES ('c')")
    assert [row_id for (row_id,) in db.run_sql("SELECT id FROM t ORDER BY note")] == expected_ids


async def test_upsert_rejects_change_of_generated_always_column(flow, db, build_load):
    db.run_sql("""
        CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, code text);
        INSERT INTO t (code) VALUES ('a'), ('b')
    """)
    steps = build_load("id,code\n1,a\n7,b\n", "mode: upsert, keys: code")
    assert [column for _, column in await flow.run(steps)] == ["id"]
    assert db.run_sql("TABLE t ORDER BY id") == [(1, "a"), (2, "b")]


async def test_generated_column_fails_validation(flow, db, build_load):
    db.run_sql("CREATE TABLE t (id int, doubled int GENERATED ALWAYS AS (id * 2) STORED)")
    (message,) = await flow.validate(build_load("id,doubled\n1,2\n"))
    assert "'doubled'" in message
    assert "generated" in message


@pytest.mark.usefixtures("restricted_login")
@pytest.mark.parametrize(
    ("definition", "stored_table"),
    [
        ("CREATE TABLE t (id int CHECK (id > 0))", "t"),
        ("CREATE VIEW t AS SELECT * FROM base WHERE id > 0 WITH CHECK OPTION", "base"),
        (
            "CREATE TABLE t (id int); ALTER TABLE base ADD CHECK (id > 0); "
            "CREATE RULE r AS ON INSERT TO t DO INSTEAD INSERT INTO base VALUES (new.id)",
            "base",
        ),
        (
            "CREATE TABLE t (id int); ALTER TABLE t ENABLE ROW LEVEL SECURITY; "
            "CREATE POLICY p ON t WITH CHECK (id > 0)",
            "t",
        ),
    ],
    ids=["table", "view", "rule", "policy"],
)
async def test_append_behaves_as_insert_and_needs_only_that_privilege(
    flow, db, build_load, definition, stored_table
):
    db.run_sql(f"CREATE TABLE base (id int); {definition}; GRANT INSERT ON t TO restricted")
    rejected_rows = await flow.run(build_load("id\n2\n-1\n1\n"))
    assert [int(row_id) for row_id, _ in rejected_rows] == [-1]
    assert db.run_sql(f"TABLE {stored_table}") == [(2,), (1,)]


@pytest.mark.usefixtures("restricted_login")
@pytest.mark.parametrize(
    ("definition", "expected_message"),
    [
        (
            "CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE); "
            "GRANT SELECT ON child TO restricted",
            "child_id_fkey has ON DELETE CASCADE",
        ),
        ("CREATE TABLE child (id int REFERENCES t ON DELETE SET NULL)", "ON DELETE SET NULL"),
        (
            "CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE); "
            "ALTER TABLE child ENABLE ROW LEVEL SECURITY; GRANT SELECT ON child TO restricted",
            "ON DELETE CASCADE",
        ),
        (
            "CREATE TABLE child () INHERITS (t); GRANT SELECT ON child TO restricted",
            "child, which inherits from t",
        ),
    ],
    ids=["readable", "unreadable", "hidden rows", "inheritance"],
)
async def test_replace_is_rejected_if_it_would_change_child(
    flow, db, build_load, definition, expected_message
):
    db.run_sql(f"""
        CREATE TABLE t (id int PRIMARY KEY); GRANT ALL ON t TO restricted; {definition};
        INSERT INTO t VALUES (1); INSERT INTO child VALUES (1)
    """)
    assert expected_message in await flow.expect_failure(build_load("id\n1\n", "mode: replace"))
    assert db.run_sql("TABLE child") == [(1,)]


async def test_replace_of_partition_depends_only_on_its_own_children(flow, db, build_load):
    db.run_sql("""
        CREATE TABLE parent (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE t PARTITION OF parent FOR VALUES IN (1, 2);
        CREATE TABLE others PARTITION OF parent DEFAULT;
        CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE);
        INSERT INTO parent VALUES (1), (9); INSERT INTO child VALUES (9)
    """)
    steps = build_load("id\n2\n", "mode: replace")
    await flow.run(steps)
    assert db.run_sql("TABLE parent ORDER BY id") == [(2,), (9,)]
    db.run_sql("INSERT INTO child VALUES (2)")
    assert "ON DELETE CASCADE" in await flow.expect_failure(steps)
