"""The description of a query's result through psycopg."""

from typing import Any

import psycopg
import pyarrow as pa

from packtrain_sql.postgres.errors import translate_errors
from packtrain_sql.postgres.result_schema import RunCommand, describe_result


async def describe_query(
    connection: psycopg.AsyncConnection[Any], run_command: RunCommand, query: str
) -> tuple[pa.Schema, str]:
    """Return the result of `describe_result` for `query`. Call it in the same way."""
    with translate_errors():
        cursor = await connection.execute(f"SELECT * FROM ({query}\n) AS query LIMIT 0")
    description = cursor.description or []
    assert cursor.pgresult is not None
    type_ids = [column.type_code for column in description]
    modifiers = list(map(cursor.pgresult.fmod, range(len(description))))
    names = [column.name for column in description]
    return await describe_result(
        query, names, type_ids, modifiers, run_command=run_command, run_query=run_command
    )
