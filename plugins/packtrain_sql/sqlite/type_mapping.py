"""The mapping between SQLite's declared types and Arrow types, for reads, writes and `create`."""

import re
from typing import Literal, NamedTuple

import pyarrow as pa

from packtrain_sql.arrow.batches import get_type_kind
from packtrain_sql.arrow.logical_types import (
    LogicalType,
    get_declared_type,
    get_logical_type,
    tag_declared_type,
    tag_placeholder,
)
from packtrain_sql.arrow.precise_times import PreciseType, has_nanoseconds
from packtrain_sql.arrow.time_limits import tag_any_precision
from packtrain_sql.dialect import Dialect

type Affinity = Literal["INTEGER", "TEXT", "BLOB", "REAL", "NUMERIC"]


class TypeRule(NamedTuple):
    """How a column whose declared type matches `pattern` is read and written."""

    pattern: str
    arrow_type: pa.DataType | None = None
    """None if the type is inferred from the column's values."""
    is_numeric: bool = False
    logical_type: LogicalType | None = None
    validity_sql: str = "1"
    """A condition that holds if the text `{0}` is a valid value of `logical_type`."""


_UUID_GLOB = "-".join("[0-9a-f]" * length for length in (8, 4, 4, 4, 12))
_RULES = (
    TypeRule("^BOOL|^BIT$", pa.bool_(), is_numeric=True),
    TypeRule("^INTERVAL|POINT$"),
    TypeRule("INT", pa.int64(), is_numeric=True),
    TypeRule(r"^JSON\b", logical_type=LogicalType.JSON, validity_sql="json_valid({0})"),
    TypeRule("CHAR|CLOB|TEXT", pa.string()),
    TypeRule("BLOB|BINARY", pa.binary()),
    TypeRule("REAL|FLOA|DOUB", pa.float64(), is_numeric=True),
    TypeRule("TIMESTAMPTZ|TIMESTAMP.* WITH TIME|DATETIMEOFFSET", pa.timestamp("us", "UTC")),
    TypeRule("TIMESTAMP|DATETIME", pa.timestamp("us")),
    TypeRule("^DATE$", pa.date32()),
    TypeRule(r"^TIME\b", pa.time64("us")),
    TypeRule(r"^(DEC|NUM|\w*MONEY)", is_numeric=True),
    TypeRule("^UUID$", logical_type=LogicalType.UUID, validity_sql=f"{{0}} GLOB '{_UUID_GLOB}'"),
    TypeRule(""),
)
# https://sqlite.org/datatype3.html#determination_of_column_affinity
_AFFINITY_BY_PATTERN: tuple[tuple[str, Affinity], ...] = (
    ("INT", "INTEGER"),
    ("CHAR|CLOB|TEXT", "TEXT"),
    ("BLOB|^$", "BLOB"),
    ("REAL|FLOA|DOUB", "REAL"),
    ("", "NUMERIC"),
)
# Without TEXT, the affinity of JSON would be NUMERIC.
_DECLARATION_BY_LOGICAL_TYPE = frozendict(
    {LogicalType.UUID: "UUID", LogicalType.JSON: "JSON TEXT", LogicalType.NUMERIC: "NUMERIC"}
)
_PRECISE_DECLARATION_BY_KIND = frozendict(
    time="TIME({})", timestamp="TIMESTAMP({})", timestamptz="TIMESTAMPTZ({})"
)
_DECIMAL = re.compile(r"(?:DEC|NUM)\w* *\( *(\d+) *(?:, *(\d+) *)?\)")
_NANOSECOND_SCALE = re.compile(r"\( *([789]) *\)")
_PLAIN_DECLARATION = re.compile(r"[A-Z][\w ]*(\([\d ,]+\))?")
_DIALECT_NAME = "sqlite"


def get_type_rule(declared_type: str) -> TypeRule:
    """Return the rule for the upper-case `declared_type`."""
    return next(rule for rule in _RULES if re.search(rule.pattern, declared_type))


def get_affinity(declared_type: str) -> Affinity:
    """Return the storage class to which a column of `declared_type` converts values."""
    return next(name for pattern, name in _AFFINITY_BY_PATTERN if re.search(pattern, declared_type))


def to_arrow_type(declared_type: str) -> pa.DataType | None:
    """Return the Arrow type for `declared_type`, or None if it depends on the column's values."""
    if match := _DECIMAL.match(declared_type):
        precision = int(match[1])
        scale = int(match[2] or 0)
        if max(scale, 1) <= precision <= 38:
            return pa.decimal128(precision, scale)
        return None
    arrow_type = get_type_rule(declared_type).arrow_type
    if _has_fraction(arrow_type) and (match := _NANOSECOND_SCALE.search(declared_type)):
        return PreciseType(arrow_type, 7 if match[1] == "7" else 9)
    return arrow_type


def _has_fraction(arrow_type: pa.DataType | None) -> bool:
    return getattr(arrow_type, "unit", None) == "us"


def make_table_field(name: str, declared_type: str) -> pa.Field:
    """Return the field to which values are converted before they are written to a column."""
    arrow_type = to_arrow_type(declared_type)
    if _has_fraction(arrow_type):  # it is stored as text
        return tag_any_precision(pa.field(name, arrow_type))
    if arrow_type is not None:
        return pa.field(name, arrow_type)
    if get_type_rule(declared_type).is_numeric:
        return tag_placeholder(pa.field(name, pa.decimal128(38, 10)))
    return tag_placeholder(pa.field(name, pa.string()))


def tag_source_type(field: pa.Field, declared_type: str) -> pa.Field:
    """Return `field` tagged so that `get_column_type` repeats its `declared_type`."""
    if not _PLAIN_DECLARATION.fullmatch(declared_type):
        return field
    return tag_declared_type(field, _DIALECT_NAME, declared_type)


def get_column_type(dialect: Dialect, column: pa.Field, *, is_key: bool) -> str:
    """Return the declared type with which to create `column`."""
    if declared_type := get_declared_type(column, _DIALECT_NAME):
        return declared_type
    logical_type = get_logical_type(column)
    if logical_type is LogicalType.NUMERIC and not pa.types.is_decimal(column.type):
        return "TEXT"  # it has more digits than a number of SQLite
    if logical_type in _DECLARATION_BY_LOGICAL_TYPE:
        return _DECLARATION_BY_LOGICAL_TYPE[logical_type]
    if has_nanoseconds(column.type):
        scale = getattr(column.type, "scale", 9)
        return _PRECISE_DECLARATION_BY_KIND[get_type_kind(column)].format(scale)
    return dialect.get_column_type(column, is_key=is_key)
