"""Buffers a run's events in memory, for `Run.events`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence

from packtrain.events import Event, Log

MAX_LOG_SIZE = 32 << 20
_LOG_EVENT_OVERHEAD = 300


class EventBuffer:
    """An observer whose iterators yield all events of a run, whenever iteration starts.

    When the log exceeds `MAX_LOG_SIZE` bytes, its oldest lines are dropped.
    """

    durable = False
    when_full = "wait"
    deadline = 10.0

    def __init__(self) -> None:
        self._events: list[Event | None] = []  # None replaces a dropped log line
        self._log_indices_and_sizes: deque[tuple[int, int]] = deque()
        self._log_size = 0
        self._changed = asyncio.Event()
        self._is_closed = False

    async def handle(self, event: Event) -> None:
        if isinstance(event, Log):
            size = _LOG_EVENT_OVERHEAD + len(event.message)
            self._log_indices_and_sizes.append((len(self._events), size))
            self._log_size += size
        self._events.append(event)
        self._changed.set()
        if self._log_size > MAX_LOG_SIZE:
            await asyncio.sleep(0)  # lets waiting readers consume the lines before they are dropped
        while self._log_size > MAX_LOG_SIZE:
            index, size = self._log_indices_and_sizes.popleft()
            self._events[index] = None
            self._log_size -= size

    async def handle_batch(self, events: Sequence[Event]) -> None:
        for event in events:
            await self.handle(event)

    def close(self) -> None:
        """Make iterators stop after the last buffered event."""
        self._is_closed = True
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[Event]:
        index = 0
        dropped_count = 0
        while index < len(self._events) or not self._is_closed:
            if index == len(self._events):
                self._changed.clear()
                await self._changed.wait()
                continue
            event = self._events[index]
            index += 1
            if event is None:
                dropped_count += 1
                continue
            if dropped_count and isinstance(event, Log):
                message = f"{dropped_count} earlier log lines were dropped"
                dropped_count = 0
                yield Log(run=event.run, path=event.path, level="warning", message=message)
            yield event
