"""Conversion of the rows of PostgreSQL's ODBC driver to Arrow, without changing a value."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type
from packtrain_sql.odbc import type_mapping
from packtrain_sql.odbc.postgres_text import create_read_error
from packtrain_sql.odbc.queries import Column
from packtrain_sql.postgres.type_mapping import encode_numeric_modifier

_UNCONSTRAINED_NUMERIC = (28, 6)
"""The precision and scale that the driver reports for a `numeric` that has none."""
_EPOCH_PREFIX = "1970-01-01 "


def get_modifier(column: Column) -> int:
    """Return PostgreSQL's type modifier for `column`, or -1 if the driver does not reveal it."""
    size = (column.precision, column.scale)
    if column.python_type is not Decimal or size == _UNCONSTRAINED_NUMERIC:
        return -1
    return encode_numeric_modifier(*size)


def is_read_as_text(field: pa.Field) -> bool:
    """Return True if the driver's own conversion can change the values of `field`."""
    if get_logical_type(field) in (LogicalType.NUMERIC, LogicalType.UUID):
        return True
    return bool(pa.types.is_temporal(field.type) or pa.types.is_decimal(field.type))


def to_arrow_array(values: Sequence[Any], field: pa.Field) -> pa.Array:
    """Return the driver's `values` in the type of `field`. A zoned timestamp is naive UTC."""
    if not is_read_as_text(field):
        return type_mapping.to_arrow_array(values, field)
    try:
        return _parse_texts(values, field.type)
    except pa.ArrowInvalid:
        text = next(text for text in values if not _can_parse(text, field.type))
        raise create_read_error(field.name, text) from None


def _parse_texts(texts: Sequence[str | None], data_type: pa.DataType) -> pa.Array:
    if pa.types.is_time(data_type):  # Arrow parses a time only as part of a timestamp
        texts = [text and _EPOCH_PREFIX + text for text in texts]
    strings = pa.array(texts, pa.string())
    if pa.types.is_time(data_type) or pa.types.is_timestamp(data_type):
        return strings.cast(pa.timestamp(data_type.unit)).view(data_type)
    return strings.cast(data_type)


def _can_parse(text: str | None, data_type: pa.DataType) -> bool:
    try:
        _parse_texts([text], data_type)
    except pa.ArrowInvalid:
        return False
    return True
