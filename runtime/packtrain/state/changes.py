"""Notification of commits to the state file, by this process or any other."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from packtrain.errors import StateError

_POLL_INTERVAL = 0.05
_IDLE_QUERY_INTERVAL = 1.0
_WAL_IDLE_SECONDS = 2.0  # a commit becomes visible only after its write has been synced


class ChangeNotifier:
    """Wakes its waiters after a commit. Use it as follows, so that no commit is missed:

        version = changes.version
        ...query the state file...
        await changes.wait(version)

    A commit of this process is reported at once. For those of others, one task polls
    `read_data_version` while there is a waiter. A waiter may also wake without a relevant change.
    """

    def __init__(self, read_data_version: Callable[[], Awaitable[int]], wal_file: Path) -> None:
        self.version = 0
        """Increases with each change that is detected."""
        self._read_data_version = read_data_version
        self._wal_file = wal_file
        self._last_query_time = 0.0
        self._data_version: int | None = None
        self._waiters: set[asyncio.Future[None]] = set()
        self._poll_task: asyncio.Task[None] | None = None

    def notify(self) -> None:
        """Report a change."""
        self.version += 1
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self, version: int, max_seconds: float | None = None) -> bool:
        """Wait up to `max_seconds` for a change after `version`. Return whether there was one."""
        if version != self.version:
            return True
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters.add(waiter)
        if self._poll_task is None:
            self._poll_task = loop.create_task(self._poll())
        try:
            await asyncio.wait([waiter], timeout=max_seconds)
        finally:
            self._waiters.remove(waiter)
        return version != self.version

    async def close(self) -> None:
        """Stop polling."""
        if self._poll_task:
            self._poll_task.cancel()
            await asyncio.wait([self._poll_task])

    def _is_idle(self) -> bool:
        """Return True if `wal_file` shows no recent write. This costs far less than a query."""
        if time.monotonic() - self._last_query_time > _IDLE_QUERY_INTERVAL:
            return False
        try:
            return time.time() - self._wal_file.stat().st_mtime > _WAL_IDLE_SECONDS
        except OSError:
            return False

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            if not self._waiters:
                self._poll_task = None
                return
            if self._is_idle():
                continue
            self._last_query_time = time.monotonic()
            with suppress(StateError):  # the waiters' own statements report it
                data_version = await self._read_data_version()
                if data_version != self._data_version:
                    self._data_version = data_version
                    self.notify()
