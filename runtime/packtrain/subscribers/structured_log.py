"""Writes events to the host application's log."""

import logging
import sys
from typing import Any

from packtrain import events
from packtrain.contracts import Subscriber
from packtrain.log import LOGGER_NAME


def is_logging_configured() -> bool:
    """Return True if the host configured structlog, or a handler for the logger `packtrain`."""
    if "structlog" in sys.modules and sys.modules["structlog"].is_configured():
        return True
    return logging.getLogger(LOGGER_NAME).hasHandlers()


class StructuredLog(Subscriber):
    """An observer that writes one line for each event to the structlog logger `logger`."""

    logger: Any

    async def handle(self, event: events.Event) -> None:
        fields = event.as_dict()
        text = fields.pop("event")
        del fields["time"]
        if isinstance(event, events.Log):
            # A lone surrogate, as in an undecodable file name, would make a handler drop the line.
            text = fields.pop("message").encode(errors="backslashreplace").decode()
            del fields["level"]
        getattr(self.logger, _get_level(event))(text, **fields)


def _get_level(event: events.Event) -> events.Level:
    match event:
        case events.Log():
            return event.level
        case events.RunFinished(status="failed") | events.TaskFinished(status="failed"):
            return "error"
        case events.TaskRetrying() | events.ValidationFinished(problems=[_, *_]):
            return "warning"
        case events.RunStarted() | events.RunFinished() | events.TaskFinished():
            return "info"
    return "debug"
