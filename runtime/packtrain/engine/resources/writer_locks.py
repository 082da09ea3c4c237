"""First-in, first-out locks for databases that allow one writer, with deadlock detection."""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from packtrain.errors import TaskError


class LockOwner(Protocol):
    """A frame, as a lock sees it. It cannot end before its descendants have."""

    path: str

    def is_descendant_of(self, other: object) -> bool: ...

    def iterate_descendants(self) -> Iterator[LockOwner]: ...


class _Request(NamedTuple):
    holder: LockOwner
    """Keeps the lock until it ends: the waiter, or the owner of the waiter's transaction."""
    waiter: LockOwner
    granted: asyncio.Future[None]


class WriterLocks:
    """The locks of one run, by name."""

    def __init__(self) -> None:
        self._holders: dict[str, LockOwner] = {}
        self._queues: dict[str, deque[_Request]] = {}
        self._waiters: set[LockOwner] = set()

    def try_acquire(self, lock: str, holder: LockOwner) -> bool:
        """Acquire `lock` for `holder` if it is free, and return whether it was."""
        if lock in self._holders:
            return False
        self._holders[lock] = holder
        return True

    async def acquire(self, lock: str, holder: LockOwner, waiter: LockOwner) -> None:
        """Acquire `lock` for `holder`. Raise `TaskError` if `waiter` would be deadlocked."""
        if self.try_acquire(lock, holder):
            return
        request = _Request(holder, waiter, asyncio.get_running_loop().create_future())
        self._queues.setdefault(lock, deque()).append(request)
        self._reject_if_deadlocked(lock, request)
        self._waiters.add(waiter)
        try:
            await request.granted
        except asyncio.CancelledError:
            if not request.granted.cancelled() and not request.granted.exception():
                self.release(lock)
            raise
        finally:
            self._waiters.discard(waiter)

    def release(self, lock: str) -> None:
        """Release `lock`, and grant it to the oldest pending request."""
        del self._holders[lock]
        queue = self._queues.get(lock, deque())
        while queue and queue[0].granted.done():
            queue.popleft()
        if queue:
            request = queue.popleft()
            request.granted.set_result(None)
            self.transfer(lock, request.holder, request.waiter)

    def transfer(self, lock: str, holder: LockOwner, user: LockOwner) -> None:
        """Give `lock` to `holder` for the task `user`, and reject the requests this deadlocks."""
        self._holders[lock] = holder
        has_other_waiter = any(
            descendant in self._waiters and descendant is not user
            for descendant in holder.iterate_descendants()
        )
        if has_other_waiter:
            for request in self._queues.get(lock, ()):
                self._reject_if_deadlocked(lock, request)

    def _reject_if_deadlocked(self, lock: str, request: _Request) -> None:
        """Search the wait-for graph from `lock` for a holder that encloses the waiter."""
        pending_locks = [lock]
        visited_locks = {lock}
        while pending_locks and not request.granted.done():
            holder = self._holders[pending_locks.pop()]
            if request.waiter.is_descendant_of(holder):
                message = (
                    f"would wait for ever: {lock} allows one writer, and {self._holders[lock].path}"
                    " cannot finish writing to it before this task ends. Join that transaction,"
                    " move this task outside it, or write to another database"
                )
                request.granted.set_exception(TaskError(message))
            for other_lock in self._queues.keys() - visited_locks:
                if self._is_awaited_within(other_lock, holder):
                    visited_locks.add(other_lock)
                    pending_locks.append(other_lock)

    def _is_awaited_within(self, lock: str, holder: LockOwner) -> bool:
        return any(
            not request.granted.done() and request.waiter.is_descendant_of(holder)
            for request in self._queues[lock]
        )
