"""The mapping between SQL Server types and Arrow types."""

import pyarrow as pa

from packtrain_sql.arrow.batches import get_type_kind
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.sql_types import SqlType

_SQL_TYPES = frozendict(
    {
        "bool": sql_types.BIT,
        **dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32"), sql_types.INT),
        **dict.fromkeys(("uint32", "int64"), sql_types.BIGINT),
        **dict.fromkeys(("float", "double"), sql_types.FLOAT),
        "string": sql_types.TEXT,
        "binary": sql_types.BINARY,
        "date": sql_types.DATE,
        "time": sql_types.TIME,
        "timestamp": sql_types.DATETIME2,
    }
)
_ARROW_TYPES_BY_NAME = frozendict(bit=pa.bool_(), date=pa.date32())
_ARROW_TYPES_BY_FAMILY = frozendict(
    null=pa.int64(),
    integer=pa.int64(),
    float=pa.float64(),
    text=pa.string(),
    guid=pa.string(),
    binary=pa.binary(),
    time=pa.time64("us"),
    timestamp=pa.timestamp("us"),
)


def to_sql_type(field: pa.Field) -> SqlType:
    """Return the SQL Server type for `field`, or `UNKNOWN` if there is none."""
    if pa.types.is_null(field.type):
        return sql_types.NULL
    if pa.types.is_decimal(field.type):
        return SqlType("decimal", field.type.precision, field.type.scale)
    return _SQL_TYPES.get(get_type_kind(field), sql_types.UNKNOWN)


def to_arrow_type(sql_type: SqlType) -> pa.DataType | None:
    """Return the Arrow type for `sql_type`, or None if it must be inferred from the values."""
    if sql_type.family == "exact" and sql_type.digits:
        return pa.decimal128(*sql_type.digits)
    if sql_type.name in _ARROW_TYPES_BY_NAME:
        return _ARROW_TYPES_BY_NAME[sql_type.name]
    return _ARROW_TYPES_BY_FAMILY.get(sql_type.family)
