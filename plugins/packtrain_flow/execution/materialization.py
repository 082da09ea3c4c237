"""Presents the rows of a step as a table for DuckDB, either buffered or as they arrive."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Generator, Iterator
from concurrent.futures import Future

import pyarrow as pa

from packtrain_flow.data.batch import Batch, RowSequence
from packtrain_flow.execution.batch_queue import BatchQueue
from packtrain_flow.execution.memory_reservation import MemoryReservation
from packtrain_flow.execution.step_context import StepContext
from packtrain_sql.arrow.precise_times import get_storage, get_storage_type
from packtrain_sql.arrow.spool import Spool

_UNRESERVED_BYTES = 16 << 20
# Sorting or indexing rows in memory needs a contiguous copy of them, and their encoded keys.
_WORKING_MEMORY_FACTOR = 3
_MAX_ARRAY_BYTES = (1 << 31) - 1


class SqlColumns:
    """Maps batches of `schema` to the columns of a table.

    They are `c0`, `c1`, ..., so that no name needs quoting, followed by `origin` and `position`,
    the row's number in order of arrival.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._positions = RowSequence()
        columns = {
            f"c{index}": get_storage_type(column_type)
            for index, column_type in enumerate(schema.types)
        }
        self._table_schema = pa.schema({**columns, "origin": pa.int64(), "position": pa.int64()})

    def get_sql_name(self, name: str) -> str:
        """Return the table's name for the column `name` of `schema`."""
        return f"c{self.schema.get_field_index(name)}"

    def _to_table_rows(self, batch: Batch) -> pa.RecordBatch:
        columns = [get_storage(batch.rows[name]) for name in self.schema.names]
        columns += [batch.origins, self._positions.take(len(batch))]
        return pa.record_batch(columns, schema=self._table_schema)


class MaterializedRows(SqlColumns):
    """Buffers batches of `schema`: in memory while the run's budget allows, and else on disk.

    Without `uses_budget`, all but a small buffer is on disk.
    """

    def __init__(
        self, context: StepContext, schema: pa.Schema, *, uses_budget: bool = True
    ) -> None:
        super().__init__(schema)
        self.byte_count = 0
        self._context = context
        self._uses_budget = uses_budget
        self._reservation = MemoryReservation(context)
        self.spool = Spool(self._table_schema, _UNRESERVED_BYTES, self._reserve_memory)
        context.resources.register(self.spool.close)

    def _reserve_memory(self, byte_count: int) -> bool:
        if self._uses_budget and self._reservation.request_bytes(
            byte_count * _WORKING_MEMORY_FACTOR
        ):
            return True
        self._reservation.close()
        return False

    @property
    def working_bytes(self) -> int:
        """The reserved memory that the buffered rows do not occupy."""
        return max(self._reservation.byte_count - self.byte_count, 0)

    @property
    def can_concatenate(self) -> bool:
        """Whether the rows are in memory, and fit in one batch."""
        return not self.spool.is_spilled and self.byte_count <= _MAX_ARRAY_BYTES

    @property
    def row_bytes(self) -> int:
        """The mean size of a row."""
        return self.byte_count // max(self.spool.row_count, 1)

    @property
    def batch_sql_names(self) -> list[str]:
        """The columns that a query must select for `to_batch`."""
        return [*map(self.get_sql_name, self.schema.names), "origin"]

    def add(self, batch: Batch) -> None:
        """Append the columns of `batch` that are in `schema`. This blocks."""
        rows = self._to_table_rows(batch)
        self.byte_count += rows.nbytes
        self.spool.add(rows)

    async def add_all(self, queue: BatchQueue) -> None:
        """Append the batches of `queue` until it is closed."""
        async for batch in queue:
            await self._context.run_in_thread(self.add, batch)

    def open_scan(self) -> pa.Table | pa.RecordBatchReader:
        """Return the rows for one query. DuckDB skips the unused columns only of a `Table`."""
        reader = self.spool.open_reader()
        return reader if self.spool.is_spilled else reader.read_all()

    async def replay(self) -> AsyncIterator[Batch]:
        """Yield the buffered batches in order of arrival."""
        async for rows in self._context.resources.iterate_in_thread(self._read_spool()):
            yield to_batch(rows, self.schema)

    def _read_spool(self) -> Generator[pa.RecordBatch]:
        yield from self.spool.open_reader()

    def take_all(self) -> Batch:
        """Move all rows into one batch, if `can_concatenate`. This blocks."""
        batches = [to_batch(rows, self.schema) for rows in self.spool.open_reader()]
        self.spool.close()
        return Batch.concatenate(batches or [Batch.create_empty(self.schema)])

    def close(self) -> None:
        """Release the rows and their memory reservation before the flow ends. This blocks."""
        self.spool.close()
        self._reservation.close()


class StreamedRows(SqlColumns):
    """The batches in `backlogs`, which DuckDB reads once, from its own threads, as they arrive."""

    def __init__(
        self, context: StepContext, backlogs: AsyncIterator[list[Batch]], schema: pa.Schema
    ) -> None:
        super().__init__(schema)
        self._resources = context.resources
        self._loop = asyncio.get_running_loop()
        self._backlogs = backlogs
        self._pending_backlog: Future[list[Batch] | None] | None = None
        context.resources.register(self._cancel_read, self._cancel_read)

    def open_reader(self) -> pa.RecordBatchReader:
        """Return the only reader of the rows. It blocks until they arrive."""
        return pa.RecordBatchReader.from_batches(self._table_schema, self._read_batches())

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        while True:
            self._resources.raise_if_interrupted()
            self._pending_backlog = asyncio.run_coroutine_threadsafe(self._receive(), self._loop)
            backlog = self._pending_backlog.result()
            if backlog is None:
                return
            yield from map(self._to_table_rows, backlog)

    async def _receive(self) -> list[Batch] | None:
        return await anext(self._backlogs, None)

    def _cancel_read(self) -> None:
        if self._pending_backlog:
            self._pending_backlog.cancel()


async def buffer_until(
    context: StepContext, event: asyncio.Event, batches: AsyncIterable[Batch], schema: pa.Schema
) -> AsyncIterator[Batch]:
    """Yield `batches` once `event` is set. Buffer them until then, so their source can continue."""
    buffer: MaterializedRows | None = None
    async for batch in batches:
        if event.is_set() and buffer is None:
            yield batch
            continue
        if buffer is None:
            buffer = MaterializedRows(context, schema, uses_budget=False)
        await context.run_in_thread(buffer.add, batch)
    await event.wait()
    if buffer is not None:
        async for batch in buffer.replay():
            yield batch


def to_batch(rows: pa.RecordBatch, schema: pa.Schema) -> Batch:
    """Return a batch from `rows`, which has the columns of `schema` followed by the origin."""
    columns = [rows.column(index).cast(field.type) for index, field in enumerate(schema)]
    return Batch(pa.record_batch(columns, schema=schema), rows.column(len(schema)))
