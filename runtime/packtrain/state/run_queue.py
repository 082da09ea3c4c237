"""The run queue and the idempotency keys, which triggers derive from the journal."""

import json
from collections.abc import Collection
from typing import NamedTuple

from packtrain.events import RunQueued
from packtrain.state.database import StateDatabase
from packtrain.state.journal.event_codec import EventCodec
from packtrain.state.journal.queries import IN_PROGRESS_STATUSES, IS_OPEN

BLOCKS_MANUAL_START = "attempt > 0 OR trigger IN ('api', 'schedule')"
"""SQL condition for the runs that reject a manual start of their job while they are in progress.

The other queued runs may be waiting for that start, since the job can be paused or on hold.
"""

_FIND_KEY = (
    "SELECT run, request_digest FROM idempotency_keys JOIN runs ON runs.id = run "
    "WHERE key = ?1 AND status != 'pruned'"
)
_INSERT_EVENT = f"""INSERT INTO journal (run, event, body) SELECT ?2, 'run_queued', ?3
    WHERE NOT EXISTS ({_FIND_KEY})
    AND NOT EXISTS (
        SELECT 1 FROM runs WHERE identity = ?4 AND status = 'queued' AND ({BLOCKS_MANUAL_START})
    )
    RETURNING id"""

# With `min`, SQLite takes the other columns from the row that has the minimum.
_FIRST_ENTRIES_OF_JOBS = f"""SELECT id, project, job, identity, attempt, trigger,
        min(queue_position)
    FROM runs INDEXED BY queued_runs WHERE queue_position IS NOT NULL AND job IS NOT NULL
    GROUP BY identity, attempt > 0, trigger = 'api' HAVING NOT EXISTS (
        SELECT 1 FROM runs AS other WHERE other.identity = runs.identity
        AND other.status IN ('running', 'waiting', 'cancelling')
    ) AND NOT EXISTS (
        SELECT 1 FROM runs AS other INDEXED BY open_job_runs WHERE other.identity = runs.identity
        AND {IS_OPEN} AND other.status IN {IN_PROGRESS_STATUSES}
        AND (runs.attempt = 0 OR other.queue_position IS NULL)
    ) AND (
        trigger = 'api' OR attempt > 0 OR identity NOT IN (SELECT identity FROM pauses)
    )"""
_FIRST_ENTRIES_OF_PACKAGES = """SELECT id, project, job, identity, attempt, trigger, queue_position
    FROM runs INDEXED BY queued_runs WHERE queue_position IS NOT NULL AND job IS NULL
    AND project IN (SELECT value FROM json_each(?)) ORDER BY queue_position LIMIT ?"""


class QueueEntry(NamedTuple):
    """The queued run `run_id`. `attempt` is 0 for a start, and positive for a resume."""

    run_id: str
    project: str
    job: str | None
    identity: str
    attempt: int
    trigger: str
    position: int
    """The journal row of its `RunQueued` event."""


class KeyedRun(NamedTuple):
    """The run `run_id` that has an idempotency key, and the digest of its request."""

    run_id: str
    request_digest: str | None


class RunQueue:
    """Adds `RunQueued` events to the journal in `database`, and finds the runs that can start.

    A run leaves the queue in the commit that stores its `RunStarted` or `RunFinished`.
    """

    def __init__(self, database: StateDatabase, codec: EventCodec) -> None:
        self._database = database
        self._codec = codec

    async def add(self, event: RunQueued, *, is_exclusive: bool = False) -> bool:
        """Store `event` in one statement, and return True.

        Return False if its idempotency key has a run or, with `is_exclusive`, if a queued run
        of its identity matches `BLOCKS_MANUAL_START`.
        """
        key = event.request.get("idempotency_key")
        body = json.dumps(self._codec.encode(event))
        exclusive_identity = event.request["identity"] if is_exclusive else None
        rows = await self._database.execute(
            _INSERT_EVENT, (key, event.run, body, exclusive_identity)
        )
        return bool(rows)

    async def find_keyed_run(self, key: str) -> KeyedRun | None:
        """Return the run that has the idempotency key `key`, unless it has been pruned."""
        rows = await self._database.execute(_FIND_KEY, (key,))
        return KeyedRun(*rows[0]) if rows else None

    async def is_empty(self) -> bool:
        """Return True if no run is in the queue."""
        query = "SELECT 1 FROM runs INDEXED BY queued_runs WHERE queue_position IS NOT NULL LIMIT 1"
        return not await self._database.execute(query)

    async def contains_run(self, run_id: str) -> bool:
        """Return True if `run_id` is in the queue."""
        query = "SELECT 1 FROM runs WHERE id = ? AND queue_position IS NOT NULL"
        return bool(await self._database.execute(query, (run_id,)))

    async def get_identity(self, run_id: str) -> str:
        """Return the identity with which `run_id` was queued."""
        query = "SELECT identity FROM runs WHERE id = ?"
        [(identity,)] = await self._database.execute(query, (run_id,))
        return str(identity)

    async def list_startable_entries(
        self, project_names: Collection[str], max_package_count: int
    ) -> list[QueueEntry]:
        """Return the entries that can start now, oldest first.

        Those are the first `max_package_count` entries without a job in `project_names`, and the
        first entry of each job that has no run in progress. A job's resume precedes its starts.
        An entry of the HTTP API is included besides the first, and also if the job is paused.
        """
        rows = await self._database.execute(
            f"{_FIRST_ENTRIES_OF_JOBS} UNION ALL SELECT * FROM ({_FIRST_ENTRIES_OF_PACKAGES}) "
            "ORDER BY 7",
            (json.dumps(list(project_names)), max_package_count),
        )
        return [QueueEntry(*row) for row in rows]

    async def get_job_states(self, identities: Collection[str]) -> dict[str, str]:
        """Return a text for each of the jobs `identities` that has an open run.

        It changes when one of those runs does, and when a run of the job is queued.
        """
        rows = await self._database.execute(
            "SELECT identity, group_concat(id || attempt || status) || ("
            "SELECT max(queue_position) FROM runs AS queued WHERE queued.identity = runs.identity "
            "AND queued.status = 'queued') "
            f"FROM runs INDEXED BY open_job_runs WHERE {IS_OPEN} "
            "AND identity IN (SELECT value FROM json_each(?)) GROUP BY identity",
            (json.dumps(list(identities)),),
        )
        return dict(rows)
