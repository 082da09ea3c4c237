"""Conversion of Python values to pyodbc parameters."""

from datetime import datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from packtrain.expressions.nanoseconds import get_nanosecond

_INT64_RANGE = range(-(2**63), 2**63)


def to_odbc_value(value: Any) -> Any:
    """Return `value` in a form that pyodbc binds with its UTC offset and all its digits."""
    if isinstance(value, datetime) and (value.tzinfo or get_nanosecond(value)):
        return value.isoformat(" ")
    if isinstance(value, time) and (value.microsecond or value.tzinfo or get_nanosecond(value)):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    if type(value) is int and value not in _INT64_RANGE:
        return Decimal(value)
    return value
