"""Recognizes a per-row UPDATE that `update_rows` can run for an entire batch at once."""

import re
from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa

from packtrain_sql.arrow.batches import deduplicate_by_key
from packtrain_sql.dialect import Dialect

# Unquoted, these keywords are values even if the table has a column with their name.
_NAME = (
    r'(?:"(?:[^"]|"")+"'
    r"|(?!(?:true|false|null|(?:\w+_)?user|current_\w+|localtime\w*)\b)[^\W\d]\w*)"
)
_TERM = rf"{_NAME}\s*=\s*\?"
_STATEMENT = re.compile(
    rf"\s*UPDATE\s+(?P<table>{_NAME}(?:\.{_NAME}){{0,2}})"
    rf"\s+SET\s+(?P<assignments>{_TERM}(?:\s*,\s*{_TERM})*)"
    rf"\s+WHERE\s+(?P<keys>{_TERM}(?:\s+AND\s+{_TERM})*)\s*",
    re.IGNORECASE,
)
_TERM_NAME = re.compile(rf"({_NAME})\s*=\s*\?", re.IGNORECASE)


class KeyedUpdate(NamedTuple):
    """`UPDATE table SET column = ?, ... WHERE key = ? AND ...`, with unquoted column names."""

    table: str
    columns: list[str]
    keys: list[str]


def parse_keyed_update(sql: str, dialect: Dialect) -> KeyedUpdate | None:
    """Return the parts of the statement `sql`, or None if it has any other form."""
    match = _STATEMENT.fullmatch(sql)
    if match is None:
        return None
    columns, keys = (
        [dialect.split_table_name(name)[0] for name in _TERM_NAME.findall(terms)]
        for terms in match.group("assignments", "keys")
    )
    return KeyedUpdate(match["table"], columns, keys)


def resolve_names(
    update: KeyedUpdate, table_schema: pa.Schema, dialect: Dialect
) -> KeyedUpdate | None:
    """Return `update` with the names in `table_schema`, or None if any is missing or repeated."""
    fold = str if dialect.lowercases_identifiers else str.lower
    exact_names = {fold(name): name for name in table_schema.names}
    folded_names = list(map(fold, update.columns + update.keys))
    if len(exact_names.keys() & folded_names) != len(folded_names):
        return None
    names = [exact_names[name] for name in folded_names]
    column_count = len(update.columns)
    return KeyedUpdate(update.table, names[:column_count], names[column_count:])


def bind_rows(
    update: KeyedUpdate,
    parameters: pa.RecordBatch,
    table_schema: pa.Schema,
    normalized_columns: Collection[str],
) -> pa.RecordBatch | None:
    """Return `parameters` as the batch for `update_rows`, if that has the effect of `update`.

    That requires distinct keys, and values that the database neither converts nor normalizes.
    """
    columns = {}
    for name, values in zip(update.columns + update.keys, parameters.columns, strict=True):
        column_type = table_schema.field(name).type
        are_integers = pa.types.is_integer(values.type) and pa.types.is_integer(column_type)
        if name in normalized_columns or not (are_integers or values.type == column_type):
            return None
        if name in update.keys and (values.null_count or pa.types.is_floating(column_type)):
            return None
        try:
            columns[name] = values.cast(column_type)
        except pa.ArrowInvalid:
            return None
    rows = pa.record_batch(columns)
    if len(deduplicate_by_key(rows, update.keys)) < len(rows):
        return None
    return rows
