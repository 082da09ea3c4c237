"""The `union` step."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from packtrain_flow.data.batch import Batch
from packtrain_flow.data.columns import NonEmptyNames, match_names, merge_fields
from packtrain_flow.data.type_conversion import ColumnConversion, convert_columns
from packtrain_flow.execution.batch_queue import BatchQueue
from packtrain_flow.execution.coroutines import run_concurrently
from packtrain_flow.execution.materialization import buffer_until
from packtrain_flow.execution.step_context import MAIN, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType, get_raw_setting
from packtrain_flow.files import to_data_type


class Union(StepType):
    """Emits all rows of the first of its `inputs`, then all of the second, and so on."""

    short_form: ClassVar[str | None] = "inputs"
    takes_input = False

    inputs: NonEmptyNames

    @classmethod
    def get_extra_inputs(cls, raw_settings: Any) -> list[Any]:
        inputs = raw_settings  # the short form
        if isinstance(raw_settings, dict | Union):
            inputs = get_raw_setting(raw_settings, "inputs")
        if isinstance(inputs, list | tuple):
            return list(inputs)
        return [inputs] if inputs else []

    async def plan(self, context: StepContext) -> StepPlan:
        inputs = ConcatenatedInputs(context)

        async def run() -> None:
            await inputs.drain(lambda batch: context.emit({MAIN: batch}))

        return StepPlan({MAIN: inputs.schema}, run)


class ConcatenatedInputs:
    """The inputs of `context` in sequence, converted to one `schema`.

    Columns are matched by name, and are NULL for the rows of an input that lacks them.
    """

    def __init__(self, context: StepContext) -> None:
        self._context = context
        fields_by_name = _group_fields_by_name(context.inputs)
        output_fields = []
        for name, fields in fields_by_name.items():
            with context.collect_errors():
                output_fields.append(merge_fields(name, list(fields.values())))
        context.raise_collected_errors()
        self.schema = pa.schema(output_fields)
        self._conversions: dict[BatchQueue, list[ColumnConversion]] = {
            queue: [] for queue in context.inputs
        }
        for name, fields in fields_by_name.items():
            data_type = to_data_type(self.schema.field(name).type)
            for queue, field in fields.items():
                self._conversions[queue].append(ColumnConversion(field.name, name, data_type))

    async def drain(self, consume: Callable[[Batch], Awaitable[None]]) -> None:
        """Call `consume` for every batch, one input after another.

        Later inputs are buffered meanwhile, since they may share a source with an earlier one.
        """
        context = self._context
        if len(context.inputs) == 1:  # it already has the columns of `schema`
            async for batch in context.inputs[0]:
                await consume(batch)
            return
        start_events = [asyncio.Event() for _ in range(len(context.inputs) + 1)]
        start_events[0].set()

        async def drain_input(index: int) -> None:
            queue = context.inputs[index]
            batches = (
                await context.run_in_thread(self._convert_batch, queue, batch)
                async for batch in queue
            )
            async for batch in buffer_until(context, start_events[index], batches, self.schema):
                await consume(batch)
            start_events[index + 1].set()

        await run_concurrently(*map(drain_input, range(len(context.inputs))))

    def _convert_batch(self, queue: BatchQueue, batch: Batch) -> Batch:
        columns, errors = convert_columns(batch.rows, self._conversions[queue])
        for field in self.schema:
            if field.name not in columns:
                columns[field.name] = pa.nulls(len(batch), field.type)
        result = batch.with_columns(self.schema, columns)
        return self._context.apply_disposition(batch, result, errors)[MAIN]


def _group_fields_by_name(inputs: Sequence[BatchQueue]) -> dict[str, dict[BatchQueue, pa.Field]]:
    """Return, for each output column, its field in each of the `inputs` that has it."""
    fields_by_name: dict[str, dict[BatchQueue, pa.Field]] = {}
    for queue in inputs:
        # An earlier column without an exact match in this input can match one field ignoring case.
        unmatched_names = [name for name in fields_by_name if name not in queue.schema.names]
        for field in queue.schema:
            name = field.name
            matches = match_names(unmatched_names, name)
            if matches:
                name = matches[0]
                unmatched_names.remove(name)
            fields_by_name.setdefault(name, {})[queue] = field
    return fields_by_name
