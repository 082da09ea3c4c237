"""Conversion of columns of PostgreSQL array literals, such as `{1,NULL}`, to nested values."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.logical_types import LogicalType, get_array_element, get_logical_type
from packtrain_sql.errors import DatabaseError

_TOKEN = re.compile(r'[{}]|"(?:[^"\\]|\\.)*"|[^{},"]+', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)

type _Element = str | list[_Element] | None


def to_list_array(literals: pa.Array, field: pa.Field) -> pa.Array:
    """Return the `literals` of the array column `field` as Arrow lists of its element type.

    Raise `DatabaseError` for a literal with several dimensions, or an element of another type.
    """
    arrays = _parse_literals(literals, field)
    if any(isinstance(item, list) for array in arrays for item in array or ()):
        raise DatabaseError(
            f"the column '{field.name}' has an array of several dimensions; cast it in a query"
        )
    lists = pa.array(arrays, pa.list_(pa.string()))
    try:
        elements = _cast_elements(lists.values, get_array_element(field).type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DatabaseError(f"the column '{field.name}': {error}; cast it in a query") from None
    return pa.ListArray.from_arrays(lists.offsets, elements, mask=lists.is_null())


def to_json_text(literals: pa.Array, field: pa.Field) -> pa.Array:
    """Return the `literals` of the array column `field` as JSON arrays, each on one line."""
    element = get_array_element(field)
    arrays = _parse_literals(literals, field)
    texts = [None if array is None else _format_json(array, element) for array in arrays]
    return pa.array(texts, pa.string())


def _parse_literals(literals: pa.Array, field: pa.Field) -> list[Any]:
    arrays: list[Any] = []
    for literal in literals.to_pylist():
        if literal is None:
            arrays.append(None)
        elif literal.startswith("{"):
            arrays.append(_parse_elements(iter(_TOKEN.findall(literal, 1))))
        else:
            raise DatabaseError(
                f"the column '{field.name}' has an array whose lower bound is not 1; "
                "cast it in a query"
            )
    return arrays


def _parse_elements(tokens: Iterator[str]) -> list[_Element]:
    """Consume `tokens` up to the brace that closes the current array."""
    elements: list[_Element] = []
    for token in tokens:
        if token == "}":
            break
        if token == "{":
            elements.append(_parse_elements(tokens))
        elif token.startswith('"'):
            elements.append(_ESCAPE.sub(r"\1", token[1:-1]))
        else:
            elements.append(None if token == "NULL" else token)
    return elements


def _cast_elements(texts: pa.Array, element_type: pa.DataType) -> pa.Array:
    if pa.types.is_boolean(element_type):
        return pc.equal(texts, "t")
    if pa.types.is_binary(element_type):
        return pa.array(map(_decode_bytea, texts.to_pylist()), element_type)
    if pa.types.is_time(element_type):
        timestamps = pc.binary_join_element_wise("1970-01-01", texts, " ")
        return timestamps.cast(pa.timestamp("us")).cast(element_type)
    return texts.cast(element_type)


def _decode_bytea(text: str | None) -> bytes | None:
    if text is None:
        return None
    if not text.startswith("\\x"):
        raise pa.ArrowInvalid("expected bytea_output = hex")
    return bytes.fromhex(text[2:])


def _format_json(value: _Element, element: pa.Field) -> str:
    if value is None:
        return "null"
    if isinstance(value, list):
        return "[" + ",".join(_format_json(item, element) for item in value) + "]"
    logical_type = get_logical_type(element)
    if logical_type is LogicalType.JSON:
        return re.sub(r"[\r\n]", " ", value)  # valid JSON has line breaks only between tokens
    if pa.types.is_boolean(element.type):
        return "true" if value == "t" else "false"
    is_number = (
        logical_type is LogicalType.NUMERIC
        or pa.types.is_integer(element.type)
        or pa.types.is_floating(element.type)
        or pa.types.is_decimal(element.type)
    )
    if is_number and Decimal(value).is_finite():
        return value
    return json.dumps(value, ensure_ascii=False)
