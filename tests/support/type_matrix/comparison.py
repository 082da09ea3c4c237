"""Decides whether a value that was read from a destination is the value that was sent."""

import json
import math
import re
from datetime import date
from decimal import Decimal

from support.type_matrix.column_types import round_to_single

_TEMPORAL_PATTERN = re.compile(
    r"(?:(?P<year>\d{4,})-(?P<month>\d\d)-(?P<day>\d\d))?[ T]?"
    r"(?:(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>[\d.]+))?"
    r"(?:Z|(?P<sign>[+-])(?P<hours>\d\d)(?::(?P<minutes>\d\d))?)?"
)
_DAYS_PER_400_YEARS = 146_097
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Single(float):
    """A value of a 32-bit floating-point column."""


class Padded(str):
    """A field of a fixed-width file, in which padding and NULL are spaces."""

    __slots__ = ()


def is_null(actual):
    return actual is None or (isinstance(actual, Padded) and not actual.strip(" "))


def is_same_value(cell, actual):
    kind = cell.type.kind
    if isinstance(actual, Padded):
        if kind == "text":
            return actual == cell.value.ljust(len(actual))
        actual = actual.strip(" ")
    if actual is None:
        return False
    try:
        if kind in ("number", "float32", "float64"):
            return _is_same_number(kind, cell.value, actual)
        normalize = _NORMALIZERS[kind]
        return normalize(cell.value) == normalize(actual)
    except ValueError, ArithmeticError, KeyError, TypeError:
        return False


def _is_same_number(kind, expected, actual):
    float_class = {"float32": Single, "float64": float}.get(kind, str)
    actual = _BOOLEANS.get(actual, actual) if kind == "number" else actual
    expected_forms = _get_decimal_forms(float_class(expected))
    if kind == "float32" and isinstance(actual, str):
        actual = Single(round_to_single(float(actual)))
    return not expected_forms.isdisjoint(_get_decimal_forms(actual))


def _get_decimal_forms(number):
    """A float stands for its exact value, and for that value correctly rounded if it round-trips."""
    if not isinstance(number, float) or not math.isfinite(number):
        exact = Decimal(number)
        return {"NaN" if exact.is_nan() else exact}
    forms = {Decimal(number), Decimal(repr(float(number)))}
    for digit_count in range(40):
        text = f"{number:.{digit_count}e}"
        parsed = float(text)
        if isinstance(number, Single) and abs(parsed) < 3.4028235677973362e38:
            parsed = round_to_single(parsed)
        if parsed == number:
            forms.add(Decimal(text))
    return forms


def _count_seconds(value):
    """Return the seconds since the year 1 in UTC, or since midnight for a time of day."""
    if value == "infinity":
        return value
    match = _TEMPORAL_PATTERN.fullmatch(str(value))
    if not match or not match[0]:
        raise ValueError(value)
    parts = {name: Decimal(text or 0) for name, text in match.groupdict().items() if name != "sign"}
    day_count = 0
    if match["year"]:
        cycle_count, year = divmod(int(parts["year"]) - 1, 400)
        day = date(year + 1, int(parts["month"]), int(parts["day"]))
        day_count = cycle_count * _DAYS_PER_400_YEARS + day.toordinal()
    offset = (parts["hours"] * 60 + parts["minutes"]) * (-1 if match["sign"] == "-" else 1)
    return ((day_count * 24 + parts["hour"]) * 60 + parts["minute"] - offset) * 60 + parts["second"]


def _to_bytes(value):
    if isinstance(value, bytes):
        return value
    return bytes.fromhex(value.removeprefix("0x").removeprefix("\\x"))


def _parse_json(value):
    return json.loads(value, parse_float=Decimal) if isinstance(value, str) else value


def _parse_list(value):
    if isinstance(value, str):
        value = json.loads(value.lower().replace("{", "[").replace("}", "]"))
    return list(value)


_NORMALIZERS = {
    "boolean": lambda value: _BOOLEANS[str(value).lower()],
    "text": lambda value: value,
    "binary": _to_bytes,
    "timestamp": _count_seconds,
    "time": _count_seconds,
    "uuid": lambda value: str(value).lower(),
    "json": _parse_json,
    "list": _parse_list,
}
