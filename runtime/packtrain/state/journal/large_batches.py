"""Detects and serializes the batches of events that are too large to encode on the event loop."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import Any

from packtrain.events import CommitStarted, Decided, Event, RunFinished, TaskFinished
from packtrain.model import Secret

_MAX_ITEM_COUNT = 1000
"""The number of events, or of items in a value, that is encoded without a pause."""


def is_large_batch(events: Sequence[Event]) -> bool:
    """Return True if there are many `events`, or if one carries a long collection."""
    if len(events) > _MAX_ITEM_COUNT:
        return True
    values: list[Any] = []
    for event in events:
        if isinstance(event, (TaskFinished, CommitStarted, Decided)) and event.writes:
            values += (write.value for write in event.writes)
        if type(event) is Decided:
            values.append(event.value)
        elif type(event) is RunFinished:
            values += event.variables.values()
    return any(map(_is_long_collection, values))


def _is_long_collection(value: Any) -> bool:
    content = value.value if isinstance(value, Secret) else value
    return isinstance(content, list | tuple | dict) and len(content) > _MAX_ITEM_COUNT


def encode_json_in_chunks(value: Any, encode_json: Callable[[Any], str]) -> str:
    """Return `encode_json(value)` through many short calls, since each call holds the GIL."""
    parts: Iterable[str]
    if isinstance(value, dict):
        parts = (
            f"{encode_json(str(key))}:{encode_json_in_chunks(item, encode_json)}"
            for key, item in value.items()
        )
        return f"{{{','.join(parts)}}}"
    if not isinstance(value, list | tuple):
        return encode_json(value)
    if len(value) > _MAX_ITEM_COUNT:
        chunks = batched(value, _MAX_ITEM_COUNT, strict=False)
        parts = (encode_json(chunk)[1:-1] for chunk in chunks)
    else:
        parts = (encode_json_in_chunks(item, encode_json) for item in value)
    return f"[{','.join(parts)}]"
