import subprocess
import sys

import duckdb

from packtrain_sql.duckdb import CONFIG

SPILL = """
    SET memory_limit = '30MB'; SET threads = 1;
    CREATE TEMP TABLE big AS SELECT range AS id, md5(range::TEXT) AS hash FROM range(1000000)
"""
PACKAGE = """
connections: {dw: "duckdb:///dw.duckdb"}
tasks:
  query: {sql: {connection: dw, query: SELECT 1}}
"""


async def test_spill_directory_of_killed_process_is_removed(project_directory):
    script = "import duckdb, os, sys; db = duckdb.connect(sys.argv[1]); db.execute(sys.argv[2]); "
    command = [sys.executable, "-c", script + "os._exit(0)", project_directory / "dw.duckdb", SPILL]
    subprocess.run(command, check=True)
    assert list((project_directory / "dw.duckdb.tmp").iterdir())
    await project_directory.expect_success(PACKAGE)
    assert not (project_directory / "dw.duckdb.tmp").exists()


async def test_spill_files_of_open_connection_are_retained(project_directory):
    with duckdb.connect(project_directory / "dw.duckdb", config=dict(CONFIG)) as connection:
        connection.execute(SPILL)
        spill_files = set((project_directory / "dw.duckdb.tmp").iterdir())
        await project_directory.expect_success(PACKAGE)
        assert spill_files <= set((project_directory / "dw.duckdb.tmp").iterdir())
        assert connection.execute("SELECT sum(length(hash)) FROM big").fetchone() == (32_000_000,)
