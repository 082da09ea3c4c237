"""Encoding of Arrow batches in the binary format of COPY, which loads twice as fast as CSV.

The server does not convert binary values, so each must have exactly the type of its column.
"""

import struct
import sys
from array import array
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.batches import decode_columns, get_unscaled_values
from packtrain_sql.arrow.scalars import to_binary_scalar, to_int_scalar

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = b"\xff\xff"

_INTEGER_TYPES = {"int2": pa.int16(), "int4": pa.int32(), "int8": pa.int64()}
_TEXT_TYPES = ("text", "varchar", "bpchar")
_DAYS_TO_2000 = 10_957
_MICROSECONDS_TO_2000 = _DAYS_TO_2000 * 86_400_000_000
_NUMERIC_BASE = 10_000
_NUMERIC_BASE_DIGITS = 4
_NUMERIC_NEGATIVE_SIGN = 0x4000
_NULL_LENGTH = to_int_scalar(-1).cast(pa.int32())
_VALUES_PER_CHUNK = 100_000


class BinaryColumn(NamedTuple):
    """A column whose values have been cast to the representation of the target column's type."""

    values: pa.Array
    """Binary values, or numbers that only need conversion to big-endian."""
    scale: int | None = None
    """The scale of a NUMERIC, whose `values` are in units of its last base-10,000 digit."""


def convert_columns(
    batch: pa.RecordBatch, types: Mapping[str, str], *, is_utc: bool
) -> list[BinaryColumn] | None:
    """Cast `batch` to the PostgreSQL `types`, or return None if it must be sent as CSV.

    With CSV, the server converts or rejects the values that cannot be cast here. It also applies
    the session's time zone to naive timestamps, unless that zone `is_utc`.
    """
    try:
        columns = [
            _convert_column(values, kind, types.get(name), is_utc=is_utc)
            for name, kind, values in decode_columns(batch)
        ]
    except pa.ArrowInvalid:
        return None
    if any(column is None for column in columns):
        return None
    return [column for column in columns if column]


def _convert_column(
    values: pa.Array, kind: str, target_type: str | None, *, is_utc: bool
) -> BinaryColumn | None:
    match kind, target_type:
        case _, "int2" | "int4" | "int8" if pa.types.is_integer(values.type):
            return BinaryColumn(values.cast(_INTEGER_TYPES[target_type]))
        case "string", _ if target_type in _TEXT_TYPES:
            return BinaryColumn(values.cast(pa.binary()))
        case "binary", "bytea":
            return BinaryColumn(values.cast(pa.binary()))
        case ("double", "float8") | ("float", "float4"):
            return BinaryColumn(values)
        case "bool", "bool":
            return BinaryColumn(values.cast(pa.int8()))
        case "date", "date":
            days = values.cast(pa.date32()).view(pa.int32())
            return BinaryColumn(
                pc.subtract_checked(days, to_int_scalar(_DAYS_TO_2000).cast(pa.int32()))
            )
        case "timestamp" | "timestamptz", "timestamp" | "timestamptz" if (
            kind == target_type or is_utc
        ):
            microseconds = values.cast(pa.timestamp("us", values.type.tz)).view(pa.int64())
            return BinaryColumn(
                pc.subtract_checked(microseconds, to_int_scalar(_MICROSECONDS_TO_2000))
            )
        case "decimal", "numeric" if (units := get_unscaled_values(values)) is not None:
            scale = values.type.scale
            alignment = to_int_scalar(10 ** (-scale % _NUMERIC_BASE_DIGITS))
            return BinaryColumn(pc.multiply_checked(units, alignment), scale)
    return None


def encode_rows(columns: list[BinaryColumn]) -> Iterator[memoryview]:
    """Yield the rows of `columns` in chunks."""
    max_rows = max(1, _VALUES_PER_CHUNK // len(columns))
    for start in range(0, len(columns[0].values), max_rows):
        yield _encode_chunk(columns, start, max_rows)


def _encode_values(values: pa.Array, scale: int | None) -> pa.Array:
    if scale is not None:
        return _encode_numeric(values, scale)
    if values.type == pa.binary():
        return values
    return _to_big_endian(values)


def _encode_chunk(columns: list[BinaryColumn], start: int, max_rows: int) -> memoryview:
    """Concatenate all lengths and values, and gather them by row. That is faster than a join."""
    encoded = [_encode_values(values.slice(start, max_rows), scale) for values, scale in columns]
    column_count = len(encoded)
    row_count = len(encoded[0])
    # Every column is padded to the same length, so that the cached gather indices apply.
    padding = pa.nulls(max_rows - row_count, pa.binary())
    values = [part for column in encoded for part in (column, padding)]
    lengths = pc.binary_length(pa.chunked_array(values)).combine_chunks()
    if lengths.null_count:
        lengths = lengths.fill_null(_NULL_LENGTH)
    field_count = pa.repeat(to_binary_scalar(struct.pack(">h", column_count)), 1)
    fragments = pa.concat_arrays([field_count, _to_big_endian(lengths), *values])
    indices = _get_gather_indices(column_count, max_rows)[: row_count * (2 * column_count + 1)]
    gathered = pc.take(fragments, indices, boundscheck=False)
    return memoryview(gathered.buffers()[2])[: gathered.total_values_length]


@lru_cache(8)
def _get_gather_indices(column_count: int, max_rows: int) -> pa.Array:
    """Return each row's fragment indices: the field count, then each field's length and value."""
    stride = 2 * column_count + 1
    indices = array("i", bytes(4 * max_rows * stride))
    positions = array("i")
    positions.frombytes(pa.arange(1, 1 + 2 * column_count * max_rows).cast(pa.int32()).buffers()[1])
    for field in range(column_count):
        length_start = field * max_rows
        value_start = (column_count + field) * max_rows
        indices[2 * field + 1 :: stride] = positions[length_start : length_start + max_rows]
        indices[2 * field + 2 :: stride] = positions[value_start : value_start + max_rows]
    return pa.Array.from_buffers(pa.int32(), len(indices), [None, pa.py_buffer(indices)])


def _encode_numeric(units: pa.Array, scale: int) -> pa.Array:
    """Encode every value with the digit count of the largest. The server strips leading zeros."""
    remaining = pc.abs(units).view(pa.uint64())
    digits: list[pa.Array] = []
    base = to_int_scalar(_NUMERIC_BASE).cast(pa.uint64())
    while not digits or pc.max(remaining).as_py():
        quotient = pc.divide(remaining, base)
        digit = pc.subtract(remaining, pc.multiply(quotient, base))
        digits.append(_to_big_endian(digit.cast(pa.int16())))
        remaining = quotient
    weight = len(digits) - 1 - (scale + _NUMERIC_BASE_DIGITS - 1) // _NUMERIC_BASE_DIGITS
    headers = (
        struct.pack(">hhhh", len(digits), weight, sign, scale)
        for sign in (_NUMERIC_NEGATIVE_SIGN, 0)
    )
    header = pc.if_else(pc.less(units, to_int_scalar(0)), *map(to_binary_scalar, headers))
    return pc.binary_join_element_wise(header, *reversed(digits), to_binary_scalar(b""))


def _to_big_endian(numbers: pa.Array) -> pa.Array:
    width = numbers.type.byte_width
    words = array({1: "b", 2: "h", 4: "i", 8: "q"}[width])
    words.frombytes(numbers.buffers()[1].slice(numbers.offset * width, len(numbers) * width))
    if sys.byteorder == "little":
        words.byteswap()
    validity = numbers.is_valid().buffers()[1] if numbers.null_count else None
    offsets = _get_offsets(width, 1 << len(numbers).bit_length())
    return pa.Array.from_buffers(
        pa.binary(), len(numbers), [validity, offsets, pa.py_buffer(words)]
    )


@lru_cache(16)
def _get_offsets(width: int, count: int) -> pa.Buffer:
    return pa.arange(0, width * count, width).cast(pa.int32()).buffers()[1]
