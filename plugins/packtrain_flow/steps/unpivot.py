"""The `unpivot` step."""

from collections.abc import Mapping
from functools import reduce
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import model_validator

from packtrain_flow.data.batch import BATCH_ROWS, Batch
from packtrain_flow.data.columns import (
    NonEmptyNameMapping,
    copy_field,
    create_schema,
    find_fields,
    merge_fields,
)
from packtrain_flow.data.type_conversion import ColumnConversion, convert_columns
from packtrain_flow.execution.step_context import MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.files import to_data_type
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar


class Unpivot(StepType):
    """Emits one row for each label that has a value, or one row of NULLs if no label has."""

    short_form = "columns"

    columns: NonEmptyNameMapping | None = None
    names: str = "name"
    values: str | dict[str, NonEmptyNameMapping] = "value"
    keep_nulls: bool = False

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        if isinstance(self.values, str) != bool(self.columns) or not self.values:
            raise ValueError("expected 'columns', or else 'values' with the columns of each")
        return self

    @property
    def value_sources(self) -> Mapping[str, Mapping[str, str]]:
        """For each value column of the output, the name of its input column by label."""
        if isinstance(self.values, str):
            return {self.values: self.columns or {}}
        return self.values

    async def plan(self, context: StepContext) -> StepPlan:
        operator = _UnpivotOperator(self, context)
        return StepPlan({MAIN: operator.schema}, operator.run)


class _UnpivotOperator:
    """Expands each input row to one output row for each label."""

    def __init__(self, settings: Unpivot, context: StepContext) -> None:
        self._context = context
        self._keep_nulls = settings.keep_nulls
        value_sources = settings.value_sources
        self._labels = list(
            dict.fromkeys(label for sources in value_sources.values() for label in sources)
        )
        self._label_array = pa.array(self._labels, pa.string())
        self._value_fields: dict[str, pa.Field] = {}
        self._conversions: dict[str, dict[str, ColumnConversion]] = {}
        unpivoted_names: set[str] = set()
        for name, sources in value_sources.items():
            fields = find_fields(context.input_schema, sources.values())
            unpivoted_names.update(field.name for field in fields)
            self._value_fields[name] = merge_fields(name, fields)
            data_type = to_data_type(self._value_fields[name].type)
            self._conversions[name] = {
                label: ColumnConversion(field.name, field.name, data_type)
                for label, field in zip(sources, fields, strict=True)
            }
        self._retained_fields = [
            field for field in context.input_schema if field.name not in unpivoted_names
        ]
        columns = list(map(copy_field, self._retained_fields))
        columns.append(pa.field(settings.names, pa.string()))
        columns.extend(self._value_fields.values())
        self.schema = create_schema(columns)
        # Each unpivoted column multiplies the rows, so wide inputs are processed in short slices.
        self._slice_rows = max(1, 4 * BATCH_ROWS // len(unpivoted_names))

    async def run(self) -> None:
        context = self._context
        async for batch in context.inputs[0]:
            for start in range(0, len(batch), self._slice_rows):
                batch_slice = batch[start : start + self._slice_rows]
                await context.emit(await context.run_in_thread(self._unpivot_batch, batch_slice))

    def _get_source_columns(self, batch: Batch, value_name: str) -> list[pa.Array]:
        """Return, for each label, the input values of the output column `value_name`."""
        conversions = self._conversions[value_name]
        columns, errors = convert_columns(batch.rows, conversions.values())
        self._context.apply_disposition(batch, batch, errors)  # raises the first error
        nulls = pa.nulls(len(batch), self._value_fields[value_name].type)
        return [
            columns[conversions[label].target_name] if label in conversions else nulls
            for label in self._labels
        ]

    def _unpivot_batch(self, batch: Batch) -> OutputBatches:
        sources = [self._get_source_columns(batch, name) for name in self._conversions]
        label_count = to_int_scalar(len(self._labels))
        output_indices = pa.arange(0, len(batch) * len(self._labels))
        row_indices = pc.divide(output_indices, label_count)
        label_indices = pc.subtract(output_indices, pc.multiply(row_indices, label_count))
        # The index of each output value in the concatenation of its source columns.
        value_indices = pc.add(pc.multiply(label_indices, to_int_scalar(len(batch))), row_indices)
        values = [pa.concat_arrays(columns).take(value_indices) for columns in sources]
        if not self._keep_nulls:
            all_null_masks = [column.is_null() for columns in sources for column in columns]
            is_row_all_null = reduce(pc.and_, all_null_masks).take(row_indices)
            has_value = reduce(pc.or_, [column.is_valid() for column in values])
            # An input row without any value yields one output row, whose label is NULL.
            is_placeholder = pc.and_(is_row_all_null, pc.equal(label_indices, to_int_scalar(0)))
            is_emitted = pc.or_(has_value, is_placeholder)
            label_indices = pc.if_else(
                is_row_all_null, make_null_scalar(label_indices.type), label_indices
            )
            label_indices = label_indices.filter(is_emitted)
            row_indices = row_indices.filter(is_emitted)
            values = [column.filter(is_emitted) for column in values]
        retained = [batch.rows[field.name].take(row_indices) for field in self._retained_fields]
        labels = self._label_array.take(label_indices)
        rows = pa.record_batch([*retained, labels, *values], schema=self.schema)
        return {MAIN: Batch(rows, batch.origins.take(row_indices))}
