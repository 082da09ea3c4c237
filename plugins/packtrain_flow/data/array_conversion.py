"""Lossless conversion of an Arrow array: a value that a conversion would alter is a row error."""

from contextlib import suppress
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import ExpressionError
from packtrain.expressions import DataType, Family, Kind, compile_evaluator, text_conversion, types
from packtrain.expressions.casts import cast
from packtrain.expressions.coercion import DECIMAL_CONTEXT
from packtrain.expressions.typed_tree import Input
from packtrain_flow.conversion.array_builders import (
    FALSE,
    join_text,
    merge_reasons,
    nullify_errors,
    nullify_unless,
    nullify_where,
)
from packtrain_flow.conversion.arrow_types import DEFAULT_DECIMAL
from packtrain_flow.conversion.floats import find_rounding_errors, get_exact_digits
from packtrain_flow.conversion.nanoseconds import attach_nanoseconds
from packtrain_flow.conversion.ssis_rules import format_as_ssis
from packtrain_flow.conversion.to_text import format_values
from packtrain_flow.data.value_conversion import convert_values, to_arrow_value
from packtrain_flow.files import (
    ConversionResult,
    Notation,
    convert_text,
    to_arrow_type,
    to_data_type,
)
from packtrain_sql.arrow.date_range import find_range_errors
from packtrain_sql.arrow.precise_times import (
    format_precise_times,
    has_nanoseconds,
    split_nanoseconds,
)
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar

_FRACTION_DIGITS = frozendict(s=0, ms=3, us=6, ns=9)


def convert_array(
    values: pa.Array,
    target_type: DataType,
    notation: Notation | None = None,
    source_type: DataType | None = None,
) -> ConversionResult:
    """Convert `values` to `target_type`. A value that would change is NULL, and has a reason."""
    source_type = source_type or to_data_type(values.type)
    if target_type.family is Family.OBJECT:
        return ConversionResult(values, None)
    result_type = to_arrow_type(target_type)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.null_count == len(values):
        return ConversionResult(pa.nulls(len(values), result_type), None)
    if source_type == target_type and values.type == result_type:
        return ConversionResult(values, None)
    is_lenient = bool(notation and notation.lenient)
    if source_type.family is Family.TEXT:
        text = values.cast(pa.string())
        converted = convert_text(text, target_type, notation)
        if target_type.is_float and not is_lenient:
            return _reject_rounded_floats(text, converted, target_type)
        return converted
    if target_type.family is Family.TEXT and has_text_form(values.type) and not is_lenient:
        return convert_text(_format_objects(values), target_type)
    range_reasons = None if values.type == result_type else find_range_errors(values)
    if range_reasons is not None:
        values = nullify_errors(values, range_reasons)
        result, reasons = convert_array(values, target_type, notation, source_type)
        return ConversionResult(result, merge_reasons(reasons, range_reasons))
    is_lenient = is_lenient and source_type.family is not Family.OBJECT
    if notation and is_lenient and target_type.family is Family.TEXT:
        return convert_text(format_as_ssis(values, source_type, notation), target_type, notation)
    if has_nanoseconds(values.type) or target_type.has_nanoseconds:
        return _convert_nanoseconds(values, source_type, target_type, notation)
    if is_lenient:
        return _convert_leniently(values, source_type, target_type)
    if source_type.family is Family.BOOLEAN and target_type.family is Family.NUMBER:
        values = values.cast(pa.int8())
        source_type = DataType(Kind.I1)
    result = _try_arrow_cast(values, source_type, target_type)
    if result is not None:
        converted = ConversionResult(result, None)
        if target_type.is_float and _may_round(source_type, target_type):
            return _reject_rounded_floats(values, converted, target_type)
        return converted
    if values.type == DEFAULT_DECIMAL:  # its trailing zeros are only padding
        return convert_values(map(_strip_trailing_zeros, values.to_pylist()), target_type)
    converted = convert_values(values.to_pylist(), target_type)
    if values.type == pa.float32() and target_type.is_exact and converted.reasons is not None:
        return _retry_with_shortest_digits(values, converted, target_type)
    return converted


def has_text_form(object_type: pa.DataType) -> bool:
    """Return True if `convert_array` converts `object_type`, which has no `DataType`, to text."""
    return bool(pa.types.is_nested(object_type) or pa.types.is_duration(object_type))


def _format_objects(values: pa.Array) -> pa.Array:
    """Format nested `values` as JSON, and durations like `-37:30:00.5`, as databases read them."""
    if pa.types.is_nested(values.type):
        return format_values(values)
    digit_count = _FRACTION_DIGITS[values.type.unit]
    texts: list[str | None] = []
    for count in values.view(pa.int64()).to_pylist():
        if count is None:
            texts.append(None)
            continue
        total_seconds, fraction = divmod(abs(count), 10**digit_count)
        total_minutes, seconds = divmod(total_seconds, 60)
        hours, minutes = divmod(total_minutes, 60)
        sign = "-" if count < 0 else ""
        fraction_text = f".{fraction:0{digit_count}}".rstrip("0.")
        texts.append(f"{sign}{hours:02}:{minutes:02}:{seconds:02}{fraction_text}")
    return pa.array(texts, pa.string())


def _retry_with_shortest_digits(
    singles: pa.Array, converted: ConversionResult, target_type: DataType
) -> ConversionResult:
    """Convert the `singles` that failed as they print: 19.99, and not 19.989999771118164."""
    assert converted.reasons is not None
    has_fraction = pc.not_equal(singles, pc.trunc(singles))
    is_retried = pc.and_(converted.reasons.is_valid(), has_fraction.fill_null(FALSE))
    doubles = nullify_unless(singles.cast(pa.string()), is_retried).cast(pa.float64())
    retried = convert_array(doubles, target_type)
    reasons = nullify_where(converted.reasons, is_retried)
    if retried.reasons is not None:
        reasons = merge_reasons(reasons, retried.reasons)
    values = pc.coalesce(converted.values, retried.values)
    return ConversionResult(values, None if reasons.null_count == len(reasons) else reasons)


def _may_round(source_type: DataType, target_type: DataType) -> bool:
    """Return True if Arrow's cast to the float type `target_type` can round without an error."""
    if source_type.is_exact:
        return sum(source_type.digits) > get_exact_digits(target_type)
    return source_type.kind is Kind.R8 and target_type.kind is Kind.R4


def _reject_rounded_floats(
    source: pa.Array, converted: ConversionResult, target_type: DataType
) -> ConversionResult:
    floats, reasons = converted
    if pa.types.is_floating(source.type):  # a float that is unchanged may print differently
        is_changed = pc.not_equal(floats.cast(source.type), source)
        source = pc.if_else(is_changed, source, make_null_scalar(source.type))
    rounding_reasons = find_rounding_errors(source.cast(pa.string()), floats, target_type)
    if rounding_reasons is None:
        return converted
    floats = pc.if_else(rounding_reasons.is_null(), floats, make_null_scalar(floats.type))
    return ConversionResult(floats, merge_reasons(reasons, rounding_reasons))


def _convert_nanoseconds(
    values: pa.Array, source_type: DataType, target_type: DataType, notation: Notation | None
) -> ConversionResult:
    """Convert the whole microseconds of `values`, then add the digits that `target_type` has."""
    microseconds = values
    nanoseconds = pa.repeat(to_int_scalar(0), len(values))
    if has_nanoseconds(values.type):
        microseconds, nanoseconds = split_nanoseconds(values)
    if target_type.family is Family.TEXT:
        text = convert_array(microseconds, types.STRING).values
        text = pc.if_else(nanoseconds.cast(pa.bool_()), format_precise_times(values), text)
        return convert_text(text, target_type)
    target_scale = max(target_type.scale or 0, 6)
    resolution = to_int_scalar(10 ** (9 - target_scale))
    retained_nanoseconds = pc.multiply(pc.divide(nanoseconds, resolution), resolution)
    is_exact = pc.equal(retained_nanoseconds, nanoseconds)
    precision_reasons = None
    if is_exact.false_count and not (notation and notation.lenient):
        messages = join_text(
            format_precise_times(values), f" has more decimals than a {target_type} can represent"
        )
        precision_reasons = nullify_unless(messages, pc.invert(is_exact))
        microseconds = pc.if_else(is_exact, microseconds, make_null_scalar(microseconds.type))
    result, reasons = convert_array(
        microseconds, target_type.drop_nanoseconds(), notation, source_type.drop_nanoseconds()
    )
    if precision_reasons is not None:
        reasons = merge_reasons(reasons, precision_reasons)
    if target_type.has_nanoseconds:
        result, reasons = attach_nanoseconds(result, reasons, retained_nanoseconds, target_type)
    return ConversionResult(result, reasons)


def _convert_leniently(
    values: pa.Array, source_type: DataType, target_type: DataType
) -> ConversionResult:
    """Convert `values` by the rules of a cast in an expression."""
    if source_type.family is target_type.family:
        result = _try_arrow_cast(values, source_type, target_type)
        if result is not None:
            return ConversionResult(result, None)
    result_type = to_arrow_type(target_type)
    if target_type.is_exact:
        target_type = to_data_type(result_type)
    evaluate = compile_evaluator(cast(Input(source_type, 0), target_type))
    encoded = values.dictionary_encode()
    results = []
    reasons: list[str | None] = []
    for value in encoded.dictionary.to_pylist():
        if source_type.is_float and target_type.is_exact:
            # A float's last digits are rounding error, which must not affect the truncation.
            value = float(text_conversion.format_value(value, source_type))
        try:
            results.append(to_arrow_value(evaluate([value]), target_type))
            reasons.append(None)
        except ExpressionError as error:
            results.append(None)
            reasons.append(str(error))
    column = pa.array(results, result_type).take(encoded.indices)
    if not any(reasons):
        return ConversionResult(column, None)
    return ConversionResult(column, pa.array(reasons, pa.string()).take(encoded.indices))


def _strip_trailing_zeros(value: Decimal | None) -> Decimal | None:
    return None if value is None else value.normalize(DECIMAL_CONTEXT)


def _try_arrow_cast(
    values: pa.Array, source_type: DataType, target_type: DataType
) -> pa.Array | None:
    """Cast all `values` at once. Return None unless Arrow's checks prove the cast lossless."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if target_type.family is Family.TEXT:
            return _cast_to_text(values, source_type) if target_type.length is None else None
        result_type = to_arrow_type(target_type)
        if target_type.is_float:
            if source_type.is_exact:  # Arrow's direct cast does not yield the nearest float
                values = values.cast(pa.string())
            result = values.cast(result_type)
            if source_type == target_type or pc.is_inf(result).true_count == 0:
                return result
            return None
        if target_type.is_exact:
            if source_type.is_float:
                values = values.cast(pa.float64()).cast(pa.string()).cast(pa.decimal256(76, 38))
            elif source_type.is_integer:
                values = values.cast(pa.decimal128(38, 0))
            return values.cast(result_type)
        result = values.cast(result_type)
        if target_type.length is None and result.cast(values.type).equals(values):
            return result
    return None


def _cast_to_text(values: pa.Array, source_type: DataType) -> pa.Array | None:
    """Cast `values` to text, or return None if Arrow would format them differently from Python."""
    if values.type in (pa.timestamp("us"), pa.time64("us")):
        return pc.replace_substring(values.cast(pa.string()), ".000000", "")
    has_small_scale = source_type.is_exact and source_type.digits[1] <= 6  # so it has no exponent
    if has_small_scale or source_type.is_integer or source_type.kind in (Kind.DBDATE, Kind.BOOL):
        return values.cast(pa.string())
    return None
