"""The `Reader` interface of all file formats, and the chunks that it yields."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import NULL_TEXT
from packtrain_flow.conversion.from_text import ConversionResult
from packtrain_sql.arrow.scalars import to_string_scalar


class Rejects(NamedTuple):
    """The rejected rows of a chunk, in file order. Each array has one entry for each row."""

    values: pa.RecordBatch
    """The reader's columns as raw text. The last column includes any excess fields."""
    lines: pa.Array
    columns: pa.Array
    """The name of the column that failed, or NULL if the row itself is malformed."""
    reasons: pa.Array


class Chunk(NamedTuple):
    """A consecutive part of a file: its valid `rows`, which may be empty, and its `rejects`."""

    rows: pa.RecordBatch
    lines: pa.Array
    """For each row, the physical line (int64, one-based) on which it starts."""
    rejects: Rejects | None


class Reader(ABC):
    """Reads the file at `path` as batches of `schema`. `open_reader` creates it."""

    unit: ClassVar[str] = "line"
    """The unit of `Chunk.lines`: "line", or "row" in a sheet or a Parquet file."""

    path: Path
    schema: pa.Schema
    is_empty: bool = False
    """True if the file has neither a header nor a row that is not blank."""
    expects_header: bool = True
    skipped_row_count: int = 0
    """The number of skipped title, blank and footer rows. Final when `read_chunks` ends."""
    warnings: Mapping[str, str] = frozendict()
    """Messages about values that were accepted despite an ambiguity, by column name."""

    def prune_columns(self, used_names: Collection[str]) -> None:  # noqa: B027
        """Allow `read_chunks` to omit the columns outside `used_names` that cannot reject a row."""

    @abstractmethod
    def read_chunks(self, max_rows: int | None = None) -> Generator[Chunk]:
        """Yield chunks of at most `max_rows` valid rows. Closing the generator closes the file.

        An error that is not confined to one row, such as an unclosed quote, is raised.
        """


class EmptyReader(Reader):
    """Reads a file of zero bytes in a binary format, whose library would reject it."""

    is_empty = True

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.path = path
        self.schema = schema

    def read_chunks(self, max_rows: int | None = None) -> Generator[Chunk]:
        yield from ()


def build_chunk(
    schema: pa.Schema,
    columns: Sequence[ConversionResult],
    lines: pa.Array,
    get_raw_text: Callable[[int], pa.Array],
    row_errors: pa.Array | None = None,
) -> Chunk:
    """Partition the converted `columns` into valid rows and rejects.

    `get_raw_text(index)` returns a column's source text. A rejected row reports its entry of
    `row_errors` if it has one, or else the error of its first failed column.
    """
    rows = pa.RecordBatch.from_arrays([column.values for column in columns], schema=schema)
    errors = []
    if row_errors is not None:
        errors.append((NULL_TEXT, row_errors))
    for name, column in zip(schema.names, columns, strict=True):
        if column.reasons is not None:
            errors.append((to_string_scalar(name), column.reasons))
    if not errors:
        return Chunk(rows, lines, None)
    is_rejected = reduce(pc.or_, (reasons.is_valid() for _, reasons in errors))
    if not is_rejected.true_count:
        return Chunk(rows, lines, None)
    indices = pc.indices_nonzero(is_rejected)
    failed_columns = first_reasons = pa.nulls(len(indices), pa.string())
    for column_name, reasons in reversed(errors):
        reasons = reasons.take(indices)
        failed_columns = pc.if_else(reasons.is_valid(), column_name, failed_columns)
        first_reasons = pc.coalesce(reasons, first_reasons)
    raw_columns = [get_raw_text(index).take(indices) for index in range(len(schema))]
    raw_rows = pa.record_batch(raw_columns, schema.names)
    rejects = Rejects(raw_rows, lines.take(indices), failed_columns, first_reasons)
    is_valid = pc.invert(is_rejected)
    return Chunk(rows.filter(is_valid), lines.filter(is_valid), rejects)


def split_chunk(chunk: Chunk, max_rows: int | None) -> Iterator[Chunk]:
    """Split `chunk` into chunks of at most `max_rows` valid rows, each with the rejects in it."""
    if max_rows is None or len(chunk.lines) <= max_rows:
        yield chunk
        return
    rejected_lines = chunk.rejects.lines.to_pylist() if chunk.rejects else []
    reject_start = 0
    for start in range(0, len(chunk.lines), max_rows):
        reject_end = len(rejected_lines)
        if start + max_rows < len(chunk.lines):
            reject_end = bisect_left(rejected_lines, chunk.lines[start + max_rows].as_py())
        rejects = None
        if chunk.rejects and reject_end > reject_start:
            rejects = Rejects(*(array[reject_start:reject_end] for array in chunk.rejects))
        reject_start = reject_end
        yield Chunk(chunk.rows.slice(start, max_rows), chunk.lines.slice(start, max_rows), rejects)
