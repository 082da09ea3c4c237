"""Setting types that name columns, and functions that resolve column names in schemas."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator, Field

from packtrain.errors import ExpressionError, TaskError, format_unknown_name
from packtrain.expressions import DataType, Family, Kind
from packtrain.expressions import types as expression_types
from packtrain_flow.files import to_arrow_type, to_data_type
from packtrain_sql.arrow.logical_types import (
    LogicalType,
    find_common_tags,
    get_tags,
    tag_logical_type,
)


def _parse_names(raw_value: Any) -> Any:
    return [raw_value] if isinstance(raw_value, str) else raw_value


def _parse_mapping(raw_value: Any) -> Any:
    """Convert a name or a list to a mapping. A list item that is a name maps to itself."""
    items = _parse_names(raw_value)
    if not isinstance(items, list | tuple):
        return items
    mapping: dict[Any, Any] = {}
    for item in items:
        entries = item if isinstance(item, dict) else {str(item): item}
        for name, mapped_name in entries.items():
            if name in mapping:
                raise ValueError(f"'{name}' is listed twice")
            mapping[name] = mapped_name
    return mapping


_MAPPING_INPUT = str | list[str | dict[str, str]] | dict[str, str]

type Names = Annotated[
    tuple[str, ...], BeforeValidator(_parse_names, json_schema_input_type=str | list[str])
]
"""One column name, or a list of them."""
type NameMapping = Annotated[
    dict[str, str], BeforeValidator(_parse_mapping, json_schema_input_type=_MAPPING_INPUT)
]
"""A mapping between column names, or names that each map to themselves."""
type NonEmptyNames = Annotated[Names, Field(min_length=1)]
type NonEmptyNameMapping = Annotated[NameMapping, Field(min_length=1)]
type ColumnSelector = bool | Names
"""All columns (true), none (false), or the named ones."""


def select_text_columns(selector: bool | tuple[str, ...], schema: pa.Schema) -> list[str]:
    """Return the names of the text columns of `schema` that `selector` selects."""
    if not selector:
        return []
    names = selector if isinstance(selector, tuple) else schema.names
    return [field.name for field in find_fields(schema, names) if pa.types.is_string(field.type)]


def match_names(candidates: Iterable[str], name: str) -> list[str]:
    """Return the `candidates` equal to `name`, or if there is none, those equal ignoring case."""
    matches = [candidate for candidate in candidates if candidate.casefold() == name.casefold()]
    exact_matches = [candidate for candidate in matches if candidate == name]
    return exact_matches or matches


def find_field(schema: pa.Schema, name: str, subject: str = "") -> pa.Field:
    """Return the field of `schema` that matches `name`.

    Raise a `TaskError` that starts with `subject` if no field matches, or several do.
    """
    matches = match_names(schema.names, name)
    prefix = f"{subject}: " if subject else ""
    if not matches:
        raise TaskError(prefix + format_unknown_name("column", name, schema.names))
    if len(matches) > 1:
        raise TaskError(f"{prefix}column '{name}' is ambiguous: it matches {', '.join(matches)}")
    return schema.field(matches[0])


def find_fields(schema: pa.Schema, names: Iterable[str], subject: str = "") -> list[pa.Field]:
    """Call `find_field` for each of `names`, and raise all its errors as one group."""
    fields = []
    errors = []
    for name in names:
        try:
            fields.append(find_field(schema, name, subject))
        except TaskError as error:
            errors.append(error)
    if errors:
        raise ExceptionGroup("columns", errors)
    return fields


def resolve_output_name(schema: pa.Schema, name: str) -> str:
    """Return the name of the column of `schema` that `name` replaces, or `name` if it is new."""
    if match_names(schema.names, name):
        return str(find_field(schema, name).name)
    return name


def extend_schema(schema: pa.Schema, columns: Mapping[str, pa.DataType | pa.Field]) -> pa.Schema:
    """Return `schema` with `columns`, which replace those of the same name or are appended."""
    fields = {field.name: copy_field(field) for field in schema}
    for name, column in columns.items():
        is_field = isinstance(column, pa.Field)
        fields[name] = copy_field(column, name) if is_field else pa.field(name, column)
    return pa.schema(fields.values())


def copy_field(field: pa.Field, name: str | None = None) -> pa.Field:
    """Return the nullable field `name` for the unchanged values of `field`, with its tags."""
    return pa.field(field.name if name is None else name, field.type, metadata=get_tags(field))


def create_field(name: str, data_type: DataType) -> pa.Field:
    """Return the field `name` for new values of `data_type`."""
    field = pa.field(name, to_arrow_type(data_type))
    if data_type.kind is Kind.GUID:
        return tag_logical_type(field, LogicalType.UUID)
    return field


def merge_fields(name: str, fields: Sequence[pa.Field]) -> pa.Field:
    """Return the field `name` for the values of all `fields`, with the tags that they share."""
    return pa.field(name, find_common_type(fields), metadata=find_common_tags(fields))


def create_schema(columns: Iterable[pa.Field | tuple[str, pa.DataType]]) -> pa.Schema:
    """Return a schema of `columns`. Raise a `TaskError` if two have the same name."""
    schema = pa.schema(list(columns))
    seen_names = set()
    for name in schema.names:
        if name in seen_names:
            raise TaskError(f"two columns are named '{name}'; rename one of them")
        seen_names.add(name)
    return schema


def normalize_type(column_type: pa.DataType) -> pa.DataType:
    """Return the one Arrow type that steps use for the data type of `column_type`."""
    data_type = to_data_type(column_type)
    if data_type.family is Family.OBJECT:
        return column_type
    return to_arrow_type(data_type)


def format_type(column_type: pa.DataType) -> str:
    """Return the name of `column_type` for a message: ours if there is one, or else Arrow's."""
    data_type = to_data_type(column_type)
    if data_type.family is Family.OBJECT:
        return str(column_type)
    return str(data_type)


def find_common_type(fields: Iterable[pa.Field]) -> pa.DataType:
    """Return a type that can represent the values of all `fields`, or raise a `TaskError`."""
    first_field, *other_fields = fields
    result = first_field.type
    for field in other_fields:
        if field.type == result:
            continue
        try:
            data_types = (to_data_type(result), to_data_type(field.type))
            common_type = expression_types.find_common_type(*data_types)
            if not any(data_type.has_nanoseconds for data_type in data_types):
                common_type = common_type.drop_nanoseconds()
            result = to_arrow_type(common_type)
        except ExpressionError, ValueError:
            raise TaskError(format_type_mismatch(first_field, field)) from None
    return result


def format_type_mismatch(left: pa.Field, right: pa.Field) -> str:
    """Return the error message for columns `left` and `right`, whose types are not comparable."""
    return (
        f"cannot match '{left.name}' ({format_type(left.type)}) with '{right.name}' "
        f"({format_type(right.type)}); declare the type where it is read, or add a convert step"
    )
