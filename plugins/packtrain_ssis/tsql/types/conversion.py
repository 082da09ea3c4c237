"""SQL Server's type conversions on Python values, for constant folding and for SQLite to call."""

import re
import struct
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any
from uuid import UUID

from packtrain_sql.errors import RejectedRowError
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.types import date_formats
from packtrain_ssis.tsql.types.date_formats import Substitution
from packtrain_ssis.tsql.types.sql_types import INTEGER_RANGES, SqlType, infer_type

EXACT_CONTEXT = Context(prec=120, rounding=ROUND_HALF_UP)
"""A decimal context with enough precision that no operation on two DECIMALs loses a digit."""
EPOCH = datetime(1900, 1, 1)
"""The DATETIME that the number 0 converts to."""

_DECIMAL_PATTERN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
NUMBER_PATTERNS = frozendict(
    integer="^[-+]?[0-9]+$",
    exact=f"^{_DECIMAL_PATTERN}$",
    float=f"^{_DECIMAL_PATTERN}(?:e[-+]?[0-9]{{1,3}})?$",
)
"""The text that converts to each family of numbers."""
GUID_PATTERN = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
DATETIME_RANGES = frozendict(
    datetime=(datetime(1753, 1, 1), datetime(9999, 12, 31, 23, 59, 59, 998000)),
    smalldatetime=(EPOCH, datetime(2079, 6, 6, 23, 59)),
)
_NUMBER_FAMILIES = ("integer", "exact", "float")
# For each target family, the families that convert to it.
_SOURCE_FAMILIES: frozendict[str, tuple[str, ...]] = frozendict(
    dict.fromkeys(_NUMBER_FAMILIES, (*_NUMBER_FAMILIES, "text", "timestamp")),
    text=("text", *_NUMBER_FAMILIES, "timestamp", "time", "guid"),
    timestamp=("timestamp", "time", "text", *_NUMBER_FAMILIES),
    time=("time", "timestamp", "text"),
    guid=("guid", "text"),
    binary=("binary",),
)
_MAX_QUOTED_LENGTH = 200


def validate_conversion(source: SqlType, target: SqlType, style: int | None) -> None:
    """Raise `UnsupportedError` unless `source` converts to `target` with CONVERT's `style`."""
    if not (source.is_untyped or source.family in _SOURCE_FAMILIES.get(target.family, ())):
        raise UnsupportedError(f"a conversion from {source.name} to {target.name}")
    if source.family in ("timestamp", "time") and target.family == "text":
        date_formats.get_style_template(source, style)  # raises for an unsupported style
    elif target.family in ("timestamp", "time"):
        date_formats.validate_input_style(style)
    elif style and target.family == "text" and source.name in ("money", "float", "real"):
        raise UnsupportedError(f"the style {style} for {source.name}")
    elif style and source.name == "unknown":
        date_formats.validate_input_style(style)


def get_number_substitutions(target: SqlType) -> list[Substitution]:
    """Return the substitutions that normalize trimmed, lower-case text for the number `target`."""
    empty_is_zero = ("^[-+]?$", "0")
    match target.name:
        case "decimal":
            return []
        case "bit":
            return [("^true$", "1"), ("^false$", "0"), empty_is_zero]
        case "money":
            return [("[$,]", ""), empty_is_zero]
    return [empty_is_zero]


def convert_value(value: Any, source: SqlType, target: SqlType, style: int | None = None) -> Any:
    """Convert `value` from `source` to `target`, as CONVERT does with `style`.

    Raise `RejectedRowError` if `value` is malformed or out of range.
    """
    if value is None:
        return None
    if source.is_untyped:
        source = infer_type(value)
    try:
        if target.is_number:
            return _narrow_number(_to_decimal(value, source, target), target)
        if target.family == "text":
            return _resize_text(_to_text(value, source, style), source, target)
        if target.family == "guid":
            return UUID(re.findall(rf"^\{{?({GUID_PATTERN})", str(value).lower())[0])
        if target.family == "binary":
            return value
        return _narrow_datetime(_to_datetime(value, style), target)
    except ValueError, ArithmeticError, IndexError, TypeError:
        raise make_conversion_error(value, target) from None


def make_conversion_error(value: Any, target: SqlType) -> RejectedRowError:
    """Return the error for a `value` that does not convert to `target`."""
    description = f"'{value}'"
    if len(str(value)) >= _MAX_QUOTED_LENGTH:
        description = "a long value"
    type_name = target.name
    if target.size and target.name != "money":
        type_name += f"({target.size})"
    return RejectedRowError(f"cannot convert {description} to {type_name}")


def rounds_to_integer(source: SqlType) -> bool:
    """Return True if converting `source` to an integer rounds; other types are truncated."""
    return source.name == "money" or source.family == "timestamp"


def round_decimal(number: Decimal, scale: int, rounding: str = ROUND_HALF_UP) -> Decimal:
    """Round `number` to `scale` decimal places with the `rounding` mode. A zero has no sign."""
    return EXACT_CONTEXT.plus(number.quantize(Decimal(f"1e{-scale}"), rounding, EXACT_CONTEXT))


def format_float(number: float) -> str:
    """Format `number` with six significant digits and a three-digit exponent, as CAST does."""
    # Adding 0.0 removes the sign of a negative zero.
    return re.sub(r"(?<=e[-+])(?=\d\d$)", "0", f"{number + 0.0:.6g}")


def _to_decimal(value: Any, source: SqlType, target: SqlType) -> Decimal:
    if isinstance(value, str):
        substitutions = get_number_substitutions(target)
        value = date_formats.apply_substitutions(value.strip(" ").lower(), substitutions)
        if not re.fullmatch(NUMBER_PATTERNS[target.family], value):
            raise ValueError
    elif isinstance(value, date):
        value = (_to_datetime(value, None) - EPOCH) / timedelta(days=1)
    if isinstance(value, float):
        value = repr(value)
    number = Decimal(value)
    if target.family == "integer" and target.name != "bit" and rounds_to_integer(source):
        return round_decimal(number, 0)
    return number


def _narrow_number(number: Decimal, target: SqlType) -> Any:
    """Return `number` with the precision of `target`, or raise `OverflowError`."""
    if target.name == "bit":
        return bool(number)
    if target.family == "float":
        struct_format = "<f" if target.name == "real" else "<d"
        return struct.unpack(struct_format, struct.pack(struct_format, float(number)))[0]
    if target.family == "integer":
        if int(number) not in INTEGER_RANGES[target.name]:
            raise OverflowError
        return int(number)
    digits = target.digits
    if not digits:
        return number
    number = round_decimal(number, digits.scale)
    if number.copy_abs() >= 10**digits.integral:
        raise OverflowError
    return number


def _to_text(value: Any, source: SqlType, style: int | None) -> str:
    match value:
        case str():
            return value
        case date() | time():
            template = date_formats.get_style_template(source, style)
            return date_formats.format_datetime(_to_datetime(value, None), template)
        case Decimal() if source.name == "money":
            return f"{round_decimal(value, 2):f}"
        case Decimal():
            return f"{value:f}"
        case float():
            return format_float(value)
        case bytes():
            raise TypeError
        case UUID():
            return str(value).upper()
    return f"{value:d}"


def _resize_text(text: str, source: SqlType, target: SqlType) -> str:
    """Truncate or pad `text` to the length of `target`. A number or GUID is never truncated."""
    if target.size is None:
        return text
    if len(text) > target.size and (source.is_number or source.family == "guid"):
        raise OverflowError
    text = text[: target.size]
    if target.name == "char":
        return text.ljust(target.size)
    return text


def _to_datetime(value: Any, style: int | None) -> datetime:
    match value:
        case str():
            return date_formats.parse_datetime(value, style)
        case datetime():
            return value
        case date():
            return datetime.combine(value, time())
        case time():
            return datetime.combine(EPOCH, value)
    return EPOCH + timedelta(days=float(value))


def _narrow_datetime(timestamp: datetime, target: SqlType) -> date | time:
    """Return `timestamp` with the resolution of `target`, or raise `OverflowError`."""
    if target.name == "date":
        return timestamp.date()
    earliest, latest = DATETIME_RANGES.get(target.name, (datetime.min, datetime.max))
    if not earliest <= timestamp <= latest:
        raise OverflowError
    microseconds = _round_microseconds(timestamp.second * 10**6 + timestamp.microsecond, target)
    timestamp = timestamp.replace(second=0, microsecond=0) + timedelta(microseconds=microseconds)
    if target.name == "time":
        return timestamp.time()
    return timestamp


def _round_microseconds(microseconds: int, target: SqlType) -> int:
    if target.name == "datetime":
        # A DATETIME counts ticks of 1/300 second, which it displays as whole milliseconds.
        ticks = (microseconds * 3 + 5000) // 10_000
        return (ticks * 10 + 1) // 3 * 1000
    resolution: int = 10 ** max(0, 6 - (target.scale or 0))
    if target.name == "smalldatetime":
        resolution = 60 * 10**6
    return (microseconds + resolution // 2) // resolution * resolution
