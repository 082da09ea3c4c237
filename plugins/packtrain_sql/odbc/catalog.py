"""Look-ups through the driver's catalog functions. `table_parts` is a table's unquoted name."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pyodbc

from packtrain_sql.dialect import Dialect
from packtrain_sql.session.interface import CascadingKey

_UNSUPPORTED_STATES = ("IM001", "HYC00")
_ACTION_BY_DELETE_RULE = frozendict({0: "CASCADE", 2: "SET NULL", 4: "SET DEFAULT"})


def find_type_names(table_parts: Sequence[str], cursor: pyodbc.Cursor) -> dict[str, str]:
    """Return the type name of each column, except where tables of several schemas disagree."""
    candidates: defaultdict[str, set[str]] = defaultdict(set)
    for row in _fetch_rows(cursor.columns, **_get_table_arguments(table_parts)):
        _, _, table_name, column_name, _, type_name, *_ = row
        if table_name.lower() == table_parts[-1].lower():  # `_` is a wildcard for the driver
            candidates[column_name].add(type_name.lower())
    return {name: types.pop() for name, types in candidates.items() if len(types) == 1}


def find_uuid_type(cursor: pyodbc.Cursor) -> str | None:
    """Return the name of the database's type for UUIDs, or None if it has none."""
    rows = _fetch_rows(cursor.getTypeInfo)
    return next((name for name, type_code, *_ in rows if type_code == pyodbc.SQL_GUID), None)


def find_cascading_keys(
    dialect: Dialect, table_parts: Sequence[str], cursor: pyodbc.Cursor
) -> list[CascadingKey]:
    """Return the foreign keys through which a DELETE on the table changes another table."""
    columns_by_key: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for row in _fetch_rows(cursor.foreignKeys, **_get_table_arguments(table_parts)):
        parent_name, child_name = row[:3], row[4:7]
        column_name, _, _, delete_rule, key_name = row[7:12]
        if delete_rule in _ACTION_BY_DELETE_RULE and child_name != parent_name:
            child_table = ".".join(dialect.quote(part) for part in child_name if part)
            action = _ACTION_BY_DELETE_RULE[delete_rule]
            columns_by_key[key_name or "without a name", child_table, action].append(column_name)
    return [
        CascadingKey(key_name, child_table, columns, action)
        for (key_name, child_table, action), columns in columns_by_key.items()
    ]


def _get_table_arguments(table_parts: Sequence[str]) -> dict[str, str]:
    pairs = zip(("table", "schema", "catalog"), reversed(table_parts), strict=False)
    return {name: part for name, part in pairs if part}


def _fetch_rows(function: Callable[..., pyodbc.Cursor], **arguments: Any) -> list[tuple[Any, ...]]:
    """Call a catalog `function`. There are no rows if the driver does not implement it."""
    try:
        return list(map(tuple, function(**arguments).fetchall()))
    except pyodbc.Error as error:
        if error.args[0] in _UNSUPPORTED_STATES:
            return []
        raise
