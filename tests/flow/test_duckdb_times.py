"""Infinite and naive timestamps in flows on DuckDB."""

import pytest


@pytest.mark.parametrize("value", ["infinity", "-infinity"])
async def test_infinite_nanosecond_timestamp_fails_read(flow, duckdb_database, value):
    flow.url = duckdb_database.url
    duckdb_database.run_sql(f"CREATE TABLE t AS SELECT '{value}'::TIMESTAMP_NS AS due")
    message = await flow.expect_failure("""
        a: {read: {connection: dw, table: t}}
        b: {write: out.csv}
    """)
    assert f"the column 'due' holds {value}" in message


@pytest.mark.parametrize("column_type", ["datetime", "DT_DBTIMESTAMP2(3)", "DT_DBTIMESTAMP2(7)"])
async def test_naive_time_is_stored_in_session_zone(
    project_directory, duckdb_database, column_type
):
    project_directory.write("in.csv", "due\n2027-01-31 09:00:00\n")
    await project_directory.expect_success(f"""
        connections: {{dw: "{duckdb_database.url}"}}
        transaction: required
        tasks:
          insert:
            sql:
              connection: dw
              query: |
                SET TimeZone = 'Asia/Tokyo';
                CREATE TABLE t (due TIMESTAMPTZ);
                INSERT INTO t VALUES (TIMESTAMP '2027-01-31 09:00:00')
          copy:
            after: [insert]
            delay_validation: true
            flow:
              a: {{read: {{file: in.csv, columns: {{due: "{column_type}"}}}}}}
              b: {{write: {{connection: dw, table: t}}}}
    """)
    stored = duckdb_database.run_sql("SELECT (due AT TIME ZONE 'UTC')::VARCHAR FROM t")
    assert stored == [("2027-01-31 00:00:00",)] * 2
