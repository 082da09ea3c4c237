"""Conversion of a dimension's input to the values that its table would store."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from packtrain.errors import TaskError
from packtrain.expressions import types
from packtrain_flow.data.batch import RowErrors
from packtrain_flow.data.columns import find_field, format_type
from packtrain_flow.data.type_conversion import ColumnConversion
from packtrain_flow.database.sessions import Database
from packtrain_flow.files import to_data_type
from packtrain_flow.steps.batch_writer import plan_table_conversion
from packtrain_sql.arrow.write_tags import choose_write_type
from packtrain_sql.session.interface import TextNormalization


class ConvertedRows(NamedTuple):
    """The `columns` of an input batch by their names in the table, and its effective times."""

    columns: dict[str, pa.Array]
    effective_times: pa.Array
    errors: RowErrors


class InputConverter:
    """Plans the conversions to the columns of `table`, and runs those that need `database`."""

    def __init__(
        self,
        database: Database,
        table: str,
        table_schema: pa.Schema,
        normalizations: Mapping[str, TextNormalization],
    ) -> None:
        self.conversions: list[ColumnConversion] = []
        """The conversions to apply before `apply_database_conversions`."""
        self._database = database
        self._table = table
        self._table_schema = table_schema
        self._normalizations = normalizations
        self._round_trip_names: list[str] = []
        self._effective_name: str | None = None

    def add_columns(
        self, mapping: Mapping[str, str], input_schema: pa.Schema
    ) -> list[ColumnConversion]:
        """Plan each table column in `mapping`, and return it with the type of its stored values.

        That is the table's type, or the input's if the table column is untyped.
        """
        stored_conversions = []
        for table_name, input_name in mapping.items():
            source = find_field(input_schema, input_name)
            column = find_field(self._table_schema, table_name)
            if pa.types.is_nested(source.type) or pa.types.is_nested(column.type):
                nested_type = format_type(source.type if source.type.num_fields else column.type)
                raise TaskError(f"cannot compare '{column.name}', which has type {nested_type}")
            conversion = plan_table_conversion(source, column)
            if conversion.target_type == types.OBJECT:
                conversion = conversion._replace(target_type=to_data_type(source.type))
            self.conversions.append(conversion)
            is_parsed = self._normalizations.get(column.name) == "parsed"
            if is_parsed or choose_write_type(source, column) != column.type:
                self._round_trip_names.append(column.name)
                conversion = conversion._replace(target_type=to_data_type(column.type))
            stored_conversions.append(conversion)
        return stored_conversions

    def add_effective_time(self, effective_type: pa.DataType, start: pa.Field) -> None:
        """Let the database apply its time zone to effective times, if the column `start` does."""
        if choose_write_type(start.with_type(effective_type), start) != start.type:
            self._effective_name = start.name

    async def apply_database_conversions(
        self, rows: ConvertedRows, *, stop_at_first_error: bool
    ) -> ConvertedRows:
        """Return `rows` with the values that the database reformats replaced by its results."""
        columns = {name: rows.columns[name] for name in self._round_trip_names}
        if self._effective_name:
            columns[self._effective_name] = rows.effective_times
        if not columns:
            return rows
        batch = pa.record_batch(columns)
        results: list[pa.RecordBatch] = []

        async def convert_slice(batch_slice: pa.RecordBatch) -> None:
            results.append(await self._database.session.round_trip_values(self._table, batch_slice))

        rejections = await self._database.write_valid_items(
            batch, convert_slice, stop_at_first_error=stop_at_first_error
        )
        rows.errors.add_by_index(len(batch), rejections)
        if not results or (rejections and stop_at_first_error):
            return rows
        stored = pa.concat_batches(results)
        if rejections:
            result_indices = iter(range(len(stored)))
            indices = [
                None if index in rejections else next(result_indices) for index in range(len(batch))
            ]
            stored = stored.take(pa.array(indices, pa.int64()))
        stored_columns = {name: stored[name] for name in self._round_trip_names}
        times = stored[self._effective_name] if self._effective_name else rows.effective_times
        return ConvertedRows(rows.columns | stored_columns, times, rows.errors)
