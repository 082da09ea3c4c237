"""A load into PostgreSQL, where many batches share one COPY."""

import asyncio

import pytest

ROW_COUNT = 60_000


@pytest.fixture
def db(flow, project_directory, postgres_database):
    flow.url = postgres_database.url
    postgres_database.run_sql(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, n INT CHECK (n != 7), note TEXT)"
    )
    return postgres_database


def write_rows(project_directory, overrides):
    """Write the input file. `overrides` maps row numbers to their `id,n` fields."""
    lines = (f"{overrides.get(number, f'{number},1')},{'x' * 40}\n" for number in range(ROW_COUNT))
    project_directory.write("in.csv", "id,n,note\n" + "".join(lines))


READ = "a: {read: {file: in.csv, batch_rows: 9000, columns: {id: int, n: int}}}"
INVALID_ROWS = {
    3: "3,7",
    40_000: "5,1",
    40_001: f"40001,{2**40}",
    ROW_COUNT - 1: f"{ROW_COUNT - 1},7",
}


@pytest.mark.parametrize("autocommit", ["false", "true"])
async def test_streaming_redirects_rejected_rows_and_writes_others_once(
    flow, project_directory, db, autocommit
):
    write_rows(project_directory, INVALID_ROWS)
    errors = await flow.run(f"""
        {READ}
        b: {{write: {{connection: dw, table: t, autocommit: {autocommit}}}, on_error: redirect}}
        written: {{count: n}}
        c: {{input: b.errors, select: [error_line]}}
        d: {{write: {{variable: out}}}}
    """)
    assert errors == [(number + 2,) for number in INVALID_ROWS]
    assert flow.variables["n"] == ROW_COUNT - len(INVALID_ROWS)
    total = sum(range(ROW_COUNT)) - sum(INVALID_ROWS)
    assert db.run_sql("SELECT count(*), sum(id) FROM t") == [(ROW_COUNT - len(INVALID_ROWS), total)]


@pytest.mark.parametrize("number", INVALID_ROWS)
async def test_streaming_names_rejected_row_and_rolls_back(flow, project_directory, db, number):
    write_rows(project_directory, {number: INVALID_ROWS[number]})
    message = await flow.expect_failure(f"{READ}\nb: {{write: {{connection: dw, table: t}}}}")
    assert message.startswith(f"step 'b': in.csv, line {number + 2}")
    assert db.run_sql("SELECT count(*) FROM t") == [(0,)]


async def test_streaming_from_child_process_uses_parent_session(flow, project_directory, db):
    write_rows(project_directory, {50_000: "5,1"})
    steps = f"{READ}\nb: {{write: {{connection: dw, table: t}}, on_error: redirect}}\n"
    project_directory.write(
        "child.yaml", flow.build_package(steps + "c: {input: b.errors, count: n}")
    )
    await project_directory.expect_success(
        "tasks: {child: {package: {file: child.yaml, executor: process}}}"
    )
    assert db.run_sql("SELECT count(*) FROM t") == [(ROW_COUNT - 1,)]


async def test_streaming_is_cancellable_while_waiting_for_lock(
    flow, project_directory, db, runtime
):
    write_rows(project_directory, {})
    file = project_directory.write(
        "p.yaml", flow.build_package(f"{READ}\nb: {{write: {{connection: dw, table: t}}}}")
    )
    with db.connect() as other_connection, other_connection.transaction(force_rollback=True):
        other_connection.execute("INSERT INTO t VALUES (20000, 1, '')")
        run = await runtime.start(file)
        waiting_query = (
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event"
        )
        while not await asyncio.to_thread(db.run_sql, f"{waiting_query} = 'transactionid'"):
            pass
        run.cancel()
        assert (await run.wait()).status == "cancelled"
    assert db.run_sql("SELECT count(*) FROM t") == [(0,)]


async def test_streaming_reads_server_notices_during_load(flow, db):
    """The data in each direction exceeds the socket buffers."""
    db.run_sql("""
        CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE INFO '%', NEW.note; NEW.note = ''; RETURN NEW; END $$;
        CREATE TRIGGER tell BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION tell()
    """)
    flow.project_directory.write(
        "in.csv", "id,note\n" + "".join(f"{n},{'x' * 40_000}\n" for n in range(500))
    )
    await asyncio.wait_for(
        flow.run("a: {read: in.csv}\nb: {write: {connection: dw, table: t}}"), 30
    )
    assert db.run_sql("SELECT count(*) FROM t") == [(500,)]


async def test_streaming_fails_without_driver_logs_on_lost_connection(
    flow, project_directory, db, caplog
):
    db.run_sql("ALTER TABLE t ADD CHECK (id != 9 OR pg_terminate_backend(pg_backend_pid()))")
    write_rows(project_directory, {})
    message = await flow.expect_failure(f"{READ}\nb: {{write: {{connection: dw, table: t}}}}")
    assert message.startswith("step 'b'")
    assert "connection" in message
    assert not [record for record in caplog.records if record.name.startswith("psycopg")]
    assert db.run_sql("SELECT count(*) FROM t") == [(0,)]
