"""Connects a run to its subscribers, subscriptions, notifications and tracing."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from packtrain.concurrency import ThreadPool
from packtrain.engine import Execution
from packtrain.errors import PacktrainError, RefusedError, format_unknown_name
from packtrain.event_bus import Listener
from packtrain.loading import FileLoader, Plugins
from packtrain.log import get_logger
from packtrain.model import Project
from packtrain.runtime.target_selection import RunTarget
from packtrain.state.repository import StateRepository
from packtrain.subscribers.structured_log import StructuredLog, is_logging_configured
from packtrain.subscribers.subscriptions.registry import SubscriptionRegistry
from packtrain.tracing import find_tracer_provider
lazy from packtrain.runtime.launch.project_subscriptions import ProjectSubscriptions
lazy from packtrain.runtime.launch.subscriber_loading import load_subscriber
lazy from packtrain.subscribers.notifications.approval_notifier import ApprovalNotifier
lazy from packtrain.subscribers.notifications.notifier import Notifier
lazy from packtrain.subscribers.notifications.sender import NotificationSender
lazy from packtrain.subscribers.redelivery import RedeliveringSubscriber
lazy from packtrain.subscribers.span_recorder import SpanRecorder


class RunObservers:
    """Creates the listeners of each run: `subscribers`, and those that its project configures.

    `wake_dispatcher` is called when the outbox of `repository` may have a message to deliver.
    """

    def __init__(
        self,
        repository: StateRepository | None,
        plugins: Plugins,
        subscribers: Sequence[Listener],
        wake_dispatcher: Callable[[], None],
    ) -> None:
        self.subscriptions = SubscriptionRegistry(repository)
        self.tracer_provider: Any = None
        """Replaces OpenTelemetry's global provider."""
        self._repository = repository
        self._plugins = plugins
        self._subscribers = subscribers
        self._wake_dispatcher = wake_dispatcher

    @cached_property
    def project_subscriptions(self) -> ProjectSubscriptions:
        return ProjectSubscriptions(self.subscriptions, self._plugins)

    async def create_listeners(
        self, execution: Execution, loader: FileLoader, run_target: RunTarget
    ) -> list[Listener]:
        """Return the listeners of `execution`. Raise RefusedError for an invalid subscriber."""
        project = execution.project
        listeners = list(self._subscribers)
        for name, raw_settings in project.subscribers.items():
            try:
                loaded = await load_subscriber(execution, loader, self._plugins, name, raw_settings)
            except PacktrainError as error:
                raise RefusedError(f"subscribers.{name}: {error}") from None
            listeners.append(loaded.subscriber)
        if listeners and self._repository:
            listeners = _add_redelivery(listeners, self._repository)
        if project.subscriptions and self._repository:
            await self.project_subscriptions.open_subscriptions(execution, loader)
        elif project.subscriptions:
            listeners += await self.project_subscriptions.create_observers(execution, loader)
        if project.notifications:
            listeners += self._create_notifiers(execution, run_target)
        if is_logging_configured():
            listeners.append(StructuredLog(logger=get_logger()))
        return listeners

    async def validate_channels(self, project: Project, threads: ThreadPool) -> None:
        """Raise RefusedError if a notification of `project` names a channel that is not installed.

        The channels are not imported, since most runs send nothing.
        """
        channel_names: list[str] = await threads.run(list, self._plugins.channels)
        for name, notification in project.notifications.items():
            for channel_name in notification.via:
                if channel_name not in channel_names:
                    message = format_unknown_name("channel", channel_name, channel_names)
                    raise RefusedError(f"notifications.{name}.via: {message}")

    def connect_bus(self, execution: Execution, traceparent: str | None) -> None:
        """Connect `execution` to the subscriptions, and trace it under `traceparent` if enabled."""
        bus = execution.state.bus
        bus.shared_queues = self.subscriptions.memory_subscriptions
        if provider := self.tracer_provider or find_tracer_provider():
            bus.on_publish = SpanRecorder(provider, traceparent).record_event

    def create_notifier(self, execution: Execution, run_target: RunTarget) -> Notifier:
        """Return the notifier for the job of `run_target`."""
        self._wake_dispatcher()  # messages of earlier runs may be pending
        job_name = str(run_target.job_name)
        return Notifier(self._create_sender(execution), job_name, run_target.identity)

    def _create_notifiers(self, execution: Execution, run_target: RunTarget) -> list[Listener]:
        name = run_target.job_name or run_target.package.name
        notifiers: list[Listener] = [
            ApprovalNotifier(self._create_sender(execution), name, run_target.identity)
        ]
        if run_target.job and run_target.job.notify:
            notifiers.append(self.create_notifier(execution, run_target))
        return notifiers

    def _create_sender(self, execution: Execution) -> NotificationSender:
        return NotificationSender(execution, self._plugins, self._repository, self._wake_dispatcher)


def _add_redelivery(listeners: Sequence[Listener], repository: StateRepository) -> list[Listener]:
    """Wrap the durable `listeners`. A later process identifies each by its class and ordinal."""
    counts_by_class: Counter[str] = Counter()
    wrapped_listeners: list[Listener] = []
    for listener in listeners:
        if listener.durable:
            class_name = type(listener).__qualname__
            counts_by_class[class_name] += 1
            key = f"{class_name} {counts_by_class[class_name]}"
            wrapped_listeners.append(RedeliveringSubscriber(listener, key, repository))
        else:
            wrapped_listeners.append(listener)
    return wrapped_listeners
