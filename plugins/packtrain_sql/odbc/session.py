"""The base class of the ODBC sessions, which runs pyodbc on the session's thread."""

import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, timezone
from functools import partial, reduce
from typing import Any, ClassVar

import pyodbc
lazy import pyarrow as pa

from packtrain.contracts.database_session import Parameters, QueryResult
from packtrain.expressions.nanoseconds import with_nanosecond
from packtrain.model.package import Isolation
from packtrain_sql.errors import (
    AUTOCOMMIT_HINT,
    DatabaseError,
    MissingTableError,
    RejectedRowError,
)
from packtrain_sql.odbc.queries import fetch_rows
from packtrain_sql.odbc.value_conversion import to_odbc_value
from packtrain_sql.script.splitter import Statement
from packtrain_sql.session.base import BaseSession
lazy from packtrain_sql.arrow.batches import split_batch
lazy from packtrain_sql.odbc import row_conversion

_ISOLATION_LEVELS = {
    "read_uncommitted": pyodbc.SQL_TXN_READ_UNCOMMITTED,
    "read_committed": pyodbc.SQL_TXN_READ_COMMITTED,
    "repeatable_read": pyodbc.SQL_TXN_REPEATABLE_READ,
    "serializable": pyodbc.SQL_TXN_SERIALIZABLE,
}
_SQL_SERVER_DATETIMEOFFSET = -155
_ROWS_PER_CALL = 256


class OdbcSession(BaseSession):
    """A session that owns the pyodbc `connection`. A subclass maps the column types."""

    dialect = "odbc"
    product_name = "an ODBC connection"
    insert_modifier: ClassVar[str] = ""
    """The clause of an INSERT that precedes VALUES, if any."""
    accepts_nul: ClassVar[bool] = False
    """Whether the driver is known to send the text that follows a NUL character."""

    def __init__(self, connection: pyodbc.Connection, *, read_only: bool) -> None:
        super().__init__(read_only=read_only)
        connection.add_output_converter(_SQL_SERVER_DATETIMEOFFSET, _decode_datetimeoffset)
        self._connection = connection
        self._cursor: pyodbc.Cursor | None = None
        self._may_be_aborted = False
        """Whether an error may have rolled the transaction back. Drivers do not report it."""

    async def _call_with_cursor[T](
        self, function: Callable[[pyodbc.Cursor], T], *, is_rollback: bool = False
    ) -> T:
        """Call `function` with a new cursor. After an error, only a rollback is allowed."""

        def call_function() -> T:
            with translate_errors(), closing(self._connection.cursor()) as cursor:
                self._cursor = cursor
                try:
                    return function(cursor)
                finally:
                    self._cursor = None

        if self._may_be_aborted and not is_rollback:
            raise DatabaseError("an earlier error has aborted the transaction")
        self._may_be_aborted = bool(self._transaction_depth)
        result = await self._thread.run(call_function, interrupt=self._interrupt)
        self._may_be_aborted = False
        return result

    def _interrupt(self) -> None:
        cursor = self._cursor  # the session's thread may reset the attribute
        if cursor:
            cursor.cancel()

    async def _disconnect(self) -> None:
        await self._thread.run(self._connection.close)

    async def _begin(self, isolation: Isolation | None) -> None:
        def begin(_: pyodbc.Cursor) -> None:
            if isolation:
                self.is_reusable = False
                self._connection.set_attr(
                    pyodbc.SQL_ATTR_TXN_ISOLATION, _ISOLATION_LEVELS[isolation]
                )
            self._connection.autocommit = False

        await self._call_with_cursor(begin)

    async def prepare(self, run: str, commit: str) -> Any:
        if self._may_be_aborted:
            raise DatabaseError("an earlier error has aborted the transaction")
        return {"run": run, "commit": commit}

    async def _commit(self) -> None:
        await self._call_with_cursor(
            partial(self._call_and_enable_autocommit, self._connection.commit)
        )

    async def _roll_back(self) -> None:
        await self._call_with_cursor(
            partial(self._call_and_enable_autocommit, self._connection.rollback), is_rollback=True
        )

    def _call_and_enable_autocommit(
        self, end_transaction: Callable[[], None], _: pyodbc.Cursor
    ) -> None:
        end_transaction()
        self._connection.autocommit = True

    async def _execute_savepoint(self, template: str, depth: int) -> None:
        if template:
            statement = Statement((template.format(f"packtrain_{depth}"),))
            is_rollback = template == self.syntax.rollback_savepoint_template
            await self._call_with_cursor(
                partial(_execute_batch, statement), is_rollback=is_rollback
            )

    async def _execute_statement(self, statement: Statement) -> QueryResult:
        return reduce(QueryResult.combine_with, await self._fetch_all_results(statement))

    async def _fetch_all_results(self, statement: Statement) -> list[QueryResult]:
        return await self._call_with_cursor(partial(_execute_batch, statement))

    def _bind_parameters(self, query: str, parameters: Parameters) -> list[Statement]:
        statements = super()._bind_parameters(query, parameters)
        values = (value for statement in statements for value in statement.values)
        has_nul = any(isinstance(value, str) and "\0" in value for value in values)
        if has_nul and not self.accepts_nul:
            raise RejectedRowError("a parameter contains NUL, at which the driver would cut it")
        return statements

    @abstractmethod
    async def _check_batch(self, table: str, batch: pa.RecordBatch) -> None:
        """Raise `RejectedRowError` if `table` would alter a value of `batch`."""

    def _create_writer(self, quoted_table: str) -> row_conversion.TableWriter:
        return row_conversion.TableWriter(
            dialect=self.syntax,
            table=quoted_table,
            insert_modifier=self.insert_modifier,
            accepts_nul=self.accepts_nul,
        )

    async def _insert_batch(self, table: str, batch: pa.RecordBatch) -> None:
        await self._check_batch(table, batch)
        writer = self._create_writer(self.quote_table(table))
        await self._call_with_cursor(partial(writer.insert, batch))

    async def _upsert_batch(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        """Upsert row by row, since MERGE and temporary tables are not portable."""
        await self._check_batch(table, batch)
        await self.lock_table(table)
        writer = self._create_writer(self.quote_table(table))
        for chunk in split_batch(batch, _ROWS_PER_CALL):
            await self._call_with_cursor(partial(writer.upsert, chunk, keys))

    async def _execute_many(self, statement: Statement, batch: pa.RecordBatch) -> None:
        execute_many = partial(row_conversion.execute_many, accepts_nul=self.accepts_nul)
        for chunk in split_batch(batch, _ROWS_PER_CALL):
            await self._call_with_cursor(partial(execute_many, statement.text, chunk))


def _execute_batch(statement: Statement, cursor: pyodbc.Cursor) -> list[QueryResult]:
    """Run `statement`, and read all its results, since a later one may raise an error."""
    cursor.execute(statement.text, *map(to_odbc_value, statement.values))
    results: list[QueryResult] = []
    while True:
        if cursor.description:
            columns = tuple(column[0] for column in cursor.description)
            values = list(map(tuple, fetch_rows(cursor)))
            are_changed_rows = statement.changes_rows and not results
            results.append(QueryResult(columns, values, len(values) if are_changed_rows else None))
        else:
            has_row_count = cursor.rowcount > 0 or (cursor.rowcount == 0 and statement.changes_rows)
            results.append(QueryResult((), [], cursor.rowcount if has_row_count else None))
        if not cursor.nextset():
            return results


def _decode_datetimeoffset(raw: bytes | None) -> datetime | None:
    if raw is None:
        return None
    year, month, day, hour, minute, second, nanoseconds, hours, minutes = struct.unpack(
        "<6hI2h", raw
    )
    offset = timezone(timedelta(hours=hours, minutes=minutes))
    microsecond, nanosecond = divmod(nanoseconds, 1000)
    truncated = datetime(year, month, day, hour, minute, second, microsecond, offset)
    timestamp: datetime = with_nanosecond(truncated, nanosecond)
    return timestamp


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise the pyodbc errors of the block as `DatabaseError` or one of its subclasses."""
    try:
        yield
    except pyodbc.Error as error:
        sqlstate = str(error.args[0])
        text = str(error.args[-1])
        message = " ".join(re.sub(r" \(-?\d+\) \(SQL\w+\)|\nLINE \d+:.*", "", text).split())
        if sqlstate.startswith(("22", "23")) or sqlstate == "P0001":
            raise RejectedRowError(message) from None
        if sqlstate in ("42S02", "42P01", "3F000"):
            raise MissingTableError(message) from None
        if sqlstate == "25001":
            raise DatabaseError(f"{message}; {AUTOCOMMIT_HINT}") from None
        if sqlstate == "IM002" or "Can't open lib" in message:
            message += f"; the installed drivers are: {', '.join(pyodbc.drivers()) or 'none'}"
        raise DatabaseError(message) from None
