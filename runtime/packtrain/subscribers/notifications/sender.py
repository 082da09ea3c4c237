"""Hands the messages of a notification to the outbox or, without one, to their channels."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from packtrain.contracts.channel import DeliveryError
from packtrain.engine import Execution
from packtrain.errors import StateError
from packtrain.loading import Plugins
from packtrain.log import get_logger
from packtrain.state.outbox import OutboxMessage
from packtrain.state.repository import StateRepository
from packtrain.subscribers.notifications.delivery import deliver_message
from packtrain.subscribers.notifications.messages import NotificationContent, create_messages


class NotificationSender:
    """Sends notifications of the project of `execution`, through the channels in `plugins`.

    Messages go to the outbox of `repository`, after which `on_queued` is called. Without a
    repository they are sent directly.
    """

    def __init__(
        self,
        execution: Execution,
        plugins: Plugins,
        repository: StateRepository | None,
        on_queued: Callable[[], None],
    ) -> None:
        self.execution = execution
        self.repository = repository
        self._plugins = plugins
        self._on_queued = on_queued

    async def send(self, notification_names: Sequence[str], content: NotificationContent) -> None:
        """Send `content` as each of `notification_names`. A failure is logged, not raised."""
        if self.repository:
            content = replace(content, state_file=self.repository.database.file)
        for name in notification_names:
            for message in await create_messages(self.execution, self._plugins, name, content):
                if not await self._try_enqueue(message):
                    await self._deliver_without_retry(message)

    async def _try_enqueue(self, message: OutboxMessage) -> bool:
        if self.repository is None:
            return False
        try:
            await self.repository.outbox.add(message)
        except StateError:  # a failure that a full disk caused must still be reported
            return False
        self._on_queued()
        return True

    async def _deliver_without_retry(self, message: OutboxMessage) -> None:
        message_id = os.urandom(16).hex()
        try:
            await deliver_message(self._plugins, message.channel, message.content, message_id)
        except DeliveryError as error:
            get_logger().error(
                "notification lost",
                notification=message.notification,
                run=message.run,
                error=str(error),
            )
