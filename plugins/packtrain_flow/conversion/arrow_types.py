"""The mapping between packtrain's data types and Arrow types."""

import pyarrow as pa

from packtrain.expressions import DataType, Family, Kind, types
from packtrain_sql.arrow.precise_times import (
    PreciseType,
    get_microsecond_type,
    get_native_type,
    has_nanoseconds,
)

DEFAULT_DECIMAL = pa.decimal128(38, 18)
"""The Arrow type of a `decimal` with no declared scale. A value with more decimals is rejected."""

_INT64_DIGITS = 19
"""The `precision` that marks a date or time type as Arrow's own, with the range of int64."""

_NUMBER_TYPES = frozendict(
    {
        Kind.I1: pa.int8(),
        Kind.I2: pa.int16(),
        Kind.I4: pa.int32(),
        Kind.I8: pa.int64(),
        Kind.UI1: pa.uint8(),
        Kind.UI2: pa.uint16(),
        Kind.UI4: pa.uint32(),
        Kind.UI8: pa.uint64(),
        Kind.R4: pa.float32(),
        Kind.R8: pa.float64(),
    }
)
_ARROW_TYPES_BY_KIND = _NUMBER_TYPES | {
    Kind.DBDATE: pa.date32(),
    Kind.DBTIMESTAMPOFFSET: pa.timestamp("us", "UTC"),
}
_ARROW_TYPES_BY_FAMILY = frozendict(
    {
        Family.TEXT: pa.string(),
        Family.GUID: pa.string(),
        Family.BOOLEAN: pa.bool_(),
        Family.DATE: pa.timestamp("us"),
        Family.TIME: pa.time64("us"),
        Family.BYTES: pa.binary(),
    }
)
_DATA_TYPES: frozendict[pa.DataType, DataType] = frozendict(
    {
        **{number_type: DataType(kind) for kind, number_type in _NUMBER_TYPES.items()},
        **dict.fromkeys((pa.string(), pa.large_string(), pa.string_view()), types.STRING),
        **dict.fromkeys((pa.binary(), pa.large_binary(), pa.binary_view()), types.BYTES),
        **dict.fromkeys((pa.date32(), pa.date64()), types.DATE),
        pa.null(): types.STRING,
        pa.bool_(): types.BOOL,
    }
)


def to_arrow_type(data_type: DataType) -> pa.DataType:
    """Return the Arrow type of `data_type`. A GUID is a string; `object` raises ValueError."""
    if data_type.is_exact:
        if data_type.scale is None:
            return DEFAULT_DECIMAL
        integer_digits, scale = data_type.digits
        return pa.decimal128(integer_digits + scale, scale)
    if data_type.family is Family.OBJECT:
        raise ValueError("a column cannot have the type object")
    if data_type.has_nanoseconds:
        microsecond_type = to_arrow_type(data_type.drop_nanoseconds())
        precise_type = PreciseType(microsecond_type, data_type.scale or 9)
        return get_native_type(precise_type) if data_type.precision else precise_type
    return _ARROW_TYPES_BY_KIND.get(data_type.kind) or _ARROW_TYPES_BY_FAMILY[data_type.family]


def to_data_type(column_type: pa.DataType) -> DataType:
    """Return the data type of `column_type`. A decimal has a scale; a nested type is `object`."""
    if pa.types.is_dictionary(column_type):
        return to_data_type(column_type.value_type)
    if (
        pa.types.is_decimal(column_type)
        and 0 <= column_type.scale <= column_type.precision <= types.MAX_PRECISION
    ):
        return DataType(Kind.NUMERIC, precision=column_type.precision, scale=column_type.scale)
    if has_nanoseconds(column_type):
        return _to_nanosecond_type(column_type)
    if pa.types.is_timestamp(column_type):
        if column_type.tz:
            return DataType(Kind.DBTIMESTAMPOFFSET, scale=6)
        return types.DATETIME
    if pa.types.is_time(column_type):
        return types.TIME
    if pa.types.is_fixed_size_binary(column_type):
        return types.BYTES
    if isinstance(column_type, pa.BaseExtensionType):
        return types.OBJECT
    return _DATA_TYPES.get(column_type, types.OBJECT)


def _to_nanosecond_type(column_type: pa.DataType) -> DataType:
    kind = to_data_type(get_microsecond_type(column_type)).kind
    if not isinstance(column_type, PreciseType):
        return DataType(kind, precision=_INT64_DIGITS, scale=9)
    if kind is Kind.DBTIMESTAMP and column_type.scale == 7:
        kind = Kind.DBTIMESTAMP2
    return DataType(kind, scale=column_type.scale)
