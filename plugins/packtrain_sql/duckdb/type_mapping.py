"""The mapping between DuckDB's types and Arrow types, for reads, writes and `create`."""

from typing import NamedTuple

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from packtrain_sql.arrow.logical_types import (
    LogicalType,
    get_array_element,
    get_declared_type,
    get_logical_type,
    tag_declared_type,
    tag_logical_type,
)
from packtrain_sql.arrow.precise_times import get_native_type
from packtrain_sql.session.interface import TextNormalization

_DIALECT_NAME = "duckdb"
_MAX_PRECISION = 38
_DEFAULT_SCALE = 18


class TypeRule(NamedTuple):
    """How the values of one DuckDB type are read, parsed from text, and compared."""

    read_type: str | None = None
    """The type to cast to, if DuckDB's own export to Arrow loses or garbles values."""
    fraction_digits: int | None = None
    """The number of fractional digits that a cast from text retains."""
    lossy_text: str | None = None
    """A pattern for other text that a cast accepts and changes."""
    normalization: TextNormalization | None = None
    logical_type: LogicalType | None = None


_OFFSET = r":\d\d(\.\d+)?\s*[+-]\d"
_INTEGER = TypeRule(fraction_digits=0, lossy_text=r"\d[eE]-")
_INTEGER_NAMES = ("tinyint", "smallint", "integer", "bigint")
_RULES = frozendict(
    {
        **{sign + name: _INTEGER for name in _INTEGER_NAMES for sign in ("", "u")},
        "hugeint": _INTEGER._replace(read_type="DECIMAL(38,0)"),
        "uhugeint": _INTEGER._replace(read_type="DECIMAL(38,0)"),
        "bignum": _INTEGER._replace(read_type="VARCHAR", normalization="parsed"),
        "date": TypeRule(lossy_text=r"\d[ T]+[0:.]*[1-9]"),
        "time": TypeRule(fraction_digits=6, lossy_text=_OFFSET),
        "time_ns": TypeRule(fraction_digits=9, lossy_text=_OFFSET),
        "time with time zone": TypeRule("VARCHAR", fraction_digits=6, normalization="parsed"),
        "timestamp_s": TypeRule(fraction_digits=0, lossy_text=_OFFSET),
        "timestamp_ms": TypeRule(fraction_digits=3, lossy_text=_OFFSET),
        "timestamp": TypeRule(fraction_digits=6, lossy_text=_OFFSET),
        "timestamp_ns": TypeRule(fraction_digits=9, lossy_text=_OFFSET),
        "timestamp with time zone": TypeRule(fraction_digits=6),
        "timestamptz_ns": TypeRule(fraction_digits=9),
        "interval": TypeRule("VARCHAR", fraction_digits=6, normalization="parsed"),
        "bit": TypeRule("VARCHAR", lossy_text="[^01]"),
        "enum": TypeRule("VARCHAR"),
        "union": TypeRule("VARCHAR"),
        "variant": TypeRule("JSON", logical_type=LogicalType.JSON),
        "json": TypeRule(logical_type=LogicalType.JSON),
        "uuid": TypeRule(normalization="uuid", logical_type=LogicalType.UUID),
    }
)


def get_type_rule(sql_type: DuckDBPyType) -> TypeRule:
    """Return the rule for `sql_type`. That of a nested type does not cover its elements."""
    if sql_type.id == "decimal":
        return TypeRule(fraction_digits=dict(sql_type.children)["scale"])  # type: ignore[arg-type]
    name = "json" if str(sql_type) == "JSON" else sql_type.id
    return _RULES.get(name, TypeRule())


def get_read_type(sql_type: DuckDBPyType) -> str:
    """Return the type in which `sql_type` is exported to Arrow without loss."""
    if sql_type.id not in ("list", "array", "map", "struct") or not sql_type.children:
        return get_type_rule(sql_type).read_type or str(sql_type)
    children = {
        name: get_read_type(child) if isinstance(child, DuckDBPyType) else str(child)
        for name, child in sql_type.children
    }
    if sql_type.id == "map":
        return f"MAP({children['key']}, {children['value']})"
    if sql_type.id == "struct":
        return str(duckdb.struct_type(children))
    return f"{children['child']}[{children.get('size', '')}]"


def make_field(exported: pa.Field, sql_type: DuckDBPyType) -> pa.Field:
    """Return the field of a column of `sql_type`, whose read type DuckDB exports as `exported`."""
    field = exported
    if getattr(field.type, "tz", None):
        field = field.with_type(pa.timestamp(field.type.unit, "UTC"))
    if logical_type := get_type_rule(sql_type).logical_type:
        field = tag_logical_type(field, logical_type)
    if sql_type.id in ("union", "variant") or '"NULL"' in str(sql_type):
        return field  # a cast from the read type would not restore the value
    return tag_declared_type(field, _DIALECT_NAME, str(sql_type))


def get_import_type(data_type: pa.DataType) -> pa.DataType:
    """Return the Arrow type in which DuckDB imports the values of `data_type` without loss."""
    if pa.types.is_dictionary(data_type):
        return get_import_type(data_type.value_type)
    if pa.types.is_decimal256(data_type):
        if data_type.precision > _MAX_PRECISION:
            return pa.string()
        return pa.decimal128(data_type.precision, data_type.scale)
    if pa.types.is_float16(data_type):
        return pa.float32()
    if pa.types.is_duration(data_type):
        return pa.duration("us")
    return get_native_type(data_type)


def get_column_type(column: pa.Field, connection: DuckDBPyConnection) -> str:
    """Return the SQL type with which to create `column`."""
    if declared_type := get_declared_type(column, _DIALECT_NAME):
        return declared_type
    data_type = get_import_type(column.type)
    match get_logical_type(column):
        case LogicalType.UUID:
            return "UUID"
        case LogicalType.JSON:
            return "JSON"
        case LogicalType.ARRAY:
            return f"{get_column_type(get_array_element(column), connection)}[]"
        case LogicalType.NUMERIC if pa.types.is_decimal(data_type):
            # DuckDB has no unconstrained decimal, so both parts get spare digits for later loads.
            max_scale = _MAX_PRECISION - (data_type.precision - data_type.scale)
            scale = max(data_type.scale, min(_DEFAULT_SCALE, max_scale))
            return f"DECIMAL({_MAX_PRECISION},{scale})"
    if pa.types.is_timestamp(data_type) and data_type.unit in ("s", "ms"):
        data_type = pa.timestamp("us", data_type.tz)
    empty_table = pa.table([pa.nulls(0, data_type)], ["value"])
    return str(connection.from_arrow(empty_table).types[0]).replace('"NULL"', "VARCHAR")
