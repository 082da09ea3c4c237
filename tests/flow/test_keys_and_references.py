"""Keys are compared as their table compares them, and a write changes no other table."""

import pytest

UPSERT = """
    a: {read: in.csv}
    b: {write: {connection: dw, table: t, mode: upsert, keys: k}}
"""
DIMENSION = """
    a: {read: {file: in.csv, columns: {day: date}}}
    b:
      dimension: {connection: dw, table: t, keys: k, type2: v, from: since, to: till,
                  effective: day}
      on_error: redirect
    bad: {input: b.errors, write: {variable: out, columns: [error_line, error_column]}}
"""
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
EQUAL_KEYS = [
    ("sqlite", "TEXT COLLATE NOCASE", "ab", "AB", "Ab"),
    ("sqlite", "TEXT COLLATE RTRIM", "a", "a ", "a  "),
    ("sqlite", "REAL", "0.0", "-0.0", "0"),
    ("sqlite", "DECIMAL(9,2)", "1.5", "1.50", "01.5"),
    ("duckdb", "TEXT COLLATE NOCASE", "ab", "AB", "Ab"),
    ("duckdb", "TEXT COLLATE NOACCENT", "e", "é", "è"),
    ("duckdb", "UUID", UUID, UUID.upper(), UUID.replace("-", "")),
    ("duckdb", "INTERVAL", "1 hour", "60 minutes", "01:00:00"),
    ("duckdb", "DOUBLE", "0.0", "-0.0", "0"),
    ("duckdb", "TIMESTAMPTZ", "2027-01-01 12:00Z", "2027-01-01 14:00+02", "2027-01-01 13:00+01"),
]


@pytest.fixture
def open_database(request, flow):
    def open_database(kind):
        database = request.getfixturevalue(f"{kind}_database")
        flow.url = database.url
        return database

    return open_database


@pytest.mark.parametrize(("kind", "key_type", "first", "second", "third"), EQUAL_KEYS)
async def test_upsert_equates_keys_in_batch_and_table(
    flow, project_directory, open_database, kind, key_type, first, second, third
):
    database = open_database(kind)
    database.run_sql(f"CREATE TABLE t (k {key_type}, v INT)")
    for rows, expected in ((f"{first},1\n{second},2", 2), (f"{third},3", 3)):
        project_directory.write("in.csv", f"k,v\n{rows}\n")
        await flow.run(UPSERT)
        assert database.run_sql("SELECT v FROM t") == [(expected,)]


@pytest.mark.parametrize(("kind", "key_type", "first", "second", "third"), EQUAL_KEYS)
async def test_dimension_equates_keys_in_input_and_table(
    flow, project_directory, open_database, kind, key_type, first, second, third
):
    database = open_database(kind)
    database.run_sql(f"CREATE TABLE t (k {key_type}, v INT, since DATE, till DATE)")
    for rows in (f"{first},1,2021-01-01\n{second},2,2022-01-01", f"{third},3,2023-01-01"):
        project_directory.write("in.csv", f"k,v,day\n{rows}\n")
        assert await flow.run(DIMENSION) == []
    versions = database.run_sql("SELECT v, CAST(till AS TEXT) FROM t ORDER BY v")
    assert versions == [(1, "2022-01-01"), (2, "2023-01-01"), (3, None)]


async def test_upsert_uses_collation_of_sqlite_unique_index(flow, project_directory):
    project_directory.run_sql("CREATE TABLE t (k TEXT, v INT, UNIQUE (k COLLATE NOCASE))")
    project_directory.run_sql("INSERT INTO t VALUES ('a', 0)")
    project_directory.write("in.csv", "k,v\nA,1\nb,2\nB,3\n")
    await flow.run(UPSERT)
    assert project_directory.run_sql("SELECT * FROM t") == [("a", 1), ("B", 3)]


async def test_dimension_compares_attribute_as_stored(flow, project_directory, open_database):
    database = open_database("duckdb")
    database.run_sql("CREATE TABLE t (k INT, v INTERVAL, since DATE, till DATE)")
    for day in ("2021-01-01", "2022-01-01"):
        rows = f"1,90 minutes,{day}\n2,never,{day}\n3,1 day,{day}"
        project_directory.write("in.csv", f"k,v,day\n{rows}\n")
        assert await flow.run(DIMENSION) == [(3, "v")]
    stored = database.run_sql("SELECT k, v::TEXT, till FROM t ORDER BY k")
    assert stored == [(1, "01:30:00", None), (3, "1 day", None)]


async def test_dimension_versions_change_of_case_in_collated_attribute(flow, project_directory):
    project_directory.run_sql(
        "CREATE TABLE t (k INT, v TEXT COLLATE NOCASE, since DATE, till DATE)"
    )
    for row in ("1,oslo,2021-01-01", "1,Oslo,2022-01-01"):
        project_directory.write("in.csv", f"k,v,day\n{row}\n")
        await flow.run(DIMENSION)
    assert project_directory.run_sql("SELECT v FROM t") == [("oslo",), ("Oslo",)]


@pytest.mark.parametrize(
    ("definition", "name"),
    [
        ("p INT REFERENCES parent ON DELETE CASCADE", "child(p)"),
        ("p INT CONSTRAINT fk_a REFERENCES PARENT ON DELETE SET NULL", "fk_a"),
        ("p INT, CONSTRAINT fk_b FOREIGN KEY (p) REFERENCES parent ON DELETE SET DEFAULT", "fk_b"),
    ],
)
async def test_replace_is_rejected_only_if_it_would_change_child_rows(
    flow, project_directory, definition, name
):
    project_directory.run_sql("CREATE TABLE parent (p INTEGER PRIMARY KEY)")
    project_directory.run_sql(f"CREATE TABLE child ({definition})")
    project_directory.write("in.csv", "p\n1\n")
    steps = "a: {read: in.csv}\nb: {write: {connection: dw, table: parent, mode: replace}}\n"
    await flow.run(steps)
    project_directory.run_sql("INSERT INTO child VALUES (1), (1)")
    assert f"foreign key {name} has ON DELETE" in await flow.expect_failure(steps)
    assert project_directory.run_sql("SELECT * FROM child") == [(1,), (1,)]
    await flow.run(steps + "c: {write: {connection: dw, table: child, mode: replace}}")
    assert project_directory.run_sql("SELECT * FROM child") == [(1,)]


async def test_upsert_updates_referenced_duckdb_row(flow, project_directory, open_database):
    database = open_database("duckdb")
    database.run_sql("""
        CREATE TABLE t (k INT PRIMARY KEY, code INT UNIQUE, v TEXT, tag TEXT);
        CREATE INDEX by_tag ON t (tag);
        CREATE TABLE child (k INT REFERENCES t (k));
        INSERT INTO t VALUES (1, 7, 'old', 'x'), (2, 8, 'old', 'x');
        INSERT INTO child VALUES (1)
    """)
    project_directory.write("in.csv", "k,code,v,tag\n1,7,new,x\n2,9,new,y\n3,5,new,z\n")
    await flow.run(UPSERT)
    expected = [(1, 7, "new", "x"), (2, 9, "new", "y"), (3, 5, "new", "z")]
    assert database.run_sql("FROM t ORDER BY k") == expected


@pytest.mark.parametrize("mode", ["mode: append", "mode: upsert, keys: k"])
async def test_write_loads_duckdb_hierarchy_and_redirects_orphan(
    flow, project_directory, open_database, mode
):
    database = open_database("duckdb")
    database.run_sql("CREATE TABLE t (k INT PRIMARY KEY, boss INT REFERENCES t (k))")
    project_directory.write("in.csv", "k,boss\n1,\n2,1\n3,2\n4,99\n")
    errors = await flow.run(f"""
        a: {{read: in.csv}}
        b: {{write: {{connection: dw, table: t, {mode}}}, on_error: redirect}}
        c: {{input: b.errors, write: {{variable: out, columns: [k, error_column]}}}}
    """)
    assert errors == [("4", "boss")]
    assert database.run_sql("FROM t ORDER BY k") == [(1, None), (2, 1), (3, 2)]
