"""Reading a Parquet file."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from packtrain.errors import TaskError
from packtrain_flow.conversion.arrow_types import to_arrow_type
from packtrain_flow.conversion.from_text import ConversionResult, convert_text
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.conversion.to_text import format_values, is_number_type, normalize_array
from packtrain_flow.files.column_binding import BoundColumn, bind_by_name
from packtrain_flow.files.parquet.int96 import Int96Column
from packtrain_flow.files.parquet.logical_types import (
    find_json_errors,
    format_intervals,
    format_uuids,
)
from packtrain_flow.files.reader import Chunk, Reader, build_chunk
from packtrain_flow.files.settings import ReadFile
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type, tag_logical_type

_BATCH_ROWS = 65_536
_BATCH_BYTES = 8 << 20
_SAMPLE_ROWS = 64

type _StoredValues = pa.Array | Int96Column


class ParquetReader(Reader):
    """Converts the declared columns strictly. Undeclared columns keep their stored types."""

    unit = "row"

    def __init__(self, path: Path, settings: ReadFile) -> None:
        self.path = path
        self._declared_columns = settings.columns
        for name, declared in settings.columns.items():
            if (
                declared.lenient
                or declared.resolve_policy().truncates
                or declared.on_error == "ignore"
            ):
                raise TaskError(f"{path}: Parquet is read strictly; give '{name}' a convert step")
        with self._open_file() as file:
            self._stored_schema = file.schema_arrow
            leaves = list(file.schema)
        self._columns = bind_by_name(path, self._stored_schema.names, settings)
        self._interval_names = {leaf.path for leaf in leaves if leaf.converted_type == "INTERVAL"}
        self._int96_names: list[str] = []
        """The columns that are or contain INT96 timestamps."""
        if any(leaf.physical_type == "INT96" for leaf in leaves):
            with self._open_file("ns") as file:
                fields = zip(self._stored_schema, file.schema_arrow, strict=True)
            self._int96_names = [field.name for field, other in fields if field.type != other.type]
        self.schema = pa.schema(map(self._build_field, self._columns))
        self._chunk_schema = self.schema

    def prune_columns(self, used_names: Collection[str]) -> None:
        indices = [
            index
            for index, field in enumerate(self.schema)
            if field.name in used_names or self._can_reject_rows(self._columns[index], field)
        ]
        if self._columns and not indices:
            indices = [0]  # the rows are counted in the first column
        self._columns = [self._columns[index] for index in indices]
        self._chunk_schema = pa.schema(map(self.schema.field, indices))

    def _can_reject_rows(self, column: BoundColumn, field: pa.Field) -> bool:
        return (
            column.name in self._declared_columns
            or self._stored_schema.field(column.position).name in self._int96_names
            or get_logical_type(field) is LogicalType.JSON
        )

    def read_chunks(self, max_rows: int | None = None) -> Generator[Chunk]:
        stored_names = self._stored_schema.names
        names = list(dict.fromkeys(stored_names[column.position] for column in self._columns))
        with self._open_file() as file:
            # The sizes in the metadata are those after dictionary encoding, so measure a sample.
            sample = next(file.iter_batches(_SAMPLE_ROWS, columns=names, use_threads=False), None)
            metadata = file.metadata
        row_size = sample.nbytes // len(sample) if sample else 0
        batch_size = min(max_rows or _BATCH_ROWS, max(1, _BATCH_BYTES // (row_size + 1)))
        row_count = 0
        with closing(self._read_batches(batch_size, names)) as batches:
            for batch_length, stored in batches:
                row_numbers = pa.arange(row_count + 1, row_count + batch_length + 1)
                yield self._convert_batch(stored, row_numbers)
                row_count += batch_length
        self._validate_row_count(metadata, row_count)

    def _build_field(self, column: BoundColumn) -> pa.Field:
        if column.name in self._declared_columns:
            return pa.field(column.name, to_arrow_type(column.type))
        stored = self._stored_schema.field(column.position)
        if stored.name in self._int96_names and pa.types.is_timestamp(stored.type):
            return pa.field(column.name, self._select_int96_type(stored))
        field = pa.field(column.name, self._decode(stored.name, pa.nulls(0, stored.type)).type)
        if isinstance(stored.type, pa.UuidType):
            return tag_logical_type(field, LogicalType.UUID)
        if isinstance(stored.type, pa.JsonType):
            return tag_logical_type(field, LogicalType.JSON)
        return field

    def _select_int96_type(self, stored: pa.Field) -> pa.DataType:
        """Return the type that the first values of the INT96 column `stored` need."""
        with closing(self._read_batches(_BATCH_ROWS, [stored.name])) as batches:
            for _, columns in batches:
                return columns[stored.name].select_type()
        return stored.type

    def _read_batches(
        self, batch_size: int, names: list[str]
    ) -> Generator[tuple[int, dict[str, _StoredValues]]]:
        """Yield the length and the columns `names`, by stored name, of each batch."""
        int96_names = [name for name in self._int96_names if name in names]
        with (
            closing(self._read_arrow_batches(batch_size, names, "us")) as batches,
            closing(self._read_arrow_batches(batch_size, int96_names, "ns")) as precise_batches,
        ):
            for batch in batches:
                columns = {
                    name: self._decode(name, values)
                    for name, values in zip(batch.schema.names, batch.columns, strict=True)
                }
                if int96_names:
                    precise_batch = next(precise_batches)
                    for name in int96_names:
                        columns[name] = self._combine_int96(name, batch[name], precise_batch[name])
                yield len(batch), columns

    def _read_arrow_batches(
        self, batch_size: int, names: list[str], int96_unit: str
    ) -> Generator[pa.RecordBatch]:
        with self._open_file(int96_unit) as file:
            yield from file.iter_batches(batch_size, columns=names, use_threads=True)

    def _decode(self, name: str, values: pa.Array) -> pa.Array:
        """Return the stored `values` of the column `name` in a type that steps support."""
        if isinstance(values.type, pa.UuidType):
            return format_uuids(values)
        if name in self._interval_names:
            return format_intervals(values)
        if isinstance(values.type, pa.JsonType):
            values = values.storage
        values = normalize_array(values)
        if values.type == pa.string():
            try:
                values.validate(full=True)
            except pa.ArrowInvalid:
                raise TaskError(f"{self.path}: the column '{name}' is not valid UTF-8") from None
        return values

    def _combine_int96(
        self, name: str, microseconds: pa.Array, nanoseconds: pa.Array
    ) -> _StoredValues:
        column = Int96Column(microseconds, nanoseconds)
        if pa.types.is_timestamp(microseconds.type):
            return column
        if column.has_nested_nanoseconds():
            raise TaskError(
                f"{self.path}: the column '{name}' has a nested INT96 timestamp that is finer "
                "than a microsecond, which cannot be read"
            )
        return microseconds

    def _convert_batch(self, columns: dict[str, _StoredValues], row_numbers: pa.Array) -> Chunk:
        names = self._stored_schema.names
        stored = [columns[names[column.position]] for column in self._columns]
        schema = self._chunk_schema
        converted = list(map(self._convert_column, stored, self._columns, schema, strict=True))
        return build_chunk(
            schema, converted, row_numbers, lambda index: _format_text(stored[index])
        )

    def _convert_column(
        self, values: _StoredValues, column: BoundColumn, field: pa.Field
    ) -> ConversionResult:
        is_declared = column.name in self._declared_columns
        if isinstance(values, Int96Column):
            if not is_declared or field.type == values.microseconds.type:
                return values.convert(field.type)
            return convert_text(values.format_text(), column.type, column.settings)
        if get_logical_type(field) is LogicalType.JSON:
            return ConversionResult(values, find_json_errors(values))
        # Text may still exceed its declared length.
        if not is_declared or values.type == field.type != pa.string():
            return ConversionResult(values, None)
        notation = Notation(decimal_mark=".") if is_number_type(values.type) else column.settings
        return convert_text(format_values(values), column.type, notation)

    def _validate_row_count(self, metadata: pq.FileMetaData, row_count: int) -> None:
        """pyarrow reports the end of the file at a data page that has no values."""
        group_sizes = (
            metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)
        )
        expected_count = metadata.num_rows or sum(group_sizes)  # some writers leave the total at 0
        if row_count != expected_count:
            raise TaskError(
                f"{self.path} cannot be read as Parquet: its footer lists {expected_count:,} rows, "
                f"but {row_count:,} were read; it is corrupt, or has an empty data page, which "
                "DuckDB's read_parquet accepts"
            )

    @contextmanager
    def _open_file(self, int96_unit: str = "us") -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self.path,
                buffer_size=1 << 20,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise TaskError(f"{self.path} cannot be read as Parquet: {error}") from None


def _format_text(values: _StoredValues) -> pa.Array:
    if isinstance(values, Int96Column):
        return values.format_text()
    return format_values(values)
