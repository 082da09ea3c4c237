import os
import subprocess
import time
from contextlib import closing

import duckdb
import pytest

from packtrain import DefinitionError
from support.databases import find_postgres_bin_directory

DAY = 86400


def build_package(settings, url="sqlite:///dw.db", keys="", connection=""):
    return f"""
        connections: {{dw: {{url: "{url}", {connection}}}}}
        tasks:
          work: {{maintenance: {{{settings}}}, {keys}}}
    """


def populate_database(database):
    database.run_sql("CREATE TABLE t (id INT PRIMARY KEY, name TEXT)")
    numbers = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 1000)"
    database.run_sql(f"INSERT INTO t {numbers} SELECT n, 'name ' || n FROM r")


def write_backup(project_directory, name, age_days, content="x"):
    file = project_directory.write(f"backups/{name}", content)
    os.utime(file, (time.time() - age_days * DAY,) * 2)


def list_backups(project_directory):
    return sorted(file.name for file in (project_directory / "backups").iterdir())


@pytest.mark.parametrize("executor", ["coroutine", "process"])
async def test_maintenance_plan_runs_as_child_package(project_directory, executor):
    project_directory.run_sql("CREATE TABLE t AS SELECT zeroblob(500000) AS waste")
    write_backup(project_directory, "dw_old.db", 30)
    project_directory.write(
        "plan.yaml",
        """
        parameters: {stamp: {type: string, required: true}}
        order: serial
        tasks:
          check: {maintenance: {check_integrity: dw}}
          reindex: {maintenance: {reindex: dw}}
          statistics: {maintenance: {update_statistics: dw}}
          shrink: {maintenance: {shrink: dw}}
          back_up: {maintenance: {back_up: dw, to: {expr: '"backups/dw_" + @stamp + ".db"'}}}
          clean_up: {after: [back_up], maintenance: {clean_up: backups/dw_*.db, older_than: 14d}}
        """,
    )
    await project_directory.expect_success(
        f"""
        connections: {{dw: "sqlite:///dw.db"}}
        tasks:
          load: {{sql: {{connection: dw, query: UPDATE t SET waste = 7}}}}
          plan:
            after: [load]
            package: {{file: plan.yaml, parameters: {{stamp: new}}, executor: {executor}}}
        """
    )
    assert list_backups(project_directory) == ["dw_new.db"]
    assert project_directory.run_sql("SELECT * FROM t", database="backups/dw_new.db") == [(7,)]
    assert project_directory.run_sql("SELECT tbl FROM sqlite_stat1 WHERE tbl = 't'") == [("t",)]
    assert (project_directory / "dw.db").stat().st_size < 100_000
    assert (project_directory / "backups/dw_new.db").stat().st_mode & 0o077 == 0


async def test_backup_includes_write_ahead_log(project_directory, sqlite_database):
    with closing(sqlite_database.connect()) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 1 AS n")
        await project_directory.expect_success(
            build_package("back_up: dw, to: backups/a.db", sqlite_database.url)
        )
    assert list_backups(project_directory) == ["a.db"]
    assert project_directory.run_sql("SELECT * FROM t", database="backups/a.db") == [(1,)]


async def test_failed_backup_preserves_previous_backup(project_directory, sqlite_database):
    write_backup(project_directory, "a.db", 1, "yesterday")
    settings = "back_up: dw, to: backups/a.db"
    assert "does not exist" in await project_directory.expect_failure(
        build_package(settings, sqlite_database.url)
    )
    populate_database(sqlite_database)
    assert "onto itself" in await project_directory.expect_failure(
        build_package("back_up: dw, to: database.db", sqlite_database.url)
    )
    with closing(sqlite_database.connect()) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        await project_directory.expect_failure(
            build_package(settings, sqlite_database.url, "timeout: 100ms")
        )
    assert (list_backups(project_directory), project_directory.read("backups/a.db")) == (
        ["a.db"],
        "yesterday",
    )


async def test_duckdb_backup_works_on_read_only_connection(project_directory, duckdb_database):
    populate_database(duckdb_database)
    settings = 'back_up: dw, to: "backups/it\'s.duckdb"'
    await project_directory.expect_success(
        build_package(settings, duckdb_database.url, connection="read_only: true")
    )
    await project_directory.expect_success(
        build_package("update_statistics: dw", duckdb_database.url)
    )
    assert list_backups(project_directory) == ["it's.duckdb"]
    with duckdb.connect(project_directory / "backups/it's.duckdb") as copy:
        assert copy.execute("SELECT count(*) FROM t").fetchall() == [(1000,)]


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
async def test_integrity_check_detects_corrupt_file(request, project_directory, kind):
    database = request.getfixturevalue(f"{kind}_database")
    populate_database(database)
    await project_directory.expect_success(build_package("check_integrity: dw", database.url))
    (file,) = project_directory.path.glob("database.*")
    content = file.read_bytes()
    offset = content.rindex(b"name 5") if kind == "duckdb" and b"name 5" in content else None
    offset = offset or (len(content) - 4096 if kind == "sqlite" else 12288 + 262144 + 100)
    file.write_bytes(content[:offset] + b"\xff" * 16 + content[offset + 16 :])
    assert "'dw' is damaged" in await project_directory.expect_failure(
        build_package("check_integrity: dw", database.url)
    )


async def test_postgres_supports_tuning_and_integrity_check(project_directory, postgres_database):
    database = postgres_database
    populate_database(database)
    storage = "SELECT pg_relation_filenode('t'), pg_relation_filenode('t_pkey')"
    (before,) = database.run_sql(storage)
    await project_directory.expect_success(build_package("reindex: dw", database.url))
    assert database.run_sql(storage)[0][1] != before[1]
    await project_directory.expect_success(build_package("shrink: dw", database.url))
    assert database.run_sql(storage)[0][0] != before[0]
    await project_directory.expect_success(build_package("update_statistics: dw", database.url))
    assert database.run_sql("SELECT count(*) FROM pg_stats WHERE tablename = 't'") == [(2,)]

    check = build_package("check_integrity: dw", database.url)
    assert "CREATE EXTENSION amcheck" in (await project_directory.validate(check))[0].message
    database.run_sql("CREATE EXTENSION amcheck")
    await project_directory.expect_success(check)
    ready = "UPDATE pg_index SET indisready = {} WHERE indexrelid = 't_pkey'::regclass"
    for step in (ready.format(False), "INSERT INTO t VALUES (0, 'unindexed')", ready.format(True)):
        database.run_sql(step)
    assert "'dw' is damaged" in await project_directory.expect_failure(check)


async def test_pg_dump_password_is_not_in_arguments(
    project_directory, postgres_database, monkeypatch
):
    populate_database(postgres_database)
    postgres_database.run_sql("CREATE ROLE keeper SUPERUSER LOGIN PASSWORD 'hunter2'")
    bin_directory = find_postgres_bin_directory()
    wrapper_script = f'#!/bin/sh\necho "$@" > "{project_directory.path}/arguments"\nexec "{bin_directory}/pg_dump" "$@"\n'
    project_directory.write("bin/pg_dump", wrapper_script).chmod(0o755)
    monkeypatch.setenv("PATH", str(project_directory / "bin"))
    url = postgres_database.url.replace("postgres@", "keeper:hunter2@")
    await project_directory.expect_success(build_package("back_up: dw, to: backups/dw.dump", url))
    assert "keeper" in project_directory.read("arguments")
    assert "hunter2" not in project_directory.read("arguments")
    restore = [bin_directory / "pg_restore", "--file=-", project_directory / "backups/dw.dump"]
    assert b"1000\tname 1000" in subprocess.run(restore, capture_output=True, check=True).stdout

    project_directory.write("bin/pg_dump", "#!/bin/sh\necho disk full >&2\nexit 1\n")
    assert "disk full" in await project_directory.expect_failure(
        build_package("back_up: dw, to: backups/next.dump", url)
    )
    project_directory.write("bin/pg_dump", "#!/bin/sh\nexec /bin/sleep 600\n")
    await project_directory.expect_failure(
        build_package("back_up: dw, to: backups/next.dump", url, "timeout: 200ms")
    )
    assert list_backups(project_directory) == ["dw.dump"]


@pytest.mark.parametrize(("kind", "action"), [("duckdb", "reindex"), ("odbc", "shrink")])
async def test_validation_rejects_unsupported_action(request, project_directory, kind, action):
    (problem,) = await project_directory.validate(
        build_package(f"{action}: dw", request.getfixturevalue(f"{kind}_database").url)
    )
    assert f"has no '{action}'" in problem.message


async def test_clean_up_deletes_old_matches_except_newest(project_directory):
    for name, age_days in {"dw_1.db": 40, "dw_2.db": 30, "dw_3.db": 20, "notes.txt": 99}.items():
        write_backup(project_directory, name, age_days)
    write_backup(project_directory, "dw_empty.db", 1, "")
    (project_directory / "backups/dw_folder.db").mkdir()
    retained = ["dw_3.db", "dw_empty.db", "dw_folder.db", "notes.txt"]
    await project_directory.expect_success(
        build_package("clean_up: backups/dw_*.db, older_than: 7d, keep: 2")
    )
    assert list_backups(project_directory) == ["dw_2.db", *retained]
    await project_directory.expect_success(
        build_package("clean_up: backups/dw_*.db, older_than: 7d")
    )
    assert list_backups(project_directory) == retained
    assert "project's own files" in await project_directory.expect_failure(
        build_package("clean_up: '*.db', older_than: 7d")
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("clean_up: backups/*.db", "'older_than'"),
        ("clean_up: backups/*.db, older_than: 14", "14 is seconds"),
        ("clean_up: backups/*, older_than: 14d", "part of a name"),
        ("back_up: dw", "'to'"),
        ("shrink: dw, reindex: dw", "exactly one"),
    ],
)
async def test_invalid_settings_raise_definition_error(project_directory, settings, message):
    with pytest.raises(DefinitionError, match=message):
        await project_directory.run(build_package(settings))
