"""Runs the query of a blocking step in DuckDB, within the run's memory budget."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa
lazy import duckdb

from packtrain.errors import TaskError
from packtrain_flow.data.batch import get_batch_row_limit
from packtrain_flow.execution.materialization import MaterializedRows, SqlColumns, StreamedRows
from packtrain_flow.execution.memory_reservation import MemoryReservation
from packtrain_flow.execution.step_context import StepContext

# A query gets this much even from an exhausted budget, since waiting for memory could deadlock.
_MIN_MEMORY_BYTES = 256_000_000
_MEMORY_BYTES_PER_THREAD = 256_000_000
_MEMORY_BYTES_PER_INPUT_BYTE = 4
# DuckDB cannot estimate the size of a stream, so it must not reorder the sides of a join.
_DISABLED_OPTIMIZERS = "join_order,build_side_probe_side"
_PARTITION_COUNTS = (1, 4, 16, 64, 256, 1024)

type _QueryBuilder = Callable[[duckdb.DuckDBPyConnection], str]
"""Creates the tables of a query in a database, and returns the text of the query."""


class Grouping(NamedTuple):
    """A query with a row of the SQL expressions `keys` and `aggregates` for each group."""

    keys: list[str]
    aggregates: list[str]
    order_by: str
    """Refers to the result's columns by number."""

    def build_select(self, condition: str = "true") -> str:
        """Return the unordered query over the rows of the table `source` that meet `condition`."""
        columns = ", ".join(self.keys + self.aggregates)
        key_list = ", ".join(self.keys) or "()"
        return f"SELECT {columns} FROM source WHERE {condition} GROUP BY {key_list}"

    def add_order(self, select: str) -> str:
        """Return `select` in the order of the groups."""
        return f"{select} ORDER BY {self.order_by}" if self.keys else select


def run_query(
    context: StepContext,
    sql: str,
    tables: Mapping[str, MaterializedRows],
    result_types: Sequence[pa.DataType],
) -> AsyncIterator[pa.RecordBatch]:
    """Yield the result of `sql` over `tables`, with its first columns cast to `result_types`."""

    def build_query(database: duckdb.DuckDBPyConnection) -> str:
        for name, table in tables.items():
            database.register(name, table.open_scan())
        return sql

    result = _read_result(context, build_query, tables.values(), result_types)
    return context.resources.iterate_in_thread(result)


def run_grouped_query(
    context: StepContext,
    table: MaterializedRows | StreamedRows,
    grouping: Grouping,
    result_types: Sequence[pa.DataType],
) -> AsyncIterator[pa.RecordBatch]:
    """Yield the groups of `table`. `result_types` is as in `run_query`.

    DuckDB must be able to spill the aggregates of a `StreamedRows`, which it can read only once.
    """

    def build_query(database: duckdb.DuckDBPyConnection) -> str:
        # The order of the rows affects a sum of floats, and whether a key is 0.0 or -0.0.
        if any(map(pa.types.is_floating, table.schema.types)):
            database.execute("SET threads = 1")
        if isinstance(table, StreamedRows):
            database.register("source", table.open_reader())
            return grouping.add_order(grouping.build_select())
        # DuckDB cannot spill every aggregate, so groups that exceed its memory are partitioned.
        for partition_count in _PARTITION_COUNTS:
            try:
                _create_groups(database, table, grouping, partition_count)
                break
            except duckdb.OutOfMemoryException:
                if not grouping.keys or partition_count == _PARTITION_COUNTS[-1]:
                    raise
        return grouping.add_order("SELECT * FROM result")

    result = _read_result(context, build_query, [table], result_types)
    return context.resources.iterate_in_thread(result)


def _create_groups(
    database: duckdb.DuckDBPyConnection,
    table: MaterializedRows,
    grouping: Grouping,
    partition_count: int,
) -> None:
    for partition in range(partition_count):
        database.register("source", table.open_scan())
        condition = "true"
        if partition_count > 1:
            condition = f"hash({', '.join(grouping.keys)}) % {partition_count} = {partition}"
        target = "INSERT INTO result" if partition else "CREATE OR REPLACE TABLE result AS"
        database.execute(f"{target} {grouping.build_select(condition)}")


def _open_database(
    context: StepContext, tables: Collection[SqlColumns], reservation: MemoryReservation
) -> duckdb.DuckDBPyConnection:
    """Open a database with the memory that `reservation` can obtain for a query of `tables`."""
    buffers = [table for table in tables if isinstance(table, MaterializedRows)]
    working_bytes = sum(buffer.working_bytes for buffer in buffers)
    requested_bytes = sys.maxsize  # the size of a stream is unknown
    if buffers:
        input_bytes = sum(buffer.byte_count for buffer in buffers)
        requested_bytes = _MIN_MEMORY_BYTES + input_bytes * _MEMORY_BYTES_PER_INPUT_BYTE
    reservation.request_bytes(requested_bytes - working_bytes)
    memory_bytes = max(reservation.byte_count + working_bytes, _MIN_MEMORY_BYTES)
    return context.resources.open_duckdb(
        memory_limit=f"{memory_bytes}B",
        threads=min(os.process_cpu_count() or 1, memory_bytes // _MEMORY_BYTES_PER_THREAD),
        disabled_optimizers=_DISABLED_OPTIMIZERS,
    )


def _read_result(
    context: StepContext,
    build_query: _QueryBuilder,
    tables: Collection[SqlColumns],
    result_types: Sequence[pa.DataType],
) -> Generator[pa.RecordBatch]:
    row_bytes = sum(table.row_bytes for table in tables if isinstance(table, MaterializedRows))
    row_limit = get_batch_row_limit(row_bytes)
    try:
        with (
            closing(MemoryReservation(context)) as reservation,
            _open_database(context, tables, reservation) as database,
            database.sql(build_query(database)).to_arrow_reader(row_limit) as result,
        ):
            for rows in result:
                columns = rows.columns
                for index, result_type in enumerate(result_types):
                    columns[index] = columns[index].cast(result_type)
                yield pa.record_batch(columns, names=[str(index) for index in range(len(columns))])
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        raise TaskError(str(error).partition("\n")[0]) from None
