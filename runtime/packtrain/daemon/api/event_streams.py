"""Server-sent event streams that cannot starve the daemon's other work."""

import json
from collections.abc import AsyncIterator

import anyio
from anyio.lowlevel import checkpoint

from packtrain.events import Bookkeeping, Event
from packtrain.state.journal.queries import History

_POLL_SECONDS = 0.1
_EVENTS_PER_CHUNK = 100


class EventStreams:
    """Streams events from `history`. Clients share a lock, so one chunk is read at a time."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._lock = anyio.Lock()

    async def stream_events(self, run_id: str, after: int = 0) -> AsyncIterator[str]:
        """Yield the events of `run_id` past the sequence number `after`, until the run ends."""
        last_position = after
        while True:
            summary = await self._history.find(run_id)
            entries = self._history.read_entries(run_id, last_position)
            while True:
                # The lock is released before the `yield`, which blocks until the client reads.
                async with self._lock:
                    chunk = await _read_chunk(entries)
                    text = "".join(_format_event(event) for _, event in chunk)
                    await checkpoint()
                if not chunk:
                    break
                last_position = chunk[-1][0]
                if text:
                    yield text
            if not summary.is_in_progress:
                return
            await anyio.sleep(_POLL_SECONDS)


async def _read_chunk(entries: AsyncIterator[tuple[int, Event]]) -> list[tuple[int, Event]]:
    chunk = []
    async for entry in entries:
        chunk.append(entry)
        if len(chunk) == _EVENTS_PER_CHUNK:
            break
    return chunk


def _format_event(event: Event) -> str:
    if isinstance(event, Bookkeeping):
        return ""
    return f"id: {event.sequence}\ndata: {json.dumps(event.as_dict())}\n\n"
