"""The range of the dates and times in a flow, and the columns that have no limit on precision."""

from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

_ANY_PRECISION_KEY = b"packtrain.accepts_nanoseconds"
_EPOCH = date(1970, 1, 1)
_FIRST_DAY = (date.min - _EPOCH).days
_END_DAY = (date.max - _EPOCH).days + 1
_UNITS_PER_DAY = frozendict(s=86_400, ms=86_400 * 10**3, us=86_400 * 10**6, ns=86_400 * 10**9)


def tag_any_precision(column: pa.Field) -> pa.Field:
    """Return the time or timestamp table `column`, tagged as storing every fractional digit."""
    return column.with_metadata({**(column.metadata or {}), _ANY_PRECISION_KEY: b"true"})


def has_any_precision(column: pa.Field) -> bool:
    """Return True if `column` was tagged by `tag_any_precision`."""
    return _ANY_PRECISION_KEY in (column.metadata or {})


def find_out_of_range_time(values: pa.Array) -> str | None:
    """Describe a date or time in `values`, at any depth, that Python's types cannot represent."""
    data_type = values.type
    if pa.types.is_nested(data_type):
        return next(filter(None, map(find_out_of_range_time, _get_children(values))), None)
    if pa.types.is_date32(data_type):
        units_per_day = 1
    elif pa.types.is_timestamp(data_type) or pa.types.is_time(data_type):
        units_per_day = _UNITS_PER_DAY[data_type.unit]
    else:
        return None
    integers = values.view(pa.int32() if data_type.bit_width == 32 else pa.int64())
    infinity = 2 ** (data_type.bit_width - 1) - 1  # DuckDB's representation
    for bound in filter(None, pc.min_max(integers).as_py().values()):
        day = bound // units_per_day
        if abs(bound) == infinity:
            return "infinity" if bound > 0 else "-infinity"
        if pa.types.is_time(data_type) and day:
            return "the time 24:00:00"
        if not _FIRST_DAY <= day < _END_DAY:
            return f"a date {day} days from {_EPOCH}, outside the years 1 to 9999"
    return None


def _get_children(values: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(values.type):
        return list(values.flatten())
    if pa.types.is_map(values.type):
        return [values.keys, values.items]
    return [values.flatten()]
