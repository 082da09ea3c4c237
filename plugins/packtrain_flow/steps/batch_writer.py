"""Writes batches to a database or a file, and identifies the rows that the target rejects."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import TaskError
from packtrain.expressions import DataType, types
from packtrain_flow.data.batch import Batch, RowError, RowErrors
from packtrain_flow.data.type_conversion import ColumnConversion, plan_conversion
from packtrain_flow.database.row_writer import RowWriter
from packtrain_flow.execution.step_context import OutputBatches, StepContext
from packtrain_flow.files import Notation, UnwritableError, Writer, to_data_type
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type, is_placeholder
from packtrain_sql.arrow.precise_times import PreciseType, has_nanoseconds
from packtrain_sql.arrow.time_limits import has_any_precision
from packtrain_sql.arrow.write_tags import choose_write_type

_MAX_STREAM_BYTES = 24 << 20


def plan_table_conversion(
    source: pa.Field,
    column: pa.Field,
    notation: Notation | None = None,
    source_type: DataType | None = None,
) -> ColumnConversion:
    """Return the conversion of the input column `source` to the table column `column`."""
    if get_logical_type(source) is LogicalType.ARRAY and pa.types.is_list(column.type):
        return ColumnConversion(source.name, column.name, types.OBJECT)
    if get_logical_type(column) is LogicalType.ARRAY and pa.types.is_nested(source.type):
        raise TaskError(
            f"cannot write '{source.name}' ({source.type}) to the array column '{column.name}'; "
            "supply an array literal such as {1,2}, or use a json column"
        )
    if has_nanoseconds(source.type) and has_any_precision(column):
        column = column.with_type(PreciseType(column.type, 9))
    if not is_placeholder(column):
        target_type = to_data_type(choose_write_type(source, column))
        return plan_conversion(source, column.name, target_type, notation, source_type=source_type)
    # An untyped numeric column accepts any number unchanged, but text must parse as a number.
    is_text = pa.types.is_string(source.type) and get_logical_type(source) != LogicalType.NUMERIC
    if pa.types.is_decimal(column.type) and is_text:
        return ColumnConversion(source.name, column.name, types.DECIMAL, notation)
    return ColumnConversion(source.name, column.name, types.OBJECT)


class PreparedBatch:
    """An input `batch`, its `converted_rows` for the database, and the conversion `errors`."""

    def __init__(self, batch: Batch, converted_rows: pa.RecordBatch, errors: RowErrors) -> None:
        self.batch = batch
        self.errors = errors
        self.valid_rows = converted_rows
        """The converted rows that have no error."""
        self._valid_indices: pa.Array | None = None
        if errors:
            self._valid_indices = pc.indices_nonzero(errors.reasons.is_null())
            self.valid_rows = converted_rows.take(self._valid_indices)

    def route(self, context: StepContext, rejections: Mapping[int, RowError]) -> OutputBatches:
        """Route `batch` by its errors and the `rejections`, which are by index in `valid_rows`."""
        if self._valid_indices is not None:
            indices = self._valid_indices
            rejections = {indices[index].as_py(): error for index, error in rejections.items()}
        self.errors.add_by_index(len(self.batch), rejections)
        return context.apply_disposition(self.batch, self.batch, self.errors)


class DatabaseBatchWriter:
    """Writes batches with `row_writer`, and emits them through `context`."""

    def __init__(self, context: StepContext, row_writer: RowWriter) -> None:
        self._context = context
        self._row_writer = row_writer
        self._fails_on_error = context.on_error == "fail"

    async def write_batch(self, prepared: PreparedBatch) -> None:
        """Write the rows of `prepared` that the database accepts, and route the others."""
        if self._fails_on_error and prepared.errors:
            self._context.reject_rows(prepared.batch, prepared.errors)  # raises the first error
        rejections = await self._row_writer.write_valid_rows(
            prepared.valid_rows, stop_at_first_error=self._fails_on_error
        )
        await self._context.emit(prepared.route(self._context, rejections))

    async def stream_batches(self, batches: Iterator[PreparedBatch]) -> None:
        """Write the next `batches`, up to `_MAX_STREAM_BYTES`, in one attempt.

        They are retained meanwhile, and are written again one by one if a row is rejected.
        """
        if self._row_writer.expects_violations and not self._fails_on_error:
            await self.write_batch(next(batches))
            return
        attempted: list[PreparedBatch] = []

        def take_rows() -> Iterator[pa.RecordBatch]:
            byte_count = 0
            for prepared in batches:
                attempted.append(prepared)
                if self._fails_on_error and prepared.errors:
                    return
                yield prepared.valid_rows
                byte_count += prepared.batch.rows.nbytes
                if byte_count >= _MAX_STREAM_BYTES:
                    return

        is_accepted = await self._row_writer.try_write_all(take_rows())
        for prepared in attempted:
            if is_accepted:
                await self._context.emit(prepared.route(self._context, {}))
            else:
                await self.write_batch(prepared)


def write_to_file(
    writer: Writer, rows: pa.RecordBatch, errors: RowErrors, *, stop_at_first_error: bool
) -> None:
    """Write the `rows` that have no `errors`, and add an error for each that `writer` rejects."""
    row_count = len(rows)
    indices = pa.arange(0, row_count)
    if errors:
        is_valid = errors.reasons.is_null()
        rows = rows.filter(is_valid)
        indices = indices.filter(is_valid)
    rejections: dict[int, RowError] = {}
    while not (rejections and stop_at_first_error):
        previous_row_count = writer.row_count
        try:
            writer.write(rows)
            break
        except UnwritableError as error:
            # The error's reasons start at the first unwritten row, and may end before the last.
            written_count = writer.row_count - previous_row_count
            rows = rows[written_count:]
            indices = indices[written_count:]
            padding = pa.nulls(len(rows) - len(error.reasons), pa.string())
            is_valid = pa.concat_arrays([error.reasons, padding]).is_null()
            rejected_indices = indices.filter(pc.invert(is_valid)).to_pylist()
            reasons = error.reasons.drop_null().to_pylist()
            for index, reason in zip(rejected_indices, reasons, strict=True):
                rejections[index] = (error.column, reason)
            rows = rows.filter(is_valid)
            indices = indices.filter(is_valid)
    errors.add_by_index(row_count, rejections)
