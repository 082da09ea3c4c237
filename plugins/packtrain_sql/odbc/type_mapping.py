"""The mapping between ODBC's types and Arrow types, for reads, writes and `create`.

It relies only on the metadata that every driver reports. Integers and floats are read at their
widest, since the description of a result does not say whether a type is unsigned.
"""

import re
from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.batches import decode_columns
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type
from packtrain_sql.arrow.time_limits import tag_any_precision
from packtrain_sql.arrow.value_checks import ColumnLimits, ValueChecks, create_rejection
from packtrain_sql.arrow.write_tags import allows_rounding
from packtrain_sql.dialect import Dialect
from packtrain_sql.errors import DatabaseError
from packtrain_sql.odbc.queries import Column
from packtrain_sql.session.interface import TextNormalization

_MAX_PRECISION = 38
_DEFAULT_SCALE = 18
_MICROSECOND_DIGITS = 6
_SINGLE_PRECISIONS = (7, 9, 24)
"""The precision of a 32-bit float, which drivers report in decimal or in binary digits."""
_PADDED_TEXT = re.compile("n?char|bpchar|character")
_VARYING_TEXT = re.compile("n?varchar2?|character varying")
_UUID_NAMES = ("uuid", "uniqueidentifier")
_ARROW_TYPES = frozendict(
    {
        bool: pa.bool_(),
        int: pa.int64(),
        float: pa.float64(),
        bytes: pa.binary(),
        bytearray: pa.binary(),
        date: pa.date32(),
        time: pa.time64("us"),
        datetime: pa.timestamp("us"),
    }
)


def to_arrow_field(column: Column) -> pa.Field:
    """Return the field in which `column` is read and written. An unlisted type is text."""
    fits_decimal = 0 < column.precision <= _MAX_PRECISION and 0 <= column.scale <= column.precision
    if column.python_type is Decimal and fits_decimal:
        return pa.field(column.name, pa.decimal128(column.precision, column.scale))
    field = pa.field(column.name, _ARROW_TYPES.get(column.python_type, pa.string()))
    if column.python_type in (time, datetime) and column.scale > _MICROSECOND_DIGITS:
        return tag_any_precision(field)  # `check_values` applies the column's own limit
    return field


def to_arrow_array(values: Sequence[Any], field: pa.Field) -> pa.Array:
    """Return the driver's `values` of one column in the type of `field`."""
    if field.type == pa.string():
        values = list(map(_format_value, values))
    try:
        return pa.array(values, field.type)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise DatabaseError(
            f"the column '{field.name}' does not fit the {field.type} that the driver "
            f"declared ({error}); cast it in a query"
        ) from None


def _format_value(value: Any) -> str | None:
    if value is None:
        return None
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def get_normalization(column: Column) -> TextNormalization | None:
    """Return the reason why two different strings can be equal in `column`, if it has one."""
    if _PADDED_TEXT.fullmatch(column.type_name):
        return "padded"
    return "uuid" if column.type_name in _UUID_NAMES else None


def _get_limits(column: Column) -> ColumnLimits:
    limits = ColumnLimits(column.type_name or column.python_type.__name__)
    if column.python_type is int:
        return limits._replace(scale=0)
    if column.python_type is float:
        return limits._replace(float_bits=32 if column.precision in _SINGLE_PRECISIONS else 64)
    if column.python_type is date:
        return limits._replace(is_date=True)
    if column.python_type is Decimal and column.precision:
        declaration = f"{limits.declaration}({column.precision},{column.scale})"
        return ColumnLimits(declaration, scale=column.scale)
    if column.python_type in (time, datetime) or column.type_name == "datetimeoffset":
        return ColumnLimits(f"{limits.declaration}({column.scale})", fraction_digits=column.scale)
    is_padded = get_normalization(column) == "padded"
    # For any other text, a driver reports an arbitrary length.
    if column.precision > 0 and (is_padded or _VARYING_TEXT.fullmatch(column.type_name)):
        declaration = f"{limits.declaration}({column.precision})"
        return ColumnLimits(declaration, max_characters=column.precision, is_padded=is_padded)
    return limits


def check_values(batch: pa.RecordBatch, columns: Sequence[Column]) -> None:
    """Raise `RejectedRowError` for a value of `batch` that its column in `columns` would alter."""
    limits = {column.name: _get_limits(column) for column in columns}
    ValueChecks(batch, limits).run()
    inexact_patterns = {column.name: _get_inexact_pattern(column) for column in columns}
    for field, (name, kind, values) in zip(batch.schema, decode_columns(batch), strict=True):
        pattern = inexact_patterns.get(name)
        if pattern and kind in ("timestamp", "string") and not allows_rounding(field):
            texts = values.cast(pa.string())
            if inexact_texts := texts.filter(pc.match_substring_regex(texts, pattern)):
                raise create_rejection(name, limits[name].declaration, inexact_texts[0].as_py())


def _get_inexact_pattern(column: Column) -> str | None:
    """Match the times that SQL Server rounds in a type whose unit is not a power of ten."""
    if column.type_name == "smalldatetime":  # minutes
        return r":\d\d:(0[1-9]|[1-5])"
    if column.type_name == "datetime" and column.scale == 3:  # 1/300 of a second
        return r"\.\d\d[1245689]"
    return None


def get_column_type(
    field: pa.Field, dialect: Dialect, uuid_type: str | None, *, is_key: bool
) -> str:
    """Return the SQL type with which to create `field`. `uuid_type` is the database's, if any."""
    logical_type = get_logical_type(field)
    if logical_type is LogicalType.UUID:
        return uuid_type or "CHAR(36)"
    if logical_type is LogicalType.NUMERIC and pa.types.is_decimal128(field.type):
        # A DECIMAL without a precision has no fraction, so both parts get spare digits.
        max_scale = _MAX_PRECISION - (field.type.precision - field.type.scale)
        scale = max(field.type.scale, min(_DEFAULT_SCALE, max_scale))
        return f"DECIMAL({_MAX_PRECISION},{scale})"
    return dialect.get_column_type(field, is_key=is_key)
