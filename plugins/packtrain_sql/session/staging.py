"""The operations that let the database compare or convert values, through a staging table."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

lazy import pyarrow as pa

from packtrain_sql.script import sql_builder
from packtrain_sql.script.sql_builder import ROW_INDEX_COLUMN
from packtrain_sql.session.transactions import Transactional
lazy from packtrain_sql.arrow.batches import get_type_kind

_STAGING_TABLE = "packtrain_stage"


class StagingSession(Transactional):
    """Implements upserts, key grouping and round trips on `_stage_rows`."""

    @abstractmethod
    async def _insert_batch(self, table: str, batch: pa.RecordBatch) -> None:
        """Insert the non-empty `batch` into `table`. A transaction is open."""

    @asynccontextmanager
    async def _stage_rows(self, table: str, batch: pa.RecordBatch) -> AsyncIterator[str]:
        """Yield the SQL name of a temporary table that contains `batch`. A transaction is open.

        Its columns have the types of those of `table`, and `ROW_INDEX_COLUMN` counts from 0.
        """
        await self._execute_sql(f"DROP TABLE IF EXISTS {_STAGING_TABLE}")  # left by an error
        await self._create_staging_table(_STAGING_TABLE, table, batch.schema.names)
        indexed_batch = batch.append_column(ROW_INDEX_COLUMN, pa.arange(0, len(batch)))
        await self._insert_staged_rows(_STAGING_TABLE, indexed_batch)
        yield _STAGING_TABLE
        await self._execute_sql(f"DROP TABLE {_STAGING_TABLE}")

    async def _create_staging_table(self, name: str, table: str, columns: Sequence[str]) -> None:
        """Create the temporary table `name`, whose `columns` behave as those of `table`."""
        target = self.quote_table(table)
        await self._execute_sql(
            sql_builder.build_create_staging_table(self.syntax, name, target, columns)
        )

    async def _insert_staged_rows(self, staging_table: str, batch: pa.RecordBatch) -> None:
        await self._insert_batch(staging_table, batch)

    async def _upsert_batch(self, table: str, batch: pa.RecordBatch, keys: Sequence[str]) -> None:
        """Upsert `batch`, in which no two rows have identical `keys`. A transaction is open."""
        may_have_duplicates = await self._can_differing_keys_be_equal(table, batch.select(keys))
        async with self._stage_rows(table, batch) as staging_table:
            if may_have_duplicates:
                await self._execute_sql(
                    sql_builder.build_delete_superseded(self.syntax, staging_table, keys)
                )
            await self.lock_table(table)
            await self._merge_staged_rows(staging_table, table, batch.schema.names, keys)

    async def _can_differing_keys_be_equal(self, table: str, keys: pa.RecordBatch) -> bool:
        """Return True if `keys` has text that `table` collates, normalizes or parses."""
        text_keys = {
            field.name.lower() for field in keys.schema if get_type_kind(field) == "string"
        }
        if not text_keys:
            return False
        normalized_columns = await self.get_normalized_columns(table)
        return any(
            column.name in normalized_columns or column.type != pa.string()
            for column in await self.table_schema(table) or ()
            if column.name.lower() in text_keys
        )

    async def _merge_staged_rows(
        self, staging_table: str, table: str, columns: Sequence[str], keys: Sequence[str]
    ) -> None:
        """Upsert `columns` of `staging_table`, which has one row for each key, into `table`."""
        target = self.quote_table(table)
        for sql in sql_builder.build_merge(self.syntax, staging_table, target, columns, keys):
            await self._execute_sql(sql)

    async def group_equal_keys(self, table: str, batch: pa.RecordBatch) -> list[int]:
        if not batch.num_rows:
            return []
        keys = batch.schema.names
        async with self._ensure_write_transaction(), self._stage_rows(table, batch) as staged:
            partition = sql_builder.join_columns(self.syntax, keys)
            groups = await self._read_staged_rows(
                f"min({ROW_INDEX_COLUMN}) OVER (PARTITION BY {partition}) AS first_index", staged
            )
        first_indices: list[int] = groups.column(0).to_pylist()
        return first_indices

    async def round_trip_values(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not batch.num_rows:
            return batch
        async with self._ensure_write_transaction(), self._stage_rows(table, batch) as staged:
            columns = sql_builder.join_columns(self.syntax, batch.schema.names)
            return await self._read_staged_rows(columns, staged)

    async def _read_staged_rows(self, select_list: str, staging_table: str) -> pa.RecordBatch:
        """Return `select_list` for each row of the non-empty `staging_table`, in order."""
        query = f"SELECT {select_list} FROM {staging_table} ORDER BY {ROW_INDEX_COLUMN}"
        cursor = await self.open_cursor(query)
        batches = []
        try:
            while (batch := await self.fetch(cursor, 1 << 16)) is not None:
                batches.append(batch)
        finally:
            await self.close_cursor(cursor)
        return pa.concat_batches(batches)
