"""The queues of pools, which limit tasks and jobs across all processes on a state file."""

import asyncio
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from packtrain.errors import StateError, TaskError
from packtrain.state.coordination.pool_deadlocks import QueuedRequest, find_deadlocked_request
from packtrain.state.database import StateDatabase
from packtrain.state.file_locks import FileLock, is_locked

_HOLDER_CHECK_INTERVAL = 0.25
_RETRY_SECONDS = 1.0
_COLUMNS = ("id", "pool", "size", "owner", "run", "path", "blocked_holders")
_INSERT_REQUESTS = (
    f"INSERT OR IGNORE INTO pool_requests ({', '.join(_COLUMNS)}) SELECT "
    + ", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(_COLUMNS)))
    + " FROM json_each(?) ORDER BY key"
)


@dataclass(eq=False, kw_only=True)
class SlotRequest:
    """A position in the queue of `pool`. Implements `contracts.coordination.PoolRequest`."""

    pool: str
    size: int
    on_release: Callable[[SlotRequest], None]
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)

    def release(self) -> None:
        self.on_release(self)


class PoolStore:
    """Queues this process's requests in `database`. One task writes them, in batches.

    A lock file in `lock_directory` shows the other processes that this one is alive.
    """

    def __init__(self, database: StateDatabase, lock_directory: Path) -> None:
        self._database = database
        self._lock_directory = lock_directory
        self._owner = f"pools-{os.urandom(6).hex()}"
        self._owner_lock: FileLock | None = None
        self._pending_requests: dict[str, SlotRequest] = {}
        self._rows_to_insert: list[tuple[object, ...]] = []
        self._ids_to_delete: list[str] = []
        self._task: asyncio.Task[None] | None = None

    def request_slot(
        self, pool: str, size: int, run_id: str, path: str, blocked_holders: Sequence[str]
    ) -> SlotRequest:
        """See `contracts.coordination.Pools`."""
        if self._owner_lock is None:
            try:
                self._owner_lock = FileLock.acquire(self._lock_directory / self._owner)
            except OSError as error:
                message = f"cannot write in {self._lock_directory}: {error.strerror}"
                raise StateError(message) from None
        request = SlotRequest(pool=pool, size=size, on_release=self._release)
        self._pending_requests[request.id] = request
        row = (request.id, pool, size, self._owner, run_id, path, blocked_holders)
        self._rows_to_insert.append(row)
        self._wake()
        return request

    async def count_requests(self) -> list[tuple[str, int, int]]:
        """Return the name, the size and the number of live requests of each pool in use."""
        await self._delete_requests_of_dead_owners()
        return await self._database.execute(
            "SELECT pool, max(size), count(*) FROM pool_requests GROUP BY pool"
        )

    async def close(self) -> None:
        """Give up all requests. The others delete the rows of an owner whose lock is free."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._owner_lock:
            self._owner_lock.release()

    def _release(self, request: SlotRequest) -> None:
        self._pending_requests.pop(request.id, None)
        self._ids_to_delete.append(request.id)
        self._wake()

    def _wake(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._serve())
        self._database.changes.notify()

    async def _serve(self) -> None:
        changes = self._database.changes
        next_check_time = 0.0
        try:
            while self._pending_requests or self._rows_to_insert or self._ids_to_delete:
                version = changes.version
                try:
                    await self._write_changes()
                    await self._grant_slots()
                    if self._pending_requests and monotonic() > next_check_time:
                        next_check_time = monotonic() + _HOLDER_CHECK_INTERVAL
                        await self._delete_requests_of_dead_owners()
                        await self._break_deadlock()
                except StateError as error:
                    for request_id in list(self._pending_requests):
                        self._fail(request_id, error)
                    await asyncio.sleep(_RETRY_SECONDS)  # a slot must be freed eventually
                if self._pending_requests:
                    await changes.wait(version, _HOLDER_CHECK_INTERVAL)
        finally:
            self._task = None

    async def _write_changes(self) -> None:
        # Each deleted id was requested earlier, so its row is in `rows` or is already stored.
        rows = list(self._rows_to_insert)
        request_ids = list(self._ids_to_delete)
        if rows:
            await self._database.execute(_INSERT_REQUESTS, (json.dumps(rows),))
            del self._rows_to_insert[: len(rows)]
        if request_ids:
            await self._database.execute(
                "DELETE FROM pool_requests WHERE id IN (SELECT value FROM json_each(?))",
                (json.dumps(request_ids),),
            )
            del self._ids_to_delete[: len(request_ids)]

    async def _grant_slots(self) -> None:
        queues = {(request.pool, request.size) for request in self._pending_requests.values()}
        for pool, size in queues:
            rows = await self._database.execute(
                "SELECT id, size FROM pool_requests WHERE pool = ? ORDER BY number LIMIT ?",
                (pool, size),
            )
            for index, (request_id, request_size) in enumerate(rows):
                if index < request_size and request_id in self._pending_requests:
                    self._pending_requests.pop(request_id).granted.set_result(None)

    async def _delete_requests_of_dead_owners(self) -> None:
        for (owner,) in await self._database.execute("SELECT DISTINCT owner FROM pool_requests"):
            if owner != self._owner and not is_locked(self._lock_directory / owner):
                await self._database.execute("DELETE FROM pool_requests WHERE owner = ?", (owner,))

    async def _break_deadlock(self) -> None:
        """Every process finds the same request, and its owner fails it."""
        rows = await self._database.execute(
            "SELECT id, pool, size, blocked_holders FROM pool_requests "
            "WHERE EXISTS (SELECT 1 FROM pool_requests WHERE blocked_holders != '[]') "
            "ORDER BY number"
        )
        requests = [
            QueuedRequest(request_id, pool, size, json.loads(blocked_holders))
            for request_id, pool, size, blocked_holders in rows
        ]
        request = find_deadlocked_request(requests)
        if request and request.id in self._pending_requests:
            message = (
                f"deadlock: every slot of the pool '{request.pool}' is held by work that waits for "
                "a pool that this task's job or container holds; nest pools in the same order "
                "everywhere"
            )
            self._fail(request.id, TaskError(message))

    def _fail(self, request_id: str, error: Exception) -> None:
        self._pending_requests.pop(request_id).granted.set_exception(error)
