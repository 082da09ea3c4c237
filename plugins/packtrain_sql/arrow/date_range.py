"""The values that some databases have but Python lacks: years outside 1 to 9999, and 24:00."""

from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.precise_times import PreciseType, split_nanoseconds
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar, to_string_scalar

_EPOCH = date(1970, 1, 1)
_FIRST_DAY = (date.min - _EPOCH).days
_END_DAY = (date.max - _EPOCH).days + 1
_UNITS_PER_DAY = frozendict(s=86_400, ms=86_400_000, us=86_400_000_000)
_UNPRINTABLE_PREFIX = "<value out of range: "


def find_range_errors(values: pa.Array) -> pa.Array | None:
    """Return a reason for each date or time in `values` that Python lacks, or else None."""
    if isinstance(values.type, PreciseType):
        values, _ = split_nanoseconds(values)
    if values.type == pa.time64("us"):
        is_end_of_day = pc.greater_equal(
            values.view(pa.int64()), to_int_scalar(_UNITS_PER_DAY["us"])
        )
        return _build_reasons(values, is_end_of_day, "is not a time before 24:00")
    if values.type == pa.date32():
        counts = values.view(pa.int32())
        units_per_day = 1
    elif pa.types.is_timestamp(values.type) and values.type.unit in _UNITS_PER_DAY:
        values = values.view(pa.timestamp(values.type.unit))
        counts = values.view(pa.int64())
        units_per_day = _UNITS_PER_DAY[values.type.unit]
    else:
        return None
    is_too_early = pc.less(counts, to_int_scalar(_FIRST_DAY * units_per_day))
    is_too_late = pc.greater_equal(counts, to_int_scalar(_END_DAY * units_per_day))
    is_outside = pc.or_(is_too_early, is_too_late)
    return _build_reasons(values, is_outside, "is outside the years 1 to 9999")


def _build_reasons(values: pa.Array, mask: pa.Array, predicate: str) -> pa.Array | None:
    if not mask.true_count:
        return None
    parts = (format_dates(values), to_string_scalar(predicate), to_string_scalar(" "))
    return pc.if_else(mask, pc.binary_join_element_wise(*parts), make_null_scalar(pa.string()))


def format_dates(values: pa.Array) -> pa.Array:
    """Cast the dates, times or naive timestamps `values` to text, including 24:00 and infinity."""
    text = values.cast(pa.string())
    if not pc.starts_with(text, _UNPRINTABLE_PREFIX).true_count:
        return text
    if pa.types.is_time(values.type):
        return pc.replace_substring_regex(text, f"{_UNPRINTABLE_PREFIX}8640*>", "24:00:00.000000")
    largest = 2 ** (values.type.bit_width - 1) - 1
    for count, name in ((largest, "infinity"), (-largest, "-infinity")):
        text = pc.replace_substring(text, f"{_UNPRINTABLE_PREFIX}{count}>", name)
    return text
