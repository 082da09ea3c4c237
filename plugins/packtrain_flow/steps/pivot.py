"""The `pivot` step."""

from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import model_validator

from packtrain.errors import TaskError
from packtrain.expressions import Family
from packtrain_flow.conversion.array_builders import join_text
from packtrain_flow.data.batch import Batch, RowErrors
from packtrain_flow.data.columns import (
    Names,
    NonEmptyNameMapping,
    copy_field,
    create_schema,
    extend_schema,
    find_fields,
)
from packtrain_flow.data.keys import ConsecutiveKeyDetector, format_keys
from packtrain_flow.execution.materialization import MaterializedRows, to_batch
from packtrain_flow.execution.queries import Grouping, run_grouped_query, run_query
from packtrain_flow.execution.step_context import ERRORS, MAIN, OutputBatches, StepContext, StepPlan
from packtrain_flow.execution.step_type import StepType
from packtrain_flow.files import convert_text, to_data_type
from packtrain_sql.arrow.precise_times import get_storage
from packtrain_sql.arrow.scalars import to_int_scalar


class Pivot(StepType):
    """Emits one row for each group, with a column for each listed value of the column `names`."""

    dispositions = ("fail", "redirect", "ignore")

    by: Names | None = None
    keep: Names = ()
    names: str
    values: str | dict[str, str]
    columns: NonEmptyNameMapping
    consecutive: bool = False
    skip_unlisted: bool = False

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        if isinstance(self.values, dict) and self.values.keys() != self.columns.keys():
            raise ValueError("'values' must name an input column for each of the 'columns'")
        return self

    async def plan(self, context: StepContext) -> StepPlan:
        operator = _PivotOperator(self, context)
        return StepPlan({**context.get_passthrough_outputs(), MAIN: operator.schema}, operator.run)


class _PivotOperator:
    """Buffers the input with the index of each row's label, and then groups it in DuckDB.

    A label is a value of the column `names` that is listed in `columns`.
    """

    def __init__(self, settings: Pivot, context: StepContext) -> None:
        self._settings = settings
        self._context = context
        input_schema = context.input_schema
        if isinstance(settings.values, str):
            value_names = [settings.values] * len(settings.columns)
        else:
            value_names = [settings.values[name] for name in settings.columns]
        pivoted_fields = find_fields(input_schema, [settings.names, *value_names])
        self._label_field = pivoted_fields[0]
        self._value_fields = pivoted_fields[1:]
        self._retained_fields = find_fields(input_schema, settings.keep)
        if settings.by is None:
            used_fields = pivoted_fields + self._retained_fields
            self._group_fields = [field for field in input_schema if field not in used_fields]
        else:
            self._group_fields = find_fields(input_schema, settings.by)
        self._labels = self._parse_labels()

        columns = list(map(copy_field, self._group_fields + self._retained_fields))
        for name, field in zip(settings.columns, self._value_fields, strict=True):
            columns.append(copy_field(field, name))
        self.schema = create_schema(columns)

        # These names are longer than those of all input columns, so they cannot collide.
        self._label_index_name = "#" * (max(map(len, input_schema.names)) + 1)
        self._group_number_name = self._label_index_name + "#"
        added_columns = {self._label_index_name: pa.int32()}
        if settings.consecutive:
            added_columns[self._group_number_name] = pa.int64()
        self._buffer = MaterializedRows(context, extend_schema(input_schema, added_columns))
        self._consecutive_keys = ConsecutiveKeyDetector()
        self._group_count = 0

    def _parse_labels(self) -> pa.Array:
        field = self._label_field
        label_type = to_data_type(field.type)
        if label_type.family is Family.OBJECT:
            raise TaskError(f"'{field.name}' has the type {field.type}, which cannot name columns")
        texts = pa.array(self._settings.columns.values(), pa.string())
        labels, reasons = convert_text(texts, label_type)
        if reasons is not None:
            raise TaskError(f"columns: {reasons.drop_null()[0]}")
        return get_storage(labels)

    async def run(self) -> None:
        await self._context.process_input(self._add_input)
        key_names = [field.name for field in self._group_fields]
        if self._settings.consecutive:
            key_names = [self._group_number_name]
        keys = [self._buffer.get_sql_name(name) for name in key_names]
        if self._context.on_error != "ignore":
            await self._emit_duplicates(keys)
        if self._buffer.spool.row_count:
            await self._emit_groups(keys)

    def _add_input(self, batch: Batch) -> OutputBatches:
        """Buffer the valid rows of `batch`, and return the others."""
        label_name = self._label_field.name
        label_indices = pc.index_in(get_storage(batch.rows[label_name]), self._labels)
        added_columns = {self._label_index_name: label_indices}
        if self._settings.consecutive:
            added_columns[self._group_number_name] = self._number_groups(batch)
        errors = RowErrors()
        if label_indices.null_count and not self._settings.skip_unlisted:
            labels = format_keys(batch.rows, [label_name])
            reasons = join_text(labels, " is not among the listed 'columns'")
            errors.add_where(label_indices.is_null(), label_name, reasons)
        result = batch.with_columns(self._buffer.schema, added_columns)
        outputs = self._context.apply_disposition(batch, result, errors)
        self._buffer.add(outputs.pop(MAIN))
        return outputs

    def _number_groups(self, batch: Batch) -> pa.Array:
        """Return a group number for each row, which increases whenever the group key changes."""
        keys = [batch.rows[field.name] for field in self._group_fields]
        starts_group = pc.invert(self._consecutive_keys.find_repeats(keys, len(batch)))
        numbers = pc.cumulative_sum(starts_group.cast(pa.int64()), to_int_scalar(self._group_count))
        self._group_count += starts_group.true_count
        return numbers

    async def _emit_duplicates(self, keys: list[str]) -> None:
        """Reject each row that has the same group `keys` and label as an earlier row."""
        context = self._context
        schema = context.input_schema
        label_index = self._buffer.get_sql_name(self._label_index_name)
        columns = ", ".join([*map(self._buffer.get_sql_name, schema.names), "origin"])
        partition = ", ".join([*keys, label_index])
        sql = (
            f"SELECT {columns} FROM buffered WHERE {label_index} IS NOT NULL "
            f"QUALIFY row_number() OVER (PARTITION BY {partition} ORDER BY position) > 1 "
            "ORDER BY position"
        )
        async for rows in run_query(context, sql, {"buffered": self._buffer}, schema.types):
            batch = to_batch(rows, schema)
            await context.emit(await context.run_in_thread(self._reject_duplicates, batch))

    def _reject_duplicates(self, batch: Batch) -> OutputBatches:
        names = [field.name for field in (*self._group_fields, self._label_field)]
        keys = format_keys(batch.rows, names)
        reasons = join_text(keys, " has a value already; aggregate the rows first")
        errors = RowErrors().add(self._label_field.name, reasons)
        return {ERRORS: self._context.reject_rows(batch, errors)}

    async def _emit_groups(self, keys: list[str]) -> None:
        """Emit one row for each group of `keys`, in the order of the groups' first rows."""
        first_row_fields = self._retained_fields
        hidden_key_types = []
        if self._settings.consecutive:  # the only key is the group number
            first_row_fields = self._group_fields + first_row_fields
            hidden_key_types = [pa.int64()]
        aggregates = [self._get_first_value_sql(field) for field in first_row_fields]
        label_index = self._buffer.get_sql_name(self._label_index_name)
        # Columns that share a label all use the index of its first occurrence.
        label_indices = pc.index_in(self._labels, self._labels)
        for field, index in zip(self._value_fields, label_indices, strict=True):
            first_value = self._get_first_value_sql(field)
            aggregates.append(f"{first_value} FILTER ({label_index} = {index})")
        aggregates.append("min(position)")
        order_by = str(len(keys) + len(aggregates))
        result_types = hidden_key_types + self.schema.types
        row_sequence = self._context.create_row_sequence()
        grouping = Grouping(keys, aggregates, order_by)
        async for result in run_grouped_query(self._context, self._buffer, grouping, result_types):
            rows = pa.record_batch(result.columns[len(hidden_key_types) : -1], schema=self.schema)
            await self._context.emit({MAIN: row_sequence.create_batch(rows)})

    def _get_first_value_sql(self, field: pa.Field) -> str:
        return f"arg_min_null({self._buffer.get_sql_name(field.name)}, position)"
