"""Adapts an async function to the `Subscriber` interface."""

from collections.abc import Awaitable, Callable

from packtrain.contracts import Subscriber
from packtrain.events import Event


class FunctionSubscriber(Subscriber):
    """An observer that awaits `function` for each event."""

    function: Callable[[Event], Awaitable[None]]

    async def handle(self, event: Event) -> None:
        await self.function(event)
