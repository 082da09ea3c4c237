"""The DuckDB session, which runs the driver on the session's thread."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection
lazy import pyarrow as pa

from packtrain.contracts.database_session import QueryResult
from packtrain.model.package import Isolation
from packtrain_sql.dialect import POSTGRESQL, Dialect
from packtrain_sql.duckdb import backup, catalog, operations, writer
from packtrain_sql.duckdb.spill import remove_orphaned_spill_files
from packtrain_sql.duckdb.written_database import find_write_target, find_written_database
from packtrain_sql.errors import AUTOCOMMIT_HINT, DatabaseError
from packtrain_sql.script.splitter import Statement
from packtrain_sql.session.embedded import EmbeddedDatabase, EmbeddedSession
from packtrain_sql.session.interface import DefaultSource, Rejections, TextNormalization
lazy from packtrain_sql.arrow.batches import drop_rows, split_batch, to_rows
lazy from packtrain_sql.arrow.precise_times import (
    format_precise_times,
    has_nanoseconds,
    to_narrowest,
)
lazy from packtrain_sql.arrow.spool import Spool
lazy from packtrain_sql.arrow.write_tags import tag_local_times
lazy from packtrain_sql.duckdb import constraint_check, reader, type_mapping, value_check

CONFIG = frozendict({"autoinstall_known_extensions": False, "python_enable_replacements": False})
"""Every connection of this process to the same file must use this configuration."""
_EXECUTE_MANY_ROWS = 256

_CURRENT_DATABASE_QUERY = """
    SELECT database_name, path FROM duckdb_databases() WHERE database_name = current_database()
"""
_WRITABLE_DATABASES_QUERY = """
    SELECT database_name, if(type = 'duckdb', path, NULL) FROM duckdb_databases()
    WHERE NOT internal AND NOT readonly
"""


class DuckDbSession(EmbeddedSession[DuckDBPyConnection]):
    """A session on a DuckDB file."""

    dialect = "duckdb"
    product_name = "DuckDB"
    maintenance_scripts = frozendict(
        {"back_up": None, "check_integrity": None, "update_statistics": "ANALYZE"}
    )
    syntax = Dialect(
        quoted=POSTGRESQL.quoted,
        non_transactional_pattern=r"^(FORCE )?CHECKPOINT\b|^DETACH\b",
    )

    def __init__(self, database: EmbeddedDatabase, file: Path) -> None:
        super().__init__(database, file)
        self._catalog = ""
        self._default_database: str | None = None
        """The database that a USE statement selected."""
        self._write_targets: dict[str, str] = {}
        """The default database, by the name of each object that the transaction changed."""
        self._write_count = 0
        self._write_count_by_savepoint: dict[int, int] = {}
        self._last_error = ""

    async def _connect(self, file: Path | None) -> None:
        await self._disconnect()
        await self._thread.run(self._open_connection, file)

    def _open_connection(self, file: Path | None) -> None:
        # A process cannot open a file in both modes, so `read_only` is enforced per transaction.
        is_write_protected = bool(file and file.exists() and not os.access(file, os.W_OK))
        with operations.translate_errors():
            self._connection = duckdb.connect(file or ":memory:", is_write_protected, dict(CONFIG))
            self._connection.execute("SET enable_progress_bar = false")
            self._connection.execute(
                "SET default_transaction_invalidation_policy = 'SYNTACTIC_ERRORS_DO_NOT_INVALIDATE'"
            )
            ((self._catalog, path),) = self._connection.execute(_CURRENT_DATABASE_QUERY).fetchall()
        if file and not path:  # DuckDB opens a CSV or Parquet file as an in-memory database
            raise DatabaseError("it is not a valid DuckDB database")
        if file and not is_write_protected:
            remove_orphaned_spill_files(file)

    async def _call_once[T](self, function: Callable[[Any], T]) -> T:
        connection = self._connection
        assert connection is not None

        def call_function() -> T:
            with operations.translate_errors():
                if self._transaction_depth or not self._read_only:
                    return function(connection)
                connection.execute("BEGIN TRANSACTION READ ONLY")
                try:
                    return function(connection)
                finally:
                    connection.rollback()

        try:
            return await self._thread.run(call_function, interrupt=connection.interrupt)
        except DatabaseError as error:
            self._last_error = str(error)
            raise

    async def _begin(self, isolation: Isolation | None) -> None:
        self._ensure_writable()
        await self._call_with_retry(DuckDBPyConnection.begin)
        self._write_count = 0
        self._write_targets = {}
        self._last_error = ""

    async def _commit(self) -> None:
        # This fails in an aborted transaction, whereas COMMIT would silently roll back.
        await self._execute_sql("SELECT 1")
        await self._execute_sql("COMMIT")

    async def _execute_savepoint(self, template: str, depth: int) -> None:
        """Emulate savepoints, which DuckDB lacks: only an attempt without writes can be undone."""
        if template == self.syntax.savepoint_template:
            self._write_count_by_savepoint[depth] = self._write_count
            return
        has_written = self._write_count != self._write_count_by_savepoint[depth]
        if template == self.syntax.rollback_savepoint_template and has_written:
            reason = f" ({self._last_error})" if self._last_error else ""
            await self._call_with_retry(operations.invalidate_transaction)
            raise DatabaseError(
                f"DuckDB cannot undo part of a transaction{reason}; "
                f"to continue after such a row, {AUTOCOMMIT_HINT}"
            )

    async def _find_constraints(self, table: str) -> catalog.ConstrainedTable | None:
        return await self._call_with_retry(partial(catalog.find_constraints, self.syntax, table))

    async def _check_constraints(
        self, table: catalog.ConstrainedTable | None, batch: pa.RecordBatch, *, is_upsert: bool
    ) -> None:
        """In a nested attempt, reject invalid rows before DuckDB aborts the transaction."""
        if table and self._transaction_depth > 1:
            await self._call_with_retry(
                partial(constraint_check.check_constraints, self.syntax, table, batch, is_upsert)
            )

    async def _are_updates_independent(self, table: str, columns: Sequence[str]) -> bool:
        return await self._call_with_retry(
            partial(catalog.are_updates_independent, self.syntax, table, columns)
        )

    async def _has_changes(self) -> bool:
        return self._write_count > 0

    def _record_write_target(self, name: str | None) -> None:
        if name:
            self._write_targets.setdefault(name, self._default_database or self._catalog)

    async def _locate_commits_table(self) -> tuple[str, str | None]:
        """Use the database that the transaction wrote to, since DuckDB allows only one."""
        files = dict((await self._execute_sql(_WRITABLE_DATABASES_QUERY)).values)
        database = find_written_database(self.syntax, self._write_targets.items(), files)
        if database in (None, self._catalog):
            return f"{self.quote(self._catalog)}.main", None
        return f"{self.quote(database)}.main", files[database] or ""

    async def _fetch_all_results(self, statement: Statement) -> list[QueryResult]:
        results = await super()._fetch_all_results(statement)
        if not statement.only_reads:
            self._record_write_target(find_write_target(statement))
        return results

    async def _execute_statement(self, statement: Statement) -> QueryResult:
        writes = not statement.only_reads
        if writes:
            self._write_count += 1
        rows = await self._call_with_retry(
            partial(operations.execute_statement, statement), writes=writes
        )
        if statement.changes_rows and rows.changed == 0:
            self._write_count -= 1
        if statement.keyword == "USE":
            ((self._default_database, _),) = (
                await self._execute_sql(_CURRENT_DATABASE_QUERY)
            ).values
        return rows

    async def table_schema(self, table: str) -> pa.Schema | None:
        schema = await super().table_schema(table)
        if schema is None:
            return None
        return pa.schema(
            tag_local_times(field) if getattr(field.type, "tz", None) else field for field in schema
        )

    async def get_default_sources(self, table: str) -> dict[str, DefaultSource]:
        result = await self._execute_sql(f"SELECT * FROM (DESCRIBE {self.quote_table(table)})")
        return {
            column["column_name"]: "default"
            for column in result.as_dicts()
            if column["default"] is not None
        }

    async def get_normalized_columns(self, table: str) -> dict[str, TextNormalization]:
        get_types = partial(catalog.get_column_types, self.quote_table(table))
        column_types = await self._call_with_retry(get_types, writes=False)
        find_table = partial(catalog.find_table, self.syntax, table)
        location = await self._call_with_retry(find_table, writes=False)
        has_collation = location is not None and " COLLATE " in location.sql
        normalizations: dict[str, TextNormalization] = {}
        for name, sql_type in column_types.items():
            if normalization := type_mapping.get_type_rule(sql_type).normalization:
                normalizations[name] = normalization
            elif has_collation and sql_type.id == "varchar":
                normalizations[name] = "collated"
        return normalizations

    async def _describe_query(self, query: Statement) -> pa.Schema:
        return await self._call_with_retry(partial(reader.describe_query, query), writes=False)

    async def _spool_query(self, query: Statement, spool: Spool) -> None:
        await self._call_with_retry(partial(reader.spool_query, query, spool), writes=False)

    async def create_table(self, table: str, schema: pa.Schema, keys: Sequence[str] = ()) -> None:
        await super().create_table(table, schema, keys)
        self._record_write_target(table)

    async def _get_new_column_types(self, schema: pa.Schema, keys: Sequence[str]) -> list[str]:
        return await self._call_with_retry(
            lambda connection: [type_mapping.get_column_type(field, connection) for field in schema]
        )

    async def _convert_batch(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        return await self._call_with_retry(
            partial(value_check.convert_batch, self.syntax, table, batch)
        )

    async def _insert_batch(self, table: str, batch: pa.RecordBatch) -> None:
        batch = await self._convert_batch(table, batch)
        constrained_table = await self._find_constraints(table)
        await self._check_constraints(constrained_table, batch, is_upsert=False)
        await self._insert_checked_batch(table, constrained_table, batch)

    async def _insert_valid_rows(self, table: str, batch: pa.RecordBatch) -> Rejections | None:
        constrained_table = await self._find_constraints(table)
        if constrained_table is None:
            return None
        batch = await self._convert_batch(table, batch)
        rejections = await self._call_with_retry(
            partial(constraint_check.find_violations, self.syntax, constrained_table, batch)
        )
        if rejections is not None and len(rejections) < len(batch):
            valid_rows = await self._thread.run(drop_rows, batch, list(rejections))
            await self._insert_checked_batch(table, constrained_table, valid_rows)
        return rejections

    async def _insert_checked_batch(
        self, table: str, constrained_table: catalog.ConstrainedTable | None, batch: pa.RecordBatch
    ) -> None:
        self._write_count += 1
        self._record_write_target(table)
        await self._call_with_retry(
            partial(writer.insert_batch, self.syntax, table, constrained_table, batch)
        )

    async def _insert_staged_rows(self, staging_table: str, batch: pa.RecordBatch) -> None:
        await self._call_with_retry(
            partial(writer.insert_batch, self.syntax, staging_table, None, batch)
        )

    @asynccontextmanager
    async def _stage_rows(self, table: str, batch: pa.RecordBatch) -> AsyncIterator[str]:
        # The values are checked first, since an attempt that has created a table cannot be undone.
        converted = await self._convert_batch(table, batch)
        async with super()._stage_rows(table, converted) as staging_table:
            yield staging_table

    async def _upsert_batch(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        converted = await self._convert_batch(table, batch)
        await self._check_constraints(
            await self._find_constraints(table), converted, is_upsert=True
        )
        await super()._upsert_batch(table, batch, keys)

    async def _merge_staged_rows(
        self, staging_table: str, table: str, columns: Sequence[str], keys: Sequence[str]
    ) -> None:
        self._record_write_target(table)
        await self._call_with_retry(
            partial(writer.merge_rows, self.syntax, staging_table, table, columns, keys)
        )

    async def _execute_many(self, statement: Statement, batch: pa.RecordBatch) -> None:
        self._write_count += 1
        self._record_write_target(find_write_target(statement))
        for chunk in split_batch(batch, _EXECUTE_MANY_ROWS):
            rows = await self._thread.run(_to_parameter_rows, chunk)
            await self._call_with_retry(partial(operations.execute_many, statement.text, rows))

    async def find_corruption(self) -> list[str]:
        """Read every table, since DuckDB verifies the checksum of each block that it reads."""
        query = "SELECT schema_name, table_name FROM duckdb_tables() WHERE database_name = ?"
        for parts in (await self._execute_sql(query, self._catalog)).values:
            table = ".".join(map(self.quote, (self._catalog, *parts)))
            await self._execute_sql(f"SELECT max(hash(COLUMNS(*))) FROM {table}")
        return []

    async def back_up(self, file: Path) -> None:
        # A second connection is needed, since the session's transactions may be read-only.
        connection = await self._call_with_retry(DuckDBPyConnection.cursor)
        try:
            await self._thread.run(
                partial(backup.back_up, self.syntax, self._catalog, file),
                connection,
                interrupt=connection.interrupt,
            )
        finally:
            await self._thread.run(backup.detach_backup, file, connection)


def _to_parameter_rows(batch: pa.RecordBatch) -> list[tuple[Any, ...]]:
    """Pass times with nanoseconds as text, since the driver binds only microseconds."""
    columns = [to_narrowest(values) for values in batch.columns]
    columns = [
        format_precise_times(values) if has_nanoseconds(values.type) else values
        for values in columns
    ]
    return to_rows(pa.record_batch(columns, batch.schema.names))
