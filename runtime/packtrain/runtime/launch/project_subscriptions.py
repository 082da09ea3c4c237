"""Keeps the `subscriptions` of projects open, from their first use until the runtime closes."""

import asyncio
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from packtrain.engine import Execution
from packtrain.errors import PacktrainError, RefusedError
from packtrain.event_bus import Listener
from packtrain.loading import FileLoader, Plugins
from packtrain.runtime.launch.subscriber_loading import load_subscriber
from packtrain.subscribers.function_subscriber import FunctionSubscriber
from packtrain.subscribers.subscriptions.registry import SubscriptionRegistry
lazy from packtrain.subscribers.subscriptions.event_filter import EventFilter, get_event_class
lazy from packtrain.subscribers.subscriptions.receiver import Receiver, create_receiver
lazy from packtrain.subscribers.subscriptions.subscription import Subscription


class _OpenSubscription(NamedTuple):
    subscription: Subscription
    configuration: object
    """Equal for two definitions with the same effect."""


async def load_receiver(
    execution: Execution, loader: FileLoader, plugins: Plugins, name: str
) -> tuple[Receiver, object]:
    """Return the receiver of the project's subscription `name`, and its evaluated configuration."""
    project = execution.project
    definition = project.subscriptions[name]
    event_filter = EventFilter(map(get_event_class, definition.events), definition.path)
    subscriber, settings = await load_subscriber(
        execution, loader, plugins, definition.subscriber, definition.settings
    )
    receiver = create_receiver(subscriber, event_filter, None, f"{project.name}/{name}")
    configuration = (type(subscriber), settings, definition.events, definition.path, project.folder)
    return receiver, configuration


@contextmanager
def _reject_invalid_subscription(execution: Execution, name: str) -> Iterator[None]:
    try:
        yield
    except PacktrainError as error:
        raise RefusedError(execution.mask(f"subscriptions.{name}: {error}")) from None


class ProjectSubscriptions:
    """Opens subscriptions in `registry`, under the names `PROJECT/NAME`, with `plugins`."""

    def __init__(self, registry: SubscriptionRegistry, plugins: Plugins) -> None:
        self._registry = registry
        self._plugins = plugins
        self._by_project: dict[str, dict[str, _OpenSubscription]] = {}
        self._lock = asyncio.Lock()

    async def open_subscriptions(self, execution: Execution, loader: FileLoader) -> None:
        """Open or replace those of the project of `execution`, or raise RefusedError."""
        async with self._lock:
            for name in execution.project.subscriptions:
                with _reject_invalid_subscription(execution, name):
                    await self._open_subscription(execution, loader, name)

    async def create_observers(self, execution: Execution, loader: FileLoader) -> list[Listener]:
        """Return them as observers of `execution`, for a runtime that cannot store cursors."""
        observers: list[Listener] = []
        for name in execution.project.subscriptions:
            with _reject_invalid_subscription(execution, name):
                receiver, _ = await load_receiver(execution, loader, self._plugins, name)
            observers.append(FunctionSubscriber(function=receiver.handle_if_matching))
        return observers

    async def close_subscriptions(self, project_name: str, *, keep: Container[str] = ()) -> None:
        """Close those of `project_name` whose names are not in `keep`. Their cursors remain."""
        async with self._lock:
            open_subscriptions = self._by_project.get(project_name, {})
            for name in list(open_subscriptions):
                if name not in keep:
                    await open_subscriptions.pop(name).subscription.close(drain=False)

    async def _open_subscription(self, execution: Execution, loader: FileLoader, name: str) -> None:
        project_name = execution.project.name
        receiver, configuration = await load_receiver(execution, loader, self._plugins, name)
        open_subscriptions = self._by_project.setdefault(project_name, {})
        if name in open_subscriptions:
            if open_subscriptions[name].configuration == configuration:
                return
            await open_subscriptions.pop(name).subscription.close(drain=False)
        subscription = self._registry.create_subscription(
            receiver, receiver.label, None, project_name
        )
        await subscription.open()
        open_subscriptions[name] = _OpenSubscription(subscription, configuration)
