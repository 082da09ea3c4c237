"""The blocking calls that a DuckDB session makes on its thread."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection
lazy import pyarrow as pa

from packtrain.contracts.database_session import QueryResult
from packtrain.expressions.nanoseconds import get_nanosecond
from packtrain_sql.duckdb.result_values import fetch_exact_rows
from packtrain_sql.errors import (
    ConstraintError,
    CorruptDatabaseError,
    DatabaseError,
    LockedError,
    MissingTableError,
    RejectedRowError,
)
from packtrain_sql.script.splitter import Statement

BATCH_VIEW = "packtrain_batch"
"""The name under which `register_batch` exposes a batch to SQL."""
_QUERY_KEYWORDS = (
    *("SELECT", "WITH", "FROM", "VALUES", "TABLE"),
    *("PIVOT", "UNPIVOT", "CALL", "EXECUTE"),
)


def execute_statement(statement: Statement, connection: DuckDBPyConnection) -> QueryResult:
    """Run `statement` on `connection`, and return its result."""
    columns, values = _fetch_result(statement, connection)
    if statement.changes_rows and _returns_rows(statement):
        return QueryResult(columns, values, len(values))
    # A statement without a result set returns a status column, which is not the user's result.
    if columns in (("Count",), ("Success",)) and not statement.only_reads:
        changed = None
        if values and columns == ("Count",):
            changed = values[0][0]
        return QueryResult((), [], changed)
    return QueryResult(columns, values, None)


def _fetch_result(
    statement: Statement, connection: DuckDBPyConnection
) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
    """Run `statement`, and return its column names and rows."""
    parameters = list(map(_to_parameter, statement.values))
    if _returns_rows(statement):
        relation = connection.sql(statement.text, params=parameters)
        if relation is None:
            return (), []
        return tuple(relation.columns), fetch_exact_rows(relation)
    connection.execute(statement.text, parameters)
    columns = tuple(column[0] for column in connection.description or ())
    return columns, connection.fetchall() if columns else []


def _returns_rows(statement: Statement) -> bool:
    """Return True if `statement` can return the values of a table or an expression."""
    if statement.changes_rows:
        return bool(re.search(r"\bRETURNING\b", statement.code))
    return statement.keyword in _QUERY_KEYWORDS


def _to_parameter(value: Any) -> Any:
    """Pass a time with nanoseconds as text, since the driver binds only microseconds."""
    return str(value) if get_nanosecond(value) else value


def invalidate_transaction(connection: DuckDBPyConnection) -> None:
    """Abort the open transaction, so that work that cannot be undone cannot be committed."""
    with suppress(duckdb.Error):
        connection.execute("SELECT error('undone')").fetchall()


@contextmanager
def register_batch(batch: pa.RecordBatch, connection: DuckDBPyConnection) -> Iterator[None]:
    """Expose `batch` to `connection` as `BATCH_VIEW` for the duration of the block."""
    connection.register(BATCH_VIEW, batch)
    try:
        yield
    finally:
        with suppress(duckdb.Error):  # in an aborted transaction, the rollback does this
            connection.unregister(BATCH_VIEW)


def execute_many(sql: str, rows: list[tuple[Any, ...]], connection: DuckDBPyConnection) -> None:
    """Run `sql` once for each of `rows`."""
    connection.executemany(sql, rows)


def quote_text(text: str) -> str:
    """Return `text` as a string literal."""
    escaped = text.replace("'", "''")
    return f"'{escaped}'"


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise the DuckDB errors of the block as `DatabaseError` or one of its subclasses."""
    try:
        yield
    except duckdb.Error as error:
        message = format_error(error)
        if "Could not set lock on file" in message or "used by another process" in message:
            raise LockedError(message) from None
        if re.match(r"Catalog Error: Table with name .* does not exist", message):
            raise MissingTableError(message) from None
        if "Corrupt database file" in message:
            raise CorruptDatabaseError(message) from None
        if isinstance(error, duckdb.IntegrityError):
            raise ConstraintError(message, _find_column_name(message)) from None
        if isinstance(error, duckdb.DataError):
            raise RejectedRowError(message, _find_column_name(message)) from None
        raise DatabaseError(message) from None


def _find_column_name(message: str) -> str | None:
    match = re.search(r'failed: [^.]+\."?(.+?)"?$|key ""?([^:,]+?)"?: [^,]*"', message)
    if not match:
        return None
    return match[1] or match[2]


def format_error(error: Exception) -> str:
    """Return the message without its SQL excerpt, where a truncated secret is not masked."""
    return " ".join(re.split(r"\n+LINE \d+:", str(error))[0].split())
