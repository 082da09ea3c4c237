"""A dedicated thread for the blocking calls of one session."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from packtrain.concurrency import run_in_thread

SMALL_BATCH_BYTES = 32 << 10
"""Arrow processes a batch of this size in less time than a switch to a thread and back takes."""


class SessionThread:
    """Runs calls in order on one thread, as drivers with thread-bound connections require."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "packtrain-sql")

    async def run[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        interrupt: Callable[[], Any] | None = None,
    ) -> T:
        """Return `function(*arguments)`. A cancellation calls `interrupt` and waits for the end."""
        return await run_in_thread(
            function, *arguments, executor=self._executor, interrupt=interrupt
        )

    async def run_if_large[T](
        self, byte_count: int, function: Callable[..., T], *arguments: Any
    ) -> T:
        """Like `run`, but call `function` directly if it processes a small `byte_count`."""
        if byte_count <= SMALL_BATCH_BYTES:
            return function(*arguments)
        return await self.run(function, *arguments)

    def close(self) -> None:
        """Join the thread. It is idle, since `run` never returns before its call does."""
        self._executor.shutdown()
