"""A task's signals, which are part of its unit of work."""

from collections.abc import Mapping
from typing import Any

from packtrain.engine.frame import Frame
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import TaskError
from packtrain.events import PendingSignal
from packtrain.expressions import freeze
from packtrain.model.signals import encode_payload, validate_signal_key, validate_signal_name


def check_signal_identifiers(frame: Frame, name: str, key: str | None = None) -> None:
    """Raise `TaskError` if `name` or `key` is invalid, or would expose a secret."""
    if frame.run.secrets.occurs_in([name, key]):
        raise TaskError("a signal's name and key are not encrypted, so they cannot hold a secret")
    try:
        validate_signal_name(name)
        validate_signal_key(key)
    except ValueError as error:
        raise TaskError(str(error)) from None


def stage_signal(frame: Frame, name: str, payload: Mapping[str, Any], key: str | None) -> None:
    """Add the signal `name` to the unit of work of `frame`."""
    check_signal_identifiers(frame, name, key)
    try:
        encode_payload(payload)
    except ValueError as error:
        raise TaskError(str(error)) from None
    stored_payload = {
        item_key: frame.run.protect_value(Value(freeze(item))) for item_key, item in payload.items()
    }
    frame.unit_of_work.signals += (PendingSignal(frame.path, name, key, stored_payload),)
