"""An Arrow type for timestamps and times with digits below a microsecond.

Arrow's `timestamp[ns]` spans only the years 1677 to 2262, but SQL Server's `datetime2(7)` spans
the years 1 to 9999. `PreciseType` has both the digits and the range. It exists only within a
flow: convert it with `to_native` or `to_narrowest` before passing it to a library.
"""

from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.expressions.nanoseconds import get_nanosecond, with_nanosecond
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar, to_string_scalar

_MICROSECONDS = pa.decimal128(22, 3)
_NANOSECONDS = pa.decimal128(22, 0)
"""A view of `_MICROSECONDS`."""
_INT64_DECIMAL = pa.decimal128(19, 0)


class _PreciseScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **_: Any) -> Any:
        if not self.is_valid:
            return None
        microseconds, nanosecond = divmod(int(self.value.as_py().scaleb(3)), 1000)
        truncated = to_int_scalar(microseconds).cast(self.type.microsecond_type).as_py()
        return with_nanosecond(truncated, nanosecond)


class PreciseType(pa.ExtensionType):  # type: ignore[misc]
    """A value of `microsecond_type` with `scale` fractional digits of a second, 7 or 9.

    The storage is a decimal number of microseconds, which sorts and compares like the value.
    """

    def __init__(self, microsecond_type: pa.DataType, scale: int) -> None:
        self.microsecond_type = microsecond_type
        self.scale = scale
        super().__init__(_MICROSECONDS, "packtrain.precise_time")

    def __arrow_ext_serialize__(self) -> bytes:
        field = pa.field(str(self.scale), self.microsecond_type)
        return bytes(pa.schema([field]).serialize())

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> Self:
        field = pa.ipc.read_schema(pa.py_buffer(serialized)).field(0)
        return cls(field.type, int(field.name))

    def __arrow_ext_scalar_class__(self) -> type[_PreciseScalar]:
        return _PreciseScalar

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PreciseType):
            return False
        return (self.microsecond_type, self.scale) == (other.microsecond_type, other.scale)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.microsecond_type, self.scale))


def has_nanoseconds(column_type: pa.DataType) -> bool:
    """Return True for a `PreciseType`, and for a timestamp or time with the unit `ns`."""
    if pa.types.is_timestamp(column_type) or pa.types.is_time(column_type):
        return bool(column_type.unit == "ns")
    return isinstance(column_type, PreciseType)


def get_microsecond_type(column_type: pa.DataType) -> pa.DataType:
    """Return the timestamp or time type `column_type` with the unit `us`."""
    if isinstance(column_type, PreciseType):
        return column_type.microsecond_type
    if pa.types.is_time(column_type):
        return pa.time64("us")
    return pa.timestamp("us", column_type.tz)


def get_native_type(column_type: pa.DataType) -> pa.DataType:
    """Return Arrow's nanosecond type for a `PreciseType`, and any other `column_type` as it is."""
    if not isinstance(column_type, PreciseType):
        return column_type
    if pa.types.is_time(column_type.microsecond_type):
        return pa.time64("ns")
    return pa.timestamp("ns", column_type.microsecond_type.tz)


def get_storage_type(column_type: pa.DataType) -> pa.DataType:
    """Return the type that `get_storage` returns for values of `column_type`."""
    return _MICROSECONDS if isinstance(column_type, PreciseType) else column_type


def get_storage(values: pa.Array) -> pa.Array:
    """Return `values` in a type that Arrow's comparison and hash functions support."""
    return values.storage if isinstance(values.type, PreciseType) else values


def split_nanoseconds(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return `values`, whose type `has_nanoseconds`, floored to microseconds, and the remainder."""
    thousand = to_int_scalar(1000)
    if isinstance(values.type, PreciseType):
        quotients = values.storage.cast(pa.int64(), safe=False)
        wrapped_nanoseconds = values.storage.view(_NANOSECONDS).cast(pa.int64(), safe=False)
    else:
        wrapped_nanoseconds = values.view(pa.int64())
        quotients = pc.divide(wrapped_nanoseconds, thousand)
    # Both terms are modulo 2**64, so their difference is exact.
    remainders = pc.subtract(wrapped_nanoseconds, pc.multiply(quotients, thousand))
    borrows = pc.less(remainders, to_int_scalar(0)).cast(pa.int64())
    microseconds = pc.subtract(quotients, borrows).view(get_microsecond_type(values.type))
    return microseconds, pc.add(remainders, pc.multiply(borrows, thousand))


def join_nanoseconds(microseconds: pa.Array, nanoseconds: pa.Array, scale: int) -> pa.Array:
    """Reverse `split_nanoseconds`, and return an array of a `PreciseType` with `scale`."""
    whole = microseconds.view(pa.int64()).cast(_INT64_DECIMAL)
    fractions = nanoseconds.cast(_NANOSECONDS).view(_MICROSECONDS)
    storage = pc.add(whole, fractions).cast(_MICROSECONDS)
    return pa.ExtensionArray.from_storage(PreciseType(microseconds.type, scale), storage)


def to_native(values: pa.Array) -> pa.Array:
    """Return `values` in their `get_native_type`, with NULL for those outside its range."""
    if not isinstance(values.type, PreciseType):
        return values
    nanoseconds = values.storage.view(_NANOSECONDS)
    # DuckDB reads the first and last values of int64 as infinity.
    limit = to_int_scalar(2**63 - 1).cast(_NANOSECONDS)
    is_in_range = pc.less(pc.abs(nanoseconds), limit)
    nanoseconds = pc.if_else(is_in_range, nanoseconds, make_null_scalar(_NANOSECONDS))
    return nanoseconds.cast(pa.int64()).view(get_native_type(values.type))


def to_narrowest(values: pa.Array) -> pa.Array:
    """Return `values` as microseconds if that is exact, or else nanoseconds, or else ISO text."""
    if not has_nanoseconds(values.type):
        return values
    microseconds, nanoseconds = split_nanoseconds(values)
    if not pc.max(nanoseconds).as_py():
        return microseconds
    native = to_native(values)
    if native.null_count == values.null_count:
        return native
    return format_precise_times(values)


def format_precise_times(values: pa.Array) -> pa.Array:
    """Format `values`, whose type `has_nanoseconds`, as ISO text with no trailing zeros."""
    microseconds, nanoseconds = split_nanoseconds(values)
    suffix = ""
    if getattr(microseconds.type, "tz", None):
        microseconds = microseconds.view(pa.timestamp("us"))
        suffix = "+00:00"
    empty = to_string_scalar("")
    digits = pc.ascii_lpad(nanoseconds.cast(pa.string()), 3, "0")
    text = pc.binary_join_element_wise(microseconds.cast(pa.string()), digits, empty)
    text = pc.ascii_rtrim(pc.ascii_rtrim(text, "0"), ".")
    return pc.binary_join_element_wise(text, to_string_scalar(suffix), empty)


def to_python_values(values: pa.Array) -> list[Any]:
    """Return `values.to_pylist()`, which itself fails for nanoseconds, or drops them."""
    if not has_nanoseconds(values.type):
        return list(values.to_pylist())
    microseconds, nanoseconds = split_nanoseconds(values)
    pairs = zip(microseconds.to_pylist(), nanoseconds.to_pylist(), strict=True)
    return [
        with_nanosecond(value, nanosecond) if nanosecond else value for value, nanosecond in pairs
    ]


def build_precise_array(values: list[Any], microsecond_type: pa.DataType, scale: int) -> pa.Array:
    """Return the Python timestamps or times `values` as an array of a `PreciseType`."""
    nanoseconds = pa.array(map(get_nanosecond, values), pa.int64())
    return join_nanoseconds(pa.array(values, microsecond_type), nanoseconds, scale)
