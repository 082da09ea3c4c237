"""The cursors of named subscribers, and the pages of the journal that subscribers read."""

import hashlib
import json
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packtrain.errors import RefusedError, format_unknown_name
from packtrain.events import Event
from packtrain.state.file_locks import FileLock, LockHeldError, is_locked
from packtrain.state.repository import StateRepository

_PAGE_SIZE = 500
_LAST_SEQUENCE = "SELECT coalesce(max(id), 0) FROM journal"
_READ_PAGE = f"""SELECT
        max(id),
        json_group_array(id) FILTER (
            WHERE event IN (SELECT value FROM json_each(?2))
            AND (?3 IS NULL OR ?3 = (SELECT project FROM runs WHERE runs.id = page.run))
        ),
        (SELECT gap_end FROM subscriptions WHERE name = ?4)
    FROM (SELECT id, run, event FROM journal WHERE id > ?1 ORDER BY id LIMIT {_PAGE_SIZE}) AS page
"""
_LIST_CURSORS = f"""SELECT name, position, max(0, ({_LAST_SEQUENCE}) - position), (
        SELECT json_extract(body, '$.time') FROM journal WHERE id > position ORDER BY id LIMIT 1
    ) FROM subscriptions ORDER BY name"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Cursor:
    """The progress of a named subscriber. The field names are keys of the JSON output."""

    name: str
    sequence: int
    """The number of the last event that it has handled or filtered out."""
    lag: int
    """The difference between the newest event's number and `sequence`."""
    lag_seconds: float
    """The age of the first event after `sequence`, or 0."""
    is_active: bool
    """True while a process consumes its events."""


class Page(NamedTuple):
    """The requested `events` up to the journal id `end`."""

    events: list[Event]
    end: int
    gap_end: int
    """The highest id that was pruned before the named subscriber had handled it, or 0."""


class SubscriptionStore:
    """Reads and writes the cursors in the state file of `repository`."""

    def __init__(self, repository: StateRepository) -> None:
        self._database = repository.database
        self._history = repository.history
        self._lock_directory = repository.lock_directory

    async def get_last_sequence(self) -> int:
        """Return the number of the newest event, or 0."""
        [(sequence,)] = await self._database.execute(_LAST_SEQUENCE)
        return int(sequence)

    async def read_page(
        self, after: int, event_names: Collection[str], project: str | None, name: str | None
    ) -> Page:
        """Return the next events past the id `after` that have `event_names` and are of `project`.

        `name` selects the cursor whose gap is returned.
        """
        parameters = (after, json.dumps(list(event_names)), project, name)
        while True:
            [(end, ids_json, gap_end)] = await self._database.execute(_READ_PAGE, parameters)
            positions = json.loads(ids_json)
            entries = await self._history.get_entries_at(positions) if positions else []
            if len(entries) == len(positions):  # otherwise some were pruned, and the gap has grown
                return Page([event for _, event in entries], end or after, gap_end or 0)

    async def get_or_create_cursor(self, name: str, project: str | None, position: int) -> int:
        """Return the position of the cursor `name`. If it is new, it starts at `position`."""
        query = "SELECT position FROM subscriptions WHERE name = ?"
        while not (rows := await self._database.execute(query, (name,))):
            await self._database.execute(
                "INSERT OR IGNORE INTO subscriptions (name, project, position) VALUES (?, ?, ?)",
                (name, project, position),
            )
        return int(rows[0][0])

    async def save_cursor(self, name: str, position: int) -> None:
        """Move the cursor `name` to `position`. The caller must hold its lock."""
        await self._database.execute(
            "UPDATE subscriptions SET position = ? WHERE name = ?", (position, name)
        )

    def try_lock(self, name: str) -> FileLock | None:
        """Acquire the lock of the one consumer of `name`, or return None if it is held."""
        lock_file = self._get_lock_file(name)
        if is_locked(lock_file):  # unlike `acquire`, this never waits
            return None
        try:
            return FileLock.acquire(lock_file)
        except LockHeldError:
            return None

    async def list_cursors(self) -> list[Cursor]:
        """Return every cursor, by name."""
        rows = await self._database.execute(_LIST_CURSORS)
        now = time.time()
        return [
            Cursor(
                name=name,
                sequence=position,
                lag=lag,
                lag_seconds=max(0.0, now - (event_time or now)),
                is_active=is_locked(self._get_lock_file(name)),
            )
            for name, position, lag, event_time in rows
        ]

    async def remove_cursor(self, name: str) -> None:
        """Delete the cursor `name`. Raise RefusedError if it is unknown or has a consumer."""
        names = [cursor.name for cursor in await self.list_cursors()]
        if name not in names:
            raise RefusedError(format_unknown_name("subscription", name, names))
        lock = self.try_lock(name)
        if lock is None:
            raise RefusedError(f"cannot remove the subscription '{name}': a process consumes it")
        try:
            await self._database.execute("DELETE FROM subscriptions WHERE name = ?", (name,))
        finally:
            lock.release()

    def _get_lock_file(self, name: str) -> Path:
        digest = hashlib.blake2s(name.encode(), digest_size=16).hexdigest()
        return self._lock_directory / f"subscription-{digest}"
