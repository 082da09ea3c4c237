"""The catalog-based behaviour that PostgreSQL has through both psycopg and ODBC."""

import json
from collections.abc import Sequence

lazy import pyarrow as pa

from packtrain.contracts.database_session import QueryResult
from packtrain_sql.errors import DatabaseError, MissingTableError, RejectedRowError
from packtrain_sql.postgres import catalog, table_locks
from packtrain_sql.postgres.dialect import SYNTAX
from packtrain_sql.script.splitter import Statement
from packtrain_sql.session.base import BaseSession
from packtrain_sql.session.interface import DefaultSource, TextNormalization
lazy from packtrain_sql.arrow.value_checks import ValueChecks, create_rejection
lazy from packtrain_sql.arrow.write_tags import allows_rounding
lazy from packtrain_sql.postgres import type_mapping
lazy from packtrain_sql.postgres.replacement import ensure_isolated_delete
lazy from packtrain_sql.postgres.sequences import SequenceTracker
lazy from packtrain_sql.postgres.table_definition import Column, TableDefinition

_LONG_IDENTIFIERS = """
    SELECT identifier, current_setting('max_identifier_length')
    FROM json_array_elements_text(?::text::json) AS identifier
    WHERE identifier::name::text != identifier
"""
_ALTERED_VALUE = """
    SELECT value FROM json_array_elements_text(?::text::json) AS value
    WHERE {condition} LIMIT 1
"""


class BasePostgresSession(BaseSession):
    """The base class of the sessions on PostgreSQL."""

    syntax = SYNTAX

    def __init__(self, *, read_only: bool) -> None:
        super().__init__(read_only=read_only)
        self._definitions: dict[str, TableDefinition] = {}
        """The tables that the open transaction has looked up, by quoted name."""
        self._versioned_definitions: dict[str, tuple[str, TableDefinition]] = {}
        """The last definition of each table, after its `catalog.TABLE_VERSION` at that time."""
        self._may_have_altered_tables = False
        self._sequences: SequenceTracker | None = None

    async def _fetch_definition(self, table: str) -> TableDefinition | None:
        name = self.quote_table(table)
        self._definitions.pop(name, None)
        versions = (await self._execute_sql(catalog.TABLE_VERSION, name)).values
        if not versions:
            return None
        ((version,),) = versions
        cached_version, definition = self._versioned_definitions.get(name, (None, None))
        if definition is None or cached_version != version:
            result = await self._execute_sql(catalog.TABLE_DEFINITION, name)
            if not result.values:
                return None
            definition = TableDefinition.parse(name, result.values[0][0])
            self._versioned_definitions[name] = (version, definition)
        if self._transaction_depth:
            self._definitions[name] = definition
        return definition

    async def _get_definition(self, table: str) -> TableDefinition:
        """Return the definition of `table`, which is cached for the open transaction."""
        name = self.quote_table(table)
        definition = self._definitions.get(name) or await self._fetch_definition(table)
        if definition is None:
            raise MissingTableError(f"there is no table {name}")
        return definition

    async def _execute_user_statement(self, statement: Statement) -> list[QueryResult]:
        self._definitions.clear()
        if not (statement.changes_rows or statement.only_reads):
            self._versioned_definitions.clear()
        if not statement.changes_rows:
            self._may_have_altered_tables = True
        return await super()._execute_user_statement(statement)

    async def commit(self) -> None:
        self._definitions.clear()
        self._may_have_altered_tables = False
        await super().commit()

    async def end_attempt(self, *, keep: bool) -> None:
        if not keep:
            if self._sequences:
                self._sequences.clear()
            if self._may_have_altered_tables or self._transaction_depth == 1:
                self._definitions.clear()
        await super().end_attempt(keep=keep)

    async def get_default_sources(self, table: str) -> dict[str, DefaultSource]:
        definition = await self._fetch_definition(table)
        columns = definition.columns.values() if definition else ()
        return {column.name: column.default_source for column in columns if column.default_source}

    async def get_normalized_columns(self, table: str) -> dict[str, TextNormalization]:
        definition = await self._fetch_definition(table)
        columns = definition.columns.values() if definition else ()
        return {column.name: column.normalization for column in columns if column.normalization}

    async def lock_table(self, table: str) -> None:
        await table_locks.lock_table(self._execute_sql, self.quote_table(table), self.pause)

    async def check_write(
        self, table: str, columns: Sequence[str], *, create: bool = False
    ) -> None:
        if create:
            await self._reject_long_identifiers(table, columns)
        else:
            (await self._get_definition(table)).ensure_writable(columns)

    async def create_table(self, table: str, schema: pa.Schema, keys: Sequence[str] = ()) -> None:
        await self._reject_long_identifiers(table, schema.names)
        self._may_have_altered_tables = True
        self._definitions.clear()  # the new table may hide one later on the search path
        await super().create_table(table, schema, keys)

    async def _reject_long_identifiers(self, table: str, column_names: Sequence[str]) -> None:
        identifiers = [*self.syntax.split_table_name(table), *column_names]
        result = await self._execute_sql(_LONG_IDENTIFIERS, json.dumps(identifiers))
        if result.values:
            identifier, max_bytes = result.values[0]
            raise DatabaseError(
                f"cannot create {table}: PostgreSQL would truncate the name '{identifier}' to "
                f"{max_bytes} bytes; give it a shorter name"
            )

    async def delete_all_rows(self, table: str) -> None:
        async with self._ensure_write_transaction():
            await ensure_isolated_delete(self._execute_sql, self.quote_table(table))
            await super().delete_all_rows(table)

    async def _prepare_write(self, table: str, batch: pa.RecordBatch) -> TableDefinition:
        """Reject any value of `batch` that `table` would alter, and return its definition."""
        definition = await self._get_definition(table)
        definition.ensure_writable(batch.schema.names)
        await self._check_values(definition, batch)
        self._record_sequence_values(definition, batch)
        return definition

    def _record_sequence_values(self, definition: TableDefinition, batch: pa.RecordBatch) -> None:
        self._sequences = self._sequences or SequenceTracker(self._execute_sql)
        self._sequences.record_batch(definition, batch)

    async def _check_values(self, definition: TableDefinition, batch: pa.RecordBatch) -> None:
        """Raise `RejectedRowError` if the table of `definition` would alter a value of `batch`."""
        if checks := ValueChecks(batch, definition.limits):
            await self._thread.run_if_large(batch.nbytes, checks.run)
        for field in batch.schema:
            column = definition.columns[field.name]
            condition = type_mapping.build_alteration_condition("value", column.type)
            if condition and not allows_rounding(field):
                await self._check_on_server(column, batch[field.name], condition)

    async def _check_on_server(self, column: Column, values: pa.Array, condition: str) -> None:
        """Raise `RejectedRowError` if any `value` of `values` meets the SQL `condition`."""
        texts = await self._thread.run(_to_json_array, values)
        try:
            result = await self._execute_sql(_ALTERED_VALUE.format(condition=condition), texts)
        except RejectedRowError as error:
            error.column = error.column or column.name
            raise
        if result.values:
            raise create_rejection(column.name, column.type.declaration, result.values[0][0])

    async def _advance_sequences(self) -> None:
        """Call this once the server has accepted the rows that `_prepare_write` was given."""
        if self._sequences:
            await self._sequences.advance_sequences()


def _to_json_array(values: pa.Array) -> str:
    return json.dumps(values.cast(pa.string()).unique().to_pylist())
