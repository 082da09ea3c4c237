"""Conversion of SQLite rows to Arrow batches. A value that would change is an error."""

import math
import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import date, datetime, time
from decimal import Context, Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import parse_iso_time
from packtrain_sql.arrow.batches import fetch_batches, get_type_kind
from packtrain_sql.arrow.precise_times import PreciseType, join_nanoseconds
from packtrain_sql.arrow.scalars import to_arrow_array
from packtrain_sql.arrow.spool import Spool
from packtrain_sql.errors import DatabaseError
from packtrain_sql.script.splitter import Statement
from packtrain_sql.sqlite.value_conversion import EXACT_DIGITS, to_sqlite_value

_BOOLEANS = frozendict({"0": False, "1": True, "false": False, "true": True})
_MAX_DISPLAYED_LENGTH = 200
_SUBMICROSECOND_DIGITS = re.compile(r"(?<=[.,]\d{6})\d+")


def spool_query(
    query: Statement, schema: pa.Schema, spool: Spool, connection: sqlite3.Connection
) -> None:
    """Run `query` on `connection`, and add its rows to `spool` as batches of `schema`."""
    parameters = list(map(to_sqlite_value, query.values))
    with closing(connection.execute(query.text, parameters)) as cursor:
        for batch in fetch_batches(cursor.fetchmany, schema, _convert_column):
            spool.add(batch)


def _convert_column(values: Sequence[Any], column: pa.Field) -> pa.Array:
    if isinstance(column.type, PreciseType):
        return _convert_precise_times(values, column)
    kind = get_type_kind(column)
    with suppress(pa.ArrowException):
        array = _try_cast_array(to_arrow_array(values), kind, column.type)
        if array is not None:
            return array
    return pa.array([_convert_value(value, kind, column) for value in values], column.type)


def _convert_precise_times(values: Sequence[Any], column: pa.Field) -> pa.Array:
    """Parse `values` as whole microseconds, and add the further digits that `column` declares."""
    digit_count = column.type.scale - 6
    truncated_values = []
    nanoseconds = []
    for value in values:
        digits = _get_submicrosecond_digits(value)
        if digits and len(digits) <= digit_count:
            value = _SUBMICROSECOND_DIGITS.sub("", value)
        truncated_values.append(value)
        nanoseconds.append(int(digits[:3].ljust(3, "0")))
    microseconds = _convert_column(truncated_values, column.with_type(column.type.microsecond_type))
    return join_nanoseconds(microseconds, to_arrow_array(nanoseconds), column.type.scale)


def _get_submicrosecond_digits(value: Any) -> str:
    """Return the significant digits after the sixth fractional digit of the ISO text `value`."""
    match = _SUBMICROSECOND_DIGITS.search(value) if isinstance(value, str) else None
    return match[0].rstrip("0") if match else ""


def _try_cast_array(array: pa.Array, kind: str, target_type: pa.DataType) -> pa.Array | None:
    """Cast `array` in one step, or return None if its values must be converted individually."""
    if array.type == target_type or pa.types.is_null(array.type):
        return array.cast(target_type)
    if pa.types.is_string(array.type) and kind.startswith(("date", "timestamp")):
        return array.cast(target_type)
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return None
    if kind == "double":
        return array.cast(target_type)
    if kind == "decimal":
        return array.cast(pa.string()).cast(target_type)
    if kind == "bool":
        is_zero_or_one = pc.equal(array, pc.abs(pc.sign(array)))
        if pc.all(is_zero_or_one).as_py():
            return array.cast(target_type)
    return None


def _convert_value(value: Any, kind: str, column: pa.Field) -> Any:
    if value is None:
        return None
    with suppress(ValueError, TypeError, ArithmeticError):
        converted = _try_convert_value(value, kind, column.type)
        if converted is not None:
            return converted
    displayed_value = repr(value)
    if len(displayed_value) >= _MAX_DISPLAYED_LENGTH:
        displayed_value = "a long value"  # a truncated secret would not be masked
    raise DatabaseError(
        f"the column '{column.name}' holds {displayed_value}, which is not a valid {column.type}; "
        "correct it, or CAST or round the column in a query"
    )


def _try_convert_value(value: Any, kind: str, target_type: pa.DataType) -> Any:
    """Return `value` converted for `target_type`, or None if the conversion is lossy."""
    match kind, value:
        case "string", str() | int() | float():
            return str(value)
        case "binary", bytes() | str():
            return value
        case "int64", int() | float() if int(value) == value and -(2**63) <= value < 2**63:
            return int(value)
        case "double", int() | float() if float(value) == value:
            return float(value)
        case "bool", _:
            return _BOOLEANS.get(str(value).lower())
        case "decimal", int() | float() | str():
            return _try_convert_decimal(value, target_type)
        case "date" | "time" | "timestamp" | "timestamptz", _ if _get_submicrosecond_digits(value):
            return None
        case "time", str() if parse_iso_time(value).tzinfo is None:
            return parse_iso_time(value)
        case "date", str():
            return _try_parse_date(value)
        case "timestamp" | "timestamptz", str():
            # Both SQLite's date functions and Arrow interpret a time without an offset as UTC.
            return datetime.fromisoformat(value)
    return None


def _try_convert_decimal(value: int | float | str, target_type: pa.DataType) -> Decimal | None:
    exact = Decimal(str(value))
    quantum = Decimal(f"1e-{target_type.scale}")
    rounded = exact.quantize(quantum, context=Context(prec=target_type.precision))
    # SQLite sums in floating point, which leaves a rounding error in the last digits.
    is_rounding_error = isinstance(value, float) and math.isclose(
        rounded, value, rel_tol=10.0 ** (2 - EXACT_DIGITS), abs_tol=float(quantum) / 1e6
    )
    if rounded == exact or is_rounding_error:
        return rounded
    return None


def _try_parse_date(text: str) -> date | None:
    timestamp = datetime.fromisoformat(text)
    if timestamp.time() != time():
        return None
    return timestamp.date()
