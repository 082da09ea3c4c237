"""Recovery of the status of a commit after a crash or a lost connection."""

import asyncio
import time
from typing import Any

from packtrain_sql.errors import DatabaseError
from packtrain_sql.session.interface import SqlSession

_POLL_INTERVAL = 0.05

# A server can reuse a transaction ID after a crash. A crash also resets these statistics, which a
# clean restart preserves, so their reset time (stored as `era`) detects it.
_IDENTITY_QUERY = """
    SELECT system_identifier::text, extract(epoch FROM stats_reset)::text, pg_is_in_recovery()
    FROM pg_catalog.pg_control_system(), pg_catalog.pg_stat_archiver
"""

# A write through a foreign table assigns no local transaction id, so one is assigned here. The
# locks reveal such a write, also behind a view, a trigger or a partition.
TRANSACTION_ID_QUERY = """
    SELECT CASE WHEN is_foreign THEN pg_current_xact_id() ELSE pg_current_xact_id_if_assigned()
        END::text, is_foreign
    FROM (
        SELECT CASE WHEN EXISTS (SELECT FROM pg_catalog.pg_foreign_table) THEN EXISTS (
            SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_foreign_table ON ftrelid = relation
            WHERE pid = pg_backend_pid() AND mode != 'AccessShareLock'
        ) ELSE false END AS is_foreign
        OFFSET 0
    ) AS writes
"""


async def get_server_identity(session: SqlSession) -> dict[str, Any]:
    """Return the `cluster` and `era` of a receipt, or nothing for a standby or if access is denied.

    `session` must not be in a transaction, which a denied query would abort.
    """
    try:
        result = await session.execute(_IDENTITY_QUERY)
    except DatabaseError:
        return {}
    cluster, era, is_standby = result.values[0]
    if is_standby:
        return {}
    return {"cluster": cluster, "era": era}


async def get_commit_status(receipt: Any, session: SqlSession, *, timeout: float) -> bool | None:  # noqa: ASYNC109
    """Return whether the transaction of `receipt` committed, or None if that is unknown.

    Wait up to `timeout` seconds for a transaction that is still in progress.
    """
    identity = await get_server_identity(session)
    if not identity or identity["cluster"] != receipt.get("cluster"):
        return None
    deadline = time.monotonic() + timeout
    while (status := await _query_status(receipt["transaction"], session)) == "in progress":
        if time.monotonic() > deadline:
            return None
        await asyncio.sleep(_POLL_INTERVAL)
    if status == "committed" and identity["era"] == receipt["era"]:
        return True
    # Foreign servers commit first, so they may have committed although this server has not.
    if status == "aborted" and not receipt.get("foreign"):
        return False
    return None


async def _query_status(transaction_id: str, session: SqlSession) -> Any:
    try:
        result = await session.execute("SELECT pg_xact_status(?::xid8)", [transaction_id])
    except DatabaseError as error:
        # An ID that the server has not yet assigned was lost in a crash before it could commit.
        if "is in the future" in str(error):
            return "aborted"
        return None
    return result.values[0][0]
