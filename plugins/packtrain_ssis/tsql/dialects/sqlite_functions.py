"""The Python functions and the collation that translated SQL uses inside SQLite."""

import sqlite3
import string
import unicodedata
from collections.abc import Callable
from datetime import datetime
from decimal import ROUND_DOWN, ROUND_HALF_UP, Context, Decimal
from functools import cache, partial
from itertools import filterfalse, takewhile
from typing import Any
from uuid import UUID, uuid4

from packtrain.expressions import parse_iso_time
from packtrain_sql.errors import RejectedRowError
from packtrain_sql.sqlite.value_conversion import EXACT_DIGITS, to_sqlite_value
from packtrain_ssis.tsql.dialects.scalar_functions import SCALAR_FUNCTIONS, ScalarFunction
from packtrain_ssis.tsql.types.conversion import (
    EXACT_CONTEXT,
    convert_value,
    make_conversion_error,
    round_decimal,
)
from packtrain_ssis.tsql.types.sql_types import DECIMAL, SqlType

# Rounds to the significant digits that survive storage as a REAL.
_REAL_CONTEXT = Context(prec=EXACT_DIGITS)
_DECIMAL_OPERATIONS = frozendict(
    {
        "+": EXACT_CONTEXT.add,
        "-": EXACT_CONTEXT.subtract,
        "*": EXACT_CONTEXT.multiply,
        "/": EXACT_CONTEXT.divide,
        "%": EXACT_CONTEXT.remainder,
    }
)
# SQL Server sorts punctuation before digits, and digits before letters.
_SORT_ORDER = string.punctuation + string.digits + string.ascii_lowercase
_SORT_TRANSLATION = {ord(character): 33 + rank for rank, character in enumerate(_SORT_ORDER)}


def register_functions(connection: sqlite3.Connection, errors: list[Exception]) -> None:
    """Register the `tsql_*` functions and the `tsql` collation on `connection`.

    SQLite reports only that a function failed, so its exception is also appended to `errors`.
    """

    def call_and_record_error(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            errors.append(error)
            raise

    functions: dict[str, Callable[..., Any]] = {
        "convert": _convert_stored_value,
        "normalize": _normalize_value,
        "divisor": _require_nonzero,
        "key_bound": _compute_key_bound,
        "exact": _compute_decimal,
        "single": _require_single_row,
    }
    for name, scalar_function in SCALAR_FUNCTIONS.items():
        functions[name] = partial(_call_scalar_function, scalar_function)
    for name, function in functions.items():
        recording_function = partial(call_and_record_error, function)
        connection.create_function(f"tsql_{name}", -1, recording_function, deterministic=True)
    connection.create_function("tsql_key", 1, _compute_comparison_key, deterministic=True)
    connection.create_function("tsql_new_guid", 0, lambda: str(uuid4()))
    connection.create_collation("tsql", _compare_text)


def serialize_type(sql_type: SqlType) -> str:
    """Return `sql_type` as "name,size,scale", the form in which SQL passes it to a function."""
    return ",".join("" if part is None else str(part) for part in sql_type)


@cache
def _deserialize_type(serialized_type: str) -> SqlType:
    name, *parts = serialized_type.split(",")
    return SqlType(name, *(int(part) if part else None for part in parts))


def decode_value(value: Any, sql_type: SqlType) -> Any:
    """Return the Python value of type `sql_type` for `value`, as SQLite stores it.

    Raise `RejectedRowError` if `value` is not valid for `sql_type`.
    """
    if value is None:
        return None
    try:
        match sql_type.family:
            case "timestamp":
                timestamp = datetime.fromisoformat(value).replace(tzinfo=None)
                if sql_type.name == "date":
                    return timestamp.date()
                return timestamp
            case "time":
                return parse_iso_time(value)
            case "exact":
                if isinstance(value, float):
                    number = _REAL_CONTEXT.create_decimal(value)
                else:
                    number = Decimal(value)
                if sql_type.scale is None:
                    return Decimal(f"{number.normalize(EXACT_CONTEXT):f}")
                return round_decimal(number, sql_type.scale)
            case "float":
                return float(value)
            case "guid":
                return UUID(str(value))
            case "integer" if sql_type.name == "bit":
                return bool(int(value))
    except ValueError, TypeError, ArithmeticError:
        raise make_conversion_error(value, sql_type) from None
    return value


def _encode_result(value: Any) -> Any:
    """Return a computed `value` for SQLite. A fraction is rounded to the digits of a REAL."""
    if not isinstance(value, Decimal):
        return to_sqlite_value(value)
    if value != int(value) or abs(value) >= 2**63:
        return float(_REAL_CONTEXT.plus(value))
    return int(value)


def _normalize_value(value: Any, serialized_type: str) -> Any:
    return to_sqlite_value(decode_value(value, _deserialize_type(serialized_type)))


def _convert_stored_value(
    value: Any, source: str, target: str, style: int | None, null_on_error: int
) -> Any:
    source_type = _deserialize_type(source)
    value = decode_value(value, source_type)
    try:
        result = convert_value(value, source_type, _deserialize_type(target), style)
    except RejectedRowError:
        if null_on_error:
            return None
        raise
    if isinstance(value, str):
        return to_sqlite_value(result)  # a number that was parsed from text must not be rounded
    return _encode_result(result)


def _compute_comparison_key(value: Any) -> Any:
    """Return a key that ignores case and trailing spaces. Accents only break ties."""
    if not isinstance(value, str):
        return value
    text = value.rstrip(" ").lower()
    if text.isascii():
        return text.translate(_SORT_TRANSLATION)
    unaccented = "".join(filterfalse(unicodedata.combining, unicodedata.normalize("NFD", text)))
    return f"{unaccented.translate(_SORT_TRANSLATION)}\1{text}"


def _compute_key_bound(value: object, is_upper_bound: int) -> str | None:
    """Return a bound, in NOCASE order, of all text that has the comparison key of `value`."""
    if value is None:
        return None
    text = str(value).rstrip(" ")
    ascii_prefix = "".join(takewhile(str.isascii, text))
    if not is_upper_bound:
        return ascii_prefix
    if ascii_prefix == text:
        return ascii_prefix + "!"  # the first character after a trailing space
    return ascii_prefix + "\U0010ffff"


def _compare_text(left: str, right: str) -> int:
    left_key = _compute_comparison_key(left)
    right_key = _compute_comparison_key(right)
    return int(left_key > right_key) - int(left_key < right_key)


def _require_nonzero(divisor: Any) -> Any:
    if divisor == 0:
        raise RejectedRowError("division by zero")
    return divisor


def _require_single_row(value: Any, row_count: int) -> Any:
    if row_count > 1:
        raise RejectedRowError("more than one row returned by a subquery used as an expression")
    return value


def _compute_decimal(left: Any, operator: str, right: Any, scale: int | None) -> Any:
    """Return `left operator right` in decimal arithmetic, with `scale` decimal places."""
    if left is None or right is None:
        return None
    if operator in "/%":
        _require_nonzero(right)
    operation = _DECIMAL_OPERATIONS[operator]
    result = operation(decode_value(left, DECIMAL), decode_value(right, DECIMAL))
    if scale is not None:
        rounding = ROUND_DOWN if operator == "/" else ROUND_HALF_UP
        result = round_decimal(result, scale, rounding)
    return _encode_result(result)


def _call_scalar_function(function: ScalarFunction, *values: Any) -> Any:
    if None in values:
        return None
    arguments = map(decode_value, values, function.parameter_types, strict=False)
    return _encode_result(function.python_function(*arguments))
