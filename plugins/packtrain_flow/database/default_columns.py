"""Inserts that omit the columns that a table fills itself: identities and columns with defaults."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import join_text
from packtrain_sql.arrow.scalars import to_string_scalar
from packtrain_sql.session.interface import Rejections, SqlSession

_IDENTITY_SOURCES = ("identity", "sequence")
_DEFAULT_SOURCES = ("default", "sequence")


class TableInserter:
    """Inserts rows into `table` through `session`."""

    def __init__(self, session: SqlSession, table: str) -> None:
        self._session = session
        self._table = table
        self._generated_columns: list[str] = []
        self._default_columns: list[str] = []
        self._needs_identity_insert = False

    async def configure(
        self,
        column_names: Sequence[str],
        identity: Literal["keep", "generate"] | None,
        default_for_null: bool,
    ) -> None:
        """Find the `column_names` to which the settings `identity` and `default_for_null` apply."""
        if not identity and not default_for_null:
            return
        kinds = await self._session.get_default_sources(self._table)
        identity_columns = [name for name in column_names if kinds.get(name) in _IDENTITY_SOURCES]
        if identity == "generate":
            self._generated_columns = identity_columns
        elif identity == "keep" and identity_columns:
            # The other databases accept explicit identity values in a load.
            self._needs_identity_insert = self._session.dialect == "mssql"
        if default_for_null:
            self._default_columns = [
                name for name in column_names if kinds.get(name) in _DEFAULT_SOURCES
            ]

    async def insert(self, rows: pa.RecordBatch) -> None:
        """Insert `rows`, omitting generated identities and the NULLs that defaults replace."""
        async with self._allow_identity_insert():
            await self._insert_groups(rows)

    @asynccontextmanager
    async def _allow_identity_insert(self) -> AsyncIterator[None]:
        if not self._needs_identity_insert:
            yield
            return
        statement = f"SET IDENTITY_INSERT {self._session.quote_table(self._table)}"
        await self._session.execute(f"{statement} ON")
        try:
            yield
        finally:
            await self._session.execute(f"{statement} OFF")

    async def insert_valid_rows(self, rows: pa.RecordBatch) -> Rejections | None:
        """Call the session's `insert_valid_rows`, or return None if `rows` need several inserts."""
        has_defaults = any(rows[name].null_count for name in self._default_columns)
        names = [name for name in rows.schema.names if name not in self._generated_columns]
        if has_defaults or not names:
            return None
        async with self._allow_identity_insert():
            return await self._session.insert_valid_rows(self._table, rows.select(names))

    async def _insert_groups(self, rows: pa.RecordBatch) -> None:
        for group, omitted_names in self._group_by_omitted_columns(rows):
            names = [name for name in group.schema.names if name not in omitted_names]
            if names:
                await self._session.stream_insert(self._table, group.select(names))
                continue
            table = self._session.quote_table(self._table)
            for _ in range(len(group)):
                await self._session.execute(f"INSERT INTO {table} DEFAULT VALUES")

    def _group_by_omitted_columns(
        self, rows: pa.RecordBatch
    ) -> Iterator[tuple[pa.RecordBatch, list[str]]]:
        """Yield each group of `rows` that omits the same columns, with their names."""
        names = [name for name in self._default_columns if rows[name].null_count]
        if not names:
            yield rows, self._generated_columns
            return
        # A row's pattern has one character for each of `names`, which is "-" for NULL.
        flags = [
            pc.if_else(rows[name].is_null(), to_string_scalar("-"), to_string_scalar("+"))
            for name in names
        ]
        patterns = join_text(*flags)
        for pattern in patterns.unique():
            null_names = [
                name for name, flag in zip(names, str(pattern), strict=True) if flag == "-"
            ]
            yield rows.filter(pc.equal(patterns, pattern)), self._generated_columns + null_names
