"""A runtime's access to one state file, and to the lock directory and key file beside it."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from packtrain.concurrency import run_in_thread
from packtrain.errors import StateError
from packtrain.log import get_logger
from packtrain.state.database import StateDatabase
from packtrain.state.file_locks import FileLock, LockHeldError
from packtrain.state.journal.event_codec import EventCodec
from packtrain.state.journal.queries import History
from packtrain.state.journal.retention import BATCH_ROW_COUNT, prune_run_batch, prune_side_tables
from packtrain.state.outbox import Outbox
from packtrain.state.run_queue import RunQueue
from packtrain.state.schedule_store import ScheduleStore
from packtrain.state.secret_cipher import SecretCipher
lazy from packtrain.state.catalog import Catalog
lazy from packtrain.state.coordination.pools import PoolStore
lazy from packtrain.state.coordination.signals import SignalStore
lazy from packtrain.state.coordination.triggers import TriggerStore
lazy from packtrain.state.coordination.waits import WaitStore

_CANCEL_POLL_INTERVAL = 0.2
_PRUNE_INTERVAL = 600
_CANCEL_PREFIX = "cancel-"

type CancelCallbacks = Mapping[str, Callable[[], None]]
"""The function that cancels each active run, by run id."""


class StateRepository:
    """Groups the stores in `database`, and runs its background maintenance.

    History older than `retention_seconds` is pruned. With None, another process is responsible
    for pruning and for delivering notifications.
    """

    def __init__(self, database: StateDatabase, retention_seconds: float | None) -> None:
        cipher = SecretCipher(Path(f"{database.file}-key"))
        self.cipher = cipher
        self.database = database
        self.changes = database.changes
        self.lock_directory = Path(f"{database.file}-locks")
        self.codec = EventCodec(cipher)
        self.outbox = Outbox(database, cipher)
        self.queue = RunQueue(database, self.codec)
        self.schedules = ScheduleStore(database)
        self.history = History(database, self.codec, self.lock_directory)
        self.is_maintenance_enabled = retention_seconds is not None
        self.written_row_count = 0
        self._cipher = cipher
        self._exit_stack = AsyncExitStack()
        self._retention_seconds = retention_seconds
        self._owner_name: str | None = None
        self._owner_locks: dict[str, FileLock] = {}
        self._run_counts_by_owner: Counter[str] = Counter()
        self._close_requested = asyncio.Event()
        self._cancel_poll_wakeup = asyncio.Event()
        self._operation_tasks: set[asyncio.Task[object]] = set()
        self._maintenance_task: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, file: Path, retention_seconds: float | None) -> Self:
        """Open the state file `file`, creating or migrating it if necessary."""
        return cls(await StateDatabase.open(file), retention_seconds)

    @cached_property
    def catalog(self) -> Catalog:
        """The deployed projects. Imported on first use, since most runs do not need zipfile."""
        return Catalog(self.database)

    @cached_property
    def signals(self) -> SignalStore:
        """The stored signals."""
        return SignalStore(self.database, self._cipher)

    @cached_property
    def triggers(self) -> TriggerStore:
        """The triggers of jobs, and their occurrences."""
        return TriggerStore(self.database)

    @cached_property
    def waits(self) -> WaitStore:
        """The waits of tasks for signals and approvals."""
        waits = WaitStore(self.database, self.signals, self._cipher)
        self._exit_stack.push_async_callback(waits.close)
        return waits

    @cached_property
    def pools(self) -> PoolStore:
        """The queues of the pools."""
        pools = PoolStore(self.database, self.lock_directory)
        self._exit_stack.push_async_callback(pools.close)
        return pools

    def start_maintenance(self, get_cancel_callbacks: Callable[[], CancelCallbacks]) -> None:
        """Start pruning, and passing cancel requests to `get_cancel_callbacks()`, once."""
        if self._maintenance_task is None:
            self._acquire_owner_lock()
            self._maintenance_task = asyncio.create_task(
                self._run_maintenance(get_cancel_callbacks)
            )

    def register_run(self) -> str:
        """Return the owner name to store with a starting run, which is a lock file's name.

        A run without a stored end counts as running while that lock is held.
        """
        owner = self._acquire_owner_lock()
        self._run_counts_by_owner[owner] += 1
        self._cancel_poll_wakeup.set()
        return owner

    def unregister_run(self, owner: str, *, is_end_stored: bool) -> None:
        """Record that a run of `owner` has ended.

        Unless `is_end_stored`, later runs get a new owner, and the lock of `owner` is released
        after its last run. That shows the run as interrupted, and needs no write to the journal.
        """
        self._run_counts_by_owner[owner] -= 1
        if not is_end_stored and owner == self._owner_name:
            self._owner_name = None
        if owner != self._owner_name and not self._run_counts_by_owner[owner]:
            del self._run_counts_by_owner[owner]
            self._owner_locks.pop(owner).release()

    def _acquire_owner_lock(self) -> str:
        if self._owner_name is None:
            owner = f"owner-{os.urandom(6).hex()}"
            try:
                self._owner_locks[owner] = FileLock.acquire(self.lock_directory / owner)
            except OSError as error:
                raise StateError(
                    f"cannot write in {self.lock_directory}: {error.strerror}"
                ) from None
            self._owner_name = owner
        return self._owner_name

    def get_run_lock_file(self, run_id: str) -> Path:
        """Return the file that is locked to dequeue, resume, abandon or finalize `run_id`."""
        return self.lock_directory / f"run-{run_id}"

    @asynccontextmanager
    async def try_lock_run(self, run_id: str) -> AsyncIterator[bool]:
        """Hold the lock file of `run_id` and yield True, or yield False if it is held elsewhere."""
        lock = None
        with suppress(LockHeldError):
            lock = await run_in_thread(FileLock.acquire, self.get_run_lock_file(run_id))
        try:
            yield lock is not None
        finally:
            if lock:
                lock.release()

    def start_operation(self, operation: Coroutine[Any, Any, object]) -> None:
        """Run `operation` in a new task, for which `close` waits."""
        task = asyncio.create_task(operation)
        self._operation_tasks.add(task)
        task.add_done_callback(self._operation_tasks.remove)

    def request_cancel(self, run_id: str) -> None:
        """Ask the process that owns `run_id` to cancel it."""
        self._get_cancel_file(run_id).touch()

    def clear_cancel_request(self, run_id: str) -> None:
        """Remove an unhandled request to cancel `run_id`, so it does not affect a later attempt."""
        self._get_cancel_file(run_id).unlink(missing_ok=True)

    async def close(self) -> None:
        """Stop maintenance, close the database and release the owner locks."""
        self._close_requested.set()
        self._cancel_poll_wakeup.set()
        try:
            await asyncio.gather(*self._operation_tasks)
            if self._maintenance_task:
                await self._maintenance_task
        finally:
            await self._exit_stack.aclose()
            await self.database.close()
            for owner_lock in self._owner_locks.values():
                owner_lock.release()

    def _get_cancel_file(self, run_id: str) -> Path:
        return self.lock_directory / f"{_CANCEL_PREFIX}{run_id}"

    async def _run_maintenance(self, get_cancel_callbacks: Callable[[], CancelCallbacks]) -> None:
        """Own the task group, since `start_maintenance` and `close` may run in different tasks."""
        # Not anyio's task group: its import adds 10% to the cold start of `packtrain run`.
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self._poll_cancel_requests(get_cancel_callbacks))
            if self._retention_seconds is not None:
                task_group.create_task(self._prune_periodically(self._retention_seconds))

    async def _poll_cancel_requests(
        self, get_cancel_callbacks: Callable[[], CancelCallbacks]
    ) -> None:
        while not await self._wait_for_close(_CANCEL_POLL_INTERVAL):
            if not self._run_counts_by_owner.total():
                self._cancel_poll_wakeup.clear()
                await self._cancel_poll_wakeup.wait()
                continue
            callbacks = get_cancel_callbacks()
            for cancel_file in self.lock_directory.glob(f"{_CANCEL_PREFIX}*"):
                cancel = callbacks.get(cancel_file.name.removeprefix(_CANCEL_PREFIX))
                if cancel:
                    cancel_file.unlink(missing_ok=True)
                    cancel()

    async def _prune_periodically(self, retention_seconds: float) -> None:
        pruned_row_count = 0
        while True:
            try:
                await prune_side_tables(self.database, retention_seconds)
                while await prune_run_batch(self.database, retention_seconds):
                    pruned_row_count += BATCH_ROW_COUNT
                    # Even a short-lived process deletes more rows than it added before it exits.
                    min_row_count = 2 * self.written_row_count + 10 * BATCH_ROW_COUNT
                    if self._close_requested.is_set() and pruned_row_count > min_row_count:
                        return
            except StateError as error:
                get_logger().warning("history pruning failed", error=str(error))
            if await self._wait_for_close(_PRUNE_INTERVAL):
                return

    async def _wait_for_close(self, seconds: float) -> bool:
        """Wait up to `seconds` for `close` to be called, and return whether it was."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._close_requested.wait(), seconds)
        return self._close_requested.is_set()
