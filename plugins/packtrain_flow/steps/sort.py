"""The `sort` and `merge` steps."""

from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.data.batch import Batch
from packtrain_flow.data.keys import ConsecutiveKeyDetector
from packtrain_flow.execution.materialization import MaterializedRows, to_batch
from packtrain_flow.execution.queries import run_query
from packtrain_flow.execution.step_context import MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType, get_raw_setting
from packtrain_flow.steps.sort_keys import SortSpec, SqlOrdering
from packtrain_flow.steps.union import ConcatenatedInputs, Union

DUPLICATES = "duplicates"


class Sort(StepType, SortSpec):
    """Sorts stably by `by`, with NULL as the smallest value.

    With `unique`, a row with the same key as an earlier one goes to the output `duplicates`.
    """

    unique: bool = False

    @classmethod
    def get_outputs(cls, raw_settings: Any) -> Mapping[str, bool]:
        if get_raw_setting(raw_settings, "unique"):
            return {MAIN: False, DUPLICATES: False}
        return {MAIN: False}

    async def plan(self, context: StepContext) -> StepPlan:
        sorter = _Sorter(self, context)
        outputs = {MAIN: sorter.schema, DUPLICATES: sorter.schema}
        if len(context.inputs) > 1:  # converting any column to the common type can fail
            return StepPlan(outputs, sorter.run)
        return StepPlan(outputs, sorter.run, required_columns=sorter.key_names)


class Merge(Sort, Union):
    """Sorts the rows of all its `inputs`, which need not be sorted themselves."""

    short_form = None


class _Sorter:
    """Buffers all inputs of the step, and sorts them in DuckDB."""

    def __init__(self, settings: Sort, context: StepContext) -> None:
        self._settings = settings
        self._context = context
        self._inputs = ConcatenatedInputs(context)
        self.schema = self._inputs.schema
        self.key_names = SqlOrdering(settings, context, self.schema, str).column_names
        self._consecutive_keys = ConsecutiveKeyDetector()

    async def run(self) -> None:
        context = self._context
        buffer = MaterializedRows(context, context.prune_schema(self.schema, self.key_names))
        await self._inputs.drain(partial(context.run_in_thread, buffer.add))
        if context.is_optimized and buffer.can_concatenate:
            await self._sort_positions(buffer)
        else:
            async for rows in self._select(buffer, buffer.batch_sql_names, buffer.schema.types):
                await self._emit(to_batch(rows, buffer.schema), rows)
        await context.run_in_thread(buffer.close)

    async def _sort_positions(self, buffer: MaterializedRows) -> None:
        """Sort only the keys, and gather the rows in Arrow, which is faster than moving them."""
        context = self._context
        all_rows: Batch | None = None
        async for result in self._select(buffer, ["position - 1"], []):
            if all_rows is None:  # DuckDB has read the whole buffer by its first result
                all_rows = await context.run_in_thread(buffer.take_all)
            await self._emit(await context.run_in_thread(all_rows.take, result.column(0)), result)

    def _select(
        self, buffer: MaterializedRows, columns: list[str], result_types: list[pa.DataType]
    ) -> AsyncIterator[pa.RecordBatch]:
        """Yield `columns` of the sorted rows. With `unique`, the sort keys follow them."""
        ordering = SqlOrdering(self._settings, self._context, self.schema, buffer.get_sql_name)
        if self._settings.unique:
            columns = columns + ordering.keys
        order_by = ", ".join([*ordering.terms, "position"])
        sql = f"SELECT {', '.join(columns)} FROM buffered ORDER BY {order_by}"
        return run_query(self._context, sql, {"buffered": buffer}, result_types)

    async def _emit(self, batch: Batch, result: pa.RecordBatch) -> None:
        """Emit `batch`, which has one row for each row of the `result` of `_select`."""
        outputs: OutputBatches = {MAIN: batch}
        if self._settings.unique and len(batch):
            keys = result.columns[-len(self.key_names) :]
            outputs = await self._context.run_in_thread(self._route_duplicates, batch, keys)
        await self._context.emit(outputs)

    def _route_duplicates(self, batch: Batch, keys: list[pa.Array]) -> OutputBatches:
        is_duplicate = self._consecutive_keys.find_repeats(keys, len(batch))
        return {MAIN: batch.filter(pc.invert(is_duplicate)), DUPLICATES: batch.filter(is_duplicate)}
