"""Queries of the journal, and of the `runs` table that indexes it."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from packtrain.errors import RefusedError, StateError, UnknownRunError
from packtrain.events import Event, Failure, ProgressStatus, RunStarted, RunStatus
from packtrain.state.database import StateDatabase
from packtrain.state.file_locks import is_locked
from packtrain.state.journal.event_codec import EventCodec, decode_failure

TIMING_SAMPLE_COUNT = 10
"""The number of recent runs from which expected durations are computed."""

CLOSED_STATUSES = ("succeeded", "abandoned")
"""A run with one of these statuses needs no resume."""

IN_PROGRESS_STATUSES = ("queued", "running", "waiting", "cancelling")
"""A run with one of these statuses has not ended."""

NO_OWNER = "none"
"""The `owner` of a run that is in the queue or suspended. No lock file has this name."""

NEEDS_OWNER = "status IN ('queued', 'running', 'cancelling') AND queue_position IS NULL"
"""SQL condition for the runs that have ended if their owner is dead."""

IS_OPEN = (
    "job IS NOT NULL AND status NOT IN ('succeeded', 'abandoned', 'pruned') AND NOT is_superseded"
)
"""SQL condition for a job's unfinished runs. It must match the index `open_job_runs`."""

OCCURRENCE_TRIGGERS = ("file", "job", "signal")
"""The values of `trigger` for the runs that a job's `triggers` start."""

# The inner query hides the column `id` of `waits`, so the condition needs no alias for `runs`.
_HAS_RECEIVED_PAYLOAD = """EXISTS (
    SELECT 1 FROM (SELECT run, outcome, value FROM waits)
    WHERE run = id AND outcome = 'signal' AND value != '{}'
)"""
HAS_UNPROCESSED_INPUT = (
    "status NOT IN ('succeeded', 'abandoned', 'pruned') AND (attempt > 0 OR error IS NOT NULL) "
    f"AND (trigger IN {OCCURRENCE_TRIGGERS} OR {_HAS_RECEIVED_PAYLOAD})"
)
"""SQL condition for the unfinished runs that took a trigger's occurrence or a signal's payload.

No other run gets that input, even if it supersedes them. A run that a user cancelled in the queue
is excluded.
"""

_IS_LATEST_OF_IDENTITY = "number IN (SELECT max(number) FROM runs GROUP BY identity)"
_IS_UNRESOLVED = (
    f"(status IN {IN_PROGRESS_STATUSES} OR ({IS_OPEN}) OR ({HAS_UNPROCESSED_INPUT}) "
    f"OR (status NOT IN {CLOSED_STATUSES} AND {_IS_LATEST_OF_IDENTITY}))"
)
# A run whose process has died keeps its status in the table. The parameter lists dead owners.
_EFFECTIVE_STATUS = (
    f"CASE WHEN {NEEDS_OWNER} AND owner IN (SELECT value FROM json_each(?)) "
    "THEN iif(status = 'cancelling', 'cancelled', 'interrupted') ELSE status END"
)
_PAGE_SIZE = 500
_POLL_INTERVAL = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSummary:
    """One run in the history. `status` is `interrupted` if its process died while it ran.

    Until a queued run starts, `attempt` is 0 and `started` is the time of its request.
    """

    id: str
    project: str
    package: str
    job: str | None
    version: int | None
    trigger: str
    scheduled: datetime
    status: RunStatus | ProgressStatus
    attempt: int
    suspension_count: int = 0
    """The number of attempts that continued the run after it had been waiting."""
    started: datetime
    finished: datetime | None
    error: Failure | None

    @property
    def is_in_progress(self) -> bool:
        """True if the run is queued, running, waiting or cancelling."""
        return self.status in IN_PROGRESS_STATUSES

    @property
    def logical_attempt(self) -> int:
        """`attempt` without the continuations of a waiting run, and at least 1."""
        return max(self.attempt - self.suspension_count, 1)


class _RunRow(NamedTuple):
    """The columns of `runs` from which a `RunSummary` is built."""

    id: str
    project: str
    package: str
    job: str | None
    version: int | None
    trigger: str
    scheduled: float
    status: RunStatus | ProgressStatus
    attempt: int
    suspension_count: int
    started: float
    finished: float | None
    error: str | None
    owner: str
    queue_position: int | None

    @property
    def needs_owner(self) -> bool:
        """The equivalent of `NEEDS_OWNER`."""
        return self.status in ("queued", "running", "cancelling") and self.queue_position is None


class History:
    """Reads runs and events from `database`. `lock_directory` shows which owners are alive.

    An `identity` names a job or package across runs; see `RunTarget.identity`.
    """

    def __init__(self, database: StateDatabase, codec: EventCodec, lock_directory: Path) -> None:
        self._database = database
        self._codec = codec
        self._lock_directory = lock_directory

    async def list_runs(self, limit: int, where: str = "true", *values: Any) -> list[RunSummary]:
        """Return the runs that match the SQL condition `where`, newest first.

        `values` are the parameters of `where`. A `limit` of -1 returns all matches.
        """
        query = (
            f"SELECT {', '.join(_RunRow._fields)} FROM runs "
            f"WHERE status != 'pruned' AND {where} ORDER BY number DESC LIMIT ?"
        )
        dead_owners: set[str] = set()
        while True:
            rows = [_RunRow(*row) for row in await self._database.execute(query, (*values, limit))]
            owners = {row.owner for row in rows if row.needs_owner} - dead_owners
            newly_dead_owners = {owner for owner in owners if not self._is_alive(owner)}
            if not newly_dead_owners:
                return [_create_summary(row, dead_owners) for row in rows]
            # Query again, since an owner may have finished its run just before it exited.
            dead_owners |= newly_dead_owners

    async def find(self, id_prefix: str) -> RunSummary:
        """Return the one run whose id starts with `id_prefix`, or raise RefusedError."""
        matches = await self.list_runs(2, "id >= ? AND id < ?", id_prefix, f"{id_prefix}~")
        file = self._database.file
        if not matches:
            raise UnknownRunError(f"there is no run '{id_prefix}' in {file}")
        if len(matches) > 1:
            raise RefusedError(f"more than one run starts with '{id_prefix}' in {file}")
        return matches[0]

    async def find_latest(self, identity: str, inputs_digest: str) -> RunSummary | None:
        """Return the newest started run of `identity` whose parameters have `inputs_digest`."""
        matches = await self.list_runs(1, "identity = ? AND inputs = ?", identity, inputs_digest)
        return next(iter(matches), None)

    async def find_resumable(self, id_prefix: str | None) -> RunSummary:
        """Return the run `id_prefix` or, if it is empty, the newest failed or interrupted run.

        If there is none, return the newest waiting run that has no process.
        """
        if id_prefix:
            return await self.find(id_prefix)
        condition = f"status NOT IN {CLOSED_STATUSES} AND status != 'waiting' AND attempt > 0"
        for run in await self.list_runs(1000, condition):
            if not run.is_in_progress:
                return run
        for run in await self.list_runs(1000, "status = 'waiting'"):
            if not await self.find_live_owner(run.id):
                return run
        raise UnknownRunError(f"there is no failed or interrupted run in {self._database.file}")

    async def find_later_success(self, run_id: str, *, same_inputs: bool) -> RunSummary | None:
        """Return a successful run with the identity of `run_id` that started after it."""
        condition = (
            "status = 'succeeded' AND EXISTS (SELECT 1 FROM runs AS old WHERE old.id = ? "
            "AND old.identity = runs.identity AND old.number < runs.number "
            "AND (old.inputs = runs.inputs OR NOT ?))"
        )
        matches = await self.list_runs(1, condition, run_id, same_inputs)
        return next(iter(matches), None)

    async def has_unprocessed_input(self, run_id: str) -> bool:
        """Return True if `run_id` matches `HAS_UNPROCESSED_INPUT`."""
        query = f"SELECT 1 FROM runs WHERE id = ? AND {HAS_UNPROCESSED_INPUT}"
        return bool(await self._database.execute(query, (run_id,)))

    async def find_live_owner(self, run_id: str) -> str | None:
        """Return the owner of `run_id`, if the run is in progress in a live process."""
        rows = await self._database.execute(
            f"SELECT owner FROM runs WHERE id = ? AND status IN {IN_PROGRESS_STATUSES}", (run_id,)
        )
        return next((owner for (owner,) in rows if self._is_alive(owner)), None)

    async def mark_cancelling(self, run_id: str, owner: str) -> bool:
        """Set the status `cancelling`. Return False unless `run_id` is in progress in `owner`."""
        rows = await self._database.execute(
            "UPDATE runs SET status = 'cancelling' "
            f"WHERE id = ? AND owner = ? AND status IN {IN_PROGRESS_STATUSES} RETURNING id",
            (run_id, owner),
        )
        return bool(rows)

    async def get_last_start(self, run_id: str) -> RunStarted:
        """Return the `RunStarted` event of the latest attempt of `run_id`."""
        query = "SELECT id, body FROM journal WHERE run = ? AND event = 'run_started' ORDER BY id"
        rows = await self._database.execute(query, (run_id,))
        if not rows:
            raise RefusedError(f"run {run_id} has not started")
        event = self._decode_event(*rows[-1])
        assert isinstance(event, RunStarted)
        return event

    async def list_open_runs(self, identity: str | None = None) -> list[RunSummary]:
        """Return the unfinished runs of the job `identity`, or of all jobs, oldest first.

        Started runs in progress are included. Abandoned and superseded runs are not.
        """
        query = f"SELECT number FROM runs INDEXED BY open_job_runs WHERE {IS_OPEN}"
        if identity is None:
            runs = await self.list_runs(-1, f"number IN ({query})")
        else:
            runs = await self.list_runs(-1, f"number IN ({query} AND identity = ?)", identity)
        return runs[::-1]

    async def list_latest_job_runs(self) -> list[RunSummary]:
        """Return the latest run of every job."""
        return await self.list_runs(-1, f"{_IS_LATEST_OF_IDENTITY} AND job IS NOT NULL")

    async def search(
        self,
        limit: int,
        project: str | None,
        job: str | None,
        status: str | None,
        before: str | None,
        unresolved: bool,
    ) -> list[RunSummary]:
        """Return up to `limit` runs that match every filter, newest first. `before` is a run id.

        An `unresolved` run is in progress, is an open run of a job, has unprocessed input, or
        is the last run of its package and neither succeeded nor was abandoned.
        """
        filters = {
            "project = ?": project,
            "job = ?": job,
            "number < (SELECT number FROM runs WHERE id = ?)": before,
        }
        conditions = ["true", *(condition for condition, value in filters.items() if value)]
        values = [value for value in filters.values() if value]
        if unresolved:
            conditions.append(_IS_UNRESOLVED)
        if not status:
            return await self.list_runs(limit, " AND ".join(conditions), *values)
        conditions.append(f"(status = ? OR {NEEDS_OWNER}) AND {_EFFECTIVE_STATUS} = ?")
        while True:
            dead_owners = json.dumps(await self._find_dead_owners())
            runs = await self.list_runs(
                limit, " AND ".join(conditions), *values, status, dead_owners, status
            )
            if all(run.status == status for run in runs):  # otherwise an owner has just died
                return runs

    async def list_orphaned_runs(self) -> list[RunSummary]:
        """Return the runs whose process died before it recorded their end or notified it."""
        condition = f"({NEEDS_OWNER} OR (id IN unannounced AND finished IS NOT NULL))"
        dead_owners = await self._find_dead_owners(condition)
        if not dead_owners:
            return []
        condition += " AND owner IN (SELECT value FROM json_each(?))"
        return await self.list_runs(-1, condition, json.dumps(dead_owners))

    async def find_last_unfinished_task(self, run_id: str) -> str | None:
        """Return the path of the most recently started task of `run_id` that did not finish."""
        unfinished_paths: dict[str, None] = {}
        async for event in self.read_events(run_id, include_logs=False):
            if event.event == "task_started":
                unfinished_paths[event.path] = None
            elif event.event in ("task_finished", "run_started"):
                unfinished_paths.pop(event.path, None)
        return next(reversed(unfinished_paths), None)

    async def count_by_status(self) -> list[tuple[str, int]]:
        """Return the number of runs with each status."""
        return await self._database.execute(
            f"SELECT {_EFFECTIVE_STATUS}, count(*) FROM runs WHERE status != 'pruned' GROUP BY 1",
            (json.dumps(await self._find_dead_owners()),),
        )

    async def get_recent_durations(self, identity: str) -> list[float]:
        """Return the seconds that the last runs of `identity` took to succeed without a retry."""
        rows = await self._database.execute(
            "SELECT finished - started FROM runs WHERE identity = ? AND status = 'succeeded' "
            f"AND attempt - suspension_count = 1 ORDER BY number DESC LIMIT {TIMING_SAMPLE_COUNT}",
            (identity,),
        )
        return [seconds for (seconds,) in rows]

    async def get_task_durations(self, identity: str) -> list[tuple[str, float]]:
        """Return the path and seconds of each successful task in the last runs of `identity`."""
        return await self._database.execute(
            "SELECT json_extract(body, '$.path'), coalesce(json_extract(body, '$.duration'), 0) "
            "FROM unabridged WHERE event = 'task_finished' "
            "AND json_extract(body, '$.status') = 'succeeded' AND run IN (SELECT id FROM runs "
            "WHERE identity = ? AND status != 'pruned' "
            f"ORDER BY number DESC LIMIT {TIMING_SAMPLE_COUNT})",
            (identity,),
        )

    async def mark_late(self, run: RunSummary) -> bool:
        """Record that the logical attempt of `run` is late. Return False if that was recorded."""
        rows = await self._database.execute(
            "UPDATE runs SET late_attempt = ?1 WHERE id = ?2 AND late_attempt < ?1 RETURNING id",
            (run.logical_attempt, run.id),
        )
        return bool(rows)

    async def read_events(
        self, run_id: str, *, include_logs: bool = True, follow: bool = False
    ) -> AsyncIterator[Event]:
        """Yield the events of every attempt of `run_id`; with `follow`, until the run ends."""
        excluded_events = () if include_logs else ("log", "progress")
        last_position = 0
        while True:
            is_in_progress = follow and (await self.find(run_id)).is_in_progress
            async for position, event in self.read_entries(run_id, last_position, excluded_events):
                last_position = position
                yield event
            if not is_in_progress:
                return
            await asyncio.sleep(_POLL_INTERVAL)

    async def read_entries(
        self, run_id: str, after: int = 0, excluded_events: Collection[str] = ()
    ) -> AsyncIterator[tuple[int, Event]]:
        """Yield the journal position and the event of each row of `run_id` past position `after`.

        Events whose name is in `excluded_events` are omitted.
        """
        query = (
            "SELECT id, body FROM unabridged WHERE run = ? AND id > ? "
            f"AND event NOT IN ({', '.join('?' * len(excluded_events))}) "
            f"ORDER BY id LIMIT {_PAGE_SIZE}"
        )
        position = after
        while True:
            rows = await self._database.execute(query, (run_id, position, *excluded_events))
            for position, body in rows:
                yield position, self._decode_event(position, body)
            if len(rows) < _PAGE_SIZE:
                return

    async def get_entries_at(self, positions: Sequence[int]) -> list[tuple[int, Event]]:
        """Return the position and the event of the journal rows at `positions`, in order."""
        rows = await self._database.execute(
            "SELECT id, body FROM unabridged "
            "WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id",
            (json.dumps(list(positions)),),
        )
        return [(position, self._decode_event(position, body)) for position, body in rows]

    def _is_alive(self, owner: str) -> bool:
        return is_locked(self._lock_directory / owner)

    async def _find_dead_owners(self, condition: str = NEEDS_OWNER) -> list[str]:
        rows = await self._database.execute(f"SELECT DISTINCT owner FROM runs WHERE {condition}")
        return [owner for (owner,) in rows if not self._is_alive(owner)]

    def _decode_event(self, position: int, body: str) -> Event:
        try:
            return self._codec.decode(json.loads(body), position)
        except (ValueError, KeyError, TypeError) as error:
            raise StateError(
                f"the state file {self._database.file} is damaged at journal row {position} "
                f"({error!r}); restore it from a backup"
            ) from None


def _create_summary(row: _RunRow, dead_owners: set[str]) -> RunSummary:
    status = row.status
    if row.needs_owner and row.owner in dead_owners:
        status = "cancelled" if status == "cancelling" else "interrupted"
    return RunSummary(
        id=row.id,
        project=row.project,
        package=row.package,
        job=row.job,
        version=row.version,
        trigger=row.trigger,
        scheduled=datetime.fromtimestamp(row.scheduled, UTC),
        status=status,
        attempt=row.attempt,
        suspension_count=row.suspension_count,
        started=datetime.fromtimestamp(row.started, UTC),
        finished=datetime.fromtimestamp(row.finished, UTC) if row.finished else None,
        error=decode_failure(json.loads(row.error)) if row.error else None,
    )
