"""Selection of columns as text, since PostgreSQL's ODBC driver changes some dates and times.

It returns today's date for `infinity`, for example, and drops `BC`.
"""

from collections.abc import Sequence
from datetime import date, datetime, time
from typing import Any

from packtrain_sql.errors import DatabaseError
from packtrain_sql.odbc.queries import Column, wrap_query
from packtrain_sql.script.splitter import Statement

TIME_TYPES = (date, datetime, time)


def build_text_query(query: Statement, text_flags: Sequence[bool]) -> Statement:
    """Return `query` with a cast to text for each column that is true in `text_flags`."""
    aliases = _create_aliases(len(text_flags))
    expressions = (
        f"{alias}::text" if is_text else alias
        for alias, is_text in zip(aliases, text_flags, strict=True)
    )
    return wrap_query(
        f"SELECT {', '.join(expressions)} FROM", query, f"AS query ({', '.join(aliases)})"
    )


def build_type_query(query: Statement, column_count: int) -> Statement:
    """Return a query for one row, which has the type OID of each column of `query`."""
    aliases = _create_aliases(column_count)
    type_ids = ", ".join(f"pg_typeof({alias})::oid::int8" for alias in aliases)
    prefix = f"SELECT {type_ids} FROM (SELECT 1) AS one_row LEFT JOIN (SELECT * FROM"
    return wrap_query(prefix, query, f"AS query LIMIT 0) AS no_rows ({', '.join(aliases)}) ON true")


def _create_aliases(column_count: int) -> list[str]:
    return [f"c{index}" for index in range(column_count)]


def parse_times(rows: list[tuple[Any, ...]], columns: Sequence[Column]) -> list[tuple[Any, ...]]:
    """Return `rows` with the text of each column of `TIME_TYPES` parsed."""
    return [tuple(map(_parse_time, row, columns, strict=True)) for row in rows]


def _parse_time(value: Any, column: Column) -> Any:
    if value is None or not issubclass(column.python_type, TIME_TYPES):
        return value
    if value.startswith("24:"):  # Python would parse it as 00:00
        raise create_read_error(column.name, value)
    try:
        return column.python_type.fromisoformat(value)
    except ValueError:
        raise create_read_error(column.name, value) from None


def create_read_error(column_name: str, text: str) -> DatabaseError:
    """Return the error for the value `text`, which its column's Python or Arrow type lacks."""
    return DatabaseError(
        f"the column '{column_name}' holds '{text}', which is out of range; "
        "filter it out, or cast the column to text in a query"
    )
