"""The lifetime of a subscription, and its calls to the subscriber."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from inspect import isawaitable
from traceback import format_exc
from typing import Any, Self

from packtrain.concurrency import wait_shielded
from packtrain.contracts.subscriber import Gap
from packtrain.errors import RefusedError, StateError
from packtrain.events import Event
from packtrain.log import get_logger
from packtrain.subscribers.subscriptions.receiver import Receiver

_DRAIN_TIMEOUT = 10.0


class Subscription(ABC):
    """Delivers events to `receiver`, one at a time, inside `async with`.

    It is in `open_subscriptions` meanwhile, so that the runtime can close it.
    """

    def __init__(self, receiver: Receiver, open_subscriptions: list[Any]) -> None:
        self._receiver = receiver
        self._open_subscriptions = open_subscriptions
        self._position = 0
        """The position of the last event that was handled or filtered out."""
        self._is_stalled = False
        """True if delivery cannot proceed for now, so that closing must not wait for it."""
        self._is_cancelled = False
        self._progress = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self.close(drain=error_type is not asyncio.CancelledError)

    async def open(self) -> None:
        """Start delivering, until `close` is called or the runtime closes."""
        if self._task:
            raise RefusedError("a subscription can be opened only once; call subscribe again")
        await self._prepare()
        self._task = asyncio.create_task(self._deliver_events())
        self._task.add_done_callback(self._on_delivery_ended)
        self._open_subscriptions.append(self)

    async def flush(self) -> None:
        """Wait until the events so far have been handled, or the subscription is closed."""
        end_position = await self._get_end_position()
        await self._wait_until(lambda: self._position >= end_position)

    async def close(self, *, drain: bool = True) -> None:
        """Stop delivering. With `drain`, the events so far first get up to 10 seconds."""
        task = self._task
        if task is None or task.done():
            return
        is_called_by_handler = task is asyncio.current_task()
        if is_called_by_handler:
            self._cancel_delivery(task)
            return
        try:
            if drain:
                await self._drain()
        finally:
            self._cancel_delivery(task)
            await wait_shielded(asyncio.create_task(asyncio.wait([task])))

    @abstractmethod
    async def _prepare(self) -> None:
        """Determine the first position."""

    @abstractmethod
    async def _deliver_events(self) -> None:
        """Deliver events and advance the position, until cancelled."""

    @abstractmethod
    async def _get_end_position(self) -> int:
        """Return the position of the newest event."""

    async def _drain(self) -> None:
        try:
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                with suppress(StateError):  # the delivery task logs it
                    end_position = await self._get_end_position()
                    await self._wait_until(
                        lambda: self._position >= end_position or self._is_stalled
                    )
        except TimeoutError:
            get_logger().warning(
                "subscription closed before it handled every event", subscriber=self._receiver.label
            )

    def _cancel_delivery(self, task: asyncio.Task[None]) -> None:
        """Cancel `task` only once, so that it can still store its position."""
        if not self._is_cancelled:
            self._is_cancelled = True
            task.cancel()

    def _on_delivery_ended(self, task: asyncio.Task[None]) -> None:
        self._open_subscriptions.remove(self)
        self._report_progress()

    async def _wait_until(self, predicate: Callable[[], bool]) -> None:
        """Wait until `predicate` is true after some progress, or the delivery task has ended."""
        while self._task and not self._task.done() and not predicate():
            await self._progress.wait()

    def _report_progress(self) -> None:
        self._progress.set()
        self._progress.clear()

    async def _deliver_event(self, event: Event) -> None:
        await self._call_receiver(self._receiver.handle, event)
        await asyncio.sleep(0)  # a handler that never suspends must not block the event loop

    async def _deliver_gap(self, gap: Gap) -> None:
        get_logger().warning(
            "subscriber missed events", subscriber=self._receiver.label, reason=gap.reason
        )
        if self._receiver.handle_gap is not None:
            await self._call_receiver(self._receiver.handle_gap, gap)

    async def _call_receiver[T](
        self, function: Callable[[T], Awaitable[object]], argument: T
    ) -> bool:
        """Await `function(argument)`. If it raises, log the error and return False."""
        assert self._task
        has_succeeded = True
        try:
            result = function(argument)
            if isawaitable(result):  # a plain function has already had its effect
                await result
        except Exception, asyncio.CancelledError:
            if not self._task.cancelling():
                get_logger().error(
                    "subscriber failed", subscriber=self._receiver.label, traceback=format_exc()
                )
            has_succeeded = False
        if self._task.cancelling():  # also if `function` has suppressed the cancellation
            raise asyncio.CancelledError
        return has_succeeded
