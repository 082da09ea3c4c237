"""Lossless conversion of Python objects to an Arrow array, one value at a time."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow as pa

from packtrain.errors import ExpressionError
from packtrain.expressions import DataType, Family, Kind, coerce
from packtrain.expressions.nanoseconds import get_nanosecond, replace_zone, with_nanosecond
from packtrain_flow.conversion.arrow_types import DEFAULT_DECIMAL
from packtrain_flow.conversion.floats import format_rounding_error, is_preserved
from packtrain_flow.conversion.nanoseconds import attach_nanoseconds
from packtrain_flow.files import ConversionResult, to_arrow_type, to_data_type
from packtrain_sql.arrow.scalars import to_arrow_array


def convert_values(values: Iterable[Any], target_type: DataType) -> ConversionResult:
    """Convert the Python objects `values` one at a time, by the rules of `convert_array`."""
    if target_type.is_exact and target_type.scale is None:
        target_type = to_data_type(DEFAULT_DECIMAL)
    results: list[Any] = []
    reasons: list[str | None] = []
    for value in values:
        try:
            result = coerce(_prepare_for_coercion(value, target_type), target_type)
            if target_type.is_float and result != value and not is_preserved(str(value), result):
                raise ExpressionError(format_rounding_error(value, target_type))
            results.append(to_arrow_value(result, target_type))
            reasons.append(None)
        except ExpressionError as error:
            results.append(None)
            reasons.append(str(error))
    reason_array = pa.array(reasons, pa.string()) if any(reasons) else None
    return build_column(results, target_type, reason_array)


def build_column(
    values: Sequence[Any], data_type: DataType, reasons: pa.Array | None = None
) -> ConversionResult:
    """Return the results of `to_arrow_value` as a column, and `reasons` plus any range errors."""
    microsecond_values = to_arrow_array(values, to_arrow_type(data_type.drop_nanoseconds()))
    if not data_type.has_nanoseconds:
        return ConversionResult(microsecond_values, reasons)
    nanoseconds = pa.array(map(get_nanosecond, values), pa.int64())
    return ConversionResult(
        *attach_nanoseconds(microsecond_values, reasons, nanoseconds, data_type)
    )


def to_arrow_value(value: Any, target_type: DataType) -> Any:
    """Return `value` in the form that an Arrow column of `target_type` accepts.

    A `datetime` column has no time zone, so a value with an offset retains its local time.
    """
    if isinstance(value, datetime) and target_type.kind is not Kind.DBTIMESTAMPOFFSET:
        return replace_zone(value, None) if value.tzinfo else value
    if isinstance(value, UUID):
        return str(value)
    return value


def _prepare_for_coercion(value: Any, target_type: DataType) -> Any:
    family = target_type.family
    if family is Family.TEXT and isinstance(value, bool):
        return str(value).lower()
    if family is Family.TEXT and isinstance(value, Decimal):
        return format(value, "f")
    if family is Family.BOOLEAN and isinstance(value, Decimal | float) and value in (0, 1):
        return int(value)
    if isinstance(value, datetime) and value.tzinfo and target_type.kind is Kind.DBTIMESTAMP:
        return with_nanosecond(value.astimezone(UTC), get_nanosecond(value))
    return value
