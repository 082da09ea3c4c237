"""Field metadata for the properties of a source column that its Arrow type cannot express.

A tag never changes the storage type, so code that ignores it still handles the right values. A
source sets it, a step retains it if the column's values are unchanged, and a destination uses it
to create the same type. Lists and structs that a source returns as Arrow data need no tag.
"""

from collections.abc import Sequence
from enum import StrEnum

lazy import pyarrow as pa

_PLACEHOLDER_KEY = b"packtrain"
_TAG_PREFIX = b"packtrain."
_LOGICAL_TYPE_KEY = b"packtrain.logical_type"
_ELEMENT_TYPE_KEY = b"packtrain.element_type"
_DECLARED_TYPE_PREFIX = b"packtrain.declared_type."


class LogicalType(StrEnum):
    """The meaning of a column's values."""

    UUID = "uuid"
    """A string in the canonical, hyphenated form."""
    JSON = "json"
    """A string that is one valid JSON value. A JSON string therefore includes its quotes."""
    ARRAY = "array"
    """A string that is a PostgreSQL array literal, such as `{1,NULL}`. See `tag_array`."""
    NUMERIC = "numeric"
    """A number with no declared precision: a decimal sized from today's values, or a string."""


def tag_logical_type(field: pa.Field, logical_type: LogicalType) -> pa.Field:
    """Return `field` tagged with `logical_type`."""
    return _add_metadata(field, _LOGICAL_TYPE_KEY, logical_type.encode())


def get_logical_type(field: pa.Field) -> LogicalType | None:
    """Return the logical type of `field`, or None if it has none."""
    name = _get_metadata(field, _LOGICAL_TYPE_KEY)
    return LogicalType(name.decode()) if name else None


def tag_array(field: pa.Field, element: pa.Field) -> pa.Field:
    """Return `field` tagged as an array whose elements have the type and tags of `element`."""
    serialized = pa.schema([element]).serialize().hex()
    tagged = tag_logical_type(field, LogicalType.ARRAY)
    return _add_metadata(tagged, _ELEMENT_TYPE_KEY, serialized)


def get_array_element(field: pa.Field) -> pa.Field:
    """Return the `element` with which `tag_array` tagged `field`."""
    serialized = bytes.fromhex(field.metadata[_ELEMENT_TYPE_KEY].decode())
    return pa.ipc.read_schema(pa.py_buffer(serialized)).field(0)


def tag_declared_type(field: pa.Field, dialect: str, declaration: str) -> pa.Field:
    """Return `field` tagged with its SQL type in `dialect`, such as `varchar(20)` or `inet`."""
    return _add_metadata(field, _DECLARED_TYPE_PREFIX + dialect.encode(), declaration.encode())


def get_declared_type(field: pa.Field, dialect: str) -> str | None:
    """Return the SQL type of `field`, or None if it was not read from a database of `dialect`."""
    declaration = _get_metadata(field, _DECLARED_TYPE_PREFIX + dialect.encode())
    return declaration.decode() if declaration else None


def tag_placeholder(field: pa.Field) -> pa.Field:
    """Return `field` with its type marked as a placeholder, since the database declares none.

    Such a table column accepts values unconverted. Such a query column has no values yet.
    """
    return _add_metadata(field, _PLACEHOLDER_KEY, b"loose")


def untag_placeholder(field: pa.Field) -> pa.Field:
    """Return `field` without the mark of `tag_placeholder`, and with its other tags."""
    metadata = dict(field.metadata or {})
    metadata.pop(_PLACEHOLDER_KEY, None)
    return field.with_metadata(metadata)


def is_placeholder(field: pa.Field) -> bool:
    """Return True if `field` was marked by `tag_placeholder`, whatever other tags it has."""
    return _get_metadata(field, _PLACEHOLDER_KEY) == b"loose"


def get_tags(field: pa.Field) -> dict[bytes, bytes] | None:
    """Return the metadata of `field` that a copy of its values retains, if any."""
    metadata: dict[bytes, bytes] = field.metadata or {}
    return {key: value for key, value in metadata.items() if key.startswith(_TAG_PREFIX)} or None


def find_common_tags(fields: Sequence[pa.Field]) -> dict[bytes, bytes] | None:
    """Return the tags that are valid for the values of all `fields` together."""
    first_tags, *other_tags = (get_tags(field) or {} for field in fields)
    common_tags = {
        key: value
        for key, value in first_tags.items()
        if all(tags.get(key) == value for tags in other_tags)
    }
    logical_types = set(map(get_logical_type, fields))
    if LogicalType.ARRAY in logical_types and _ELEMENT_TYPE_KEY not in common_tags:
        return None
    is_numeric = all(
        get_logical_type(field) is LogicalType.NUMERIC
        or pa.types.is_integer(field.type)
        or pa.types.is_decimal(field.type)
        for field in fields
    )
    if is_numeric and LogicalType.NUMERIC in logical_types:
        common_tags[_LOGICAL_TYPE_KEY] = LogicalType.NUMERIC.encode()
    return common_tags or None


def _add_metadata(field: pa.Field, key: bytes, value: bytes) -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), key: value})


def _get_metadata(field: pa.Field, key: bytes) -> bytes | None:
    metadata: dict[bytes, bytes] = field.metadata or {}
    return metadata.get(key)
