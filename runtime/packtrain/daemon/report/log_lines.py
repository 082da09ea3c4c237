"""Conversion of journal events to log lines. `state.journal.log_index` selects the events."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

from packtrain import events
from packtrain.state.journal.log_index import LIFECYCLE_LEVELS
from packtrain.state.journal.queries import History

_EVENTS_PER_QUERY = 2_000


async def read_log_lines(history: History, positions: Sequence[int]) -> list[dict[str, Any]]:
    """Return a JSON-compatible log line for the event at each of `positions` in `history`."""
    lines = []
    for batch in batched(positions, _EVENTS_PER_QUERY, strict=False):
        for position, event in await history.get_entries_at(batch):
            line = {"position": position, "time": event.time.timestamp(), "path": event.path}
            if isinstance(event, events.Log):
                line |= _describe_log_event(event)
            else:
                line |= _describe_lifecycle_event(event)
            lines.append(line)
    return lines


def _describe_log_event(event: events.Log) -> dict[str, Any]:
    description: dict[str, Any] = {"level": event.level, "message": event.message}
    fields = {key: value for key, value in event.fields.items() if key != "stream"}
    if fields:
        description["fields"] = fields
    return description


def _describe_lifecycle_event(event: events.Event) -> dict[str, Any]:
    error = None
    match event:
        case events.RunStarted() if event.attempt > 1:
            message = f"resumed, as attempt {event.attempt}"
        case events.TaskRetrying():
            message = f"try {event.attempt} failed, and the next is in {event.wait:g}s"
            error = event.error
        case events.TaskFinished() | events.RunFinished():
            message = event.status
            error = event.error
        case _:
            message = "started"
    if error:
        message += f": {error.message}"
    level = LIFECYCLE_LEVELS.get(getattr(event, "status", event.event), "info")
    return {"level": level, "message": message, "event": event.event}
