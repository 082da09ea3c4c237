"""The session on PostgreSQL through its ODBC driver, with the type mapping of PostgreSQL."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import pyodbc
lazy import pyarrow as pa

from packtrain.contracts.database_session import Parameters, QueryResult
from packtrain.model.package import Isolation
from packtrain_sql.odbc import postgres_text
from packtrain_sql.odbc.queries import Column, describe_query, wrap_query
from packtrain_sql.odbc.session import OdbcSession
from packtrain_sql.postgres.base_session import BasePostgresSession
from packtrain_sql.script.splitter import Statement
lazy from packtrain_sql.arrow.spool import Spool
lazy from packtrain_sql.odbc import postgres_batches, row_conversion
lazy from packtrain_sql.postgres.result_schema import describe_result
lazy from packtrain_sql.postgres.staging import StagingTable

_BEGIN = re.compile(r"(BEGIN|START)\b")


class PostgresOdbcSession(OdbcSession, BasePostgresSession):
    """Every setting is scoped to a transaction, so that none outlasts a pooled connection."""

    insert_modifier = "OVERRIDING SYSTEM VALUE"

    def __init__(self, connection: pyodbc.Connection, *, read_only: bool) -> None:
        super().__init__(connection, read_only=read_only)
        self._has_script_transaction = False
        """Whether a script has started a transaction on a `read_only` connection."""
        self._has_text_booleans: bool | None = None

    async def _begin(self, isolation: Isolation | None) -> None:
        await super()._begin(None)  # the driver would set the isolation level for the session
        modes = []
        if isolation:
            modes.append(f"ISOLATION LEVEL {isolation.replace('_', ' ')}")
        if self._read_only:
            modes.append("READ ONLY")
        # Until a statement has run, an error makes the driver roll back savepoints too.
        sql = f"SET TRANSACTION {' '.join(modes)}" if modes else "SHOW transaction_isolation"
        await self._execute_sql(sql)

    async def execute(
        self, query: str, parameters: Parameters = (), *, first: bool = False
    ) -> QueryResult:
        try:
            return await super().execute(query, parameters, first=first)
        finally:
            self._has_script_transaction = False

    async def _execute_user_statement(self, statement: Statement) -> list[QueryResult]:
        """On a `read_only` connection, run every statement in a read-only transaction."""
        if self._read_only and self._is_transaction_control(statement):
            self._has_script_transaction = await self._has_open_transaction(statement)
            if _BEGIN.match(statement.code):
                statement = statement._replace(parts=(f"{statement.text}\nREAD ONLY",))
            return await super()._execute_user_statement(statement)
        async with self._restrict_to_reads():
            return await super()._execute_user_statement(statement)

    async def _fetch_all_results(self, statement: Statement) -> list[QueryResult]:
        columns = await self._describe_columns(statement) if statement.only_reads else []
        text_flags = [column.python_type in postgres_text.TIME_TYPES for column in columns]
        if not any(text_flags):
            return await super()._fetch_all_results(statement)
        result = await self._execute_statement(
            postgres_text.build_text_query(statement, text_flags)
        )
        rows = await self._thread.run(postgres_text.parse_times, result.values, columns)
        return [QueryResult(tuple(column.name for column in columns), rows, None)]

    async def _describe_columns(self, query: Statement) -> list[Column]:
        empty_query = wrap_query("SELECT * FROM", query, "AS query LIMIT 0")
        return await self._call_with_cursor(partial(describe_query, empty_query))

    async def table_schema(self, table: str) -> pa.Schema | None:
        async with self._roll_back_on_exit():
            definition = await self._fetch_definition(table)
            if definition is None:
                return None
            return await self._apply_boolean_setting(definition.to_schema())

    async def _apply_boolean_setting(self, schema: pa.Schema) -> pa.Schema:
        """Return `schema` with text for Booleans, unless the driver has `BoolsAsChar=0`."""
        if pa.bool_() in schema.types and self._has_text_booleans is None:
            ((value,),) = (await self._execute_sql("SELECT true")).values
            self._has_text_booleans = isinstance(value, str)
        if not self._has_text_booleans:
            return schema
        return pa.schema(
            field.with_type(pa.string()) if field.type == pa.bool_() else field for field in schema
        )

    async def _describe_query(self, query: Statement) -> pa.Schema:
        schema, _ = await self._plan_read(query)
        return schema

    async def _plan_read(self, query: Statement) -> tuple[pa.Schema, Statement]:
        """Return the schema of `query`, and the query for `postgres_batches.to_arrow_array`."""

        async def run_query(sql: str) -> QueryResult:
            return await self._execute_statement(Statement((sql,), query.values))

        async with self._roll_back_on_exit():
            columns = await self._describe_columns(query)
            type_query = postgres_text.build_type_query(query, len(columns))
            (type_ids,) = (await self._execute_statement(type_query)).values
            schema, sql = await describe_result(
                query.text,
                [column.name for column in columns],
                type_ids,
                list(map(postgres_batches.get_modifier, columns)),
                run_command=self._execute_sql,
                run_query=run_query,
            )
            schema = await self._apply_boolean_setting(schema)
        text_flags = list(map(postgres_batches.is_read_as_text, schema))
        return schema, postgres_text.build_text_query(Statement((sql,), query.values), text_flags)

    async def _spool_query(self, query: Statement, spool: Spool) -> None:
        schema, text_query = await self._plan_read(query)
        convert_column = postgres_batches.to_arrow_array
        async with self._restrict_to_reads():
            await self._call_with_cursor(
                partial(row_conversion.spool_query, text_query, schema, convert_column, spool)
            )

    @asynccontextmanager
    async def _restrict_to_reads(self) -> AsyncIterator[None]:
        """On a `read_only` connection, run the block in a transaction if none is open."""
        if not self._read_only or self._has_script_transaction:
            yield
            return
        async with self._ensure_transaction():
            yield

    async def _check_batch(self, table: str, batch: pa.RecordBatch) -> None:
        await self._prepare_write(table, batch)

    async def _insert_batch(self, table: str, batch: pa.RecordBatch) -> None:
        await super()._insert_batch(table, batch)
        await self._advance_sequences()

    async def _upsert_batch(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        await super()._upsert_batch(table, batch, keys)
        await self._advance_sequences()

    @asynccontextmanager
    async def _stage_rows(self, table: str, batch: pa.RecordBatch) -> AsyncIterator[str]:
        definition = await self._get_definition(table)
        await self._check_values(definition, batch)
        staging_table = StagingTable(definition, batch.schema)
        await self._execute_sql(staging_table.build_reset())
        writer = self._create_writer(staging_table.name)
        await self._call_with_cursor(partial(writer.insert, staging_table.add_row_index(batch)))
        yield staging_table.name
