"""Detection of the numbers that a conversion to a floating-point type has rounded."""

import math
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType, Kind
from packtrain_flow.conversion.array_builders import FALSE, get_data_bytes, get_max_byte_length
from packtrain_sql.arrow.scalars import to_int_scalar


def get_exact_digits(target: DataType) -> int:
    """Return the number of significant digits that the float type `target` always preserves."""
    return 6 if target.kind is Kind.R4 else 15


def find_rounding_errors(text: pa.Array, floats: pa.Array, target: DataType) -> pa.Array | None:
    """Return a reason for each number in `text` that `floats` does not preserve, or None.

    A float preserves a number if it has the same digits when printed with as many. So 0.1 is
    preserved, although no float equals it.
    """
    exact_digits = get_exact_digits(target)
    data = get_data_bytes(text)
    has_exponent = b"e" in data or b"E" in data
    if get_max_byte_length(text) <= exact_digits and not has_exponent:
        return None
    is_suspect = pc.not_equal(text, floats.cast(pa.string())).fill_null(FALSE)
    if not has_exponent:
        significant_text = pc.ascii_trim(text, "-0.")
        is_long = pc.greater(pc.binary_length(significant_text), to_int_scalar(exact_digits))
        is_suspect = pc.and_kleene(is_suspect, pc.or_kleene(is_long, pc.equal(floats, 0)))
    pairs = zip(
        text.filter(is_suspect).to_pylist(), floats.filter(is_suspect).to_pylist(), strict=True
    )
    reasons = [
        None if is_preserved(number, value) else format_rounding_error(number, target)
        for number, value in pairs
    ]
    if not any(reasons):
        return None
    no_reasons = pa.nulls(len(text), pa.string())
    return pc.replace_with_mask(no_reasons, is_suspect, pa.array(reasons, pa.string()))


def is_preserved(number: str, value: float) -> bool:
    """Return True if `value` has the significant digits of `number`, which is in any notation."""
    if not math.isfinite(value):
        return not re.search("[0-9]", number)
    digits = _get_significant_digits(number)
    rounded = f"{value:.{max(len(digits) - 1, 0)}e}"
    return digits in map(_get_significant_digits, (rounded, repr(value), str(Decimal(value))))


def format_rounding_error(number: object, target: DataType) -> str:
    """Return the reason for a `number` that the float type `target` does not preserve."""
    return f"{number} has more digits than a {target} can represent"


def _get_significant_digits(number: str) -> str:
    mantissa = number.lower().partition("e")[0]
    return re.sub("[^0-9]", "", mantissa).strip("0")
