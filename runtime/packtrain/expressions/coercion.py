"""Converting Python values to the values of a `DataType`."""

import math
import re
import struct
from collections.abc import Callable, Mapping
from datetime import date, datetime, time
from decimal import ROUND_DOWN, Context, Decimal
from typing import Any, NoReturn
from uuid import UUID

from packtrain.errors import ExpressionError
from packtrain.expressions import types
from packtrain.expressions.nanoseconds import get_nanosecond, parse_nanosecond, with_nanosecond
from packtrain.expressions.types import DataType, Family, Kind

_MAX_QUOTED_LENGTH = 80
_FORMAT_HINTS = {Family.DATE: " (write it as 2027-01-31)", Family.BOOLEAN: " (write true or false)"}
_BOOLEAN_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# Wide enough for any product of two 38-digit numbers, and independent of the host's context.
DECIMAL_CONTEXT = Context(prec=120, rounding=ROUND_DOWN)
NUMBER_PATTERN = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")


def _reject_mutation(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "the value of an object variable is read-only; assign a changed copy, "
        "or use ctx.variables.update(name, function)"
    )


class FrozenList(list[Any]):
    """A `list` that rejects mutation."""

    append = extend = insert = pop = remove = clear = sort = reverse = _reject_mutation
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDict(dict[Any, Any]):
    """A `dict` that rejects mutation. Unlike `frozendict`, users' code can pass it as a dict."""

    pop = popitem = clear = update = setdefault = _reject_mutation
    __setitem__ = __delitem__ = __ior__ = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def freeze(value: Any) -> Any:
    """Return a read-only deep copy of the list, dict, tuple or set `value`, or any other as is."""
    value_type = type(value)
    if value_type is list:
        return FrozenList(map(freeze, value))
    if value_type is dict:
        return FrozenDict(zip(value, map(freeze, value.values()), strict=True))
    if value_type is tuple:
        return tuple(map(freeze, value))
    if value_type is set:
        return frozenset(value)
    return value


_PYTHON_TYPES: Mapping[type, DataType] = {
    str: types.STRING,
    bool: types.BOOL,
    int: types.I8,
    float: types.R8,
    datetime: types.DATETIME,
    date: types.DATE,
    time: types.TIME,
    bytes: types.BYTES,
    UUID: DataType(Kind.GUID),
}


def infer_type(value: object) -> DataType:
    """Return the data type that the Python `value` implies."""
    if isinstance(value, Decimal) and value.is_finite():
        scale = max(0, -int(value.as_tuple().exponent))
        return types.create_numeric_type(max(0, value.adjusted() + 1), scale)
    if nanosecond := get_nanosecond(value):
        kind = Kind.DBTIME2 if isinstance(value, time) else Kind.DBTIMESTAMP2
        return DataType(kind, scale=9 if nanosecond % 100 else 7)
    for python_type, data_type in _PYTHON_TYPES.items():
        if isinstance(value, python_type):
            return data_type
    return types.OBJECT


def create_narrower(target: DataType) -> Callable[[Any], Any]:
    """Return a function that narrows a number to the numeric type `target`.

    It truncates extra decimal places, and raises `ExpressionError` on overflow.
    """

    def create_overflow_error(value: object) -> ExpressionError:
        return ExpressionError(f"{value} does not fit in {target}")

    if target.is_integer:
        minimum = target.range[0]
        maximum = target.range[-1]

        def narrow_integer(value: int) -> int:
            if not minimum <= value <= maximum:
                raise create_overflow_error(value)
            return value

        return narrow_integer

    if target.is_float:
        is_single_precision = target.kind is Kind.R4
        limit = 3.4028235677973362e38 if is_single_precision else math.inf

        def narrow_float(value: float) -> float:
            value = float(value) + 0.0  # adding zero turns -0.0 into 0.0
            if not abs(value) < limit:
                raise create_overflow_error(value)
            if is_single_precision:
                value = struct.unpack("f", struct.pack("f", value))[0] + 0.0
            return value

        return narrow_float

    integer_digits, scale = target.digits
    unit = Decimal(f"1e-{scale}")
    decimal_limit = Decimal(
        "922337203685477.5808" if target.kind is Kind.CY else f"1e{integer_digits}"
    )

    def narrow_decimal(value: Decimal | int) -> Decimal:
        value = Decimal(value)
        if not value.is_finite() or value.copy_abs() >= decimal_limit:
            raise create_overflow_error(value)
        if target.scale is not None:
            value = value.quantize(unit, context=DECIMAL_CONTEXT)
        return DECIMAL_CONTEXT.plus(value)

    return narrow_decimal


def coerce(value: Any, target: DataType) -> Any:
    """Convert `value` to `target` without loss, for a variable or parameter.

    Raise `ExpressionError` if that is impossible. None stays None.
    """
    if value is None:
        return None
    try:
        converted = _COERCIONS[target.family](value, target)
    except ValueError, ArithmeticError:
        converted = None
    if converted is None:
        text = repr(value) if isinstance(value, str) else str(value)
        hint = _FORMAT_HINTS.get(target.family, "")
        raise ExpressionError(f"{truncate_value(text)} is not a valid {target}{hint}")
    if isinstance(converted, datetime | time) and target.family is not Family.OBJECT:
        _ensure_digits_fit(converted, target)
    return converted


def _ensure_digits_fit(value: datetime | time, target: DataType) -> None:
    digit_count = max(6, target.scale or 0)
    if get_nanosecond(value) % 10 ** (9 - digit_count):
        raise ExpressionError(f"{value} has more than the {digit_count} decimals of a {target}")


def _to_number(value: Any, target: DataType) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | str):
        return None
    if not isinstance(value, int | Decimal):
        text = str(value).strip()
        if not NUMBER_PATTERN.fullmatch(text):
            return None
        value = Decimal(text)
    narrowed = create_narrower(target)(int(value) if target.is_integer else value)
    if target.is_float or narrowed == value:
        return narrowed
    return None


def _to_text(value: Any, target: DataType) -> str | None:
    if isinstance(value, bool) or infer_type(value).family in (Family.OBJECT, Family.BYTES):
        return value.__fspath__() if hasattr(value, "__fspath__") else None
    text = str(value)
    if target.length is not None and len(text) > target.length:
        return None
    return text


def _to_boolean(value: Any, target: DataType) -> bool | None:
    return _BOOLEAN_WORDS.get(str(value).strip().lower())


def _to_date(value: Any, target: DataType) -> date | None:
    if isinstance(value, str):
        value = parse_iso_timestamp(value.strip())
    if not isinstance(value, date):
        return None
    timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
    if target.kind is Kind.DATE:  # SSIS's DateTime variable is approximate, and takes any time
        timestamp = with_nanosecond(timestamp, 0)
    if target.kind is not Kind.DBDATE:
        return timestamp
    if timestamp.time() != time() or get_nanosecond(timestamp):
        return None
    return timestamp.date()


def parse_iso_timestamp(text: str) -> datetime:
    """Parse an ISO 8601 timestamp, with up to 9 fractional digits."""
    timestamp: datetime = with_nanosecond(datetime.fromisoformat(text), parse_nanosecond(text))
    return timestamp


def parse_iso_time(text: str) -> time:
    """Parse an ISO 8601 time of day. Raise `ValueError` for hour 24, the end of the day.

    `time.fromisoformat` reads `24:00` as `00:00`, which is a day earlier.
    """
    if text.removeprefix("T").startswith("24"):
        raise ValueError("hour must be in 0..23, not 24")
    time_of_day: time = with_nanosecond(time.fromisoformat(text), parse_nanosecond(text))
    return time_of_day


def _create_parsing_coercion(
    python_type: type, parse: Callable[[str], Any]
) -> Callable[[Any, DataType], Any]:
    def convert(value: Any, target: DataType) -> Any:
        if isinstance(value, str):
            return parse(value)
        return value if isinstance(value, python_type) else None

    return convert


_COERCIONS: Mapping[Family, Callable[[Any, DataType], Any]] = {
    Family.NUMBER: _to_number,
    Family.TEXT: _to_text,
    Family.BOOLEAN: _to_boolean,
    Family.DATE: _to_date,
    Family.TIME: _create_parsing_coercion(time, parse_iso_time),
    Family.GUID: _create_parsing_coercion(UUID, UUID),
    Family.BYTES: _create_parsing_coercion(bytes, str.encode),
    Family.OBJECT: lambda value, target: freeze(value),
}


def truncate_value(text: str) -> str:
    """Shorten `text` for an error message. The ellipsis lets masking find a truncated secret."""
    if len(text) <= _MAX_QUOTED_LENGTH:
        return text
    return f"{text[:_MAX_QUOTED_LENGTH]}..."
