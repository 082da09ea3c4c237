"""The interface through which an operator's kernel uses Arrow, and common parts of kernels."""

from collections.abc import Callable
from typing import Any, Protocol

from packtrain.expressions.types import STRING, DataType, Kind

type Values = Any
"""An Arrow array with one value for each row, or a scalar that applies to all rows."""

type Kernel = Callable[..., Values]
"""Takes a `Compute`, and then the `Values` of each argument of a call."""

MAX_DIVISOR_DIGITS = 9
"""Arrow's long division of decimals is wrong for some dividends unless the divisor has 32 bits.

That includes the division by a power of ten with which it rounds.
"""

_FLOAT_DIGITS = DataType(Kind.NUMERIC, precision=38, scale=22)


class Compute(Protocol):
    """Arrow's compute functions. After an error in any method, another evaluator takes over."""

    def __call__(self, function_name: str, /, *arguments: Any, **options: Any) -> Values:
        """Call a function of `pyarrow.compute`. A Python value in `arguments` becomes a scalar."""

    def cast(self, values: Values, target: DataType) -> Values:
        """Apply Arrow's safe cast. The precision of a decimal `target` may be up to 76."""

    def require(self, condition: Values | bool) -> None:
        """Raise if `condition` is false for any row. NULL is accepted."""

    def get_constant(self, values: Values, minimum: int | None = None) -> Any:
        """Return the Python value of a scalar. Raise for an array, or a value below `minimum`."""


def build_kernel(function_name: str, **options: Any) -> Kernel:
    """Return a kernel that passes its arguments and `options` to one compute function."""
    return lambda compute, *arguments: compute(function_name, *arguments, **options)


def require_pattern(compute: Compute, text: Values, pattern: str) -> None:
    """Raise unless each value of `text` matches all of `pattern`."""
    compute.require(compute("match_substring_regex", text, pattern=f"^(?:{pattern})$"))


def require_magnitude(compute: Compute, floats: Values, limit: float) -> None:
    """Raise unless the absolute value of each of `floats` is below `limit`."""
    compute.require(compute("less", compute("abs", floats), limit))


def create_decimal_type(integer_digits: int, scale: int) -> DataType:
    """Return a type for `Compute.cast`. Unlike a result's type, it may exceed 38 digits."""
    return DataType(Kind.NUMERIC, precision=integer_digits + scale, scale=scale)


def truncate_decimals(compute: Compute, decimals: Values, scale: int) -> Values:
    """Return `decimals` with at most `scale` fractional digits."""
    while decimals.type.scale > scale:
        integer_digits = decimals.type.precision - decimals.type.scale
        next_scale = max(scale, decimals.type.scale - MAX_DIVISOR_DIGITS)
        decimals = compute("round", decimals, ndigits=next_scale, round_mode="towards_zero")
        decimals = compute.cast(decimals, create_decimal_type(integer_digits or 1, next_scale))
    return decimals


def convert_floats_to_decimals(compute: Compute, floats: Values) -> Values:
    """Return the digits of Python's `repr` of each of `floats`."""
    require_magnitude(compute, floats, 1e15)
    is_zero = compute("equal", floats, 0.0)
    # Arrow's cast of text does not detect every loss of digits at extreme exponents.
    compute.require(compute("or_", is_zero, compute("greater", compute("abs", floats), 1e-20)))
    return compute.cast(compute.cast(floats, STRING), _FLOAT_DIGITS)
