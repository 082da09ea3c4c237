"""Deletes expired history, in batches that are small enough not to delay other writers."""

import json
import time
from collections.abc import Sequence

from packtrain.state.database import StateDatabase
from packtrain.state.journal.queries import (
    HAS_UNPROCESSED_INPUT,
    IN_PROGRESS_STATUSES,
    IS_OPEN,
    TIMING_SAMPLE_COUNT,
)

BATCH_ROW_COUNT = 2_000

MAX_CURSOR_WAIT = 30 * 86400
"""The seconds beyond its expiry for which a run is kept until named subscribers have handled it."""

_IS_AHEAD_OF_CURSOR = """(subscriptions.project IS NULL OR subscriptions.project = old.project)
    AND position < (SELECT max(id) FROM journal WHERE run = old.id)"""

# A join reads the table once. A subquery for each retained failure would take quadratic time.
_FAILURES_WITH_LATER_SUCCESS = """SELECT number FROM runs JOIN (
        SELECT identity, inputs, max(number) AS last FROM runs WHERE status = 'succeeded'
        AND inputs IN (SELECT inputs FROM runs WHERE status != 'succeeded')
        GROUP BY identity, inputs
    ) USING (identity, inputs) WHERE status != 'succeeded' AND number < last"""

# Retained at any age: the runs that give timings, a job's open runs, runs with unprocessed input,
# and a failure that was not abandoned and has no later success with the same inputs.
_EXPIRED_RUNS = f"""SELECT id FROM runs AS old
    WHERE status = 'pruned' OR (((status = 'abandoned' OR attempt = 0) AND finished < ?1) OR (
        coalesce(finished, started) < ?1
        AND NOT ({IS_OPEN}) AND status NOT IN {IN_PROGRESS_STATUSES}
        AND EXISTS (
            SELECT 1 FROM runs WHERE identity = old.identity AND status = 'succeeded'
            AND number > old.number LIMIT 1 OFFSET {TIMING_SAMPLE_COUNT - 1}
        )
        AND (status = 'succeeded' OR number IN ({_FAILURES_WITH_LATER_SUCCESS}))
    )) AND NOT ({HAS_UNPROCESSED_INPUT}) AND (
        coalesce(finished, started) < ?1 - {MAX_CURSOR_WAIT}
        OR NOT EXISTS (SELECT 1 FROM subscriptions WHERE {_IS_AHEAD_OF_CURSOR})
    )
    ORDER BY number LIMIT 500"""

_EXPIRY_CONDITIONS_BY_TABLE = frozendict(
    skips="last < ?", signals="created < ?", outbox="created < ? AND status != 'pending'"
)
_IS_UNUSED_CURSOR = """NOT EXISTS (SELECT 1 FROM signals WHERE name = signal_cursors.name)
    AND NOT EXISTS (SELECT 1 FROM waits WHERE signal = signal_cursors.name AND outcome IS NULL)"""


async def prune_run_batch(database: StateDatabase, retention_seconds: float) -> bool:
    """Delete one batch of the runs older than `retention_seconds`. Return False if none is left."""
    rows = await database.execute(_EXPIRED_RUNS, (time.time() - retention_seconds,))
    run_ids = [run_id for (run_id,) in rows]
    if not run_ids:
        return False
    placeholders = ", ".join("?" * len(run_ids))
    await _record_gaps(database, run_ids)
    # Queries ignore pruned runs, so marking them first hides a partly deleted run from readers.
    await database.execute(
        f"UPDATE runs SET status = 'pruned' WHERE id IN ({placeholders})", run_ids
    )
    await _keep_last_id(database, run_ids)
    await database.execute(
        f"DELETE FROM journal WHERE id IN (SELECT id FROM journal WHERE run IN ({placeholders}) "
        f"LIMIT {BATCH_ROW_COUNT})",
        run_ids,
    )
    await database.execute(
        f"DELETE FROM runs WHERE id IN ({placeholders}) "
        "AND NOT EXISTS (SELECT 1 FROM journal WHERE run = runs.id)",
        run_ids,
    )
    return True


async def _record_gaps(database: StateDatabase, run_ids: Sequence[str]) -> None:
    """Record in each cursor the last event of `run_ids` that it has not reached."""
    await database.execute(
        f"""UPDATE subscriptions SET gap_end = max(gap_end, coalesce((
            SELECT max((SELECT max(id) FROM journal WHERE run = old.id)) FROM runs AS old
            WHERE old.id IN (SELECT value FROM json_each(?)) AND {_IS_AHEAD_OF_CURSOR}
        ), 0))""",
        (json.dumps(run_ids),),
    )


async def _keep_last_id(database: StateDatabase, run_ids: Sequence[str]) -> None:
    """Replace the journal's last row with a tombstone if it belongs to one of `run_ids`.

    SQLite would otherwise reuse its id, which is the sequence number of an event.
    """
    last_id = "(SELECT max(id) FROM journal)"
    await database.execute(
        "UPDATE journal SET run = '', event = 'tombstone', body = '{}' "
        f"WHERE id = {last_id} AND run IN (SELECT value FROM json_each(?))",
        (json.dumps(run_ids),),
    )
    await database.execute(f"DELETE FROM journal WHERE run = '' AND id < {last_id}")


async def prune_side_tables(database: StateDatabase, retention_seconds: float) -> None:
    """Delete skips, signals and non-pending notifications older than `retention_seconds`."""
    cutoff_time = time.time() - retention_seconds
    for table, is_expired in _EXPIRY_CONDITIONS_BY_TABLE.items():
        batch_query = f"SELECT id FROM {table} WHERE {is_expired} LIMIT {BATCH_ROW_COUNT}"
        delete_statement = f"DELETE FROM {table} WHERE id IN ({batch_query})"
        while await database.execute(batch_query, (cutoff_time,)):
            await database.execute(delete_statement, (cutoff_time,))
    for table, condition, values in (
        ("signal_cursors", _IS_UNUSED_CURSOR, ()),
        ("trigger_files", "removed < ?", (cutoff_time,)),
    ):
        if await database.execute(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1", values):
            await database.execute(f"DELETE FROM {table} WHERE {condition}", values)
