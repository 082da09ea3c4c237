"""The session that accepts T-SQL, as a wrapper of a SQLite or PostgreSQL session."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

lazy import pyarrow as pa

from packtrain.contracts import Session, SessionEffects
from packtrain.contracts.database_session import Parameters, QueryResult
from packtrain.model.package import Isolation
from packtrain_sql.errors import DatabaseError
from packtrain_sql.script.sql_builder import NullOrAfter
from packtrain_sql.session.base import BaseSession
from packtrain_sql.session.interface import DefaultSource, Rejections, TextNormalization
from packtrain_sql.session.maintenance import MaintainableSession
from packtrain_ssis.tsql.dialects.base import SqlDialect
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.execution.catalog import Catalog
from packtrain_ssis.tsql.execution.interpreter import (
    Interpreter,
    map_parameters_to_variables,
    use_savepoint,
)
from packtrain_ssis.tsql.execution.sqlite_session import ExtendedSqliteSession
from packtrain_ssis.tsql.parser.names import parse_table_name
from packtrain_ssis.tsql.parser.script_nodes import Script, SqlStatement
from packtrain_ssis.tsql.schema import Table, TableDatabases, TableName, get_column
from packtrain_ssis.tsql.translator.scope import extract_variables
from packtrain_ssis.tsql.translator.script_validation import (
    MAX_SHORT_TEXT_LENGTH,
    get_source_query,
    load_script,
    register_tables,
)
from packtrain_ssis.tsql.types import sql_types
lazy from packtrain_sql.arrow.batches import to_rows
lazy from packtrain_ssis.tsql.types.arrow_types import to_sql_type

# How the database normalizes the values that are written to a column of each type.
_NORMALIZATIONS: frozendict[str, TextNormalization] = frozendict(
    char="padded", uniqueidentifier="uuid"
)


class TranslatedSession(MaintainableSession):
    """A `SqlSession` whose queries and table names are T-SQL.

    It translates them into `target_dialect`, and executes them on `session`. `table_databases` is
    shared by all sessions of one connection. `SqlSession` documents the public methods.
    """

    dialect = "mssql"
    supports_streaming = True

    def __init__(
        self, session: BaseSession, target_dialect: SqlDialect, table_databases: TableDatabases
    ) -> None:
        self._session = session
        self._target_dialect = target_dialect
        self._table_databases = table_databases
        self._catalog = Catalog(session, target_dialect)
        # Late binding: the engine replaces `self.pause` for each task.
        session.pause = lambda seconds: self.pause(seconds)

    @property
    def is_reusable(self) -> bool:  # type: ignore[override]
        return self._session.is_reusable

    def quote(self, name: str) -> str:
        return f"[{name.replace(']', ']]')}]"

    def quote_table(self, table: str) -> str:
        name = _parse_table_argument(table)
        return f"{self.quote(name.schema or 'dbo')}.{self.quote(name.name)}"

    # Scripts and queries

    async def execute(
        self, query: str, parameters: Parameters = (), *, first: bool = False
    ) -> QueryResult:
        script = await self._load_script(query)
        return await self._create_interpreter(script, parameters).run_script(first_result=first)

    async def query_schema(self, query: str, parameters: Parameters = ()) -> pa.Schema:
        sql, values = await self._prepare_source_query(query, parameters)
        return await self._session.query_schema(sql, values)

    async def open_cursor(self, query: str, parameters: Parameters = ()) -> int:
        sql, values = await self._prepare_source_query(query, parameters)
        return await self._session.open_cursor(sql, values)

    async def execute_each(self, query: str, batch: pa.RecordBatch) -> None:
        script = await self._load_script(query)
        if await self._try_bulk_execution(script, batch):
            return
        async with use_savepoint(self._session):
            for row in await asyncio.to_thread(to_rows, batch):
                await self._create_interpreter(script, row).run_script()

    async def _try_bulk_execution(self, script: Script, batch: pa.RecordBatch) -> bool:
        """Execute `script` for all rows of `batch` in one call; False if it needs interpreting."""
        column_types = [to_sql_type(field) for field in batch.schema]
        variable_types = map_parameters_to_variables(column_types, script)
        nodes = script.top_level_nodes
        if len(nodes) != 1 or not isinstance(nodes[0], SqlStatement):
            return False
        if script.variable_names != variable_types.keys() or sql_types.UNKNOWN in column_types:
            return False
        translation = await self._catalog.get_translation(nodes[0], variable_types)
        if translation.setup_commands or translation.cleanup_commands or translation.columns:
            return False
        sql, marker_names = extract_variables(translation.sql)
        if not marker_names:
            return False
        column_indices = [int(name.removeprefix("?")) for name in marker_names]
        await self._session.execute_each(sql, batch.select(column_indices))
        return True

    async def _load_script(self, text: str) -> Script:
        schema_version = None
        if isinstance(self._session, ExtendedSqliteSession):
            schema_version = self._session.get_locked_schema_version()
        self._catalog.refresh_tables(schema_version)
        dialect_class = type(self._target_dialect)
        if len(text) > MAX_SHORT_TEXT_LENGTH:
            script = await asyncio.to_thread(load_script, text, dialect_class)
        else:
            script = load_script(text, dialect_class)
        register_tables(script, self._table_databases)
        return script

    def _create_interpreter(self, script: Script, parameters: Parameters) -> Interpreter:
        return Interpreter(script, parameters, self._session, self._target_dialect, self._catalog)

    async def _prepare_source_query(
        self, text: str, parameters: Parameters
    ) -> tuple[str, list[Any]]:
        """Run the script `text` up to its final SELECT, and return that query's SQL and values."""
        script = await self._load_script(text)
        query = get_source_query(script)
        interpreter = self._create_interpreter(script, parameters)
        await interpreter.run_script(skipped_statement=query)
        translation = await self._catalog.get_translation(query, interpreter.variable_types)
        if isinstance(self._session, ExtendedSqliteSession):
            self._session.next_query_columns = translation.columns
        return interpreter.bind_variables(translation.sql)

    # Tables

    async def table_schema(self, table: str) -> pa.Schema | None:
        target = await self._fetch_table(table)
        if not target.columns:
            return None
        return await self._session.table_schema(target.sql)

    async def get_default_sources(self, table: str) -> dict[str, DefaultSource]:
        target = await self._fetch_table(table)
        return await self._session.get_default_sources(target.sql)

    async def get_normalized_columns(self, table: str) -> dict[str, TextNormalization]:
        target = await self._fetch_table(table)
        normalized_columns = await self._session.get_normalized_columns(target.sql)
        return normalized_columns | {
            column.name: _NORMALIZATIONS[column.type.name]
            for column in target.columns
            if column.type.name in _NORMALIZATIONS
        }

    async def group_equal_keys(self, table: str, batch: pa.RecordBatch) -> list[int]:
        target = await self._fetch_table(table)
        batch = batch.rename_columns(_resolve_column_names(target, batch.schema.names))
        return await self._session.group_equal_keys(target.sql, batch)

    async def round_trip_values(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        target = await self._fetch_table(table)
        names = batch.schema.names
        batch = batch.rename_columns(_resolve_column_names(target, names))
        stored = await self._session.round_trip_values(target.sql, batch)
        return stored.rename_columns(names)

    async def check_write(
        self, table: str, columns: Sequence[str], *, create: bool = False
    ) -> None:
        target = await self._fetch_table(table)
        if target.columns:
            columns = _resolve_column_names(target, columns)
        await self._session.check_write(target.sql, columns, create=create)

    async def delete_all_rows(self, table: str) -> None:
        target = await self._fetch_table(table)
        await self._session.delete_all_rows(target.sql)

    async def create_table(self, table: str, schema: pa.Schema, keys: Sequence[str] = ()) -> None:
        target = await self._fetch_table(table)
        if target.columns:
            raise DatabaseError(f"the table {table} already exists")
        if _parse_table_argument(table).is_temporary:
            raise DatabaseError(f"create the temporary table {table} with CREATE TABLE")
        async with use_savepoint(self._session):
            for command in self._target_dialect.build_schema_commands(target):
                await self._session.execute(command)
            await self._session.create_table(target.sql, schema, keys)
            if keys:
                await self._create_case_insensitive_index(table, keys)

    async def _create_case_insensitive_index(self, table: str, keys: Sequence[str]) -> None:
        """Make the `keys` of `table` unique regardless of case, if any of them is text."""
        columns = (await self._fetch_table(table)).columns
        key_columns = [get_column(columns, key) for key in keys]
        if any(column.type.family == "text" for column in key_columns):
            key_list = ", ".join(map(self.quote, keys))
            await self.execute(
                f"CREATE UNIQUE INDEX key0 ON {self.quote_table(table)} ({key_list})"
            )

    async def insert(self, table: str, batch: pa.RecordBatch) -> None:
        await self._append_batch(self._session.insert, table, batch)

    async def stream_insert(self, table: str, batch: pa.RecordBatch) -> None:
        await self._append_batch(self._session.stream_insert, table, batch)

    async def insert_valid_rows(self, table: str, batch: pa.RecordBatch) -> Rejections | None:
        target = await self._fetch_table(table)
        batch = batch.rename_columns(_resolve_column_names(target, batch.schema.names))
        rejections = await self._session.insert_valid_rows(target.sql, batch)
        await self._reseed_identity(target, batch)
        return rejections

    async def update_rows(
        self,
        table: str,
        batch: pa.RecordBatch,
        keys: Sequence[str],
        condition: NullOrAfter | None = None,
    ) -> None:
        target = await self._fetch_table(table)
        keys = _resolve_column_names(target, keys)
        batch = batch.rename_columns(_resolve_column_names(target, batch.schema.names))
        if condition:
            (column,) = _resolve_column_names(target, [condition.column])
            condition = condition._replace(column=column)
        await self._session.update_rows(target.sql, batch, keys, condition)

    async def upsert(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        target = await self._fetch_table(table)
        keys = _resolve_column_names(target, keys)
        batch = batch.rename_columns(_resolve_column_names(target, batch.schema.names))
        await self._session.upsert(target.sql, batch, keys)
        await self._reseed_identity(target, batch)

    async def _append_batch(
        self,
        write_batch: Callable[[str, pa.RecordBatch], Awaitable[None]],
        table: str,
        batch: pa.RecordBatch,
    ) -> None:
        target = await self._fetch_table(table)
        batch = batch.rename_columns(_resolve_column_names(target, batch.schema.names))
        await write_batch(target.sql, batch)
        await self._reseed_identity(target, batch)

    async def _reseed_identity(self, table: Table, batch: pa.RecordBatch) -> None:
        if table.identity_column and table.identity_column.name in batch.schema.names:
            for command in self._target_dialect.build_reseed_commands(table):
                await self._session.execute(command)

    async def _fetch_table(self, table: str) -> Table:
        self._catalog.invalidate_tables()
        return await self._catalog.get_table(_parse_table_argument(table, self._table_databases))

    # The remaining methods delegate to the wrapped session.

    async def fetch(self, cursor: int, rows: int) -> pa.RecordBatch | None:
        return await self._session.fetch(cursor, rows)

    async def flush(self) -> None:
        await self._session.flush()

    async def close_cursor(self, cursor: int) -> None:
        await self._session.close_cursor(cursor)

    async def begin(self, isolation: Isolation | None) -> None:
        await self._session.begin(isolation)

    async def prepare(self, run: str, commit: str) -> Any:
        return await self._session.prepare(run, commit)

    def abort(self) -> None:
        self._session.abort()

    def take_effects(self) -> SessionEffects:
        return self._session.take_effects()

    async def restore_settings(self, setting_changes: Sequence[Any]) -> None:
        await self._session.restore_settings(setting_changes)

    async def lock_table(self, table: str) -> None:
        await self._session.lock_table((await self._fetch_table(table)).sql)

    async def commit(self) -> None:
        await self._session.commit()

    async def begin_attempt(self) -> None:
        await self._session.begin_attempt()

    async def end_attempt(self, *, keep: bool) -> None:
        await self._session.end_attempt(keep=keep)

    async def check_maintenance(self, action: str, backup: Path | None) -> None:
        await self._session.check_maintenance(action, backup)

    async def run_maintenance(self, action: str) -> None:
        await self._session.run_maintenance(action)

    async def find_corruption(self) -> list[str]:
        return await self._session.find_corruption()

    async def back_up(self, file: Path) -> None:
        await self._session.back_up(file)

    async def waits_for(self, other: Session) -> bool:
        if isinstance(other, TranslatedSession):
            other = other._session
        return await self._session.waits_for(other)

    async def close(self) -> None:
        await self._session.close()


def _parse_table_argument(table: str, table_databases: TableDatabases | None = None) -> TableName:
    """Parse `table`, and register its database in `table_databases` if both are present."""
    try:
        name = parse_table_name(table)
        if name.database and table_databases:
            table_databases.register_table(name, name.database)
    except UnsupportedError as error:
        raise DatabaseError(f"cannot translate {error}, in the table name {table}") from None
    return name


def _resolve_column_names(table: Table, names: Sequence[str]) -> list[str]:
    """Return `names` in the case that `table` declares them in; unchanged if it is missing."""
    if not table.columns:
        return list(names)
    return [get_column(table.columns, name).name for name in names]
