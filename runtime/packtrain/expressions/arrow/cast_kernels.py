"""The Arrow kernels of casts. The compiler adds the final cast to the target type."""

from packtrain.expressions.arrow.compute import (
    MAX_DIVISOR_DIGITS,
    Compute,
    Kernel,
    Values,
    convert_floats_to_decimals,
    create_decimal_type,
    require_magnitude,
    require_pattern,
    truncate_decimals,
)
from packtrain.expressions.types import DATETIME, R8, STRING, DataType, Family, Kind

_MAX_POSITIONAL_SCALE = 6
"""Arrow formats some decimals of a larger scale with an exponent."""
_NUMBER_PATTERN = r"-?[0-9]{1,19}(\.[0-9]{1,18})?"
_TEXT_DIGITS = create_decimal_type(20, 18)
_ISO_PATTERN = (
    "[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"
    r"([ T]([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?)?"
)


def build_number_cast(source: DataType, target: DataType) -> Kernel | None:
    """Return the kernel that casts `source` to the numeric type `target`."""
    if source.family is Family.DATE:
        return None
    if source.family is Family.BOOLEAN:
        if not target.is_integer or target.is_unsigned:
            return None
        return lambda compute, values: compute("if_else", values, -1, 0)
    if target.is_exact:
        return lambda compute, values: _cast_to_decimal(compute, values, source, target)
    if target.is_float:
        return lambda compute, values: _cast_to_float(compute, values, source)
    if source.is_exact and source.digits[1] > MAX_DIVISOR_DIGITS:
        return None
    return lambda compute, values: _cast_to_integer(compute, values, source)


def _cast_to_decimal(
    compute: Compute, values: Values, source: DataType, target: DataType
) -> Values:
    if source.family is Family.TEXT:
        require_pattern(compute, values, _NUMBER_PATTERN)
        decimals = compute.cast(values, _TEXT_DIGITS)
    elif source.is_float:
        decimals = convert_floats_to_decimals(compute, compute.cast(values, R8))
    else:
        decimals = compute.cast(values, create_decimal_type(*source.digits))
    if target.kind is Kind.CY:
        require_magnitude(compute, compute.cast(decimals, R8), 9e14)
    return truncate_decimals(compute, decimals, target.digits[1])


def _cast_to_float(compute: Compute, values: Values, source: DataType) -> Values:
    if source.family is Family.TEXT:
        require_pattern(compute, values, f"{_NUMBER_PATTERN}([eE][+-]?[0-9][0-9]?)?")
    elif source.is_exact:  # Arrow's direct cast does not always give the nearest float
        return compute.cast(values, STRING)
    return values


def _cast_to_integer(compute: Compute, values: Values, source: DataType) -> Values:
    if source.family is Family.TEXT:
        require_pattern(compute, values, "-?[0-9]{1,20}")
        return values
    if source.is_integer:
        return values
    if source.is_float:
        values = compute.cast(values, R8)
        require_magnitude(compute, values, 1e15)
    else:
        integer_digits, scale = source.digits
        values = compute.cast(values, create_decimal_type(integer_digits + 1, scale))
    return compute("round", values, round_mode="half_to_even")


def build_text_cast(source: DataType, target: DataType) -> Kernel | None:
    """Return the kernel that casts `source` to the text type `target`."""
    is_positional = source.is_exact and source.digits[1] <= _MAX_POSITIONAL_SCALE
    has_same_text = source.is_integer or source.kind is Kind.DBDATE or is_positional
    if not has_same_text and source.family not in (Family.TEXT, Family.BOOLEAN):
        return None
    if not target.is_ascii_compatible:
        return None

    def cast_values(compute: Compute, values: Values) -> Values:
        if source.family is Family.BOOLEAN:
            values = compute("if_else", values, "True", "False")
        text = compute.cast(values, STRING)
        if target.code_page:
            compute.require(compute("string_is_ascii", text))
        if target.length is not None:
            compute.require(compute("less_equal", compute("utf8_length", text), target.length))
        return text

    return cast_values


def build_temporal_cast(source: DataType, target: DataType, digits: int) -> Kernel | None:
    """Return the kernel that casts `source` to `target`, which has `digits` fractional digits."""
    if source.family not in (Family.DATE, Family.TEXT) or digits < 6:
        return None

    def cast_values(compute: Compute, values: Values) -> Values:
        if source.family is Family.TEXT:
            require_pattern(compute, values, _ISO_PATTERN)
        return compute.cast(values, DATETIME)

    return cast_values if target.family is Family.DATE else None
