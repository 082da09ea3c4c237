"""The `python` step."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import pyarrow as pa
from pydantic import Field, model_validator

from packtrain.errors import TaskError
from packtrain.model import Function, Type
from packtrain_flow.data.batch import Batch, RowError, RowErrors
from packtrain_flow.data.columns import create_field, extend_schema, find_field, resolve_output_name
from packtrain_flow.data.error_isolation import isolate_errors
from packtrain_flow.data.python_rows import to_function_rows, to_record_batch, to_table
from packtrain_flow.data.type_conversion import convert_columns_or_raise, plan_result_conversion
from packtrain_flow.execution.step_context import ERRORS, MAIN, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.execution.user_functions import RESULT_LABEL, call_function, load_function
from packtrain_flow.files import to_arrow_type, to_data_type
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type, tag_logical_type
from packtrain_sql.arrow.precise_times import has_nanoseconds


class Python(StepType):
    """Calls `function(batch, **arguments)` for each Arrow batch, or once for the `whole` input."""

    short_form = "function"
    dispositions = ("fail", "redirect")
    has_side_effects = True

    function: Function
    arguments: Mapping[str, Any] = Field(default_factory=dict)
    adds: dict[str, Type] = Field(default_factory=dict)
    returns: dict[str, Type] = Field(default_factory=dict)
    whole: bool = False

    @model_validator(mode="after")
    def _validate_declared_columns(self) -> Self:
        if self.adds and self.returns:
            raise ValueError("expected 'adds' or 'returns', not both")
        for data_type in (self.adds or self.returns).values():
            to_arrow_type(data_type)  # raises for `object`
        return self

    async def plan(self, context: StepContext) -> StepPlan:
        function = await load_function(context, self.function, self.arguments)
        caller = _FunctionCaller(self, context, function)
        return StepPlan({**context.get_passthrough_outputs(), MAIN: caller.schema}, caller.run)


class _FunctionCaller:
    """Calls `function` on the input, and converts its results to `schema`."""

    def __init__(
        self, settings: Python, context: StepContext, function: Callable[..., Any]
    ) -> None:
        self._settings = settings
        self._context = context
        self._function = function
        self._declares_columns = bool(settings.adds or settings.returns)
        self._row_sequence = context.create_row_sequence()
        input_schema = context.input_schema
        if settings.adds:
            self._result_types = {
                resolve_output_name(input_schema, name): data_type
                for name, data_type in settings.adds.items()
            }
            self.schema = extend_schema(input_schema, self._create_result_fields())
        elif settings.returns:
            self._result_types = settings.returns
            self.schema = pa.schema(self._create_result_fields().values())
        else:
            self._result_types = {field.name: to_data_type(field.type) for field in input_schema}
            self.schema = pa.schema(map(_create_rewritable_field, input_schema))

    def _create_result_fields(self) -> dict[str, pa.Field]:
        return {
            name: create_field(name, data_type) for name, data_type in self._result_types.items()
        }

    async def run(self) -> None:
        if self._settings.whole:
            await self._process_batch(await self._read_all_input())
            return
        async for batch in self._context.inputs[0]:
            await self._process_batch(batch)

    async def _read_all_input(self) -> Batch:
        batches = [batch async for batch in self._context.inputs[0]]
        if not batches:
            return Batch.create_empty(self._context.input_schema)
        return await self._context.run_in_thread(Batch.concatenate, batches)

    async def _process_batch(self, batch: Batch) -> None:
        context = self._context
        if context.on_error == "fail":
            result = await self._call_function(batch)
            await self._emit_result(batch, result)
            return
        errors_by_index = await isolate_errors(batch, self._attempt_call)
        if errors_by_index:
            errors = RowErrors().add_by_index(len(batch), errors_by_index)
            rejected = await context.run_in_thread(context.reject_rows, batch, errors)
            await context.emit({ERRORS: rejected})

    async def _call_function(self, batch: Batch) -> Any:
        rows = batch.rows
        if any(map(has_nanoseconds, rows.schema.types)):
            rows = await self._context.run_in_thread(to_function_rows, rows)
        return await call_function(self._context, self._function, rows)

    async def _attempt_call(self, batch: Batch) -> RowError | None:
        """Call the function and emit its result, or return the error that it raised."""
        try:
            result = await self._call_function(batch)
        except Exception as error:
            return None, f"{type(error).__name__}: {error}"
        await self._emit_result(batch, result)
        return None

    async def _emit_result(self, batch: Batch, result: Any) -> None:
        """Emit `result`. If it is None and no columns are declared, emit the input `batch`."""
        if result is None and not self._declares_columns:
            batch = batch.with_columns(self.schema, {})
        else:
            batch = await self._context.run_in_thread(self._convert_result, batch, result)
        await self._context.emit({MAIN: batch})

    def _convert_result(self, batch: Batch, result: Any) -> Batch:
        table = to_table(result, RESULT_LABEL, list(self._result_types))
        if self._settings.adds and len(table) != len(batch):
            raise TaskError(f"{RESULT_LABEL} has {len(table)} rows for a batch of {len(batch)}")
        if not self._declares_columns and table.num_columns > len(self._result_types):
            raise TaskError(f"{RESULT_LABEL} has new columns; declare them in 'adds' or 'returns'")
        rows = to_record_batch(table)
        conversions = [
            plan_result_conversion(find_field(rows.schema, name, RESULT_LABEL), name, data_type)
            for name, data_type in self._result_types.items()
        ]
        columns = convert_columns_or_raise(rows, conversions)
        if self._settings.adds:
            return batch.with_columns(self.schema, columns)
        new_rows = pa.record_batch(list(columns.values()), schema=self.schema)
        return self._row_sequence.create_batch(new_rows)


def _create_rewritable_field(field: pa.Field) -> pa.Field:
    """Return `field` with only the tags that are valid for any value of its Arrow type."""
    untagged = pa.field(field.name, field.type)
    if get_logical_type(field) is LogicalType.NUMERIC and pa.types.is_decimal(field.type):
        return tag_logical_type(untagged, LogicalType.NUMERIC)
    return untagged
