"""Writing a Parquet file."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from packtrain.errors import TaskError
from packtrain_flow.conversion.array_builders import combine_chunks, find_first_true, match_full
from packtrain_flow.conversion.to_text import format_values, is_text_type, normalize_array
from packtrain_flow.files.parquet.logical_types import UUID_PATTERN, parse_uuids
from packtrain_flow.files.settings import WriteFile
from packtrain_flow.files.writer import Writer
from packtrain_sql.arrow.array_literals import to_list_array
from packtrain_sql.arrow.logical_types import LogicalType, get_array_element, get_logical_type
from packtrain_sql.arrow.precise_times import (
    PreciseType,
    split_nanoseconds,
    to_narrowest,
    to_native,
)

_ROW_GROUP_BYTES = 32 << 20
_ROW_GROUP_ROWS = 250_000
_ARRAY_OVERHEAD_BYTES = 1024
# A column with more distinct values than this holds gains little from the costly encoding.
_MAX_DICTIONARY_BYTES = 128 << 10


class ParquetWriter(Writer):
    """Buffers small batches, because each write to the file creates a row group.

    The file is created with the first row group, whose values select the type of a precise column.
    A thread encodes each row group while the next is buffered.
    """

    def __init__(self, target: Path, schema: pa.Schema, settings: WriteFile) -> None:
        super().__init__(target, schema, settings)
        self._stored_schema = pa.schema(
            pa.field(field.name, _get_stored_type(field), field.nullable) for field in schema
        )
        self._validate_types()
        self._has_precise_columns = any(isinstance(field.type, PreciseType) for field in schema)
        self._stream: pa.NativeFile | None = None
        self._file: pq.ParquetWriter | None = None
        self._buffered_batches: list[pa.RecordBatch] = []
        self._buffered_bytes = 0
        self._buffered_row_count = 0
        self._encoder = ThreadPoolExecutor(1, "packtrain-parquet")
        self._pending_write: Future[None] | None = None

    def open(self, staged_path: Path) -> None:
        self._stream = pa.OSFile(str(staged_path), "wb")

    def write(self, batch: pa.RecordBatch) -> None:
        columns = list(map(self._encode_column, batch.columns, self.schema, strict=True))
        self._buffered_batches.append(pa.record_batch(columns, schema=self._stored_schema))
        self._buffered_bytes += batch.nbytes + _ARRAY_OVERHEAD_BYTES * batch.num_columns
        self.row_count += len(batch)
        self._buffered_row_count += len(batch)
        is_sampling = self._has_precise_columns and not self._file
        has_enough_rows = self._buffered_row_count >= _ROW_GROUP_ROWS and not is_sampling
        if has_enough_rows or self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def finish(self) -> None:
        self._flush()
        self._wait_for_write()
        self.close()

    def close(self) -> None:
        self._buffered_batches = []
        self._encoder.shutdown()
        if self._file:
            self._file.close()
        if self._stream:
            self._stream.close()

    def _validate_types(self) -> None:
        for field in self._stored_schema:
            if pa.types.is_interval(field.type) or pa.types.is_nested(field.type):
                try:
                    pq.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
                except pa.ArrowNotImplementedError:
                    raise TaskError(
                        f"{self.target}: Parquet cannot store the column '{field.name}' of type "
                        f"{field.type}; convert it to a string"
                    ) from None

    def _encode_column(self, values: pa.Array, field: pa.Field) -> pa.Array:
        """Return `values` in the type that `_get_stored_type` gives for `field`."""
        match _get_string_logical_type(field):
            case LogicalType.UUID:
                text = normalize_array(values)
                is_invalid = pc.and_not(text.is_valid(), match_full(text, UUID_PATTERN))
                self._reject_values(field.name, text, is_invalid, "is not a UUID")
                return parse_uuids(text)
            case LogicalType.JSON:
                return pa.ExtensionArray.from_storage(pa.json_(), normalize_array(values))
            case LogicalType.ARRAY:
                return to_list_array(values, field)
        return values

    def _encode_precise_column(self, index: int, values: pa.Array) -> pa.Array:
        """Parquet has either nanoseconds or all years. A column that needs both becomes text."""
        native = to_native(values)
        is_lost = pc.and_not(values.is_valid(), native.is_valid())
        if not self._file:
            return to_narrowest(values) if is_lost.true_count else native
        stored_type = self._file.schema.field(index).type
        if stored_type == pa.string():
            return format_values(values)
        encoded = native
        if stored_type != native.type:
            encoded, remainders = split_nanoseconds(values)
            is_lost = remainders.cast(pa.bool_())
        row_index = find_first_true(is_lost)
        if row_index is None:
            return encoded
        row_number = self.row_count - len(values) + row_index + 1
        raise TaskError(
            f"{self.target}, row {row_number}, column '{self.schema.names[index]}': "
            f"{format_values(values)[row_index]} is not a valid {stored_type}, the type that the "
            "first rows selected; convert the column to datetime or string"
        )

    def _flush(self) -> None:
        table = pa.Table.from_batches(self._buffered_batches, self._stored_schema)
        for index, field in enumerate(self._stored_schema):
            if isinstance(field.type, PreciseType):
                values = self._encode_precise_column(index, combine_chunks(table.column(index)))
                table = table.set_column(index, field.with_type(values.type), values)
        if not self._file:
            self._file = pq.ParquetWriter(
                self._stream,
                table.schema,
                write_page_checksum=True,
                dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
            )
        if table:
            self._wait_for_write()
            self._pending_write = self._encoder.submit(self._file.write_table, table)
        self._buffered_batches = []
        self._buffered_bytes = 0
        self._buffered_row_count = 0

    def _wait_for_write(self) -> None:
        try:
            if self._pending_write:
                self._pending_write.result()
        except pa.ArrowInvalid as error:
            raise TaskError(f"{self.target} cannot be written as Parquet: {error}") from None


def _get_string_logical_type(field: pa.Field) -> LogicalType | None:
    return get_logical_type(field) if is_text_type(field.type) else None


def _get_stored_type(field: pa.Field) -> pa.DataType:
    match _get_string_logical_type(field):
        case LogicalType.UUID:
            return pa.uuid()
        case LogicalType.JSON:
            return pa.json_()
        case LogicalType.ARRAY:
            return pa.list_(get_array_element(field).type)
    return field.type
