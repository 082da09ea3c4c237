"""Explicit and implicit casts. Each builder returns a `Call`, or None if it cannot cast."""

from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from packtrain.errors import ExpressionError
from packtrain.expressions import text_conversion
from packtrain.expressions.arrow import cast_kernels
from packtrain.expressions.arrow.compute import Compute, Values
from packtrain.expressions.coercion import create_narrower, truncate_value
from packtrain.expressions.nanoseconds import get_nanosecond, with_nanosecond
from packtrain.expressions.sql import cast_templates
from packtrain.expressions.typed_tree import Call, TypedNode
from packtrain.expressions.types import DataType, Family, Kind, find_common_type, get_codec_name

_DAY_ZERO = datetime(1899, 12, 30)  # the epoch of DT_DATE as a number
_TEMPORAL_FAMILIES = (Family.DATE, Family.TIME)


class TruncationError(ExpressionError):
    """Text or bytes are too long for the type they are cast to."""


def cast(operand: TypedNode, target: DataType) -> TypedNode:
    """Return `operand` converted to `target`, or raise `ExpressionError` if no cast exists."""
    source = operand.type
    if source == target:
        return operand
    build = _CAST_BUILDERS.get(target.family)
    if build and source.family is not Family.OBJECT:
        call = build(operand, target)
        if call:
            return call
    raise ExpressionError(f"cannot cast {source} to {target}")


def cast_to_common_type(left: TypedNode, right: TypedNode) -> tuple[TypedNode, TypedNode]:
    """Return `left` and `right`, converted to their common type."""
    target = find_common_type(left.type, right.type)
    return cast(left, target), cast(right, target)


def _to_datetime(value: date) -> datetime:
    if isinstance(value, datetime):
        return value
    return datetime.combine(value, time())


def cast_to_timestamp(operand: TypedNode) -> TypedNode:
    """Return `operand` as a timestamp without an offset. DT_DBTIMESTAMPOFFSET becomes UTC."""
    return cast(operand, DataType(Kind.DBTIMESTAMP2, scale=max(7, operand.type.scale or 0)))


def _cast_to_number(operand: TypedNode, target: DataType) -> Call | None:
    source = operand.type
    narrow = create_narrower(target)

    def convert(value: Any) -> Any:
        if target.is_integer:
            if -(10**30) < value < 10**30:  # otherwise, as for NaN, `narrow` reports an overflow
                value = round(value)
        elif target.is_exact and isinstance(value, float):
            value = Decimal(repr(value))
        return narrow(value)

    apply: Callable[[Any], Any]
    match source.family:
        case Family.NUMBER:
            apply = convert
        case Family.BOOLEAN:
            true_value = target.range[-1] if target.is_unsigned else -1
            apply = _compose(lambda value: true_value * value, convert)
        case Family.TEXT:
            apply = _compose(lambda text: _parse_number(text, target), convert)
        case Family.DATE if source.kind is Kind.DATE:
            apply = _compose(_to_day_number, convert)
        case _:
            return None
    sql, unless = cast_templates.build_number_cast(source, target)
    kernel = cast_kernels.build_number_cast(source, target)
    return Call(target, (operand,), apply, sql, fallback_condition=unless, kernel=kernel)


def _compose(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: second(first(value))


def _to_day_number(timestamp: datetime) -> float:
    return (timestamp.replace(tzinfo=None) - _DAY_ZERO) / timedelta(days=1)


def _parse_number(text: str, target: DataType) -> Decimal:
    number = text_conversion.parse_number(text)
    if target.is_integer and number != number.to_integral_value():
        raise ExpressionError(f"'{text}' is not an integer")
    return number


def _cast_to_text(operand: TypedNode, target: DataType) -> Call:
    source = operand.type
    length = target.length
    if source.code_page and target.code_page and source.code_page != target.code_page:
        raise ExpressionError("cannot cast between code pages; cast to DT_WSTR first")
    codec = get_codec_name(target.code_page) if target.code_page else None

    def convert(value: Any) -> str:
        text = text_conversion.format_value(value, source)
        try:
            size = len(text.encode(codec) if codec else text)
        except UnicodeEncodeError as error:
            character = text[error.start]
            raise ExpressionError(f"'{character}' is not in code page {target.code_page}") from None
        if length is not None and size > length:
            raise TruncationError(f"'{truncate_value(text)}' is too long for {target}")
        return text

    sql, unless = cast_templates.build_text_cast(source, target)
    kernel = cast_kernels.build_text_cast(source, target)
    return Call(target, (operand,), convert, sql, fallback_condition=unless, kernel=kernel)


def _cast_to_boolean(operand: TypedNode, target: DataType) -> Call | None:
    if operand.type.family is Family.TEXT:
        unless = "lower({0}) NOT IN ('true', 'false', '0', '1')"
        return Call(
            target, (operand,), text_conversion.parse_boolean, "{0}", fallback_condition=unless
        )
    if operand.type.family is Family.NUMBER:
        return Call(target, (operand,), bool, "{0} != 0", kernel=_find_nonzero)
    return None


def _find_nonzero(compute: Compute, numbers: Values) -> Values:
    return compute("not_equal", compute("sign", numbers), 0)


def _cast_to_temporal(operand: TypedNode, target: DataType) -> Call | None:
    source = operand.type

    def convert(value: Any) -> date | time:
        try:
            if source.family is Family.TEXT:
                value = text_conversion.parse_temporal(value)
            elif source.family is Family.NUMBER:
                value = _DAY_ZERO + timedelta(days=int(value)) + timedelta(abs(float(value)) % 1)
            nanosecond = get_nanosecond(value)
            if isinstance(value, time):
                value = datetime.combine(date.today(), value)
            shift_to_utc = source.kind is Kind.DBTIMESTAMPOFFSET or source.family is Family.TEXT
            result = _narrow_timestamp(_to_datetime(value), target, shift_to_utc=shift_to_utc)
            if nanosecond and target.kind is not Kind.DBDATE:
                return _restore_nanosecond(result, nanosecond, target)
            return result
        except ExpressionError:
            raise
        except OverflowError, ValueError:
            raise ExpressionError(f"{value} is outside the range of {target}") from None

    if source.family not in (*_TEMPORAL_FAMILIES, Family.TEXT, Family.NUMBER):
        return None
    digits = get_fraction_digits(target)
    sql, unless = cast_templates.build_temporal_cast(source, digits)
    kernel = cast_kernels.build_temporal_cast(source, target, digits)
    return Call(target, (operand,), convert, sql, fallback_condition=unless, kernel=kernel)


def _restore_nanosecond(value: date | time, nanosecond: int, target: DataType) -> date | time:
    """Return `value` with as many digits of `nanosecond` as `target` has."""
    resolution = 10 ** (9 - (target.scale or 0))
    result: date | time = with_nanosecond(value, nanosecond - nanosecond % resolution)
    return result


def get_fraction_digits(target: DataType) -> int:
    """Return the number of digits of a microsecond count that the date or time type retains."""
    digits = {Kind.DBTIME: 0, Kind.FILETIME: 3}.get(target.kind, target.scale)
    return 6 if digits is None else min(digits, 6)


def _narrow_timestamp(timestamp: datetime, target: DataType, *, shift_to_utc: bool) -> date | time:
    """Truncate `timestamp` to `target`. A `datetime` variable is not shifted to UTC."""
    if target.kind is Kind.DBTIMESTAMPOFFSET:
        if not timestamp.tzinfo:
            timestamp = timestamp.replace(tzinfo=UTC)
    elif shift_to_utc and timestamp.tzinfo:
        timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
    if target.kind is Kind.DBDATE:
        return timestamp.date()
    timestamp -= timedelta(
        microseconds=timestamp.microsecond % 10 ** (6 - get_fraction_digits(target))
    )
    if target.family is Family.TIME:
        return timestamp.time()
    return timestamp


def _cast_to_guid(operand: TypedNode, target: DataType) -> Call | None:
    def convert(text: str) -> UUID:
        try:
            return UUID(text.strip(" "))
        except ValueError:
            raise ExpressionError(f"'{truncate_value(text)}' is not a GUID") from None

    if operand.type.family is not Family.TEXT:
        return None
    return Call(target, (operand,), convert)


def _cast_to_bytes(operand: TypedNode, target: DataType) -> Call | None:
    source = operand.type
    codec = get_codec_name(source.code_page) if source.code_page else "utf-16-le"

    def convert(value: bytes | str) -> bytes:
        if isinstance(value, str):
            value = value.encode(codec, "replace")
        if target.length is not None and len(value) > target.length:
            raise TruncationError(f"{len(value)} bytes are too many for {target}")
        return value

    if source.family not in (Family.TEXT, Family.BYTES):
        return None
    return Call(target, (operand,), convert)


_CAST_BUILDERS: dict[Family, Callable[[TypedNode, DataType], Call | None]] = {
    Family.NUMBER: _cast_to_number,
    Family.TEXT: _cast_to_text,
    Family.BOOLEAN: _cast_to_boolean,
    Family.DATE: _cast_to_temporal,
    Family.TIME: _cast_to_temporal,
    Family.GUID: _cast_to_guid,
    Family.BYTES: _cast_to_bytes,
}
