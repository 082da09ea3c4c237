"""The rules for a signal's name and payload."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator

from packtrain.model.values.serialization import encode_value

MAX_NAME_LENGTH = 200
MAX_PAYLOAD_SIZE = 1 << 20
"""In bytes of JSON."""


def validate_signal_name(name: str) -> str:
    """Return `name`, or raise ValueError if it cannot name a signal."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"a signal's name must be text that is not empty, not {name!r}")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"a signal's name has at most {MAX_NAME_LENGTH} characters, not {len(name):,}"
        )
    if not name.isprintable() or name != name.strip():
        raise ValueError(f"the signal name {name!r} has control characters or surrounding spaces")
    return name


def validate_signal_key(key: str | None) -> None:
    """Raise ValueError unless `key` is None or can deduplicate a signal.

    An empty key is usually an unset variable, and would drop every later signal.
    """
    if key is not None and not (isinstance(key, str) and key and key.isprintable()):
        raise ValueError(f"a signal's key must be printable text that is not empty, not {key!r}")


type SignalName = Annotated[str, AfterValidator(validate_signal_name)]


def encode_payload(payload: Mapping[str, Any]) -> Any:
    """Return `payload` as a JSON value, or raise ValueError with the key that cannot be stored."""
    if not isinstance(payload, Mapping):
        raise ValueError(f"a signal's payload must be a mapping, not a {type(payload).__name__}")
    for key, value in payload.items():
        if not isinstance(key, str):
            raise ValueError(f"the payload's key {key!r} is not text")
        try:
            encode_value(value)
        except TypeError as error:
            raise ValueError(f"the payload's '{key}' is {error}, which cannot be stored") from None
        except RecursionError:
            raise ValueError(f"the payload's '{key}' is nested too deeply") from None
    encoded_payload = encode_value(dict(payload))
    size = len(json.dumps(encoded_payload))
    if size > MAX_PAYLOAD_SIZE:
        raise ValueError(f"a signal's payload has at most {MAX_PAYLOAD_SIZE:,} bytes, not {size:,}")
    return encoded_payload
