"""The field types that only the model's definitions use. Most accept `{expr: ...}`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from packtrain.expressions.coercion import FrozenDict
from packtrain.model.base.field_types import (
    Computed,
    Formula,
    Frozen,
    create_computed_annotations,
    create_integer_converter,
    to_boolean,
    to_seconds,
    to_text,
)
from packtrain.model.base.template import parse_tree
from packtrain.model.graph_validation import validate_name


def _parse_condition(raw_value: Any) -> Any:
    if isinstance(raw_value, bool):
        return raw_value
    return {"expr": raw_value}


def _parse_parallel(raw_value: Any) -> bool | int:
    if isinstance(raw_value, bool):
        return raw_value
    return create_integer_converter(1)(raw_value)


def _parse_assignments(raw_value: Any) -> Any:
    """Convert SSIS's form `@i = @i + 1` to `{i: "@i + 1"}`."""
    if not isinstance(raw_value, str):
        return raw_value
    match = re.fullmatch(r"(?s)\s*@\[?(?:User::)?([^\]=]+?)\]?\s*=(?!=)(.*)", raw_value)
    if not match:
        raise ValueError('expected an assignment, such as "@i = @i + 1"')
    return {match[1]: match[2].strip()}


def create_list_validator(item_type: Any) -> Any:
    """Return a validator that accepts a list of `item_type`, or a single item."""
    return BeforeValidator(
        lambda raw_value: raw_value if isinstance(raw_value, list | tuple) else [raw_value],
        json_schema_input_type=list[item_type] | item_type,
    )


type NameList = Annotated[tuple[str, ...], create_list_validator(str)]
type Name = Annotated[str, AfterValidator(validate_name)]
type Assignments = Annotated[
    Mapping[str, Formula],
    BeforeValidator(_parse_assignments, json_schema_input_type=str | Mapping[str, Formula]),
    Frozen,
]
type Tree = Annotated[Any, PlainValidator(parse_tree), WithJsonSchema({})]
"""Nested values, any of which may be an expression."""
type ComputableText = Annotated[
    str | Computed[str], *create_computed_annotations(to_text, "string")
]
type Count = Annotated[
    int | Computed[int], *create_computed_annotations(create_integer_converter(0), "integer")
]
type Limit = Annotated[
    int | Computed[int], *create_computed_annotations(create_integer_converter(1), "integer")
]
type Seconds = Annotated[
    float | Computed[float], *create_computed_annotations(to_seconds, "string", "number")
]
type Condition = Annotated[
    bool | Computed[bool],
    *create_computed_annotations(to_boolean, "boolean", "string"),
    BeforeValidator(_parse_condition),
]
type Parallel = Annotated[
    int | Computed[int], *create_computed_annotations(_parse_parallel, "boolean", "integer")
]


def create_mapping_field() -> Any:
    """Return a field whose default is an empty immutable mapping."""
    return Field(default_factory=FrozenDict)
