"""The driver-independent part of a session: scripts, cursors, inserts and upserts."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

lazy import pyarrow as pa

from packtrain.contracts import SessionEffects
from packtrain.contracts.database_session import Parameters, QueryResult
from packtrain_sql.errors import (
    AUTOCOMMIT_HINT,
    DatabaseError,
    MissingTableError,
    ReferencedTableError,
)
from packtrain_sql.script import sql_builder
from packtrain_sql.script.splitter import LONG_SCRIPT_LENGTH, Statement, parse_statements
from packtrain_sql.script.sql_builder import NullOrAfter
from packtrain_sql.session.effects import EffectTracker, find_temporary_tables
from packtrain_sql.session.interface import CascadingKey, OutputParameter, Rejections
from packtrain_sql.session.maintenance import READ_ONLY_ACTIONS, MaintainableSession
from packtrain_sql.session.session_thread import SessionThread
from packtrain_sql.session.staging import StagingSession
lazy from packtrain_sql.arrow.batches import deduplicate_by_key
lazy from packtrain_sql.arrow.spool import Spool
lazy from packtrain_sql.session import keyed_update

_MIN_SET_ROWS = 256
_DDL_STATEMENT = re.compile(r"(CREATE|ALTER|DROP|GRANT|REVOKE)\b")


class BaseSession(StagingSession, MaintainableSession):
    """The base class of every driver's session. A driver implements the abstract methods."""

    has_writing_functions: ClassVar[bool] = True
    """Whether a function that a query calls can write to a table."""

    def __init__(self, *, read_only: bool) -> None:
        super().__init__(read_only=read_only)
        self._thread = SessionThread()
        self._effects = EffectTracker(has_writing_functions=self.has_writing_functions)
        self._spools: dict[int, Spool] = {}
        self._cursor_ids = count(1)
        self._schema_version = 0
        """Incremented by each statement that may change a table's columns."""

    @abstractmethod
    async def _describe_query(self, query: Statement) -> pa.Schema:
        """Return the schema of the result of `query`."""

    @abstractmethod
    async def _spool_query(self, query: Statement, spool: Spool) -> None:
        """Run `query`, and add its entire result to `spool`."""

    @abstractmethod
    async def _execute_many(self, statement: Statement, batch: pa.RecordBatch) -> None:
        """Run `statement` once per row of `batch`. A transaction is open."""

    @abstractmethod
    async def _disconnect(self) -> None:
        """Close the driver's connection."""

    def quote(self, name: str) -> str:
        return self.syntax.quote(name)

    def quote_table(self, table: str) -> str:
        return self.syntax.quote_table(table)

    async def execute(
        self, query: str, parameters: Parameters = (), *, first: bool = False
    ) -> QueryResult:
        statements = await self._parse_script(query, parameters)
        script_result = QueryResult((), [], None)
        last_control: Statement | None = None
        try:
            for number, statement in enumerate(statements, 1):
                if self._is_transaction_control(statement):
                    last_control = statement
                try:
                    results = await self._execute_user_statement(statement)
                except DatabaseError as error:
                    if len(statements) > 1:
                        location = f"{statement.keyword}, line {statement.line}"
                        error.args = (f"statement {number} ({location}): {error}",)
                    raise
                for result in results:
                    script_result = script_result.combine_with(result, first=first)
            if last_control and await self._has_open_transaction(last_control):
                raise DatabaseError(
                    "the SQL leaves a transaction open, which was rolled back; end it with COMMIT, "
                    "or use 'transaction: required' for one that spans several tasks"
                )
        except BaseException:
            if last_control:
                with suppress(DatabaseError):
                    await self._execute_sql("ROLLBACK")
            raise
        return script_result

    def _is_transaction_control(self, statement: Statement) -> bool:
        return bool(re.search(self.syntax.transaction_control_pattern, statement.code))

    async def _has_open_transaction(self, last_control: Statement) -> bool:
        """Return True if a script left a transaction open after its `last_control` statement."""
        return bool(re.search(r"^(BEGIN|START)\b|AND CHAIN$", last_control.code))

    async def _execute_user_statement(self, statement: Statement) -> list[QueryResult]:
        """Run `statement`, enforcing `read_only` and recording its effects."""
        if statement.changes_rows or _DDL_STATEMENT.match(statement.code):
            self._ensure_writable()
        if statement.changes_session:
            self.is_reusable = False
        if not (statement.only_reads or statement.changes_rows):
            self._schema_version += 1
        results = await self._fetch_all_results(statement)
        self._effects.record_statement(statement)
        return results

    async def _fetch_all_results(self, statement: Statement) -> list[QueryResult]:
        """Run `statement`, and return its results. A T-SQL batch can have several."""
        return [await self._execute_statement(statement)]

    def take_effects(self) -> SessionEffects:
        return self._effects.take_effects()

    async def restore_settings(self, setting_changes: Sequence[Any]) -> None:
        hint = "resume with --redo for the task that did so"
        for kind, *arguments in setting_changes:
            if kind == "statement":
                parts, values = arguments
                self.is_reusable = False
                await self._execute_statement(Statement(tuple(parts), tuple(values)))
            elif kind == "batch":
                raise DatabaseError(
                    "the retained session is closed, and had selected a database in a batch that "
                    f"cannot be repeated; put USE in a batch of its own, and {hint}"
                )
        for table in find_temporary_tables(list(setting_changes)):
            if await self.table_schema(table) is not None:
                raise DatabaseError(
                    f"the retained session is closed, and had created the temporary table {table}, "
                    f"so that name now means a permanent table; {hint}"
                )

    async def _parse_script(self, query: str, parameters: Parameters) -> list[Statement]:
        if len(query) > LONG_SCRIPT_LENGTH:
            return await self._thread.run(self._parse_and_validate, query, parameters)
        return self._parse_and_validate(query, parameters)

    def _parse_and_validate(self, query: str, parameters: Parameters) -> list[Statement]:
        """Split `query`, and reject a statement that cannot run in the open transaction."""
        statements = self._bind_parameters(query, parameters)
        if not self._transaction_depth:
            return statements
        forbidden = re.compile(
            f"{self.syntax.transaction_control_pattern}|{self.syntax.non_transactional_pattern}"
        )
        for statement in statements:
            if match := forbidden.search(statement.code):
                keywords = match.groupdict().get("words") or match[0]
                raise DatabaseError(
                    f"{keywords} on line {statement.line} "
                    f"cannot run inside the task's transaction; {AUTOCOMMIT_HINT}"
                )
        return statements

    def _bind_parameters(self, query: str, parameters: Parameters) -> list[Statement]:
        """Split `query` into statements, each with its values from `parameters`."""
        values = parameters.values() if isinstance(parameters, Mapping) else parameters
        for value in values:
            if isinstance(value, OutputParameter):
                raise DatabaseError(
                    f"{self.product_name} has no output parameters; "
                    f"select the value, and set {value.name} with 'into'"
                )
        return parse_statements(query, parameters, self.syntax)

    async def _parse_single_statement(self, query: str, parameters: Parameters) -> Statement:
        statements = await self._parse_script(query, parameters)
        if len(statements) != 1:
            raise DatabaseError(f"expected one SQL statement, found {len(statements)}")
        return statements[0]

    async def table_schema(self, table: str) -> pa.Schema | None:
        query = Statement((f"SELECT * FROM {self.quote_table(table)}",))
        try:
            return await self._describe_query(query)
        except MissingTableError:
            return None

    async def _query_column_attribute(self, catalog_query: str, table: str) -> dict[str, Any]:
        """Run `catalog_query`, which takes `table` and returns (column name, attribute) rows."""
        result = await self._execute_sql(catalog_query, self.quote_table(table))
        return dict(result.values)

    async def query_schema(self, query: str, parameters: Parameters = ()) -> pa.Schema:
        statement = await self._parse_single_statement(query, parameters)
        return await self._describe_query(statement)

    async def open_cursor(self, query: str, parameters: Parameters = ()) -> int:
        statement = await self._parse_single_statement(query, parameters)
        cursor = next(self._cursor_ids)
        self._spools[cursor] = Spool()
        try:
            await self._spool_query(statement, self._spools[cursor])
        except BaseException:
            await self.close_cursor(cursor)
            raise
        return cursor

    async def fetch(self, cursor: int, rows: int) -> pa.RecordBatch | None:
        if cursor not in self._spools:
            raise DatabaseError("the cursor is closed")
        return await self._thread.run(self._spools[cursor].take, rows)

    async def close_cursor(self, cursor: int) -> None:
        spool = self._spools.pop(cursor, None)
        if spool is not None:
            await self._thread.run(spool.close)

    async def create_table(self, table: str, schema: pa.Schema, keys: Sequence[str] = ()) -> None:
        self._ensure_writable()
        self._schema_version += 1
        column_types = zip(
            schema.names, await self._get_new_column_types(schema, keys), strict=True
        )
        await self._execute_sql(
            sql_builder.build_create_table(self.syntax, self.quote_table(table), column_types, keys)
        )

    async def _get_new_column_types(self, schema: pa.Schema, keys: Sequence[str]) -> list[str]:
        """Return the SQL type with which to create each column of `schema`."""
        return [self.syntax.get_column_type(field, is_key=field.name in keys) for field in schema]

    async def insert(self, table: str, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        self._effects.record_insert(table)
        async with self._ensure_write_transaction():
            await self._insert_batch(table, batch)

    async def insert_valid_rows(self, table: str, batch: pa.RecordBatch) -> Rejections | None:
        if not batch.num_rows:
            return {}
        self._effects.record_insert(table)
        async with self._ensure_write_transaction():
            return await self._insert_valid_rows(table, batch)

    async def _insert_valid_rows(self, table: str, batch: pa.RecordBatch) -> Rejections | None:
        """Implement `insert_valid_rows` for the non-empty `batch`. A transaction is open."""
        return None

    async def update_rows(
        self,
        table: str,
        batch: pa.RecordBatch,
        keys: Sequence[str],
        condition: NullOrAfter | None = None,
    ) -> None:
        if not batch.num_rows:
            return
        async with self._ensure_write_transaction():
            await self._update_batch(table, batch, keys, condition)

    async def _update_batch(
        self, table: str, batch: pa.RecordBatch, keys: Sequence[str], condition: NullOrAfter | None
    ) -> None:
        """Implement `update_rows` with a statement for each row, which every database supports."""
        assigned = [name for name in batch.schema.names if name not in keys]
        sql = sql_builder.build_row_update(self.syntax, self.quote_table(table), assigned, keys)
        condition_sql, values = sql_builder.build_update_condition(self.syntax, condition)
        parameters = batch.select([*assigned, *keys])
        for value in values:
            parameters = parameters.append_column("", pa.repeat(value, len(batch)))
        await self.execute_each(sql + condition_sql, parameters)

    async def upsert(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        if not batch.num_rows:
            return
        self._effects.record_upsert(table)
        batch = await self._thread.run(deduplicate_by_key, batch, keys)
        async with self._ensure_write_transaction():
            await self._upsert_batch(table, batch, keys)

    async def delete_all_rows(self, table: str) -> None:
        for key in await self._find_cascading_keys(table):
            not_null = sql_builder.join_columns(
                self.syntax, key.columns, "{0} IS NOT NULL", " AND "
            )
            result = await self._execute_sql(
                f"SELECT CASE WHEN EXISTS (SELECT 1 FROM {key.child_table} WHERE {not_null}) "
                "THEN 1 ELSE 0 END"
            )
            if result.values[0][0]:
                raise ReferencedTableError(
                    f"cannot replace the rows of {table}: the foreign key {key.name} has ON DELETE "
                    f"{key.action}, which would change the rows of {key.child_table}; "
                    "use mode: upsert, or empty that table first"
                )
        await super().delete_all_rows(table)

    async def _find_cascading_keys(self, table: str) -> list[CascadingKey]:
        """Return the foreign keys through which deleting from `table` changes another table."""
        return []

    async def execute_each(self, query: str, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        async with self._ensure_write_transaction():
            statement = await self._parse_single_statement(query, [None] * batch.num_columns)
            self._effects.record_statement(statement)
            await self._execute_many(statement, batch)

    async def try_execute_as_set(self, query: str, batch: pa.RecordBatch) -> bool:
        if len(batch) < _MIN_SET_ROWS:
            return False
        statement = await self._parse_single_statement(query, [None] * batch.num_columns)
        update = keyed_update.parse_keyed_update(statement.text, self.syntax)
        schema = await self.table_schema(update.table) if update else None
        if update is None or schema is None:
            return False
        update = keyed_update.resolve_names(update, schema, self.syntax)
        if update is None or not await self._are_updates_independent(update.table, update.columns):
            return False
        normalized_columns = await self.get_normalized_columns(update.table)
        rows = await self._thread.run(
            keyed_update.bind_rows, update, batch, schema, normalized_columns
        )
        if rows is None:
            return False
        await self.update_rows(update.table, rows, update.keys)
        return True

    async def _are_updates_independent(self, table: str, columns: Sequence[str]) -> bool:
        """Return True if assigning `columns` in one row of `table` cannot affect another row.

        A driver for which `update_rows` is no faster than `execute_each` returns False.
        """
        return False

    async def check_maintenance(self, action: str, backup: Path | None) -> None:
        await super().check_maintenance(action, backup)
        if action not in READ_ONLY_ACTIONS:
            self._ensure_writable()
        if backup and self._transaction_depth:
            raise DatabaseError("cannot back a database up inside a transaction that writes to it")

    async def close(self) -> None:
        try:
            await self._disconnect()
        finally:
            while self._spools:
                _, spool = self._spools.popitem()
                spool.close()
            self._thread.close()
