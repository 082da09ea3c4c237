"""`execute_each` on PostgreSQL, which sends its statements in a pipeline."""

import asyncio
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from packtrain_sql.errors import RejectedRowError


async def test_execute_each_binds_every_type_exactly(postgres_database, run_in_session):
    values = {
        "int8": -(2**63),
        "float8": 0.1 + 0.2,
        "numeric": Decimal("12345678901234567890.000000001"),
        "text": "a'\\\n東",
        "bytea": b"\0\\\xff",
        "bool": False,
        "date": date(1, 1, 1),
        "time": time(1, 2, 3, 4),
        "timestamp": datetime(9999, 12, 31, 1, 2, 3, 4),
        "timestamptz": datetime(2027, 1, 1, tzinfo=UTC),
    }
    postgres_database.run_sql(f"CREATE TABLE t ({', '.join(f'c_{t} {t}' for t in values)})")
    batch = pa.RecordBatch.from_pylist([dict.fromkeys(values), values])
    query = f"INSERT INTO t VALUES ({', '.join('?' * len(values))})"
    await run_in_session(postgres_database, lambda session: session.execute_each(query, batch))
    stored = postgres_database.run_sql("SELECT * FROM t")
    assert stored == [(None,) * len(values), tuple(values.values())]


async def test_execute_each_leaves_session_usable_after_error_or_cancel(
    postgres_database, run_in_session
):
    async def use_session(session):
        await session.begin_attempt()
        batch = pa.record_batch({"n": pa.arange(-4500, 500)})
        with pytest.raises(RejectedRowError, match="division by zero"):
            await session.execute_each("SELECT current_date + 1 / ?", batch)
        await session.end_attempt(keep=False)
        await session.begin_attempt()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await session.execute_each("SELECT pg_sleep(?)", pa.record_batch({"n": [60] * 9}))
        await session.end_attempt(keep=False)
        return (await session.execute("SELECT 1")).values

    assert await run_in_session(postgres_database, use_session) == [(1,)]
