"""The subscriptions of one runtime."""

import asyncio
from typing import Any

from packtrain.errors import RefusedError
from packtrain.state.repository import StateRepository
lazy from packtrain.subscribers.subscriptions.journal_subscription import JournalSubscription
lazy from packtrain.subscribers.subscriptions.memory_subscription import MemorySubscription
lazy from packtrain.subscribers.subscriptions.named_subscription import NamedSubscription
lazy from packtrain.subscribers.subscriptions.receiver import Receiver
lazy from packtrain.subscribers.subscriptions.subscription import Subscription


class SubscriptionRegistry:
    """Creates subscriptions that read the journal of `repository` or, without one, the buses."""

    def __init__(self, repository: StateRepository | None) -> None:
        self._repository = repository
        self._is_closed = False
        self._journal_subscriptions: list[Any] = []
        self.memory_subscriptions: list[Any] = []
        """The open subscriptions to which each run's bus must deliver."""

    def create_subscription(
        self, receiver: Receiver, name: str | None, after: int | None, project: str | None = None
    ) -> Subscription:
        """Return a subscription that is not yet open. See `Runtime.subscribe` for the arguments."""
        if name is not None and not (name.strip() and name.isprintable()):
            raise RefusedError(f"the subscription name {name!r} is blank or not printable")
        if self._is_closed:
            raise RefusedError("the runtime is closing")
        repository = self._repository
        if repository is None:
            if name is not None or after is not None:
                raise RefusedError("'name' and 'after' need a state file: use Runtime(state=...)")
            return MemorySubscription(receiver, self.memory_subscriptions)
        if name is None:
            return JournalSubscription(receiver, self._journal_subscriptions, repository, after)
        return NamedSubscription(
            receiver, self._journal_subscriptions, repository, after, name=name, project=project
        )

    async def close(self) -> None:
        """Drain and close the open subscriptions."""
        self._is_closed = True
        subscriptions = [*self._journal_subscriptions, *self.memory_subscriptions]
        await asyncio.gather(*(subscription.close() for subscription in subscriptions))
