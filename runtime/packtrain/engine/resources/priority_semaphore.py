"""The limit on running tasks, which also decides which task runs next."""

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

type Priority = tuple[float, bytes]
"""A priority from the run's `order`, then the task's position as written. The lowest is first."""

_MAX_DISPATCH_DELAYS = 500
_STALL_SECONDS = 0.2


class PrioritySemaphore:
    """A semaphore with `limit` slots that are granted in order of priority.

    The task that releases a slot may make a task of better priority ready, which takes a few
    iterations of the event loop. So a slot is granted only when `get_activity_count`, which changes
    whenever a frame starts or ends, has been constant for one iteration.
    """

    def __init__(self, limit: int, get_activity_count: Callable[[], int]) -> None:
        self.limit = limit
        self.pending_count = 0
        """The number of child packages that wait for their executor, and will need a slot."""
        self._free_count = limit
        self._get_activity_count = get_activity_count
        self._loop = asyncio.get_running_loop()
        self._queue: list[tuple[Priority, int, asyncio.Future[None]]] = []
        self._sequence_numbers = count()
        self._is_dispatch_scheduled = False

    @property
    def is_unused(self) -> bool:
        return self._free_count == self.limit

    def resize(self, limit: int) -> None:
        self._free_count += limit - self.limit
        self.limit = limit

    def acquire_if_unused(self) -> bool:
        """Acquire without delay if no slot is held or requested, and return whether it did."""
        if not self.is_unused or self._queue:
            return False
        self._free_count -= 1
        return True

    async def acquire(self, priority: Priority) -> None:
        granted = self._loop.create_future()
        heappush(self._queue, (priority, next(self._sequence_numbers), granted))
        self._schedule_dispatch()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release()
            raise

    async def wait_for_turn(self, priority: Priority) -> None:
        """Wait until a request with `priority` would be granted, and hold no slot afterwards."""
        await self.acquire(priority)
        self._loop.call_soon(self.release)  # after the caller has made its actual requests

    def release(self) -> None:
        self._free_count += 1
        self._schedule_dispatch()

    def _schedule_dispatch(self) -> None:
        if self._free_count > 0 and self._queue and not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            self._loop.call_soon(self._dispatch, self._get_activity_count(), _MAX_DISPATCH_DELAYS)

    def _dispatch(self, last_activity_count: int, remaining_delays: int) -> None:
        activity_count = self._get_activity_count()
        if remaining_delays and activity_count != last_activity_count:
            self._loop.call_soon(self._dispatch, activity_count, remaining_delays - 1)
            return
        self._is_dispatch_scheduled = False
        while self._free_count > 0 and self._queue:
            self._grant_next()

    def _grant_next(self) -> None:
        _, _, granted = heappop(self._queue)
        if not granted.done():
            self._free_count -= 1
            granted.set_result(None)


class WorkerSemaphore(PrioritySemaphore):
    """Limits child processes to the size of `slots`. A child that waits has a process but no slot.

    The admitted children may wait for one that is not admitted. So while no task is running, it
    admits more than its limit, one at a time.
    """

    def __init__(self, slots: PrioritySemaphore, get_activity_count: Callable[[], int]) -> None:
        super().__init__(slots.limit, get_activity_count)
        self._slots = slots
        self._is_monitoring = False

    async def acquire(self, priority: Priority) -> None:
        if not self._is_monitoring:
            self._is_monitoring = True
            self._loop.call_later(_STALL_SECONDS, self._check_stall, -1)
        await super().acquire(priority)

    def _check_stall(self, last_activity_count: int) -> None:
        activity_count = self._get_activity_count()
        is_idle = self._slots.is_unused and not self._slots.pending_count
        if self._queue and is_idle and activity_count == last_activity_count:
            self._grant_next()
        self._is_monitoring = bool(self._queue)
        if self._is_monitoring:
            self._loop.call_later(_STALL_SECONDS, self._check_stall, activity_count)
