"""The thread of a Dask worker's pool that a child occupies."""

import threading
from contextlib import suppress

from distributed import rejoin, secede


class PoolThread:
    """Lets other threads ask a pool thread to secede and rejoin, which only it can do.

    A child never waits to reacquire the thread, since it may hold database locks by then. The
    worker is temporarily over its limit, and starts no new task.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._is_released = False
        self._is_stopped = False

    def release(self) -> None:
        """Request that the thread leaves the pool, so that Dask can run another task."""
        self._set_released(True)

    def reacquire(self) -> None:
        """Request that the thread rejoins the pool."""
        self._set_released(False)

    def _set_released(self, is_released: bool) -> None:
        if is_released != self._is_released:
            with self._condition:
                self._is_released = is_released
                self._condition.notify()

    def stop(self) -> None:
        """Make `apply_requests` return."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify()

    def apply_requests(self) -> None:
        """Secede and rejoin as requested, until `stop`. Call this on the pool thread."""
        with suppress(RuntimeError):  # the pool has shut down
            while self._wait_for_state(is_released=True):
                secede()
                if self._wait_for_state(is_released=False):
                    rejoin()

    def _wait_for_state(self, *, is_released: bool) -> bool:
        """Block until the requested state is `is_released`. Return False if stopped."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_stopped or self._is_released == is_released)
            return not self._is_stopped
