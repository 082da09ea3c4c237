"""Waiting for work that cannot be cancelled: threads, and clean-up that must finish."""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

lazy import anyio

_INTERRUPT_INTERVAL = 0.02
_OVERDUE_SECONDS = 2.0


async def wait_shielded[T](
    future: asyncio.Future[T],
    interrupt: Callable[[], Any] | None = None,
    on_overdue: Callable[[], Any] | None = None,
) -> T:
    """Return the result of `future`. A cancellation is raised only after `future` is done.

    Once cancelled, this calls `interrupt` repeatedly, since the first call may come before the
    work has begun, and calls `on_overdue` once if `future` takes `_OVERDUE_SECONDS` more.
    """
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        with _shield_from_cancel_scopes():
            await _wait_after_cancel(future, interrupt, on_overdue)
        raise
    return future.result()


def _shield_from_cancel_scopes() -> AbstractContextManager[object]:
    """A cancelled anyio scope cancels every wait in it. There is none unless anyio is imported."""
    return anyio.CancelScope(shield=True) if "anyio" in sys.modules else nullcontext()


async def _wait_after_cancel(
    future: asyncio.Future[Any],
    interrupt: Callable[[], Any] | None,
    on_overdue: Callable[[], Any] | None,
) -> None:
    loop = asyncio.get_running_loop()
    overdue_time = loop.time() + _OVERDUE_SECONDS
    while not future.done():
        if interrupt:
            with suppress(Exception):  # the work may have closed what is to be interrupted
                interrupt()
        if on_overdue and loop.time() > overdue_time:
            on_overdue()
            on_overdue = None
        with suppress(asyncio.CancelledError):
            await asyncio.wait([future], timeout=_INTERRUPT_INTERVAL)
    if not future.cancelled():
        future.exception()  # marks it as retrieved


async def run_in_thread[T](
    function: Callable[..., T],
    *arguments: Any,
    executor: Executor | None = None,
    interrupt: Callable[[], Any] | None = None,
    on_overdue: Callable[[], Any] | None = None,
) -> T:
    """Call `function` in `executor`, or in a thread that ends with the call.

    A thread cannot be killed, so a cancellation waits for it, as `wait_shielded` describes.
    """
    loop = asyncio.get_running_loop()
    # Awaiting `has_ended` directly takes one iteration of the event loop, and `wait_shielded` two.
    has_ended = loop.create_future()
    with nullcontext(executor) if executor else ThreadPoolExecutor(1, "packtrain") as pool:
        call = pool.submit(contextvars.copy_context().run, _call, function, arguments)
        call.add_done_callback(partial(_notify_loop, has_ended))
        try:
            await has_ended
        except asyncio.CancelledError:
            with _shield_from_cancel_scopes():
                await _wait_after_cancel(asyncio.wrap_future(call), interrupt, on_overdue)
            raise
        return call.result()


def _call[T](function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    try:
        return function(*arguments)
    except StopIteration as error:  # a future cannot carry it
        raise RuntimeError("the function raised StopIteration") from error


def _notify_loop(has_ended: asyncio.Future[None], _: object) -> None:
    """Resolve `has_ended` from a worker thread."""
    with suppress(RuntimeError):  # the event loop is closed
        has_ended.get_loop().call_soon_threadsafe(resolve_future, has_ended)


def resolve_future(future: asyncio.Future[None]) -> None:
    """Set the result of `future`, unless it is done or cancelled."""
    if not future.done():
        future.set_result(None)


class ThreadPool:
    """The threads of one run, created on demand. None outlives `close`."""

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None

    async def run[T](
        self,
        function: Callable[..., T],
        *arguments: Any,
        interrupt: Callable[[], Any] | None = None,
        on_overdue: Callable[[], Any] | None = None,
    ) -> T:
        """Call `function` as `run_in_thread` does."""
        # Slots limit the tasks; a limit on threads as well could starve them.
        self._executor = self._executor or ThreadPoolExecutor(sys.maxsize, "packtrain")
        return await run_in_thread(
            function,
            *arguments,
            executor=self._executor,
            interrupt=interrupt,
            on_overdue=on_overdue,
        )

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()
            self._executor = None


def flatten_exception_group(error: BaseException) -> list[BaseException]:
    """Return the leaves of `error`, or a list of `error` itself if it is not a group."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in flatten_exception_group(inner)]
    return [error]
