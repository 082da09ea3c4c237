"""The subscription of a runtime that has no state file."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

from packtrain.contracts.subscriber import Gap
from packtrain.event_bus import QUEUE_SIZE
from packtrain.events import Event
from packtrain.subscribers.subscriptions.receiver import Receiver
from packtrain.subscribers.subscriptions.subscription import Subscription

_BACKPRESSURE_TIMEOUT = 10.0


class MemorySubscription(Subscription):
    """Receives events from the buses of all runs, through one bounded queue.

    A full queue blocks the runs. If the handler then takes more than `_BACKPRESSURE_TIMEOUT`
    seconds for an event, the oldest events are dropped until it continues.
    """

    def __init__(self, receiver: Receiver, open_subscriptions: list[Any]) -> None:
        super().__init__(receiver, open_subscriptions)
        self._events: deque[Event] = deque()
        self._has_events = asyncio.Event()
        self._is_dropping = False
        self._queued_count = 0
        self._dropped_count = 0

    async def put(self, events: Sequence[Event]) -> None:
        """Queue those of `events` that match the filter."""
        matching_events = list(filter(self._receiver.event_filter.matches_event, events))
        self._events += matching_events
        self._queued_count += len(matching_events)
        self._has_events.set()
        while len(self._events) > QUEUE_SIZE:
            if self._is_dropping or self not in self._open_subscriptions:
                self._events.popleft()
                self._dropped_count += 1
            else:
                await self._wait_for_handler()

    async def _wait_for_handler(self) -> None:
        position = self._position
        try:
            async with asyncio.timeout(_BACKPRESSURE_TIMEOUT):
                await self._wait_until(lambda: self._position != position)
        except TimeoutError:
            pass
        self._is_dropping = self._position == position

    async def _prepare(self) -> None:
        """Positions count the queued events, from 0."""

    async def _get_end_position(self) -> int:
        return self._queued_count

    async def _deliver_events(self) -> None:
        while True:
            if dropped_count := self._dropped_count:
                self._dropped_count = 0
                await self._deliver_gap(Gap(reason=f"{dropped_count} events were dropped"))
                self._advance(dropped_count)
            elif self._events:
                await self._deliver_event(self._events.popleft())
                self._advance(1)
            else:
                self._has_events.clear()
                await self._has_events.wait()

    def _advance(self, event_count: int) -> None:
        self._position += event_count
        self._is_dropping = False
        self._report_progress()
