"""The `dimension` step."""

import pytest

LOAD = """
    a: {read: {file: in.csv, columns: {day: date}, null_values: "-"}}
    dim:
      dimension: {connection: dw, table: dim, keys: code, type1: name, type2: city,
                  from: since, to: till, current: is_current, %s}
      on_error: redirect
    bad: {input: dim.errors, write: {variable: out, columns: [error_line, error_column]}}
"""


def create_table(db, period_type="DATE", check=""):
    db.run_sql(
        f"CREATE TABLE dim (code VARCHAR(9), name VARCHAR(9), city VARCHAR(9) {check}, "
        f"since {period_type}, till {period_type}, is_current INT)"
    )


def read_versions(db):
    rows = db.run_sql("SELECT * FROM dim ORDER BY code, since")
    return [" ".join(str(value)[:10] for value in row) for row in rows]


async def load_rows(flow, *rows, settings="effective: day"):
    flow.project_directory.write("in.csv", "\n".join(["code,name,city,day", *rows]))
    return await flow.run(LOAD % settings)


async def test_dimension_overwrites_type1_versions_type2_and_is_idempotent(flow, db):
    create_table(db)
    await load_rows(flow, "a,Ann,Oslo,2020-01-01", "b,Bo,-,2020-01-01")
    rows = "a,Anna,Kyiv,2022-01-01", "a,Ann,Riga,2021-01-01", "b,Bo,-,2021-01-01"
    for changed_count in (1, 0):
        assert await load_rows(flow, *rows) == []
        assert flow.counts.get("dim.changed", 0) == changed_count
        assert read_versions(db) == [
            "a Anna Oslo 2020-01-01 2021-01-01 0",
            "a Anna Riga 2021-01-01 2022-01-01 0",
            "a Anna Kyiv 2022-01-01 None 1",
            "b Bo None 2020-01-01 None 1",
        ]


@pytest.mark.parametrize("period_type", ["DATE", "TIMESTAMP", "TEXT"])
async def test_dimension_without_effective_uses_last_row_of_key(flow, sqlite_database, period_type):
    flow.url = sqlite_database.url
    create_table(sqlite_database, period_type)
    for _ in range(2):
        await load_rows(flow, "a,Ann,Oslo,", "a,Ann,Riga,", settings="")
        assert sqlite_database.run_sql("SELECT city, till FROM dim") == [("Riga", None)]


async def test_dimension_handles_open_end_correction_and_invalid_rows(flow, db):
    create_table(db, "TIMESTAMP", "CHECK (city != 'Mars')")
    settings = f"effective: day, open_end: 9999-12-31, autocommit: {db.kind == 'duckdb'}"
    await load_rows(flow, "a,Ann,Oslo,2020-01-01", "b,Bo,Rome,2020-01-01", settings=settings)
    await load_rows(flow, "a,Ann,Rigo,2021-01-01", settings=settings)
    rows = ["a,Ann,Riga,2021-01-01", "a,Ann,Late,2020-06-01", "b,Bo,Mars,2022-01-01"]
    errors = await load_rows(flow, *rows, "-,No,Key,2022-01-01", "c,No,Day,", settings=settings)
    assert sorted(line for line, _ in errors) == [3, 4, 5, 6]
    assert "since" not in dict(errors).values()  # which is no column of the file
    assert read_versions(db) == [
        "a Ann Oslo 2020-01-01 2021-01-01 0",
        "a Ann Riga 2021-01-01 9999-12-31 1",
        "b Bo Rome 2020-01-01 9999-12-31 1",
    ]


async def test_dimension_with_only_type1_needs_no_period(flow, project_directory):
    project_directory.run_sql("CREATE TABLE dim (key INTEGER PRIMARY KEY, id INT, name TEXT)")
    steps = """
        a: {read: in.csv}
        b: {dimension: {connection: dw, table: dim, keys: id, type1: {name: label}}}
    """
    for rows in ("5,old\n6,same", "6,same\n5,new\n7,more"):
        project_directory.write("in.csv", f"id,label\n{rows}")
        await flow.run(steps)
    assert project_directory.run_sql("SELECT * FROM dim") == [
        (1, 5, "new"),
        (2, 6, "same"),
        (3, 7, "more"),
    ]


async def test_dimension_ignores_normalization_by_the_database(flow, project_directory, db):
    db.run_sql("CREATE TABLE dim (code CHAR(5), id UUID, city CHAR(9), since DATE, till DATE)")
    steps = """
        a: {read: {file: in.csv, columns: {day: date}}}
        b:
          dimension: {connection: dw, table: dim, keys: [code, id], type2: city,
                      from: since, to: till, effective: day}
    """
    key = "a,A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"
    for row in ("Oslo,2020-01-01", "Oslo,2021-01-01", "Riga,2022-01-01"):
        project_directory.write("in.csv", f"code,id,city,day\n{key},{row}")
        await flow.run(steps)
    rows = db.run_sql("SELECT trim(city), CAST(till AS TEXT) FROM dim ORDER BY since")
    assert list(map(tuple, rows)) == [("Oslo", "2022-01-01"), ("Riga", None)]


@pytest.mark.usefixtures("tokyo_time_zone")
async def test_dimension_default_time_is_zone_independent_and_nan_is_unchanged(
    flow, postgres_database
):
    flow.url = postgres_database.url
    postgres_database.run_sql(
        "CREATE TABLE dim (id INT, x FLOAT8, since TIMESTAMPTZ, till TIMESTAMPTZ)"
    )
    for _ in range(2):
        await flow.run("""
            a: {read: {connection: dw, query: "SELECT 1 AS id, 'NaN'::float8 AS x"}}
            b: {dimension: {connection: dw, table: dim, keys: id, type2: x, from: since, to: till}}
        """)
    assert postgres_database.run_sql(
        "SELECT since BETWEEN now() - interval '30 min' AND now() FROM dim"
    ) == [(True,)]
