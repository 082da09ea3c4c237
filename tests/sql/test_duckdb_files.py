"""Writes to attached DuckDB files, and backups of tables with foreign keys."""

from contextlib import closing

import duckdb
import pyarrow as pa
import pytest

from packtrain_sql.duckdb import CONFIG, DuckDb


@pytest.mark.parametrize(
    ("script", "is_attached"),
    [
        ("CREATE TABLE other.t AS SELECT 1 AS n", True),
        ('/* INTO x */ CREATE TABLE IF NOT EXISTS "Other".main.t AS SELECT 1 AS n', True),
        ("CREATE TEMP TABLE x (n INT); USE other; CREATE TABLE t AS SELECT 1 AS n", True),
        ("CREATE TABLE t AS SELECT 1 AS n", False),
        ("USE other; CREATE TABLE dw.t AS SELECT 1 AS n", False),
    ],
)
async def test_commit_is_recorded_in_the_written_database(tmp_path, script, is_attached):
    database = DuckDb(url="duckdb:///dw.duckdb")
    session = await database.open(tmp_path)
    try:
        await session.begin(None)
        await session.execute(f"ATTACH '{tmp_path}/other.duckdb' AS other; {script}")
        receipt = await session.prepare("run", "commit")
        await session.commit()
    finally:
        await session.close()
    assert await database.was_committed(tmp_path, receipt) is True
    assert await database.was_committed(tmp_path, receipt | {"commit": "lost"}) is False
    file = tmp_path / ("other.duckdb" if is_attached else "dw.duckdb")
    with closing(duckdb.connect(file, config=dict(CONFIG))) as connection:
        assert connection.execute("FROM t").fetchall() == [(1,)]


async def test_insert_into_attached_table_commits(duckdb_database, run_in_session, tmp_path):
    async def use_session(session):
        await session.execute(f"ATTACH '{tmp_path}/other.duckdb' AS other")
        batch = pa.record_batch({"n": [1]})
        await session.create_table("other.t", batch.schema, ["n"])
        await session.upsert("other.t", batch, ["n"])

    await run_in_session(duckdb_database, use_session)
    with closing(duckdb.connect(tmp_path / "other.duckdb")) as connection:
        assert connection.execute("FROM t").fetchall() == [(1,)]


async def test_backup_copies_table_that_references_itself(project_directory, duckdb_database):
    duckdb_database.run_sql("""
        CREATE TABLE z (id INT PRIMARY KEY, twice AS (id * 2));
        CREATE TABLE staff (id INT PRIMARY KEY, boss INT REFERENCES staff, z INT REFERENCES z);
        CREATE TABLE a (staff INT REFERENCES staff);
        CREATE VIEW v AS SELECT staff, boss, twice FROM a, staff, z WHERE staff = staff.id;
        INSERT INTO z VALUES (4);
        INSERT INTO staff VALUES (3, NULL, 4);
        INSERT INTO staff VALUES (2, 3, 4);
        INSERT INTO staff VALUES (1, 2, NULL);
        INSERT INTO a VALUES (1)
    """)
    await project_directory.expect_success(f"""
        connections: {{dw: "{duckdb_database.url}"}}
        tasks: {{copy: {{maintenance: {{back_up: dw, to: copy.duckdb}}}}}}
    """)
    with closing(duckdb.connect(project_directory / "copy.duckdb")) as connection:
        assert connection.execute("FROM v").fetchall() == [(1, 2, 8)]
        assert connection.execute("SELECT count(*) FROM staff").fetchall() == [(3,)]
