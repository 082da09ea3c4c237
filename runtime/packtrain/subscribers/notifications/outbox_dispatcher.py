"""Delivers the messages in the outbox, and retries transient failures with exponential backoff."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

lazy import anyio

from packtrain.errors import StateError
from packtrain.loading import Plugins
from packtrain.log import get_logger
from packtrain.state.outbox import Delivery, LeasedMessage, Outbox
from packtrain.subscribers.structured_log import is_logging_configured
lazy from packtrain.contracts.channel import DeliveryError
lazy from packtrain.subscribers.notifications.delivery import (
    deliver_message,
    get_address,
    update_address,
)

_POLL_INTERVAL = 1.0
_MIN_RETRY_DELAY = 5
_MAX_RETRY_DELAY = 900
_MAX_RETRY_AGE = timedelta(days=3)
_FLUSH_TIMEOUT = 10.0
# A delivery that fails after this many seconds marks its server as unresponsive.
_SLOW_FAILURE_SECONDS = 1.0

type AddressResolver = Callable[[Delivery], Awaitable[Mapping[str, Any]]]


class OutboxDispatcher:
    """Delivers the due messages of `outbox` in a background task, from `wake` until `flush`.

    The channels are in `plugins`. Before a retry it calls `resolve_address`, so that corrected
    settings take effect.
    """

    def __init__(self, outbox: Outbox, plugins: Plugins, resolve_address: AddressResolver) -> None:
        self._plugins = plugins
        self._outbox = outbox
        self._resolve_address = resolve_address
        self._wakeup = asyncio.Event()
        self._is_flushing = False
        self._task: asyncio.Task[None] | None = None
        self._flush_timeout: float | None = None
        self._delivery_scope: anyio.CancelScope | None = None
        self._errors_by_unresponsive_server: dict[str, str] = {}

    def wake(self) -> None:
        """Check the outbox now, starting the background task if necessary."""
        if self._task is None:
            self._task = asyncio.create_task(self._poll_outbox())
        self._wakeup.set()

    async def flush(self, *, delivery_timeout: float | None = _FLUSH_TIMEOUT) -> bool:
        """Try each due message once, then stop. Return whether `wake` had been called.

        A message that is not delivered within `delivery_timeout` seconds stays pending, as do the
        other messages for its server. With None, only the channel's own deadline applies.
        """
        if self._task is None:
            return False
        self._is_flushing = True
        self._flush_timeout = delivery_timeout
        if self._delivery_scope and delivery_timeout is not None:
            self._delivery_scope.deadline = anyio.current_time() + delivery_timeout
        self._wakeup.set()
        await self._task
        self._task = None
        self._is_flushing = False
        self._flush_timeout = None
        return True

    async def _poll_outbox(self) -> None:
        while True:
            self._wakeup.clear()
            is_last_round = self._is_flushing
            try:
                while message := await self._outbox.lease_next_due():
                    await self._attempt_delivery(message)
            except StateError as error:
                get_logger().error("outbox is unreadable", error=str(error))
            if is_last_round or not self._is_flushing:
                self._errors_by_unresponsive_server.clear()
            if is_last_round:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wakeup.wait(), _POLL_INTERVAL)

    async def _attempt_delivery(self, message: LeasedMessage) -> None:
        delivery = message.delivery
        content = await self._refresh_content(message)
        message_id = hashlib.sha256(f"{delivery.id} {delivery.created}".encode()).hexdigest()[:32]
        try:
            counted_content = _add_repeat_count(content, message.repeat_count)
            await self._deliver(delivery.channel, counted_content, message_id)
        except DeliveryError as error:
            await self._record_failure(delivery, content, error)
        else:
            await self._outbox.mark_sent(delivery.id)

    async def _refresh_content(self, message: LeasedMessage) -> Mapping[str, Any]:
        """Return the content of `message`; for a retry, with the project's current address."""
        content = message.content
        if not isinstance(content, Mapping):
            return {"problem": "its key file is lost, so it cannot be read"}
        if message.delivery.tries and "text" in content:
            with suppress(Exception):  # the stored address may still work
                if address := await self._resolve_address(message.delivery):
                    return {**update_address(content, address), "problem": None}
        return content

    async def _deliver(self, channel: str, content: Mapping[str, Any], message_id: str) -> None:
        """Deliver one message, unless its server was unresponsive earlier in this round."""
        address = get_address(content)
        server = f"{channel} {address.get('server', address)}"
        if earlier_error := self._errors_by_unresponsive_server.get(server):
            raise DeliveryError(earlier_error, is_transient=True)
        start_time = time.monotonic()
        try:
            with anyio.fail_after(self._flush_timeout) as self._delivery_scope:
                await deliver_message(self._plugins, channel, content, message_id)
        except TimeoutError:
            message = f"the server did not confirm the message within {self._flush_timeout:g}s"
            self._errors_by_unresponsive_server[server] = message
            raise DeliveryError(message, is_transient=True) from None
        except DeliveryError as error:
            if error.is_unavailable and time.monotonic() - start_time >= _SLOW_FAILURE_SECONDS:
                self._errors_by_unresponsive_server[server] = str(error)
            raise
        finally:
            self._delivery_scope = None

    async def _record_failure(
        self, delivery: Delivery, content: Mapping[str, Any], error: DeliveryError
    ) -> None:
        retry_delay = None
        if error.is_transient:
            content = update_address(content, error.address_updates)
            if datetime.now(UTC) - delivery.created < _MAX_RETRY_AGE:
                backoff_factor = 2 ** min(delivery.tries, 20)
                retry_delay = min(_MIN_RETRY_DELAY * backoff_factor, _MAX_RETRY_DELAY)
        await self._outbox.record_failure(delivery.id, str(error), retry_delay, content)
        # Logging's last-resort handler would duplicate the command line's own warning.
        if is_logging_configured():
            get_logger().warning(
                "notification not delivered",
                notification=delivery.notification,
                run=delivery.run,
                error=str(error),
            )


def _add_repeat_count(content: Mapping[str, Any], repeat_count: int) -> Mapping[str, Any]:
    if not repeat_count or "text" not in content:
        return content
    noun = "time" if repeat_count == 1 else "times"
    preamble = f"This has failed {repeat_count} more {noun} in an hour. The latest:\n\n"
    return {**content, "text": preamble + content["text"]}
