"""The digits below a microsecond, which conversions handle apart from the rest of a value."""

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions import DataType
from packtrain_flow.conversion.array_builders import NULL_TEXT, join_text, merge_reasons
from packtrain_flow.conversion.arrow_types import to_arrow_type
from packtrain_sql.arrow.precise_times import (
    PreciseType,
    format_precise_times,
    join_nanoseconds,
    to_native,
)
from packtrain_sql.arrow.scalars import to_int_scalar

NANOSECOND_RANGE_REASON = "is outside the years 1677 to 2262, the range of a nanosecond timestamp"


def split_excess_digits(
    text: pa.Array, target: DataType, *, is_lenient: bool
) -> tuple[pa.Array, pa.Array]:
    """Return `text` with at most 6 fractional digits, and the nanoseconds that were removed.

    A value with more digits than `target` is left unchanged, or truncated if `is_lenient`.
    """
    digit_count = (target.scale or 6) - 6
    surplus = "[0-9]*" if is_lenient else "0*"
    pattern = (
        f"^(?P<head>.*[0-9][.,][0-9]{{6}})(?P<digits>[0-9]{{1,{digit_count}}}){surplus}"
        "(?P<tail>|[^0-9].*)$"
    )
    head, digits, tail = pc.extract_regex(text, pattern).flatten()
    nanoseconds = pc.ascii_rpad(digits, 3, "0").cast(pa.int64()).fill_null(to_int_scalar(0))
    return pc.coalesce(join_text(head, tail), text), nanoseconds


def attach_nanoseconds(
    microseconds: pa.Array, reasons: pa.Array | None, nanoseconds: pa.Array, target: DataType
) -> tuple[pa.Array, pa.Array | None]:
    """Return `microseconds` plus `nanoseconds` as `target`, and `reasons` plus any range errors."""
    values = join_nanoseconds(microseconds, nanoseconds, target.scale or 9)
    if isinstance(to_arrow_type(target), PreciseType):
        return values, reasons
    native = to_native(values)
    if native.null_count == values.null_count:
        return native, reasons
    messages = join_text(format_precise_times(values), f" {NANOSECOND_RANGE_REASON}")
    range_reasons = pc.if_else(native.is_null(), messages, NULL_TEXT)
    return native, merge_reasons(reasons, range_reasons)
