"""Appends events to the journal. All runs of a runtime share one writer, and so share commits."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from packtrain.concurrency import resolve_future, run_in_thread
from packtrain.events import Event, Log, RunFinished, RunStarted, set_sequence
from packtrain.state.journal.large_batches import encode_json_in_chunks, is_large_batch
from packtrain.state.journal.path_compression import MAX_UNCOMPRESSED_LENGTH, compress_paths
from packtrain.state.repository import StateRepository
lazy from packtrain.state.interruptions import record_interrupted_attempt

MAX_LOG_SIZE = 256 << 20
"""Approximate bytes of log per attempt. Warnings and errors are stored up to twice this size."""

_LOG_EVENT_OVERHEAD = 150
# OFFSET stops SQLite from flattening the subquery, which would serialize `value` for each use.
_INSERT_EVENTS = """INSERT INTO journal (run, event, body)
    SELECT json_extract(value, '$.run'), json_extract(value, '$.event'), value
    FROM (SELECT value FROM json_each(?) LIMIT -1 OFFSET 0)"""


class _Batch(NamedTuple):
    """The `events` of one run, and their encoded `rows`."""

    events: list[Event]
    rows: list[dict[str, Any]]
    is_large: bool


class JournalWriter:
    """A durable subscriber that commits events to `repository`.

    Batches that arrive during a commit are committed together. After such a shared commit, so are
    those that arrive in one iteration of the event loop.
    """

    durable = True
    when_full = "wait"
    deadline = 0.0

    def __init__(self, repository: StateRepository) -> None:
        self._repository = repository
        self._encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
        self._pending_batches: dict[asyncio.Future[None], _Batch] = {}
        """By the future that the batch's sender awaits."""
        self._is_committing = False
        self._was_shared = False
        self._commit_task: asyncio.Task[None] | None = None
        self._log_sizes_by_run: dict[str, int] = {}

    async def handle(self, event: Event) -> None:
        await self.handle_batch([event])

    async def handle_batch(self, events: Sequence[Event]) -> None:
        """Return once `events` are committed, or raise StateError."""
        if events and type(started := events[0]) is RunStarted and started.attempt > 1:
            # Subscribers must learn that the previous attempt ended, even if its process died.
            await record_interrupted_attempt(
                self._repository, started.run, started.path, started.attempt - 1
            )
        stored_events = []
        for event in events:
            stored_event = self._apply_log_limit(event) if type(event) is Log else event
            if stored_event:
                stored_events.append(stored_event)
        rows = map(self._repository.codec.encode, stored_events)
        if is_large_batch(stored_events):
            batch = _Batch(stored_events, await run_in_thread(list, rows), is_large=True)
        else:
            batch = _Batch(stored_events, list(rows), is_large=False)
        if events and isinstance(events[-1], RunFinished):
            self._log_sizes_by_run.pop(events[-1].run, None)
        if self._is_committing or self._was_shared:
            waiter = asyncio.get_running_loop().create_future()
            self._pending_batches[waiter] = batch
            self._schedule_shared_commit()
            await waiter
        else:
            await self._commit_directly(batch)

    def _apply_log_limit(self, event: Log) -> Log | None:
        """Return `event`, a warning if it crosses `MAX_LOG_SIZE`, or None if it is dropped."""
        max_size = MAX_LOG_SIZE
        if event.level in ("warning", "error"):
            max_size *= 2
        old_size = self._log_sizes_by_run.get(event.run, 0)
        if old_size > max_size:
            return None
        new_size = old_size + _LOG_EVENT_OVERHEAD + len(event.message) + len(str(event.fields))
        self._log_sizes_by_run[event.run] = new_size
        if old_size <= MAX_LOG_SIZE < new_size:
            message = f"the log has passed {MAX_LOG_SIZE >> 20} MB; history keeps only its warnings"
            return Log(run=event.run, path=event.path, level="warning", message=message)
        return event

    async def _commit_directly(self, batch: _Batch) -> None:
        """Commit `batch` in the caller's task, which saves two iterations of the event loop."""
        self._is_committing = True
        try:
            await self._commit([batch])
        finally:
            self._is_committing = False
            self._schedule_shared_commit()

    def _schedule_shared_commit(self) -> None:
        if self._pending_batches and not self._is_committing:
            self._is_committing = True
            self._commit_task = asyncio.create_task(self._commit_pending_batches())

    async def _commit_pending_batches(self) -> None:
        while self._pending_batches:
            batches = self._pending_batches
            self._pending_batches = {}
            self._was_shared = len(batches) > 1
            try:
                await self._commit(batches.values())
            except Exception as error:
                for waiter in batches:
                    if not waiter.done():
                        waiter.set_exception(error)
            else:
                for waiter in batches:
                    resolve_future(waiter)
        self._is_committing = False

    async def _commit(self, batches: Iterable[_Batch]) -> None:
        """Insert the rows of `batches`, and number their events with the rows' consecutive ids."""
        events = []
        rows = []
        is_large = False
        for batch in batches:
            events += batch.events
            rows += batch.rows
            is_large |= batch.is_large
        database = self._repository.database
        if any(len(event.path) > MAX_UNCOMPRESSED_LENGTH for event in events):
            rows_json = await compress_paths(database, rows, self._encode_json)
        elif is_large:
            rows_json = await run_in_thread(encode_json_in_chunks, rows, self._encode_json)
        else:
            rows_json = self._encode_json(rows)
        last_id = await database.insert(_INSERT_EVENTS, (rows_json,))
        self._repository.written_row_count += len(rows)
        for sequence, event in enumerate(events, last_id - len(events) + 1):
            set_sequence(event, sequence)
