"""The PostgreSQL session, on psycopg's asynchronous connection."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Literal
from psycopg.types.json import JsonbDumper
lazy import pyarrow as pa

from packtrain.contracts import Session
from packtrain.contracts.database_session import QueryResult
from packtrain.model.package import Isolation
from packtrain_sql.errors import DatabaseError, RejectedRowError
from packtrain_sql.postgres import catalog, commit_status, maintenance
from packtrain_sql.postgres.base_session import BasePostgresSession
from packtrain_sql.postgres.errors import translate_errors
from packtrain_sql.postgres.session_settings import SessionSettings
from packtrain_sql.script import sql_builder
from packtrain_sql.script.splitter import Statement
from packtrain_sql.script.sql_builder import NullOrAfter
from packtrain_sql.session.interface import Rejections
lazy from packtrain_sql.arrow.batches import drop_rows
lazy from packtrain_sql.arrow.spool import Spool
lazy from packtrain_sql.postgres import copy_csv, statement_pipeline, valid_rows
lazy from packtrain_sql.postgres.copy_loader import CopyLoader
lazy from packtrain_sql.postgres.copy_protocol import read_copy_rows
lazy from packtrain_sql.postgres.query_reader import describe_query
lazy from packtrain_sql.postgres.staging import StagingTable
lazy from packtrain_sql.postgres.table_definition import TableDefinition

_WRITE_COMMAND_TAGS = ("INSERT", "UPDATE", "DELETE", "MERGE", "COPY")
_SETTING_KEYWORDS = ("SET", "DO", "CALL")
_FETCH_ROWS = 8192
_COPY_CHUNK_BYTES = 2 << 20
_ATTEMPT_COMMANDS = ("SAVEPOINT packtrain_", "RELEASE SAVEPOINT packtrain_")
_PRIVILEGES_QUERY = """SELECT has_database_privilege(current_database(), 'TEMPORARY'), EXISTS (
    SELECT FROM pg_language WHERE lanname = 'plpgsql' AND has_language_privilege(oid, 'USAGE')
)"""
_BLOCKERS_QUERY = """WITH RECURSIVE chain (pid) AS (
    SELECT {0:d} UNION SELECT unnest(pg_blocking_pids(pid)) FROM chain
) SELECT pid FROM chain WHERE pid != {0:d}"""


class PostgresSession(BasePostgresSession):
    """A session that owns `connection`, which was opened with the libpq `options`."""

    dialect = "postgresql"
    product_name = "PostgreSQL"
    supports_streaming = True
    maintenance_scripts = frozendict(
        {
            "back_up": None,
            "check_integrity": None,
            "reindex": None,
            "update_statistics": "ANALYZE",
            "shrink": "VACUUM FULL",
        }
    )

    def __init__(
        self,
        connection: psycopg.AsyncConnection[Any],
        options: Mapping[str, Any],
        *,
        read_only: bool,
    ) -> None:
        super().__init__(read_only=read_only)
        self._connection = connection
        self._options = options
        self._settings = SessionSettings(connection, read_only=read_only)
        self._is_retained = False
        self._server_identity: dict[str, Any] | None = None
        self._loader: CopyLoader | None = None

    @classmethod
    async def connect(cls, options: Mapping[str, Any], *, read_only: bool) -> Self:
        """Open a session with the libpq `options`. If `read_only`, the server rejects writes."""
        with translate_errors():
            connection = await psycopg.AsyncConnection.connect(
                autocommit=True,
                prepare_threshold=None,  # a prepared statement goes stale when its table changes
                cursor_factory=psycopg.AsyncRawCursor,
                **options,
            )
        connection.adapters.register_dumper(dict, JsonbDumper)
        return cls(connection, options, read_only=read_only)

    async def _disconnect(self) -> None:
        try:
            if self._loader:
                await self._loader.close()
        finally:
            await self._connection.close()

    async def _execute_statement(self, statement: Statement) -> QueryResult:
        await self._finish_copy(retains_table_lock=statement.text.startswith(_ATTEMPT_COMMANDS))
        with translate_errors():
            cursor = await self._connection.execute(
                _number_markers(statement), statement.values or None
            )
            columns = tuple(column.name for column in cursor.description or ())
            values: list[tuple[Any, ...]] = []
            while columns and (rows := await cursor.fetchmany(_FETCH_ROWS)):
                values += rows
                if len(rows) == _FETCH_ROWS:
                    await asyncio.sleep(0)  # `fetchmany` never yields to the event loop
        command_tag = cursor.statusmessage or ""
        changes_rows = command_tag.startswith(_WRITE_COMMAND_TAGS) or (
            command_tag.startswith("SELECT") and not columns
        )
        return QueryResult(columns, values, cursor.rowcount if changes_rows else None)

    async def _fetch_all_results(self, statement: Statement) -> list[QueryResult]:
        await self._finish_copy()
        if self._is_transaction_control(statement):
            results = await super()._fetch_all_results(statement)
            await self._settings.restrict_transaction()
            return results
        if statement.changes_session or statement.keyword in _SETTING_KEYWORDS:
            self._settings.disable_cache()
        returns_rows = statement.only_reads or " RETURNING " in statement.code
        async with self._settings.apply(returns_rows=returns_rows):
            return await super()._fetch_all_results(statement)

    async def restore_settings(self, setting_changes: Sequence[Any]) -> None:
        self._is_retained = True
        await super().restore_settings(setting_changes)

    async def _begin(self, isolation: Isolation | None) -> None:
        if self._server_identity is None:
            self._server_identity = await commit_status.get_server_identity(self)
        isolation_clause = f"ISOLATION LEVEL {isolation.replace('_', ' ')}" if isolation else ""
        await self._execute_sql(self._settings.build_begin(isolation_clause))

    async def prepare(self, run: str, commit: str) -> Any:
        self._ensure_not_aborted()
        if not self.is_reusable and not self._is_retained:
            await self._settings.discard_pooled_state()
        result = await self._execute_sql(commit_status.TRANSACTION_ID_QUERY)
        transaction_id, is_foreign = result.values[0]
        if transaction_id is None:
            return None
        receipt = {"transaction": transaction_id, **(self._server_identity or {})}
        if is_foreign:
            receipt["foreign"] = True
        return receipt

    def abort(self) -> None:
        """Shut the socket down, since a cancel request needs a server that replies."""
        if self._connection.info.transaction_status is TransactionStatus.ACTIVE:
            with (
                suppress(OSError),
                socket.socket(fileno=socket.dup(self._connection.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)

    async def _commit(self) -> None:
        self._ensure_not_aborted()
        await self._execute_sql("COMMIT")

    def _ensure_not_aborted(self) -> None:
        """Raise if the transaction is aborted, since COMMIT would silently roll it back."""
        if self._connection.info.transaction_status is not TransactionStatus.INTRANS:
            raise DatabaseError("cannot commit: an earlier error has aborted the transaction")

    async def waits_for(self, other: Session) -> bool:
        if not isinstance(other, PostgresSession):
            return False
        if self._connection.info.transaction_status is not TransactionStatus.ACTIVE:
            return False
        waiter_pid = self._connection.info.backend_pid
        holder_pid = other._connection.info.backend_pid
        monitor = await self.connect(self._options, read_only=False)
        try:
            blockers = await monitor._execute_sql(_BLOCKERS_QUERY.format(waiter_pid))
        finally:
            await monitor.close()
        return (holder_pid,) in blockers.values

    async def _has_open_transaction(self, last_control: Statement) -> bool:
        return self._connection.info.transaction_status is not TransactionStatus.IDLE

    async def table_schema(self, table: str) -> pa.Schema | None:
        """Read the catalog, which needs no SELECT privilege on `table`."""
        await self.begin_attempt()  # so that an error aborts nothing else
        has_succeeded = False
        try:
            definition = await self._fetch_definition(table)
            has_succeeded = True
        finally:
            await self.end_attempt(keep=has_succeeded)
        return definition.to_schema() if definition else None

    async def _describe_query(self, query: Statement) -> pa.Schema:
        schema, _ = await self._plan_read(query)
        return schema

    async def _plan_read(self, query: Statement) -> tuple[pa.Schema, str]:
        sql = self._inline_parameters(query)
        async with self._roll_back_on_exit():
            return await describe_query(self._connection, self._execute_sql, sql)

    def _inline_parameters(self, query: Statement) -> str:
        """Return the SQL of `query` with its values as literals, since COPY has no parameters."""

        def format_literal(index: int) -> str:
            return f" {Literal(query.values[index]).as_string(self._connection)} "

        with translate_errors():
            return query.render(format_literal)

    async def _spool_query(self, query: Statement, spool: Spool) -> None:
        schema, sql = await self._plan_read(query)
        command = f"COPY ({sql}\n) TO STDOUT (FORMAT csv)"
        async with self._settings.apply(returns_rows=True):
            with translate_errors():
                async with self._connection.cursor().copy(command) as copy:
                    has_more = True
                    while has_more:
                        lines = bytearray(b"\n")
                        has_more = await read_copy_rows(copy, lines, _COPY_CHUNK_BYTES)
                        await self._thread.run(copy_csv.spool_csv, lines, schema, spool)

    async def _insert_batch(self, table: str, batch: pa.RecordBatch) -> None:
        await self._send_rows(table, batch)
        await self.flush()

    async def stream_insert(self, table: str, batch: pa.RecordBatch) -> None:
        self._ensure_writable()
        if batch.num_rows:
            self._effects.record_insert(table)
            await self._send_rows(table, batch)

    async def _send_rows(self, table: str, batch: pa.RecordBatch) -> None:
        try:
            definition = await self._prepare_write(table, batch)
        except DatabaseError:
            await self._finish_copy()  # otherwise an earlier row's error would fail the rollback
            raise
        if definition.can_copy(batch.schema):
            await self._copy_rows(definition.name, batch)
            return
        staging_table = await self._load_staging_table(definition, batch)
        await self._execute_sql(staging_table.build_insert())

    async def _copy_rows(self, quoted_table: str, batch: pa.RecordBatch) -> None:
        self._loader = self._loader or CopyLoader(
            self._connection, self._thread, self._get_column_types
        )
        columns = sql_builder.join_columns(self.syntax, batch.schema.names)
        await self._loader.send_batch(quoted_table, columns, batch)

    @asynccontextmanager
    async def _stage_rows(self, table: str, batch: pa.RecordBatch) -> AsyncIterator[str]:
        definition = await self._get_definition(table)
        await self._check_values(definition, batch)
        staging_table = await self._load_staging_table(definition, batch)
        yield staging_table.name

    async def _load_staging_table(
        self, target: TableDefinition, batch: pa.RecordBatch, keys: Sequence[str] = ()
    ) -> StagingTable:
        staging_table = StagingTable(target, batch.schema, keys)
        await self._execute_sql(staging_table.build_reset())
        await self._copy_rows(staging_table.name, staging_table.add_row_index(batch))
        return staging_table

    async def _insert_valid_rows(self, table: str, batch: pa.RecordBatch) -> Rejections | None:
        if not all((await self._execute_sql(_PRIVILEGES_QUERY)).values[0]):
            return None
        definition = await self._get_definition(table)
        await self._check_values(definition, batch)
        staging_table = await self._load_staging_table(definition, batch)
        rejections = await valid_rows.insert_valid_rows(
            self._execute_sql, definition.name, staging_table, len(batch)
        )
        self._record_sequence_values(
            definition, await self._thread.run(drop_rows, batch, list(rejections))
        )
        return rejections

    async def _update_batch(
        self, table: str, batch: pa.RecordBatch, keys: Sequence[str], condition: NullOrAfter | None
    ) -> None:
        ((can_stage, _),) = (await self._execute_sql(_PRIVILEGES_QUERY)).values
        if not can_stage:
            await super()._update_batch(table, batch, keys, condition)
            return
        definition = await self._get_definition(table)
        await self._check_values(definition, batch)
        staging_table = await self._load_staging_table(definition, batch, keys)
        assigned = [name for name in batch.schema.names if name not in keys]
        assignments = sql_builder.join_columns(self.syntax, assigned, "{0} = s.{0}")
        condition_sql, values = sql_builder.build_update_condition(self.syntax, condition, "t.")
        # With outdated statistics for the condition, the server would choose a nested loop.
        sql = f"{staging_table.build_update(assignments)} AND coalesce(true{condition_sql}, false)"
        await self._execute_statement(await self._parse_single_statement(sql, values))

    async def _are_updates_independent(self, table: str, columns: Sequence[str]) -> bool:
        query = catalog.HAS_DEPENDENT_UPDATES
        result = await self._execute_sql(query, self.quote_table(table), list(columns))
        return result.values == [(False,)]

    async def _upsert_batch(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        definition = await self._prepare_write(table, batch)
        staging_table = await self._load_staging_table(definition, batch, keys)
        if deduplication := staging_table.build_deduplication():
            await self._execute_sql(deduplication)
        for name, query in staging_table.build_identity_checks().items():
            if values := (await self._execute_sql(query)).values:
                raise RejectedRowError(
                    f"cannot update the column '{name}' to {values[0][0]}: it is GENERATED ALWAYS",
                    name,
                )
        # For a merge, the server scans the entire table despite any index.
        if definition.supports_on_conflict(batch.schema.names, keys):
            await self._execute_sql(staging_table.build_insert_on_conflict())
        else:
            await self.lock_table(table)
            for sql in staging_table.build_merge():
                await self._execute_sql(sql)
        await self._advance_sequences()

    async def flush(self) -> None:
        if self._loader:
            await self._loader.finish()
        await self._advance_sequences()

    async def _finish_copy(self, *, retains_table_lock: bool = False) -> None:
        """End the open COPY, which must precede any other SQL."""
        if self._loader:
            await self._loader.finish()
            if not retains_table_lock:
                self._loader.clear_type_cache()

    async def _get_column_types(self, quoted_table: str) -> dict[str, str]:
        result = await self._execute_sql(catalog.BUILT_IN_TYPES, quoted_table)
        return dict(result.values)

    async def _execute_many(self, statement: Statement, batch: pa.RecordBatch) -> None:
        await self._finish_copy()
        await statement_pipeline.execute_for_each_row(
            self._connection, self._thread, _number_markers(statement), batch
        )

    async def check_maintenance(self, action: str, backup: Path | None) -> None:
        await super().check_maintenance(action, backup)
        if action == "back_up":
            maintenance.find_pg_dump(self._options)
        elif action == "check_integrity":
            await maintenance.get_amcheck_schema(self)

    async def run_maintenance(self, action: str) -> None:
        if action == "reindex":
            await self.execute(f"REINDEX DATABASE {self.quote(self._connection.info.dbname)}")
        else:
            await super().run_maintenance(action)

    async def find_corruption(self) -> list[str]:
        return await maintenance.run_amcheck(self)

    async def back_up(self, file: Path) -> None:
        await maintenance.run_pg_dump(self._options, file)


def _number_markers(statement: Statement) -> str:
    """Return the SQL of `statement` with the markers `$1`, `$2` and so on."""
    return statement.render(lambda index: f" ${index + 1} ")
