"""Advisory locks that serialize the loads which read a table before they write it.

They last until the transaction ends, and block no reader and no other application's writer.
"""

import asyncio
from collections.abc import Awaitable, Callable

from packtrain.contracts.database_session import QueryResult
from packtrain_sql.errors import DatabaseError

# The first key is "pktr" in ASCII. A table that does not exist yet is locked by its name.
_KEY = "1886090354, coalesce(to_regclass(name)::oid::int4, hashtext(name))"
_NAME = "(SELECT ?::text AS name) AS requested"

_TRY_LOCK = f"""
    SELECT pg_try_advisory_xact_lock({_KEY})::int4, current_setting('transaction_isolation')
    FROM {_NAME}
"""
_LOCK = f"SELECT 1 FROM {_NAME}, pg_advisory_xact_lock({_KEY})"
_POLL_INTERVAL = 0.05


async def lock_table(
    run_command: Callable[..., Awaitable[QueryResult]],
    table: str,
    pause: Callable[[float], Awaitable[None]],
) -> None:
    """Lock the quoted `table`. `pause` frees the task's slot, which the lock's owner may need."""
    ((is_locked, isolation),) = (await run_command(_TRY_LOCK, table)).values
    if is_locked:
        return
    if isolation == "repeatable read":
        raise DatabaseError(
            f"another transaction is loading {table}, and with isolation repeatable_read this one "
            "would not see its rows; use read_committed, or give the transaction 'retries'"
        )
    # The wait is on the server, so that its deadlock detection sees it.
    request = asyncio.ensure_future(run_command(_LOCK, table))
    try:
        while not request.done():
            await pause(_POLL_INTERVAL)
    finally:
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)
    try:
        request.result()
    except DatabaseError as error:
        if "deadlock" in str(error):
            error.args = (
                f"cannot lock {table}: {error}; load the tables of parallel transactions in the "
                "same order, or give the transactions 'retries'",
            )
        raise
