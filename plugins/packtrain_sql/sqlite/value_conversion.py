"""Conversion of Python values to SQLite's storage classes."""

import math
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from packtrain_sql.errors import RejectedRowError

EXACT_DIGITS = 15
"""The number of significant decimal digits that a REAL preserves."""
_MAX_EXPONENT = 300


def to_sqlite_value(value: Any) -> Any:
    """Return `value` as a `sqlite3` parameter. Raise `RejectedRowError` if that would change it."""
    if isinstance(value, Decimal):
        return convert_decimal(value)
    if isinstance(value, float) and math.isnan(value):
        raise make_nan_error()
    if isinstance(value, datetime):
        return value.isoformat(" ")
    if isinstance(value, date | time | UUID | PurePath):
        return str(value)
    return value


def make_nan_error(column: str | None = None) -> RejectedRowError:
    """Return the error for a NaN in `column`."""
    return RejectedRowError("SQLite would store NaN as NULL; replace it first", column)


def convert_decimal(
    value: Decimal, column: str | None = None, *, as_real: bool = False
) -> int | float:
    """Return `value` as an equal int or float, or raise a `RejectedRowError` for `column`.

    Text is no alternative: it would compare incorrectly, and a NUMERIC column would still round it.
    `as_real` is for a column that converts integers to floats.
    """
    if value.is_finite():
        _, digits, exponent = value.as_tuple()
        is_int64 = -(2**63) <= value < 2**63 and value == int(value)
        if is_int64 and as_real:
            is_int64 = float(value) == value
        if is_int64 and (int(exponent) >= 0 or value.adjusted() >= EXACT_DIGITS):
            return int(value)
        significant_digits = len(bytes(digits).strip(b"\0"))
        if significant_digits <= EXACT_DIGITS and abs(value.adjusted()) < _MAX_EXPONENT:
            return float(value)
    location = f" in the column '{column}'" if column else ""
    raise RejectedRowError(
        f"SQLite keeps {EXACT_DIGITS} digits of a number, so it would change {value}{location}; "
        "round it, or store it as text in a TEXT column",
        column,
    )
