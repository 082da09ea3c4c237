"""The database sessions that a flow reads and writes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple, cast

import pyarrow as pa

from packtrain import Connection, Context
from packtrain.contracts.database_session import Parameters
from packtrain.errors import NotFoundError, TaskError
from packtrain.model import Settings, Text
from packtrain_flow.data.batch import BATCH_ROWS, RowError
from packtrain_flow.data.columns import find_fields
from packtrain_flow.data.error_isolation import Sliceable, isolate_errors
from packtrain_sql.errors import DatabaseError, RejectedRowError
from packtrain_sql.session.interface import SqlSession


class TableSource(Settings):
    """The keys that select rows in a database: a `table`, or a `query` with `parameters`."""

    connection: Text | None = None
    table: Text | None = None
    query: Text | None = None
    parameters: tuple[Any, ...] | dict[str, Any] = ()

    @property
    def label(self) -> str:
        """The name of the source in messages."""
        return f"table {self.table}" if self.table else "the query"


class TableLock(NamedTuple):
    """Serializes the flows whose writes depend on the current rows of `table`."""

    session: SqlSession
    table: str


class Query:
    """The query `text` with `parameters` on `database`, whose result has `schema`.

    It is opened before any step writes, so a flow reads its databases as they were at its start.
    """

    def __init__(
        self, database: Database, text: str, parameters: Parameters, schema: pa.Schema
    ) -> None:
        self.schema = schema
        self._session = database.session
        self._lock = database.lock
        self._text = text
        self._parameters = parameters
        self._cursor: int | None = None

    async def open(self) -> None:
        """Execute the query."""
        async with self._lock:
            self._cursor = await self._session.open_cursor(self._text, self._parameters)

    async def iterate_batches(self, batch_rows: int | None = None) -> AsyncIterator[pa.RecordBatch]:
        """Yield the result in batches of up to `batch_rows`, and close the cursor at its end."""
        while self._cursor is not None:
            async with self._lock:
                batch = await self._session.fetch(self._cursor, batch_rows or BATCH_ROWS)
            if batch is None:
                await self.close()
            elif batch.schema != self.schema:
                raise TaskError("the columns of the query changed while the flow was starting")
            else:
                yield batch

    async def fetch_all(self, run_in_thread: Callable[..., Awaitable[Any]]) -> pa.RecordBatch:
        """Return the result as one batch, which is concatenated through `run_in_thread`."""
        batches = [batch async for batch in self.iterate_batches()]
        if not batches:
            return pa.RecordBatch.from_pylist([], self.schema)
        if len(batches) == 1:
            return batches[0]
        return await run_in_thread(pa.concat_batches, batches)

    async def close(self) -> None:
        """Close the cursor, if it is open."""
        cursor = self._cursor
        if cursor is None:
            return
        self._cursor = None
        with suppress(DatabaseError):  # a failed transaction has already closed the cursor
            async with self._lock:
                await self._session.close_cursor(cursor)


class Database:
    """The `session` of the connection `name`, which the steps of a flow use one at a time."""

    def __init__(self, name: str, session: SqlSession, *, is_written: bool) -> None:
        self.name = name
        self.session = session
        self.is_written = is_written
        """True if a step of the flow writes to it."""
        self.lock = asyncio.Lock()
        """A running step must hold this while it uses `session`."""

    async def get_table_schema(self, table: str) -> pa.Schema:
        """Return the schema of `table`, or raise `NotFoundError`."""
        schema = await self.session.table_schema(table)
        if schema is None:
            raise NotFoundError(f"there is no table {table} in the connection '{self.name}'")
        return schema

    async def prepare_query(self, source: TableSource, columns: Sequence[str] = ()) -> Query:
        """Return an unopened query for `source`, whose result must contain `columns`.

        Of a table, it selects only `columns`, or all columns if that is empty.
        """
        text = source.query or ""
        if source.table:
            table_schema = await self.get_table_schema(source.table)
            fields = find_fields(table_schema, columns, source.label) or table_schema
            names = dict.fromkeys(field.name for field in fields)
            column_list = ", ".join(map(self.session.quote, names))
            text = f"SELECT {column_list} FROM {self.session.quote_table(source.table)}"
        schema = await self.session.query_schema(text, source.parameters)
        find_fields(schema, columns, source.label)
        return Query(self, text, source.parameters, schema)

    async def write_valid_items[S: Sliceable](
        self, items: S, write: Callable[[S], Awaitable[Any]], *, stop_at_first_error: bool
    ) -> dict[int, RowError]:
        """Call `write` on slices of `items`. Return the error of each rejected item, by index."""

        async def attempt_slice(item_slice: S) -> RowError | None:
            error = await self.attempt_write(write, item_slice)
            if error is None:
                return None
            return error.column, str(error)

        async with self.lock:
            return await isolate_errors(
                items, attempt_slice, stop_at_first_error=stop_at_first_error
            )

    async def attempt_write[T](
        self, write: Callable[[T], Awaitable[Any]], items: T
    ) -> RejectedRowError | None:
        """Call `write(items)`. If a row is rejected, undo the call and return the error.

        The caller must hold `lock`.
        """
        await self.session.begin_attempt()
        try:
            await write(items)
            await self.session.flush()
        except RejectedRowError as error:
            await self.session.end_attempt(keep=False)
            return error
        await self.session.end_attempt(keep=True)
        return None


class DatabaseRegistry:
    """Opens one session for each distinct connection of a flow, and adds it to `exit_stack`.

    `write_connections` maps the name of each connection that a step writes to its `autocommit`.
    """

    def __init__(
        self,
        task_context: Context,
        exit_stack: AsyncExitStack,
        write_connections: Mapping[str, bool],
    ) -> None:
        self._task_context = task_context
        self._exit_stack = exit_stack
        self._write_connections = write_connections
        self._by_name: dict[str, Database] = {}
        self._by_settings: list[tuple[Connection, Database]] = []

    async def get(self, name: str) -> Database:
        """Return the database of the connection `name`. Names with equal settings share one."""
        # A reader can share a writer's session only if that session is opened first.
        for write_name in self._write_connections:
            if write_name in self._by_name:
                continue
            if write_name == name or await self._is_same_connection(write_name, name):
                await self._open(write_name)
        return self._by_name.get(name) or await self._open(name)

    async def _get_settings(self, name: str) -> Connection:
        return await self._task_context.connection_settings(name, to_connect=False)

    async def _is_same_connection(self, write_name: str, name: str) -> bool:
        settings = await self._get_settings(name)
        try:
            return settings == await self._get_settings(write_name)
        except TaskError:  # the step that writes to `write_name` reports it
            return False

    async def _open(self, name: str) -> Database:
        settings = await self._get_settings(name)
        is_written = name in self._write_connections
        autocommit = self._write_connections.get(name, False)
        if is_written and settings.read_only:
            raise TaskError(f"cannot write to the connection '{name}', which is read_only")
        database = self._find_by_settings(settings)
        if database is None:
            lease = self._task_context.connection(name, writes=is_written, autocommit=autocommit)
            session = await self._exit_stack.enter_async_context(lease)
            database = Database(name, cast(SqlSession, session), is_written=is_written)
            self._by_settings.append((settings, database))
        elif is_written and autocommit != self._write_connections.get(database.name):
            raise TaskError(
                f"'{database.name}' and '{name}' are the same connection, "
                "so the steps that write to them must agree on autocommit"
            )
        self._by_name[name] = database
        return database

    def _find_by_settings(self, settings: Connection) -> Database | None:
        for open_settings, database in self._by_settings:
            if open_settings == settings:
                return database
        return None
