"""The user's side of a subscription: its functions and its filter."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from packtrain.contracts import Gap, Subscriber
from packtrain.events import Event
from packtrain.subscribers.subscriptions.event_filter import EventFilter


@dataclass(frozen=True, kw_only=True)
class Receiver:
    """The functions that receive the events matching `event_filter`. `label` is for the log."""

    label: str
    event_filter: EventFilter
    handle: Callable[[Any], Awaitable[object]]
    handle_gap: Callable[[Gap], Awaitable[object]] | None

    async def handle_if_matching(self, event: Event) -> None:
        """Pass `event` to `handle` if it matches the filter."""
        if self.event_filter.matches_event(event):
            await self.handle(event)


def create_receiver(
    handler: Callable[[Any], Awaitable[object]] | Subscriber,
    event_filter: EventFilter,
    on_gap: Callable[[Gap], Awaitable[object]] | None,
    name: str | None,
) -> Receiver:
    """Return the receiver for the subscription `name`. `on_gap` overrides a `Subscriber`'s own."""
    if isinstance(handler, Subscriber):
        if on_gap is None:
            on_gap = handler.handle_gap
        handler = handler.handle
    if isinstance(handler, type) or not callable(handler):
        raise TypeError(f"expected an async function or a Subscriber instance, not {handler!r}")
    label = name or getattr(handler, "__qualname__", type(handler).__name__)
    return Receiver(label=label, event_filter=event_filter, handle=handler, handle_gap=on_gap)
