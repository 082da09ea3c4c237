"""Runs an aggregation with the fastest algorithm that its functions and its size allow."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from packtrain_flow.data.batch import BATCH_ROWS, Batch, RowSequence
from packtrain_flow.execution.materialization import MaterializedRows, StreamedRows
from packtrain_flow.execution.queries import Grouping, run_grouped_query
from packtrain_flow.execution.step_context import StepContext
from packtrain_flow.steps.aggregate.partial_groups import ColumnFunction, can_overflow, group_rows

_PART_BYTES = 24 << 20
# More groups than this go to DuckDB, which can spill them.
_MAX_MERGED_BYTES = 24 << 20


class Aggregation(NamedTuple):
    """Groups the columns `input_schema` by `keys`, into sorted rows of `schema`."""

    input_schema: pa.Schema
    keys: Sequence[pa.Field]
    measures: Sequence[ColumnFunction]
    schema: pa.Schema
    grouping: Grouping
    """The SQL for `keys` and `measures`."""
    hidden_key_count: int
    """The number of leading columns of the result of `grouping` that are not in `schema`."""

    def group_part(self, rows: pa.Table) -> pa.Table:
        """Return the partial groups of `rows`. This blocks."""
        return group_rows(rows, self.keys, self.measures, self.schema)


async def aggregate_in_sql(
    context: StepContext, aggregation: Aggregation
) -> AsyncIterator[pa.RecordBatch]:
    """Yield the groups of the step's input, which is buffered only if DuckDB may need it twice."""
    can_spill = all(_can_spill(function, field) for function, field in aggregation.measures)
    if context.is_optimized and can_spill and not aggregation.hidden_key_count:
        backlogs = context.inputs[0].iterate_backlogs(_PART_BYTES)
        stream = StreamedRows(context, backlogs, aggregation.input_schema)
        async for rows in _query_groups(context, aggregation, stream):
            yield rows
        return
    buffer = MaterializedRows(context, aggregation.input_schema)
    await buffer.add_all(context.inputs[0])
    async for rows in _query_groups(context, aggregation, buffer):
        yield rows
    await context.run_in_thread(buffer.close)


async def aggregate_in_parts(
    context: StepContext, aggregation: Aggregation, merge: Aggregation
) -> AsyncIterator[pa.RecordBatch]:
    """Yield the groups of the step's input. `merge` combines the groups of its parts."""
    parts = _group_parts(context, aggregation)
    groups = pa.Table.from_batches([], aggregation.schema)
    async for part in parts:
        groups = pa.concat_tables([groups, part])
        if groups.nbytes > 2 * _MAX_MERGED_BYTES:
            groups = await context.run_in_thread(merge.group_part, groups)
            if groups.nbytes > _MAX_MERGED_BYTES:
                break
    else:
        sorted_groups = await context.run_in_thread(_merge_and_sort, groups, merge)
        if sorted_groups is not None:
            for rows in sorted_groups.to_batches(BATCH_ROWS):
                yield rows
            return
    stream = StreamedRows(context, _to_backlogs(groups, parts), merge.input_schema)
    async for rows in _query_groups(context, merge, stream):
        yield rows


async def _group_parts(context: StepContext, aggregation: Aggregation) -> AsyncIterator[pa.Table]:
    """Yield the groups of each `_PART_BYTES` of the step's input."""
    batches: list[pa.RecordBatch] = []
    byte_count = 0
    async for backlog in context.inputs[0].iterate_backlogs(_PART_BYTES):
        batches += [batch.rows.select(aggregation.input_schema.names) for batch in backlog]
        byte_count += sum(batch.byte_count for batch in backlog)
        if byte_count >= _PART_BYTES:
            yield await context.run_in_thread(
                aggregation.group_part, pa.Table.from_batches(batches)
            )
            batches = []
            byte_count = 0
    if batches:
        yield await context.run_in_thread(aggregation.group_part, pa.Table.from_batches(batches))


def _merge_and_sort(groups: pa.Table, merge: Aggregation) -> pa.Table | None:
    """Return the final groups, or None if DuckDB must check their sums for an overflow."""
    if can_overflow(groups, merge.measures):
        return None
    sort_keys = [(index, "ascending", "at_start") for index in range(len(merge.keys))]
    return merge.group_part(groups).sort_by(sort_keys)


async def _to_backlogs(
    first_part: pa.Table, later_parts: AsyncIterator[pa.Table]
) -> AsyncIterator[list[Batch]]:
    row_sequence = RowSequence()
    part: pa.Table | None = first_part
    while part is not None:
        yield [row_sequence.create_batch(rows) for rows in part.to_batches()]
        part = await anext(later_parts, None)


async def _query_groups(
    context: StepContext, aggregation: Aggregation, source: MaterializedRows | StreamedRows
) -> AsyncIterator[pa.RecordBatch]:
    schema = aggregation.schema
    hidden_key_count = aggregation.hidden_key_count
    result_types = schema.types[:hidden_key_count] + schema.types
    async for result in run_grouped_query(context, source, aggregation.grouping, result_types):
        yield pa.record_batch(result.columns[hidden_key_count:], schema=schema)


def _can_spill(function: str, field: pa.Field | None) -> bool:
    """Return whether DuckDB's state for `function` has a fixed size, so that it can spill it."""
    if field is None or function in ("count", "sum", "avg"):
        return True
    if function == "count_distinct":
        return False
    return bool(pa.types.is_primitive(field.type) or pa.types.is_decimal(field.type))
