"""Behind a transaction pooler, the next client of a server connection finds no session state."""

from decimal import Decimal

import pyarrow as pa
import pytest

from packtrain_sql.errors import DatabaseError

SESSION_STATE = """
    SELECT name || ' = ' || setting FROM pg_settings
    WHERE name NOT IN ('application_name', 'client_encoding')
    UNION ALL SELECT relname FROM pg_class WHERE relpersistence = 't'
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT name FROM pg_prepared_statements
"""


async def test_read_only_and_output_formats_end_with_transaction(
    postgres_database, pooled_database, run_in_session, read_table
):
    postgres_database.run_sql(f"""
        CREATE SEQUENCE numbers;
        ALTER DATABASE {postgres_database.url.rpartition("/")[2]} SET extra_float_digits = 0
    """)
    initial_state = pooled_database.run_sql(SESSION_STATE)

    async def read_and_write(session):
        with pytest.raises(DatabaseError, match="read-only transaction"):
            await session.execute("SELECT nextval('numbers')")
        with pytest.raises(DatabaseError, match="read-only transaction"):
            await session.execute("BEGIN; SELECT nextval('numbers'); COMMIT")
        with pytest.raises(DatabaseError, match="read-only transaction"):
            await read_table(session, "SELECT nextval('numbers')")
        return await read_table(session, "SELECT 0.1::float8 + 0.2::float8 AS total")

    table = await run_in_session(
        pooled_database, read_and_write, settings={"read_only": True}, writes=False
    )
    assert table.to_pylist() == [{"total": 0.1 + 0.2}]
    assert pooled_database.run_sql(SESSION_STATE) == initial_state


@pytest.mark.parametrize("autocommit", [False, True])
async def test_upsert_leaves_no_staging_table(pooled_database, run_in_session, autocommit):
    pooled_database.run_sql("CREATE TABLE t (id int, amount numeric(10,2))")
    initial_state = pooled_database.run_sql(SESSION_STATE)

    async def upsert_amount(amount):
        batch = pa.record_batch({"id": [1], "amount": [Decimal(amount)]})
        await run_in_session(
            pooled_database,
            lambda session: session.upsert("t", batch, ["id"]),
            autocommit=autocommit,
        )

    await upsert_amount("1.25")
    assert pooled_database.run_sql(SESSION_STATE) == initial_state
    pooled_database.run_sql("ALTER TABLE t ALTER amount TYPE numeric(12,4)")
    await upsert_amount("1.2345")
    assert pooled_database.run_sql("TABLE t") == [(1, Decimal("1.2345"))]


async def test_state_of_script_ends_with_its_task(pooled_database, run_in_session):
    initial_state = pooled_database.run_sql(SESSION_STATE)
    script = """
        SET work_mem = '77MB';
        CREATE TEMPORARY TABLE scratch AS SELECT current_setting('work_mem') AS setting;
        PREPARE select_one AS SELECT 1;
        SELECT pg_advisory_lock(1);
        CREATE TABLE t AS TABLE scratch
    """
    await run_in_session(pooled_database, lambda session: session.execute(script))
    assert pooled_database.run_sql(SESSION_STATE) == initial_state
    assert pooled_database.run_sql("TABLE t") == [("77MB",)]
