"""The logger through which every part of packtrain writes its own log lines."""

import logging
from typing import Any

lazy import structlog

LOGGER_NAME = "packtrain"


def get_logger() -> Any:
    """Return the host's structlog logger if it configured one, or else one over `logging`."""
    if structlog.is_configured():
        return structlog.get_logger(LOGGER_NAME)
    processors: list[Any] = [structlog.stdlib.filter_by_level, _to_record]
    return structlog.wrap_logger(
        logging.getLogger(LOGGER_NAME),
        processors=processors,
        wrapper_class=structlog.stdlib.BoundLogger,
        context_class=dict,
        cache_logger_on_first_use=True,
    )


def _to_record(logger: object, level: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Our fields go under one key, since a log record already has `name`, `message` and more."""
    details = " ".join(
        f"{key}={value}" for key, value in fields.items() if value and key != "event"
    )
    return {"msg": f"{fields['event']} {details}", "extra": {LOGGER_NAME: fields}}
