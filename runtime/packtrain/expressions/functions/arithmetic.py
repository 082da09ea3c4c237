"""Operators and functions on numbers."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_UP, Decimal
from functools import partial
from typing import Any, NamedTuple

from packtrain.errors import ExpressionError
from packtrain.expressions.arrow.compute import (
    MAX_DIVISOR_DIGITS,
    Compute,
    Kernel,
    Values,
    build_kernel,
    convert_floats_to_decimals,
    create_decimal_type,
    require_magnitude,
    truncate_decimals,
)
from packtrain.expressions.casts import cast, cast_to_common_type
from packtrain.expressions.coercion import DECIMAL_CONTEXT, create_narrower
from packtrain.expressions.sql.cast_templates import FLOAT_TEXT_SQL, build_mismatch_sql
from packtrain.expressions.typed_tree import (
    Call,
    Constant,
    Rule,
    TypedNode,
    require_family,
    require_integer,
)
from packtrain.expressions.types import (
    I4,
    MAX_PRECISION,
    R8,
    STRING,
    DataType,
    Family,
    create_numeric_type,
    find_common_type,
)


class _Operator(NamedTuple):
    """The implementations of a binary operator on numbers."""

    on_integers: Callable[[int, int], int]
    on_floats: Callable[[float, float], float]
    on_decimals: Callable[[Decimal, Decimal], Decimal]
    kernel: Kernel


def _divide_toward_zero(left: int, right: int) -> int:
    quotient = abs(left) // abs(right)
    if (left < 0) != (right < 0):
        return -quotient
    return quotient


def _get_remainder(left: int, right: int) -> int:
    return left - right * _divide_toward_zero(left, right)


def _compute_remainders(compute: Compute, left: Values, right: Values) -> Values:
    quotients = compute("divide_checked", left, right)
    return compute("subtract", left, compute("multiply", right, quotients))


_OPERATORS = {
    "+": _Operator(operator.add, operator.add, DECIMAL_CONTEXT.add, build_kernel("add_checked")),
    "-": _Operator(
        operator.sub, operator.sub, DECIMAL_CONTEXT.subtract, build_kernel("subtract_checked")
    ),
    "*": _Operator(
        operator.mul, operator.mul, DECIMAL_CONTEXT.multiply, build_kernel("multiply_checked")
    ),
    "/": _Operator(
        _divide_toward_zero,
        operator.truediv,
        DECIMAL_CONTEXT.divide,
        build_kernel("divide_checked"),
    ),
    "%": _Operator(_get_remainder, math.fmod, DECIMAL_CONTEXT.remainder, _compute_remainders),
}


def _build_concatenation(left: TypedNode, right: TypedNode) -> TypedNode:
    def join_values(compute: Compute, left_text: Values, right_text: Values) -> Values:
        return compute("binary_join_element_wise", left_text, right_text, "")

    left, right = cast_to_common_type(left, right)
    result_type = DataType(left.type.kind)
    return Call(result_type, (left, right), operator.add, "{0} || {1}", kernel=join_values)


def _build_binary(symbol: str, left: TypedNode, right: TypedNode) -> TypedNode:
    if symbol == "+" and left.type.family in (Family.TEXT, Family.BYTES):
        return _build_concatenation(left, right)
    result_type = find_common_type(left.type, right.type)
    require_family(Family.NUMBER, left, right)
    if symbol == "%":
        require_integer(left, right)
    implementations = _OPERATORS[symbol]
    calculate: Callable[[Any, Any], Any]
    kernel = implementations.kernel
    sql: str | None = f"{{0}} {symbol} {{1}}"
    unless = "{1} = 0" if symbol in "/%" else None
    if result_type.is_exact:
        result_type = _infer_decimal_type(symbol, left.type, right.type)
        calculate = implementations.on_decimals
        scale = result_type.digits[1]
        sql = _build_decimal_sql(symbol, left.type.digits[1], right.type.digits[1], scale)
        kernel = _build_decimal_kernel(symbol, left.type, right.type, scale)
    elif result_type.is_float:
        left, right = cast_to_common_type(left, right)
        calculate = implementations.on_floats
        unless = f"NOT isfinite({sql}) OR {unless or 'false'}"
    else:
        left, right = cast_to_common_type(left, right)
        calculate = implementations.on_integers
        if symbol == "/":
            sql = "{0} // {1}"
    narrow = create_narrower(result_type)

    def apply(left_value: Any, right_value: Any) -> Any:
        if not right_value and symbol in "/%":
            raise ExpressionError("division by zero")
        return narrow(calculate(left_value, right_value))

    return Call(result_type, (left, right), apply, sql, fallback_condition=unless, kernel=kernel)


def _infer_decimal_type(symbol: str, left: DataType, right: DataType) -> DataType:
    """Return the type of `left` `symbol` `right`, by T-SQL's rules for precision and scale."""
    left_digits, left_scale = left.digits
    right_digits, right_scale = right.digits
    if symbol == "/":
        return create_numeric_type(
            left_digits + right_scale, max(6, left_scale + right_digits + right_scale + 1)
        )
    if symbol == "*":
        return create_numeric_type(left_digits + right_digits + 1, left_scale + right_scale)
    return create_numeric_type(max(left_digits, right_digits) + 1, max(left_scale, right_scale))


def _build_decimal_kernel(symbol: str, left: DataType, right: DataType, scale: int) -> Kernel:
    """Return the kernel for a result with `scale`. Arrow derives its own type from the operands."""
    left_digits, left_scale = left.digits
    right_digits, right_scale = right.digits
    if symbol == "/":  # the quotient has `left_scale + right_digits + 1` exact decimals
        left_scale = max(left_scale, scale - right_digits - 1)
    max_precision = left_digits + left_scale + right_digits + right_scale + 1
    if symbol in "+-":
        max_precision = max(left_digits, right_digits) + max(left_scale, right_scale) + 1
    elif symbol == "/":
        max_precision += 4  # Arrow's minimum scale
    if max_precision > MAX_PRECISION:  # only an operand of 256 bits gives such a result
        left_digits = max(left_digits, MAX_PRECISION + 1 - left_scale)

    def calculate(compute: Compute, left_values: Values, right_values: Values) -> Values:
        left_values = compute.cast(left_values, create_decimal_type(left_digits, left_scale))
        right_values = compute.cast(right_values, create_decimal_type(right_digits, right_scale))
        if symbol == "/":
            divisor_limit = 10.0 ** (MAX_DIVISOR_DIGITS - right_scale)
            require_magnitude(compute, compute.cast(right_values, R8), divisor_limit)
        results = _OPERATORS[symbol].kernel(compute, left_values, right_values)
        return truncate_decimals(compute, results, scale)

    return calculate


def _build_decimal_sql(symbol: str, left_scale: int, right_scale: int, scale: int) -> str | None:
    """Return the template for a result with `scale`, or None if DuckDB's decimals are too small."""
    left_sql = f"CAST({{0}} AS DECIMAL(38,{left_scale}))"
    right_sql = f"CAST({{1}} AS DECIMAL(38,{right_scale}))"
    if symbol != "/":
        exact_scale = left_scale + right_scale if symbol == "*" else max(left_scale, right_scale)
        sql = f"{left_sql} {symbol} {right_sql}"
        if exact_scale == scale:
            return sql
        if exact_scale < 38:
            return f"trunc({sql}, {scale})"
        return None
    # DuckDB divides decimals as floats, so divide their unscaled values as integers.
    shift = scale - left_scale + right_scale
    if shift < 0 or max(shift, scale, left_scale, right_scale) >= 38:
        return None
    dividend = _build_unscaled_sql(left_sql, left_scale)
    divisor = _build_unscaled_sql(right_sql, right_scale)
    unit = f"CAST('1e-{scale}' AS DECIMAL(38,{scale}))"
    return f"CAST({dividend} * {10**shift} // {divisor} AS DECIMAL(38,0)) * {unit}"


def _build_unscaled_sql(decimal: str, scale: int) -> str:
    if scale > 6:  # multiplying is quicker, but would soon overflow
        return f"CAST(replace(CAST({decimal} AS VARCHAR), '.', '') AS HUGEINT)"
    return f"CAST({decimal} * {10**scale} AS HUGEINT)"


def _build_bitwise(
    apply: Callable[[int, int], int],
    sql: str,
    function_name: str,
    left: TypedNode,
    right: TypedNode,
) -> TypedNode:
    require_integer(left, right)
    if left.type.is_unsigned != right.type.is_unsigned:
        raise ExpressionError("needs two signed or two unsigned integers")
    left, right = cast_to_common_type(left, right)
    return Call(left.type, (left, right), apply, sql, kernel=build_kernel(function_name))


def _build_invert(operand: TypedNode) -> TypedNode:
    require_integer(operand)
    mask = operand.type.range[-1] if operand.type.is_unsigned else -1
    kernel = build_kernel("bit_wise_not")
    return Call(operand.type, (operand,), lambda value: value ^ mask, "~{0}", kernel=kernel)


def _build_same_type_call(
    operand: TypedNode, apply: Callable[[Any], Any], sql: str, kernel: Kernel | None
) -> TypedNode:
    require_family(Family.NUMBER, operand)
    narrow = create_narrower(operand.type)

    def apply_and_narrow(value: Any) -> Any:
        return narrow(apply(value))

    unless = "NOT isfinite({0})" if operand.type.is_float else None
    return Call(
        operand.type, (operand,), apply_and_narrow, sql, fallback_condition=unless, kernel=kernel
    )


def _build_negate(operand: TypedNode) -> TypedNode:
    if operand.type.is_unsigned:
        raise ExpressionError("cannot negate an unsigned integer")
    negate = DECIMAL_CONTEXT.minus if operand.type.is_exact else operator.neg
    return _build_same_type_call(operand, negate, "-{0}", build_kernel("negate_checked"))


def _build_abs(number: TypedNode) -> TypedNode:
    apply = DECIMAL_CONTEXT.abs if number.type.is_exact else abs
    return _build_same_type_call(number, apply, "abs({0})", build_kernel("abs_checked"))


def _widen_for_rounding(number: TypedNode) -> TypedNode:
    """Add one integer digit to a decimal `number`, since 9.9 rounds to 10.0."""
    require_family(Family.NUMBER, number)
    if not number.type.is_exact:
        return number
    integer_digits, scale = number.type.digits
    return cast(number, create_numeric_type(integer_digits + 1, scale))


def _build_round_to_integer(rounding: str, function_name: str, number: TypedNode) -> TypedNode:
    """`function_name` is the same in DuckDB and Arrow."""
    if number.type.is_integer:
        return number
    number = _widen_for_rounding(number)
    kernel: Kernel | None = build_kernel(function_name)
    if number.type.is_exact and number.type.digits[1] > MAX_DIVISOR_DIGITS:
        kernel = None
    sql = f"{function_name}({{0}})"
    return _build_same_type_call(
        number, lambda value: Decimal(value).to_integral_value(rounding), sql, kernel
    )


def _build_round(number: TypedNode, places: TypedNode) -> TypedNode:
    require_integer(places)
    number = _widen_for_rounding(number)
    narrow = create_narrower(number.type)

    def apply(value: Any, digits: int) -> Any:
        if digits < 0:
            raise ExpressionError(f"cannot round to {digits} places")
        decimal_value = Decimal(str(value))
        if not decimal_value.is_finite() or digits >= -int(decimal_value.as_tuple().exponent):
            return narrow(value)
        return narrow(
            decimal_value.quantize(Decimal(f"1e-{digits}"), ROUND_HALF_UP, DECIMAL_CONTEXT)
        )

    def round_values(compute: Compute, values: Values, digit_counts: Values) -> Values:
        digits = compute.get_constant(digit_counts, minimum=0)
        if number.type.is_integer:
            return values
        if number.type.is_float:
            values = convert_floats_to_decimals(compute, values)
        digits = min(digits, values.type.scale)
        values = truncate_decimals(compute, values, digits + 1)
        rounded = compute("round", values, ndigits=digits, round_mode="half_towards_infinity")
        return compute.cast(rounded, STRING) if number.type.is_float else rounded

    call = Call(number.type, (number, places), apply, kernel=round_values)
    digits = places.value if isinstance(places, Constant) else None
    if digits is None or not 0 <= digits <= 20:
        return call
    if not number.type.is_float:
        return replace(call, sql=f"round({{0}}, {digits})")
    rounded = f"round(CAST({FLOAT_TEXT_SQL} AS DECIMAL(38,20)), {digits})"
    unless = build_mismatch_sql(FLOAT_TEXT_SQL, r"-?[0-9]+\.[0-9]{{1,20}}")
    sql = f"CAST(CAST({rounded} AS VARCHAR) AS DOUBLE)"
    return replace(call, sql=sql, fallback_condition=unless)


def _build_sign(number: TypedNode) -> TypedNode:
    require_family(Family.NUMBER, number)
    kernel = build_kernel("sign")
    return Call(I4, (number,), lambda value: (value > 0) - (value < 0), "sign({0})", kernel=kernel)


def _build_float_call(
    name: str,
    calculate: Callable[..., float],
    sql: str,
    *numbers: TypedNode,
    kernel: Kernel | None = None,
) -> TypedNode:
    require_family(Family.NUMBER, *numbers)
    narrow = create_narrower(R8)

    def apply(*values: float) -> Any:
        try:
            return narrow(calculate(*values))
        except ValueError, OverflowError:
            raise ExpressionError(f"{name}({', '.join(map(str, values))}) has no value") from None

    arguments = tuple(cast(number, R8) for number in numbers)
    return Call(R8, arguments, apply, sql, fallback_condition=f"NOT isfinite({sql})", kernel=kernel)


def _build_square(number: TypedNode) -> TypedNode:
    def multiply_values(compute: Compute, values: Values) -> Values:
        return compute("multiply", values, values)

    return _build_float_call("SQUARE", lambda x: x * x, "{0} * {0}", number, kernel=multiply_values)


def _build_sqrt(number: TypedNode) -> TypedNode:
    return _build_float_call("SQRT", math.sqrt, "sqrt({0})", number, kernel=build_kernel("sqrt"))


RULES: dict[str, Rule] = {
    **{symbol: partial(_build_binary, symbol) for symbol in _OPERATORS},
    "&": partial(_build_bitwise, operator.and_, "{0} & {1}", "bit_wise_and"),
    "|": partial(_build_bitwise, operator.or_, "{0} | {1}", "bit_wise_or"),
    "^": partial(_build_bitwise, operator.xor, "xor({0}, {1})", "bit_wise_xor"),
    "unary ~": _build_invert,
    "unary -": _build_negate,
    "ABS": _build_abs,
    "CEILING": partial(_build_round_to_integer, ROUND_CEILING, "ceil"),
    "FLOOR": partial(_build_round_to_integer, ROUND_FLOOR, "floor"),
    "ROUND": _build_round,
    "SIGN": _build_sign,
    "SQUARE": _build_square,
    "SQRT": _build_sqrt,
    "EXP": lambda number: _build_float_call("EXP", math.exp, "exp({0})", number),
    "LN": lambda number: _build_float_call("LN", math.log, "ln({0})", number),
    "LOG": lambda number: _build_float_call("LOG", math.log10, "log10({0})", number),
    "POWER": lambda base, power: _build_float_call("POWER", math.pow, "pow({0}, {1})", base, power),
}
