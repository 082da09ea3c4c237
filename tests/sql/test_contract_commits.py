"""Commit receipts, from which a resume determines whether a transaction committed."""

import json
from contextlib import suppress

import pytest

from packtrain import Package, Task
from packtrain_sql.errors import DatabaseError


@pytest.fixture
async def settings(database, runtime):
    captured = []

    async def capture_settings(ctx):
        captured.append(await ctx.connection_settings("dw"))

    database.run_sql("CREATE TABLE t (n INT PRIMARY KEY)")
    await runtime.run(
        Package(name="p", connections={"dw": database.url}, tasks={"t": Task(capture_settings)})
    )
    return captured[0]


async def run_transaction(settings, project_directory, script, commit, *, should_commit):
    session = await settings.open(project_directory)
    try:
        await session.begin(None)
        await session.execute(script)
        receipt = json.loads(json.dumps(await session.prepare("run", commit)))
        if should_commit:
            await session.commit()
        return receipt
    finally:
        await session.close()


async def test_receipt_distinguishes_commit_from_rollback(database, settings, tmp_path):
    steps = [
        ("INSERT INTO t VALUES (1)", False),
        ("CREATE TABLE u (n INT)", True),
        ("INSERT INTO t VALUES (2)", False),
        ("INSERT INTO t VALUES (3)", True),
    ]
    for number, (script, should_commit) in enumerate(steps):
        receipt = await run_transaction(
            settings, tmp_path, script, f"c{number}", should_commit=should_commit
        )
        assert receipt is not None
        expected_status = None if database.kind == "odbc" else should_commit
        assert await settings.was_committed(tmp_path, receipt) is expected_status
    assert database.run_sql("SELECT * FROM t") == [(3,)]
    if database.kind in ("sqlite", "duckdb"):
        assert database.run_sql("SELECT * FROM packtrain_commits") == [("run", "c3")]
        settings.resolve_file(tmp_path).unlink()
        assert await settings.was_committed(tmp_path, receipt) is None


async def test_prepare_returns_no_receipt_without_changes(database, settings, tmp_path):
    receipt = await run_transaction(
        settings, tmp_path, "DELETE FROM t; SELECT 1", "c", should_commit=True
    )
    assert (receipt is None) == (database.kind != "odbc")


async def test_suppressed_error_prevents_partial_commit(database, run_in_session):
    database.run_sql("CREATE TABLE t (n INT PRIMARY KEY)")
    fatal = "INSERT OR ROLLBACK" if database.kind == "sqlite" else "INSERT"

    async def use_session(session):
        await session.execute("INSERT INTO t VALUES (1)")
        for script in (f"{fatal} INTO t VALUES (1)", "INSERT INTO t VALUES (2)"):
            with suppress(DatabaseError):
                await session.execute(script)

    with pytest.raises(Exception, match=r"aborted|rolled the transaction back"):
        await run_in_session(database, use_session)
    assert database.run_sql("SELECT * FROM t") == []


async def test_missing_table_does_not_end_new_transaction(database, settings, tmp_path):
    session = await settings.open(tmp_path)
    try:
        assert await session.table_schema("absent") is None
        for number in (1, 2):
            await session.begin(None)
            assert await session.table_schema("absent") is None
            await session.execute("INSERT INTO t VALUES (?)", [number])
            assert await session.table_schema("absent") is None
            await session.commit()
    finally:
        await session.close()
    assert database.run_sql("SELECT n FROM t ORDER BY n") == [(1,), (2,)]
