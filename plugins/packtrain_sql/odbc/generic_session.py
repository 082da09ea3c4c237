"""The ODBC session for a database of which only the driver's metadata is known."""

from collections.abc import Sequence
from functools import partial

import pyodbc
lazy import pyarrow as pa

from packtrain.model.package import Isolation
from packtrain_sql.dialect import Dialect
from packtrain_sql.errors import MissingTableError
from packtrain_sql.odbc import catalog
from packtrain_sql.odbc.queries import Column, describe_query, wrap_query
from packtrain_sql.odbc.session import OdbcSession
from packtrain_sql.script.splitter import Statement
from packtrain_sql.session.interface import CascadingKey, TextNormalization
lazy from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type
lazy from packtrain_sql.arrow.spool import Spool
lazy from packtrain_sql.odbc import row_conversion, type_mapping


class GenericOdbcSession(OdbcSession):
    """A session that uses only standard SQL, and maps types by `type_mapping`."""

    syntax = Dialect()

    def __init__(self, connection: pyodbc.Connection, *, read_only: bool) -> None:
        super().__init__(connection, read_only=read_only)
        self._columns_by_table: dict[tuple[str, int], list[Column]] = {}
        """The tables that the open transaction has written to, by name and schema version."""

    async def _begin(self, isolation: Isolation | None) -> None:
        self._columns_by_table.clear()
        await super()._begin(isolation)

    def _split_table_name(self, table: str) -> list[str]:
        return self.syntax.split_table_name(table)

    def _read_columns(self, query: Statement, cursor: pyodbc.Cursor) -> list[Column]:
        empty_query = wrap_query("SELECT * FROM", query, "packtrain_rows WHERE 1 = 0")
        return describe_query(empty_query, cursor)

    async def _describe_columns(self, query: Statement) -> list[Column]:
        async with self._roll_back_on_exit():
            return await self._call_with_cursor(partial(self._read_columns, query))

    async def _describe_query(self, query: Statement) -> pa.Schema:
        return pa.schema(map(type_mapping.to_arrow_field, await self._describe_columns(query)))

    async def _spool_query(self, query: Statement, spool: Spool) -> None:
        schema = await self._describe_query(query)
        await self._call_with_cursor(
            partial(row_conversion.spool_query, query, schema, type_mapping.to_arrow_array, spool)
        )

    async def _describe_table(self, table: str) -> list[Column]:
        query = Statement((f"SELECT * FROM {self.quote_table(table)}",))
        columns = await self._describe_columns(query)
        type_names = await self._call_with_cursor(
            partial(catalog.find_type_names, self._split_table_name(table))
        )
        return [column._replace(type_name=type_names.get(column.name, "")) for column in columns]

    async def get_normalized_columns(self, table: str) -> dict[str, TextNormalization]:
        try:
            columns = await self._describe_table(table)
        except MissingTableError:
            return {}
        return {
            column.name: normalization
            for column in columns
            if (normalization := type_mapping.get_normalization(column))
        }

    async def _check_batch(self, table: str, batch: pa.RecordBatch) -> None:
        key = (table, self._schema_version)
        if key not in self._columns_by_table:
            self._columns_by_table[key] = await self._describe_table(table)
        await self._thread.run(type_mapping.check_values, batch, self._columns_by_table[key])

    async def _get_new_column_types(self, schema: pa.Schema, keys: Sequence[str]) -> list[str]:
        uuid_type = None
        if LogicalType.UUID in map(get_logical_type, schema):
            uuid_type = await self._call_with_cursor(catalog.find_uuid_type)
        return [
            type_mapping.get_column_type(field, self.syntax, uuid_type, is_key=field.name in keys)
            for field in schema
        ]

    async def _find_cascading_keys(self, table: str) -> list[CascadingKey]:
        return await self._call_with_cursor(
            partial(catalog.find_cascading_keys, self.syntax, self._split_table_name(table))
        )
