"""anyio task groups for services whose `async with` may be entered and left in different tasks."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, Self

import anyio

from packtrain.concurrency import wait_shielded
from packtrain.errors import PacktrainError
from packtrain.log import get_logger


class BackgroundTasks:
    """An anyio task group that is entered and left by a dedicated owner task.

    Leaving `async with` cancels the remaining tasks and waits for them. An exception in one task
    cancels the others, so a long-lived task should use `log_errors`.
    """

    async def __aenter__(self) -> Self:
        self._task_group = anyio.create_task_group()
        entered = anyio.Event()
        self._owner_task = asyncio.create_task(self._own_task_group(entered))
        try:
            await entered.wait()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        self._task_group.cancel()
        await wait_shielded(self._owner_task)

    def start_soon[*Arguments](
        self, function: Callable[[*Arguments], Coroutine[Any, Any, None]], *arguments: *Arguments
    ) -> anyio.TaskHandle[None]:
        """Run `function(*arguments)` in a new task of the group."""
        return self._task_group.start_soon(function, *arguments)

    async def _own_task_group(self, entered: anyio.Event) -> None:
        async with self._task_group:
            entered.set()
            await anyio.sleep_forever()


class RateLimiter:
    """Limits a loop to one iteration in `interval_seconds`, after a burst of `burst_count`."""

    def __init__(self, interval_seconds: float, burst_count: int) -> None:
        self._interval_seconds = interval_seconds
        self._burst_seconds = interval_seconds * burst_count
        self._next_time = -inf

    async def wait(self) -> None:
        """Wait until the next iteration may begin."""
        now = anyio.current_time()
        self._next_time = max(self._next_time, now - self._burst_seconds) + self._interval_seconds
        await anyio.sleep_until(self._next_time)


async def run_with_single_cancel[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine`. If the caller is cancelled, cancel it once and wait for its end.

    A cancelled anyio scope cancels every `await` inside it. That would abort the asynchronous
    clean-up of the runtime and of worker processes, which expect asyncio's single cancellation.
    """
    task = asyncio.create_task(coroutine)

    def cancel_once() -> None:
        if not task.cancelling():
            task.cancel()

    return await wait_shielded(task, interrupt=cancel_once)


@contextmanager
def log_errors(event: str, **fields: object) -> Iterator[None]:
    """Suppress any `Exception` and log it as `event`, with a traceback if it is unexpected."""
    try:
        yield
    except PacktrainError as error:
        get_logger().error(event, **fields, error=str(error))
    except Exception:
        get_logger().exception(event, **fields)
