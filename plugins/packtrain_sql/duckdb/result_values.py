"""Conversion of a statement's result to Python values. A value that would change is an error.

The driver clamps an infinite date, counts a month as 30 days, and truncates nanoseconds. So each
column that can contain such a value is also fetched as text, and the two forms are compared.
"""

import re
from datetime import date, datetime, time, timedelta
from typing import Any

from duckdb import DuckDBPyRelation
from duckdb.sqltypes import DuckDBPyType

from packtrain.expressions.nanoseconds import parse_nanosecond, with_nanosecond
from packtrain_sql.errors import DatabaseError

_TEMPORAL_TYPE = re.compile(r"\b(DATE|TIMESTAMP\w*|TIME_NS|INTERVAL|VARIANT)\b")
_MONTHS = re.compile("year|month")


def fetch_exact_rows(relation: DuckDBPyRelation) -> list[tuple[Any, ...]]:
    """Return the rows of `relation`, or raise `DatabaseError` for a value that Python lacks."""
    names = relation.columns
    text_expressions = {
        index: f"CAST(#{index + 1} AS {_get_text_type(sql_type)})"
        for index, sql_type in enumerate(relation.types)
        if _TEMPORAL_TYPE.search(str(sql_type))
    }
    if not text_expressions:
        return relation.fetchall()
    try:
        raw_rows = relation.project(", ".join(["*", *text_expressions.values()])).fetchall()
    except OverflowError as error:
        candidates = "' or '".join(names[index] for index in text_expressions)
        raise _create_error(candidates, f"a value that Python lacks ({error})") from None
    rows = []
    for row in raw_rows:
        values = list(row[: len(names)])
        for index, text in zip(text_expressions, row[len(names) :], strict=True):
            values[index] = _restore_value(names[index], values[index], text)
        rows.append(tuple(values))
    return rows


def _get_text_type(sql_type: DuckDBPyType) -> str:
    """Return the type that has the structure of `sql_type`, with VARCHAR for every scalar."""
    if sql_type.id not in ("list", "array", "map", "struct", "tuple"):
        return "VARCHAR"
    children = [
        (name.replace('"', '""'), _get_text_type(child))
        for name, child in sql_type.children
        if isinstance(child, DuckDBPyType)
    ]
    child_types = [child_type for _, child_type in children]
    if sql_type.id in ("list", "array"):
        return f"{child_types[0]}[]"
    if sql_type.id in ("map", "tuple"):
        return f"{sql_type.id}({', '.join(child_types)})"
    fields = (f'"{name}" {child_type}' for name, child_type in children)
    return f"STRUCT({', '.join(fields)})"


def _restore_value(column_name: str, value: Any, text: Any) -> Any:
    """Return the exact form of the driver's `value`. `text` is the same value in its text type."""
    if isinstance(value, date | time | timedelta):
        return _restore_scalar(column_name, value, text)
    if isinstance(value, list | tuple) and isinstance(text, list | tuple):
        pairs = zip(value, text, strict=True)
        return type(value)(_restore_value(column_name, *pair) for pair in pairs)
    if isinstance(value, dict) and isinstance(text, dict):
        if len(value) != len(text):
            raise _create_error(column_name, "a map whose keys Python cannot distinguish")
        return dict(_restore_value(column_name, list(value.items()), list(text.items())))
    return value


def _restore_scalar(column_name: str, value: date | time | timedelta, text: str) -> Any:
    if text.endswith("infinity"):
        raise _create_error(column_name, text)
    if isinstance(value, timedelta) and _MONTHS.search(text):
        raise _create_error(column_name, f"the interval '{text}', which has no fixed length")
    if isinstance(value, datetime | time) and (nanosecond := parse_nanosecond(text)):
        return with_nanosecond(_floor_to_text(value, text), nanosecond)
    return value


def _floor_to_text(value: datetime | time, text: str) -> datetime | time:
    """Return `text` floored to microseconds, in the zone of `value`, which may be rounded up."""
    if isinstance(value, time):
        return time.fromisoformat(text)
    timestamp = datetime.fromisoformat(text)
    return timestamp.astimezone(value.tzinfo) if value.tzinfo else timestamp


def _create_error(column_name: str, description: str) -> DatabaseError:
    return DatabaseError(
        f"the column '{column_name}' holds {description}; "
        "filter it out, or CAST the column to VARCHAR"
    )
