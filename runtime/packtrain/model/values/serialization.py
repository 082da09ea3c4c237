"""Lossless conversion of values to and from JSON, without pickling. State files store the result.

A value of a type that JSON lacks becomes a one-key object, such as `{"$date": "2027-01-02"}`.
"""

import math
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from uuid import UUID
lazy from zoneinfo import ZoneInfo

from packtrain.expressions.coercion import (
    FrozenDict,
    FrozenList,
    parse_iso_time,
    parse_iso_timestamp,
)
from packtrain.expressions.nanoseconds import get_nanosecond, with_nanosecond
from packtrain.model.values.increment import Increment
from packtrain.model.values.secret import Secret


class UnsavedValue:
    """A placeholder for a value that could not be serialized."""


def _encode_datetime(timestamp: datetime) -> list[str | None]:
    return [timestamp.isoformat(), getattr(timestamp.tzinfo, "key", None)]


def _decode_datetime(encoded: list[Any]) -> datetime:
    iso_text, zone_name = encoded
    timestamp = parse_iso_timestamp(iso_text)
    if zone_name:
        local_timestamp = timestamp.astimezone(ZoneInfo(zone_name))
        timestamp = with_nanosecond(local_timestamp, get_nanosecond(timestamp))
    return timestamp


def _encode_timedelta(span: timedelta) -> list[int]:
    return [span.days, span.seconds, span.microseconds]


class _ScalarCodec(NamedTuple):
    python_type: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_SCALAR_CODECS: dict[str, _ScalarCodec] = {  # a datetime is also a date, so it comes first
    "$datetime": _ScalarCodec(datetime, _encode_datetime, _decode_datetime),
    "$date": _ScalarCodec(date, date.isoformat, date.fromisoformat),
    "$time": _ScalarCodec(time, str, parse_iso_time),
    "$span": _ScalarCodec(timedelta, _encode_timedelta, lambda parts: timedelta(*parts)),
    "$decimal": _ScalarCodec(Decimal, str, Decimal),
    "$float": _ScalarCodec(float, repr, float),
    "$bytes": _ScalarCodec(bytes, lambda data: b64encode(data).decode(), b64decode),
    "$uuid": _ScalarCodec(UUID, str, UUID),
    "$path": _ScalarCodec(PurePath, str, Path),
    "$unsaved": _ScalarCodec(UnsavedValue, lambda value: None, lambda encoded: UnsavedValue()),
}
_COLLECTION_TYPES = {"$dict": FrozenDict, "$tuple": tuple, "$set": frozenset}
_JSON_NATIVE_TYPES = frozenset({type(None), str, int, bool})


def _reject_secret(value: Any) -> Any:
    raise TypeError("a secret")


def encode_value(value: Any, seal: Callable[[Any], Any] = _reject_secret) -> Any:
    """Return `value` as a JSON value, or raise `TypeError` if it has no lossless form.

    `seal` encrypts the JSON value of each `Secret`. By default, a secret raises `TypeError`.
    """
    value_type = type(value)
    if value_type in _JSON_NATIVE_TYPES:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if value_type in (list, FrozenList):
        return [encode_value(item, seal) for item in value]
    if value_type in (dict, FrozenDict):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: encode_value(item, seal) for key, item in value.items()}
        return {
            "$dict": [[encode_value(key), encode_value(item, seal)] for key, item in value.items()]
        }
    if value_type in (tuple, frozenset, set):
        tag = "$tuple" if value_type is tuple else "$set"
        return {tag: [encode_value(item, seal) for item in value]}
    if value_type is Increment:
        return {"$add": encode_value(value.amount, seal)}
    if value_type is Secret:
        return {"$secret": seal(encode_value(value.value, seal))}
    for tag, codec in _SCALAR_CODECS.items():
        if isinstance(value, codec.python_type):
            return {tag: codec.encode(value)}
    raise TypeError(f"a {value_type.__name__}")


def decode_value(encoded: Any, unseal: Callable[[Any], Any] = _reject_secret) -> Any:
    """Reverse `encode`, giving immutable collections. `unseal` decrypts each secret."""
    if isinstance(encoded, list):
        return FrozenList([decode_value(item, unseal) for item in encoded])
    if not isinstance(encoded, dict):
        return encoded
    tag, content = next(iter(encoded.items()), ("", None))
    if tag in _SCALAR_CODECS:
        return _SCALAR_CODECS[tag].decode(content)
    if tag == "$add":
        return Increment(decode_value(content, unseal))
    if tag == "$secret":
        return Secret(decode_value(unseal(content), unseal))
    if collection_type := _COLLECTION_TYPES.get(tag):
        return collection_type(decode_value(content, unseal))
    return FrozenDict({key: decode_value(item, unseal) for key, item in encoded.items()})
