"""Formatting typed values as text and as JSON."""

import json
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions.nanoseconds import get_nanosecond
from packtrain_flow.conversion.array_builders import get_data_bytes, join_text
from packtrain_flow.conversion.notation import Notation
from packtrain_sql.arrow.date_range import format_dates
from packtrain_sql.arrow.precise_times import (
    format_precise_times,
    has_nanoseconds,
    split_nanoseconds,
    to_python_values,
)

_MIN_UNDECLARED_SCALE = 12


class JsonNumber(str):
    """The source text of a JSON number, which preserves its digits."""


def is_number_type(column_type: pa.DataType) -> bool:
    """Return True if `column_type` is an integer, floating-point or decimal type."""
    return bool(
        pa.types.is_integer(column_type)
        or pa.types.is_floating(column_type)
        or pa.types.is_decimal(column_type)
    )


def is_text_type(column_type: pa.DataType) -> bool:
    """Return True if `column_type` is one of Arrow's string types."""
    return column_type in (pa.string(), pa.large_string(), pa.string_view())


def normalize_array(values: pa.Array) -> pa.Array:
    """Return `values` without dictionary encoding, and with any string type cast to `string`."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if is_text_type(values.type):
        return values.cast(pa.string())
    return values


def format_values(values: pa.Array, notation: Notation | None = None) -> pa.Array:
    """Format `values` in `notation`, so that `convert_text` restores the same values."""
    values = normalize_array(values)
    column_type = values.type
    if is_number_type(column_type):
        is_decimal = pa.types.is_decimal(column_type)
        text = _format_decimals(values) if is_decimal else values.cast(pa.string())
        if notation and notation.decimal_mark == ",":
            return pc.replace_substring(text, ".", ",")
        return text
    if has_nanoseconds(column_type):
        return _format_nanosecond_times(values, notation)
    has_date = pa.types.is_date(column_type) or pa.types.is_timestamp(column_type)
    if has_date and notation and notation.date_format:
        return _apply_date_format(values, notation.date_format)
    if pa.types.is_timestamp(column_type) or pa.types.is_time(column_type):
        return _format_times(values)
    if has_date:
        return format_dates(values)
    if column_type in (pa.string(), pa.bool_(), pa.null()):
        return values.cast(pa.string())
    if column_type == pa.duration("ns"):
        counts = values.view(pa.int64()).to_pylist()
        return pa.array(map(_format_nanosecond_duration, counts), pa.string())
    if pa.types.is_nested(column_type):
        values = values.cast(_replace_nanosecond_types(column_type))
    return pa.array([_format_object(value) for value in values.to_pylist()], pa.string())


def format_json(value: Any) -> str:
    """Serialize `value` as JSON. Unlike `json.dumps`, this preserves every digit of a decimal."""
    if isinstance(value, dict):
        members = (f"{format_json(key)}:{format_json(item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(format_json, value)) + "]"
    if isinstance(value, JsonNumber | Decimal):
        return str(value)
    if isinstance(value, date | datetime | time | bytes):
        value = _format_object(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _format_decimals(values: pa.Array) -> pa.Array:
    text = values.cast(pa.string())
    if b"E" in get_data_bytes(text):
        # Arrow formats small values, including zero, with an exponent.
        has_exponent = pc.and_kleene(pc.match_substring(text, "E"), text.is_valid())
        encoded = text.filter(has_exponent).dictionary_encode()
        formatted = [f"{Decimal(value):f}" for value in encoded.dictionary.to_pylist()]
        replacements = pa.array(formatted, pa.string()).take(encoded.indices)
        text = pc.replace_with_mask(text, has_exponent, replacements)
    if values.type.precision >= 38 and values.type.scale >= _MIN_UNDECLARED_SCALE:
        # This is a `decimal` with no declared scale, or computed from one: its zeros are padding.
        text = pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".")
    return text


def _format_times(values: pa.Array) -> pa.Array:
    """Format times or timestamps as ISO, in UTC if they have a zone, with no trailing zeros."""
    has_zone = pa.types.is_timestamp(values.type) and values.type.tz
    if has_zone:
        values = values.cast(pa.timestamp(values.type.unit))
    text = format_dates(values)
    if values.type.unit != "s":
        text = pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".")
    if has_zone:
        return pc.if_else(pc.ends_with(text, "infinity"), text, join_text(text, "+00:00"))
    return text


def _format_nanosecond_times(values: pa.Array, notation: Notation | None) -> pa.Array:
    """Apply any `date_format` of `notation`. Its `%f` has more than 6 digits where needed."""
    if not notation or not notation.date_format:
        return format_precise_times(values)
    microseconds, nanoseconds = split_nanoseconds(values)
    if pa.types.is_time(microseconds.type):
        return format_precise_times(values)
    date_format = notation.date_format
    if "%f" in date_format and pc.max(nanoseconds).as_py():
        formatted = [
            value and _format_date(value, date_format) for value in to_python_values(values)
        ]
        return pa.array(formatted, pa.string())
    return _apply_date_format(microseconds, date_format, format_precise_times(values))


def _apply_date_format(
    values: pa.Array, date_format: str, iso_text: pa.Array | None = None
) -> pa.Array:
    """If `values` are timestamps and `date_format` has no hour, the ISO time is appended.

    That time is taken from `iso_text` if it is set.
    """
    if pa.types.is_timestamp(values.type) and "%H" not in date_format and "%I" not in date_format:
        dates = values.cast(pa.timestamp(values.type.unit)).cast(pa.date32(), safe=False)
        if iso_text is None:
            iso_text = _format_times(values)
        times = pc.utf8_slice_codeunits(iso_text, len("YYYY-MM-DD"))
        return join_text(_apply_date_format(dates, date_format), times)
    encoded = values.dictionary_encode()
    formatted = [_format_date(value, date_format) for value in encoded.dictionary.to_pylist()]
    return pa.array(formatted, pa.string()).take(encoded.indices)


def _format_date(value: date, date_format: str) -> str:
    if value.year < 1000:  # strftime does not pad the year on every platform
        date_format = re.sub("(%%)|%Y", lambda code: code[1] or f"{value.year:04}", date_format)
    if nanosecond := get_nanosecond(value):
        fraction = "%f" + f"{nanosecond:03}".rstrip("0")
        date_format = re.sub("(%%)|%f", lambda code: code[1] or fraction, date_format)
    return f"{value:{date_format}}"


def _format_nanosecond_duration(count: int | None) -> str | None:
    """Format `count` nanoseconds like a `timedelta`, with more digits where needed."""
    if count is None:
        return None
    microseconds, nanoseconds = divmod(count, 1000)
    duration = timedelta(microseconds=microseconds)
    if not nanoseconds:
        return str(duration)
    fraction = "" if duration.microseconds else ".000000"
    return f"{duration}{fraction}{nanoseconds:03}"


def _replace_nanosecond_types(column_type: pa.DataType) -> pa.DataType:
    """Return `column_type` with text in place of the times in it that Python cannot represent."""

    def replace_field(field: pa.Field) -> pa.Field:
        return field.with_type(_replace_nanosecond_types(field.type))

    if has_nanoseconds(column_type):
        return pa.string()
    if pa.types.is_struct(column_type):
        return pa.struct(map(replace_field, column_type))
    if pa.types.is_map(column_type):
        return pa.map_(replace_field(column_type.key_field), replace_field(column_type.item_field))
    if pa.types.is_list(column_type) or pa.types.is_large_list(column_type):
        return pa.list_(replace_field(column_type.value_field))
    return column_type


def _format_object(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, list | dict):
        return format_json(value)
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    return str(value)
