"""The notification channel `event_log`."""

import logging
import logging.handlers
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from packtrain import smtp
from packtrain.concurrency import run_in_thread
from packtrain.contracts.channel import Channel, ChannelContext, ChannelMessage, DeliveryError
from packtrain.contracts.network_connection import format_os_error
from packtrain.model.notification import Notification, split_syslog_address

_MAX_LINE_LENGTH = 2000
_LOG_LEVELS_BY_STATUS = frozendict(Fail=logging.ERROR, Late=logging.WARNING)


class EventLogChannel(Channel):
    """Writes a notification to syslog or the Windows event log, as one line."""

    async def resolve_address(
        self, notification: Notification, ctx: ChannelContext
    ) -> dict[str, Any]:
        return {"syslog": notification.syslog}

    async def send(self, message: ChannelMessage, address: Mapping[str, Any]) -> None:
        await run_in_thread(_write_to_event_log, message, address["syslog"])


class _RaisingSysLogHandler(logging.handlers.SysLogHandler):
    ident = "packtrain: "

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        raise  # the base class prints the error and continues


def _write_to_event_log(message: ChannelMessage, address: str) -> None:
    level = _LOG_LEVELS_BY_STATUS.get(message.status, logging.INFO)
    text = smtp.sanitize_header(f"{message.subject}. {message.text}")[:_MAX_LINE_LENGTH]
    record = logging.LogRecord("packtrain", level, "", 0, text, None, None)
    try:
        with closing(_open_event_log(address)) as handler:
            handler.emit(record)
    except OSError as error:
        raise DeliveryError(
            f"the event log at {address}: {format_os_error(error)}", is_transient=True
        ) from None


def _open_event_log(address: str) -> logging.Handler:
    """`address` is `host:port` or the path of a Unix socket, which Windows ignores."""
    if host_and_port := split_syslog_address(address):
        return _RaisingSysLogHandler(host_and_port)
    if sys.platform == "win32":
        return logging.handlers.NTEventLogHandler("packtrain")
    return _RaisingSysLogHandler(address)
