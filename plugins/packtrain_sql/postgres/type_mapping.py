"""The mapping of PostgreSQL's types, on which reads, writes, `create` and key comparison rely.

A domain is mapped as its base type. A type that is not listed, such as an enum or the type of an
extension, is transferred as text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from packtrain_sql.arrow import logical_types
from packtrain_sql.arrow.logical_types import LogicalType
from packtrain_sql.arrow.value_checks import ColumnLimits
from packtrain_sql.arrow.write_tags import tag_local_times
from packtrain_sql.session.interface import TextNormalization

MAX_DECIMAL_PRECISION = 38

_DIALECT_NAME = "postgres"
_MONEY_PRECISION = 19
_MAX_FRACTION_DIGITS = 6
_MODIFIER_OFFSET = 4  # the modifier of a variable-length type includes its header size


class ColumnType(NamedTuple):
    """The type of a column, as `catalog.TYPE_PROPERTIES` describes it."""

    name: str | None
    """The built-in type of the values or elements, such as `int4`, or None for any other."""
    modifier: int
    """The encoded precision or length, or -1."""
    is_array: bool
    declaration: str
    """The SQL type with its modifier, and with any domain replaced by its base type."""
    unbounded_declaration: str
    """`declaration` without the modifier."""
    money_scale: int
    """The number of decimals that the server's `lc_monetary` gives to `money`."""
    category: str
    """The `typcategory` of the values or elements, such as `E` for an enum."""


def _get_no_limits(column_type: ColumnType) -> dict[str, Any]:
    return {}


def _get_numeric_limits(column_type: ColumnType) -> dict[str, Any]:
    if column_type.modifier < 0:
        return {}
    _, scale = _decode_numeric_modifier(column_type.modifier)
    return {"scale": scale}


def _get_time_limits(column_type: ColumnType) -> dict[str, Any]:
    if column_type.modifier < 0:
        return {"fraction_digits": _MAX_FRACTION_DIGITS}
    return {"fraction_digits": column_type.modifier}


def _get_text_limits(column_type: ColumnType) -> dict[str, Any]:
    if column_type.modifier < 0:
        return {}
    length = column_type.modifier - _MODIFIER_OFFSET
    return {"max_characters": length, "is_padded": column_type.name == "bpchar"}


class _Mapping(NamedTuple):
    arrow_type: pa.DataType | None = pa.string()
    """None for a decimal, whose precision depends on the column."""
    logical_type: LogicalType | None = None
    get_limits: Callable[[ColumnType], dict[str, Any]] = _get_no_limits
    """Returns the fields of `ColumnLimits` for a column."""
    read_template: str = "{}"
    """The expression whose text does not depend on the session's time zone."""
    has_binary_equality: bool = False
    """Whether two values are equal only if their Arrow values are identical."""
    can_be_key: bool = True
    normalization: TextNormalization | None = None


_TEXT_ONLY_TYPES = (
    *("bit", "varbit", "cidr", "inet", "macaddr", "macaddr8", "oid", "pg_lsn"),
    *("tsquery", "tsvector", "daterange", "int4range", "int8range", "numrange"),
    *("tsrange", "tstzrange", "datemultirange", "int4multirange", "int8multirange"),
    *("nummultirange", "tsmultirange", "tstzmultirange"),
)
_UNORDERED_TYPES = ("box", "circle", "line", "lseg", "path", "point", "polygon", "jsonpath", "xml")

_MAPPINGS: frozendict[str | None, _Mapping] = frozendict(
    {
        "bool": _Mapping(pa.bool_(), has_binary_equality=True),
        "int2": _Mapping(pa.int16(), has_binary_equality=True),
        "int4": _Mapping(pa.int32(), has_binary_equality=True),
        "int8": _Mapping(pa.int64(), has_binary_equality=True),
        "float4": _Mapping(pa.float32(), get_limits=lambda _: {"float_bits": 32}),
        "float8": _Mapping(pa.float64(), get_limits=lambda _: {"float_bits": 64}),
        "numeric": _Mapping(None, get_limits=_get_numeric_limits),
        "money": _Mapping(
            None,
            get_limits=lambda column_type: {"scale": column_type.money_scale},
        ),
        "text": _Mapping(has_binary_equality=True),
        "varchar": _Mapping(get_limits=_get_text_limits, has_binary_equality=True),
        "bpchar": _Mapping(get_limits=_get_text_limits, normalization="padded"),
        "name": _Mapping(get_limits=lambda _: {"max_bytes": 63}),
        "char": _Mapping(get_limits=lambda _: {"max_bytes": 1}),
        "bytea": _Mapping(pa.binary(), has_binary_equality=True),
        "date": _Mapping(
            pa.date32(), get_limits=lambda _: {"is_date": True}, has_binary_equality=True
        ),
        "time": _Mapping(pa.time64("us"), get_limits=_get_time_limits, has_binary_equality=True),
        "timetz": _Mapping(get_limits=_get_time_limits, normalization="parsed"),
        "timestamp": _Mapping(
            pa.timestamp("us"), get_limits=_get_time_limits, has_binary_equality=True
        ),
        "timestamptz": _Mapping(
            pa.timestamp("us", "UTC"),
            get_limits=_get_time_limits,
            read_template="{} AT TIME ZONE INTERVAL '0'",
            has_binary_equality=True,
        ),
        "interval": _Mapping(
            get_limits=lambda _: {"fraction_digits": _MAX_FRACTION_DIGITS}, normalization="parsed"
        ),
        "uuid": _Mapping(logical_type=LogicalType.UUID, normalization="uuid"),
        "json": _Mapping(logical_type=LogicalType.JSON, can_be_key=False),
        "jsonb": _Mapping(logical_type=LogicalType.JSON, normalization="parsed"),
        **dict.fromkeys(_TEXT_ONLY_TYPES, _Mapping(normalization="parsed")),
        **dict.fromkeys(_UNORDERED_TYPES, _Mapping(can_be_key=False, normalization="parsed")),
    }
)
_TEXT_MAPPING = _Mapping(normalization="parsed")
# Enums, and the string types of extensions, such as citext.
_MAPPINGS_BY_CATEGORY = frozendict(
    E=_Mapping(has_binary_equality=True), S=_Mapping(normalization="collated")
)
_DECLARATIONS_BY_LOGICAL_TYPE: frozendict[LogicalType | None, str] = frozendict(
    {LogicalType.UUID: "UUID", LogicalType.JSON: "JSONB", LogicalType.NUMERIC: "NUMERIC"}
)


def _get_mapping(column_type: ColumnType) -> _Mapping:
    if column_type.is_array:
        return _TEXT_MAPPING
    if column_type.name in _MAPPINGS:
        return _MAPPINGS[column_type.name]
    return _MAPPINGS_BY_CATEGORY.get(column_type.category, _TEXT_MAPPING)


def encode_numeric_modifier(precision: int, scale: int) -> int:
    """Return the modifier of `numeric(precision, scale)`."""
    return (precision << 16 | scale & 0x7FF) + _MODIFIER_OFFSET


def _decode_numeric_modifier(modifier: int) -> tuple[int, int]:
    """Return the precision, and the scale, which is a signed integer of 11 bits."""
    bits = modifier - _MODIFIER_OFFSET
    return bits >> 16, ((bits & 0x7FF) ^ 0x400) - 0x400


def to_arrow_field(name: str, column_type: ColumnType) -> pa.Field:
    """Return the field `name` for `column_type`. An unsized number has a placeholder type."""
    field = _to_storage_field(name, column_type)
    if column_type.name == "timestamptz" and not column_type.is_array:
        field = tag_local_times(field)
    if column_type.name in _MAPPINGS:  # any other type may not exist in the target database
        field = logical_types.tag_declared_type(field, _DIALECT_NAME, column_type.declaration)
    return field


def _to_storage_field(name: str, column_type: ColumnType) -> pa.Field:
    if column_type.is_array:
        return logical_types.tag_array(pa.field(name, pa.string()), _to_element_field(column_type))
    mapping = _get_mapping(column_type)
    if mapping.arrow_type is None:
        return _to_decimal_field(name, column_type)
    field = pa.field(name, mapping.arrow_type)
    if mapping.logical_type:
        return logical_types.tag_logical_type(field, mapping.logical_type)
    return field


def _to_element_field(array_type: ColumnType) -> pa.Field:
    field = _to_storage_field("item", array_type._replace(is_array=False))
    if logical_types.is_placeholder(field):
        return logical_types.tag_logical_type(pa.field("item", pa.string()), LogicalType.NUMERIC)
    return field


def _to_decimal_field(name: str, column_type: ColumnType) -> pa.Field:
    if column_type.name == "money":
        return pa.field(name, pa.decimal128(_MONEY_PRECISION, column_type.money_scale))
    if column_type.modifier >= 0:
        precision, scale = _decode_numeric_modifier(column_type.modifier)
        if 0 <= scale <= precision <= MAX_DECIMAL_PRECISION:
            return pa.field(name, pa.decimal128(precision, scale))
    field = pa.field(name, pa.decimal128(MAX_DECIMAL_PRECISION, 10))
    return logical_types.tag_placeholder(logical_types.tag_logical_type(field, LogicalType.NUMERIC))


def build_read_expression(column: str, column_type: ColumnType) -> str:
    """Return the expression that reads the quoted `column`. It gives a zoned time as naive UTC."""
    if column_type.name == "money":
        return f"{column}::{_get_money_transfer_type(column_type)}"
    return _get_mapping(column_type).read_template.format(column)


def get_limits(column_type: ColumnType) -> ColumnLimits:
    """Return the limits beyond which a column of `column_type` alters a value."""
    limits = _get_mapping(column_type).get_limits(column_type)
    return ColumnLimits(column_type.declaration, allows_nul=False, **limits)


def get_normalization(column_type: ColumnType) -> TextNormalization | None:
    """Return why different strings can be equal as `column_type`, or None if they cannot."""
    return _get_mapping(column_type).normalization


def build_alteration_condition(text: str, column_type: ColumnType) -> str | None:
    """Return a condition that is true if `column_type` alters the value of the expression `text`.

    Return None if the checks of `get_limits` suffice.
    """
    if column_type.is_array and column_type.name == "money":
        return f"{text}::numeric[]::money[]::numeric[] != {text}::numeric[]"
    if column_type.is_array and column_type.name == "float4":
        return f"{text}::real[]::text::float8[] != {text}::float8[]"
    if column_type.is_array and column_type.name == "date":
        return f"{text}::date[]::timestamp[] != {text}::timestamp[]"
    if column_type.modifier >= 0 and (column_type.is_array or column_type.name == "interval"):
        return f"{text}::{column_type.declaration} != {text}::{column_type.unbounded_declaration}"
    return None


def get_transfer_type(field: pa.Field, column_type: ColumnType) -> str | None:
    """Return the SQL type from which to cast the values of `field`, if COPY would misread them."""
    is_money_text = pa.types.is_string(field.type) and not column_type.is_array
    if column_type.name != "money" or is_money_text:
        return None
    return _get_money_transfer_type(column_type)


def _get_money_transfer_type(column_type: ColumnType) -> str:
    """The text of `money` itself depends on `lc_monetary`."""
    return "numeric[]" if column_type.is_array else "numeric"


def has_binary_equality(field: pa.Field, column_type: ColumnType) -> bool:
    """Return True if different values of `field` remain different as `column_type`."""
    mapping = _get_mapping(column_type)
    return mapping.has_binary_equality and field.type == mapping.arrow_type


def get_declaration(
    field: pa.Field, get_default: Callable[[pa.Field], str], *, is_key: bool
) -> str:
    """Return the SQL type with which to create `field`: that of its tags, or else `get_default`."""
    declaration = logical_types.get_declared_type(field, _DIALECT_NAME)
    if declaration:
        mapping = _MAPPINGS.get(declaration.removesuffix("[]"), _TEXT_MAPPING)
        if mapping.can_be_key or not is_key:
            return declaration
        return get_default(field)
    logical_type = logical_types.get_logical_type(field)
    if logical_type is LogicalType.ARRAY:
        element = logical_types.get_array_element(field)
        return f"{get_declaration(element, get_default, is_key=is_key)}[]"
    return _DECLARATIONS_BY_LOGICAL_TYPE.get(logical_type) or get_default(field)
