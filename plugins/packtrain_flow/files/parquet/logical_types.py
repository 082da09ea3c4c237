"""Converting between Parquet's UUID, JSON and INTERVAL types and the strings of a flow."""

import struct

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from packtrain_flow.conversion.array_builders import (
    get_data_bytes,
    nullify_unless,
    quote_value,
)
from packtrain_sql.arrow.scalars import make_null_scalar, to_binary_scalar, to_string_scalar

UUID_PATTERN = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_UUID_SIZE = 16
_UUID_HYPHEN_OFFSETS = (20, 16, 12, 8)
_INTERVAL = struct.Struct("<3I")


def format_uuids(values: pa.Array) -> pa.Array:
    """Return the `pa.uuid()` array `values` as canonical strings."""
    filled = values.storage.cast(pa.binary()).fill_null(to_binary_scalar(bytes(_UUID_SIZE)))
    digits = _split_bytes(get_data_bytes(filled).hex().encode(), 2 * _UUID_SIZE)
    text = digits.cast(pa.string())
    for offset in _UUID_HYPHEN_OFFSETS:
        text = pc.binary_replace_slice(text, offset, offset, "-")
    return nullify_unless(text, values.is_valid())


def parse_uuids(text: pa.Array) -> pa.Array:
    """Return `text`, whose values match `UUID_PATTERN`, as a `pa.uuid()` array."""
    digits = get_data_bytes(text.fill_null(to_string_scalar("00" * _UUID_SIZE))).replace(b"-", b"")
    storage = _split_bytes(bytes.fromhex(digits), _UUID_SIZE)
    storage = pc.if_else(text.is_valid(), storage, make_null_scalar(storage.type))
    return pa.ExtensionArray.from_storage(pa.uuid(), storage)


def format_intervals(values: pa.Array) -> pa.Array:
    """Return the 12-byte INTERVAL `values` as ISO 8601 durations, such as `P1M2DT3.500S`."""
    texts = [None if data is None else _format_interval(data) for data in values.to_pylist()]
    return pa.array(texts, pa.string())


def find_json_errors(text: pa.Array) -> pa.Array | None:
    """Return a message for each value of `text` that is not JSON, or None if there is none."""
    reasons = [_find_json_error(value) for value in text.to_pylist()]
    return pa.array(reasons, pa.string()) if any(reasons) else None


def _find_json_error(value: str | None) -> str | None:
    if value is None:
        return None
    try:
        from_json(value, allow_inf_nan=False)
    except ValueError as error:
        return f"{quote_value(value)} is not valid JSON: {error}"
    return None


def _format_interval(data: bytes) -> str:
    months, days, milliseconds = _INTERVAL.unpack(data)
    seconds, milliseconds = divmod(milliseconds, 1000)
    return f"P{months}M{days}DT{seconds}.{milliseconds:03}S"


def _split_bytes(data: bytes, size: int) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(size), len(data) // size, [None, pa.py_buffer(data)])
