"""The SQLite session, which runs `sqlite3` on the session's thread."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

lazy import pyarrow as pa

from packtrain.contracts.database_session import QueryResult
from packtrain.model.package import Isolation
from packtrain_sql.dialect import BACKTICKS, NAME, STRING, Dialect
from packtrain_sql.errors import DatabaseError, MissingTableError
from packtrain_sql.script.splitter import Statement
from packtrain_sql.script.sql_builder import ROW_INDEX_COLUMN
from packtrain_sql.session.embedded import EmbeddedDatabase, EmbeddedSession
from packtrain_sql.session.interface import (
    CascadingKey,
    DefaultSource,
    Rejections,
    TextNormalization,
)
from packtrain_sql.sqlite import catalog
from packtrain_sql.sqlite.connection import BUSY_TIMEOUT_MS, open_connection, translate_errors
from packtrain_sql.sqlite.value_conversion import to_sqlite_value
lazy from packtrain_sql.arrow.spool import Spool
lazy from packtrain_sql.sqlite import reader, schema_inference, type_mapping, writer

_BACKUP_PAGES_PER_STEP = 1024


class SqliteSession(EmbeddedSession[sqlite3.Connection]):
    """A session on a SQLite file."""

    dialect = "sqlite"
    product_name = "SQLite"
    maintenance_scripts = frozendict(
        back_up=None,
        check_integrity=None,
        reindex="REINDEX",
        update_statistics="ANALYZE",
        shrink="VACUUM; PRAGMA wal_checkpoint(TRUNCATE)",
    )
    syntax = Dialect(
        quoted=(STRING, NAME, BACKTICKS, r"\[[^\]]*\]?"),
        nests_comments=False,
        non_transactional_pattern=(
            r"^(VACUUM|DETACH)\b|^PRAGMA (\S+\.)?(WAL_CHECKPOINT"
            r"|(JOURNAL_MODE|SYNCHRONOUS|TEMP_STORE|PAGE_SIZE|AUTO_VACUUM)(?= ?[=(])"
            r"|FOREIGN_KEYS(?= ?[=(](?! ?(ON|1|TRUE|YES)\b)))"
        ),
        key_column_types={"int64": "INTEGER"},  # a single INTEGER key is the rowid: no index
    )

    def __init__(self, database: EmbeddedDatabase, file: Path) -> None:
        super().__init__(database, file)
        self._is_interrupted = False
        """Set when the current call is cancelled. SQLite's interrupt does not stop a backup."""
        self._change_counters_at_begin: object = None
        self._before_commit: Callable[[Any], None] | None = None
        self._has_changed_rows = False
        """True once a statement of the transaction has reported that it changed a row."""
        self._schema_cache: dict[str, tuple[object, pa.Schema]] = {}
        """The database version and the result schema, by query text."""

    async def _connect(self, file: Path | None) -> None:
        def connect() -> None:
            with translate_errors():
                self._connection = open_connection(file, read_only=self._read_only)
                # The first read fails if the file is locked or is not a database.
                self._connection.execute("PRAGMA schema_version").fetchall()

        await self._disconnect()
        await self._thread.run(connect, interrupt=self._interrupt)

    async def _call_once[T](self, function: Callable[[Any], T]) -> T:
        connection = self._connection
        assert connection is not None

        def call_function() -> T:
            with translate_errors():
                # Otherwise the later statements would be committed without the earlier ones.
                if self._transaction_depth and not connection.in_transaction:
                    raise DatabaseError("SQLite rolled the transaction back after an earlier error")
                return function(connection)

        self._is_interrupted = False
        return await self._thread.run(call_function, interrupt=self._interrupt)

    def _interrupt(self) -> None:
        self._is_interrupted = True
        if self._connection is not None:
            self._connection.interrupt()

    async def _begin(self, isolation: Isolation | None) -> None:
        def begin(connection: sqlite3.Connection) -> None:
            connection.execute("BEGIN" if self._read_only else "BEGIN IMMEDIATE")
            # With a full page cache, every statement would otherwise wait for readers.
            connection.execute("PRAGMA busy_timeout = 0")
            self._change_counters_at_begin = _get_change_counters(connection)

        self._has_changed_rows = False
        self._before_commit = None
        await self._call_with_retry(begin)

    async def _call_before_commit(self, function: Callable[[Any], None]) -> None:
        self._before_commit = function  # saves a call to the session's thread

    async def _commit(self) -> None:
        def commit(connection: sqlite3.Connection) -> None:
            if self._before_commit:
                self._before_commit(connection)
            _end_transaction("COMMIT", connection)

        await self._call_with_retry(commit)

    async def _roll_back(self) -> None:
        await self._call_with_retry(partial(_end_transaction, "ROLLBACK"))

    async def _has_changes(self) -> bool:
        if self._has_changed_rows:
            return True
        change_counters = await self._call_with_retry(_get_change_counters)
        # A session that is not reusable may have changed an attached file.
        return change_counters != self._change_counters_at_begin or not self.is_reusable

    async def _has_open_transaction(self, last_control: Statement) -> bool:
        return await self._call_with_retry(lambda connection: bool(connection.in_transaction))

    def _is_transaction_control(self, statement: Statement) -> bool:
        opens_transaction = statement.keyword == "SAVEPOINT" and not self._transaction_depth
        return opens_transaction or super()._is_transaction_control(statement)

    async def _execute_statement(self, statement: Statement) -> QueryResult:
        execute = partial(_execute_statement, statement)
        result = await self._call_with_retry(execute, writes=not statement.only_reads)
        if result.changed:
            self._has_changed_rows = True
        return result

    async def table_schema(self, table: str) -> pa.Schema | None:
        get_schema = partial(schema_inference.get_table_schema, self.syntax.split_table_name(table))
        return await self._call_with_retry(get_schema, writes=False)

    async def get_default_sources(self, table: str) -> dict[str, DefaultSource]:
        table_parts = self.syntax.split_table_name(table)
        get_columns = partial(catalog.get_default_sources, table_parts)
        return await self._call_with_retry(get_columns, writes=False)

    async def get_normalized_columns(self, table: str) -> dict[str, TextNormalization]:
        return dict.fromkeys(await self._get_collations(table), "collated")

    async def _get_collations(self, table: str) -> dict[str, str]:
        get_collations = partial(catalog.get_collations, self.syntax, table)
        return await self._call_with_retry(get_collations, writes=False)

    async def _find_cascading_keys(self, table: str) -> list[CascadingKey]:
        return await self._call_with_retry(partial(catalog.find_cascading_keys, self.syntax, table))

    async def _get_new_column_types(self, schema: pa.Schema, keys: Sequence[str]) -> list[str]:
        return [
            type_mapping.get_column_type(self.syntax, field, is_key=field.name in keys)
            for field in schema
        ]

    async def _create_staging_table(self, name: str, table: str, columns: Sequence[str]) -> None:
        """Declare each column, since CREATE TABLE AS retains neither its type nor its collation."""
        get_types = partial(catalog.get_declared_types, self.syntax.split_table_name(table))
        declared_types = await self._call_with_retry(get_types)
        if not declared_types:
            raise MissingTableError(f"no such table: {table}")
        collations = await self._get_collations(table)
        requested_names = set(map(str.lower, columns))
        definitions = []
        for column, declared_type in declared_types.items():
            if column.lower() in requested_names:
                quoted_type = self.quote(declared_type) if declared_type else ""
                collation = collations.get(column, "BINARY")
                definitions.append(f"{self.quote(column)} {quoted_type} COLLATE {collation}")
        definitions.append(f"{ROW_INDEX_COLUMN} INTEGER PRIMARY KEY")
        await self._execute_sql(f"CREATE TEMP TABLE {name} ({', '.join(definitions)})")

    async def _describe_query(self, query: Statement) -> pa.Schema:
        return await self._call_with_retry(partial(self._get_query_schema, query), writes=False)

    def _get_query_schema(self, query: Statement, connection: sqlite3.Connection) -> pa.Schema:
        """Infer the schema of `query`. That may run it, so it is cached until the data changes."""
        version = (
            repr(query.values),
            self._is_file_open,
            self._schema_version,
            connection.execute("PRAGMA data_version").fetchone(),  # other connections' commits
            _get_change_counters(connection),
        )
        cached_version, schema = self._schema_cache.get(query.text, (None, None))
        if cached_version != version:
            schema = schema_inference.infer_query_schema(query, connection)
            self._schema_cache[query.text] = (version, schema)
        return schema

    async def _spool_query(self, query: Statement, spool: Spool) -> None:
        def read_rows(connection: sqlite3.Connection) -> None:
            reader.spool_query(query, self._get_query_schema(query, connection), spool, connection)

        await self._call_with_retry(read_rows, writes=False)

    async def _insert_batch(self, table: str, batch: pa.RecordBatch) -> None:
        await self._call_once(partial(writer.insert_batch, self.syntax, table, batch))

    async def _insert_valid_rows(self, table: str, batch: pa.RecordBatch) -> Rejections | None:
        return await self._call_once(partial(writer.insert_valid_rows, self.syntax, table, batch))

    async def _execute_many(self, statement: Statement, batch: pa.RecordBatch) -> None:
        await self._call_once(partial(writer.execute_many, statement.text, batch))

    async def find_corruption(self) -> list[str]:
        result = await self._execute_sql("PRAGMA integrity_check(10)")
        return [" ".join(line.split()) for (line,) in result.values if line != "ok"]

    async def back_up(self, file: Path) -> None:
        def raise_if_interrupted(*_: int) -> None:
            if self._is_interrupted:
                raise DatabaseError("the backup was cancelled")

        def copy_database(connection: sqlite3.Connection) -> None:
            connection.execute("BEGIN")
            try:
                # A read pins one snapshot. Otherwise each concurrent write restarts the backup.
                connection.execute("PRAGMA schema_version").fetchall()
                with closing(sqlite3.connect(file)) as target:
                    target.execute("PRAGMA journal_mode = OFF")
                    connection.backup(
                        target, pages=_BACKUP_PAGES_PER_STEP, progress=raise_if_interrupted
                    )
            finally:
                connection.rollback()

        await self._call_with_retry(copy_database)


def _execute_statement(statement: Statement, connection: sqlite3.Connection) -> QueryResult:
    parameters = list(map(to_sqlite_value, statement.values))
    with closing(connection.execute(statement.text, parameters)) as cursor:
        columns = tuple(column[0] for column in cursor.description or ())
        values = cursor.fetchall()
    changed = None
    if statement.changes_rows:
        changed = connection.execute("SELECT changes()").fetchone()[0]
    return QueryResult(columns, values, changed)


def _get_change_counters(connection: sqlite3.Connection) -> object:
    """Return a value that differs after `connection` changes rows, the schema or the header."""
    pragmas = ("schema_version", "user_version", "application_id")
    header_values = [connection.execute(f"PRAGMA {pragma}").fetchone() for pragma in pragmas]
    return connection.total_changes, header_values


def _end_transaction(command: str, connection: sqlite3.Connection) -> None:
    connection.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_MS}")
    connection.execute(command)
