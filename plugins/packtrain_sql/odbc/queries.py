"""Running a query through a pyodbc cursor, and describing its columns."""

from typing import NamedTuple

import pyodbc

from packtrain_sql.errors import DatabaseError
from packtrain_sql.odbc.value_conversion import to_odbc_value
from packtrain_sql.script.splitter import Statement


class Column(NamedTuple):
    """A column of a query or a table."""

    name: str
    python_type: type
    precision: int
    """The number of digits of a number, or the length of text. It is 0 if there is no limit."""
    scale: int
    type_name: str = ""
    """The database's name for the type, in lower case. It is known only for a table's column."""


def wrap_query(prefix: str, query: Statement, suffix: str) -> Statement:
    """Return `query` as a subquery in parentheses, between `prefix` and `suffix`."""
    parts = list(query.parts)
    parts[0] = f"{prefix} ({parts[0]}"
    parts[-1] = f"{parts[-1]}\n) {suffix}"
    return query._replace(parts=tuple(parts))


def describe_query(query: Statement, cursor: pyodbc.Cursor) -> list[Column]:
    """Run `query`, which returns no rows, and return its columns."""
    execute_query(query, cursor)
    columns = [
        Column(name, python_type, precision, scale)
        for name, python_type, _, _, precision, scale, _ in cursor.description
    ]
    drain_results(cursor)
    return columns


def execute_query(query: Statement, cursor: pyodbc.Cursor) -> None:
    """Run `query`, and skip the row counts before its result set."""
    cursor.execute(query.text, *map(to_odbc_value, query.values))
    while not cursor.description:
        if not cursor.nextset():
            raise DatabaseError("expected a query that gives rows")


def fetch_rows(cursor: pyodbc.Cursor, max_rows: int | None = None) -> list[pyodbc.Row]:
    """Return the next `max_rows` rows of `cursor`, or all of them."""
    try:
        return list(cursor.fetchall() if max_rows is None else cursor.fetchmany(max_rows))
    except ValueError as error:  # such as for the time 24:00, or for invalid UTF-16
        names = ", ".join(column[0] for column in cursor.description)
        raise DatabaseError(f"cannot read a value of the columns {names}: {error}") from None


def drain_results(cursor: pyodbc.Cursor) -> None:
    """Skip the remaining results of `cursor`, since one of them may raise an error."""
    while cursor.nextset():
        pass
