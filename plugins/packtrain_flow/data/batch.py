"""A batch of rows, the origin of each row, and the errors found in the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import FALSE, NULL_TEXT
from packtrain_sql.arrow.scalars import to_int_scalar, to_string_scalar

BATCH_ROWS = 65_536
_BATCH_BYTES = 8 << 20
_LINE_NUMBER_BITS = 40

type RowError = tuple[str | None, str]
"""The column in which a row failed, if that is known, and the reason."""


def get_batch_row_limit(row_bytes: int) -> int:
    """Return the number of rows of `row_bytes` each that make a batch of a moderate size."""
    return max(1, min(BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1)))


@dataclass(frozen=True, slots=True)
class Batch:
    """The unit of data that steps pass to one another."""

    rows: pa.RecordBatch
    """The columns of the output's schema. Those that no later step uses may be absent."""
    origins: pa.Array
    """The source and line number of each row, as `OriginRegistry` encodes them."""

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return one batch with the rows of `batches`, which must not be empty."""
        if len(batches) == 1:
            return batches[0]
        rows = pa.concat_batches([batch.rows for batch in batches])
        return cls(rows, pa.concat_arrays([batch.origins for batch in batches]))

    @classmethod
    def create_empty(cls, schema: pa.Schema) -> Self:
        """Return a batch of `schema` with no rows."""
        return cls(pa.RecordBatch.from_pylist([], schema), pa.nulls(0, pa.int64()))

    @property
    def byte_count(self) -> int:
        """The size of the buffers that the batch references."""
        return int(self.rows.get_total_buffer_size() + self.origins.get_total_buffer_size())

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, row_range: slice) -> Self:
        return type(self)(self.rows[row_range], self.origins[row_range])

    def filter(self, mask: pa.Array) -> Self:
        """Return the rows where `mask` is true. NULL counts as false."""
        if mask.true_count == len(self):
            return self
        return type(self)(self.rows.filter(mask), self.origins.filter(mask))

    def take(self, indices: pa.Array) -> Self:
        """Return the rows at `indices`."""
        return type(self)(self.rows.take(indices), self.origins.take(indices))

    def with_columns(self, schema: pa.Schema, columns: Mapping[str, pa.Array]) -> Self:
        """Return these rows in `schema`, taking each column from `columns` or else from `rows`.

        A column that is in neither has been pruned, and remains absent.
        """
        available_names = {*columns, *self.rows.schema.names}
        if not available_names.issuperset(schema.names):
            schema = pa.schema(field for field in schema if field.name in available_names)
        if not schema:  # only a projection retains the row count without a column
            return type(self)(self.rows.select([]), self.origins)
        arrays = [columns[name] if name in columns else self.rows[name] for name in schema.names]
        return type(self)(pa.record_batch(arrays, schema=schema), self.origins)


class OriginRegistry:
    """The row sources of a flow. An origin encodes a source and a line number as one integer."""

    def __init__(self) -> None:
        self._sources: list[tuple[str, str]] = []

    def add_source(self, name: str, unit: str = "row") -> int:
        """Register the source `name`, and return the offset that makes its line numbers origins.

        `unit` is the word for a line in messages.
        """
        source_index = len(self._sources)
        self._sources.append((name, unit))
        return source_index << _LINE_NUMBER_BITS

    def describe(self, origin: int) -> str:
        """Return `origin` for a message, such as `in.csv, line 3`."""
        source_index, line_number = divmod(origin, 1 << _LINE_NUMBER_BITS)
        name, unit = self._sources[source_index]
        return f"{name}, {unit} {line_number}"

    def decode(self, origins: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Return the source names and the line numbers of `origins`."""
        names = pa.array([name for name, _ in self._sources], pa.string())
        source_indices = pc.shift_right(origins, to_int_scalar(_LINE_NUMBER_BITS))
        line_numbers = pc.bit_wise_and(origins, to_int_scalar((1 << _LINE_NUMBER_BITS) - 1))
        return names.take(source_indices), line_numbers


class RowSequence:
    """Numbers rows consecutively from `offset + 1`, for a source that has no line numbers."""

    def __init__(self, offset: int = 0) -> None:
        self._next_number = offset + 1

    def take(self, row_count: int) -> pa.Array:
        """Return the next `row_count` numbers."""
        start = self._next_number
        self._next_number += row_count
        return pa.arange(start, self._next_number)

    def create_batch(self, rows: pa.RecordBatch) -> Batch:
        """Return a batch of `rows`, with the next numbers as their origins."""
        return Batch(rows, self.take(len(rows)))


class RowErrors:
    """The first error of each row of a batch. It is false while no row has an error.

    Each attribute is None, or an array with one entry for each row of the batch.
    """

    def __init__(self) -> None:
        self.columns: Any = None
        self.reasons: Any = None
        """NULL for a row that has no error."""
        self.is_fatal: Any = None
        """Whether the error fails the flow. Only `add_with_disposition` sets it."""
        self.is_truncation: Any = None
        """Whether the value was only too long. Only `add_with_disposition` sets it."""

    def __bool__(self) -> bool:
        return self.reasons is not None

    def add(self, column: str | pa.Array | None, reasons: pa.Array | None) -> Self:
        """Record an error in `column` for each row whose entry in `reasons` is not NULL."""
        if reasons is None or reasons.null_count == len(reasons):
            return self
        if not isinstance(column, pa.Array):
            column = pa.repeat(pa.scalar(column, pa.string()), len(reasons))
        if self:
            column = pc.if_else(self.reasons.is_valid(), self.columns, column)
            reasons = pc.coalesce(self.reasons, reasons)
        self.columns = column
        self.reasons = reasons
        return self

    def add_with_disposition(
        self,
        column: str | pa.Array | None,
        reasons: pa.Array | None,
        disposition: str,
        *,
        is_truncation: bool = False,
    ) -> Self:
        """Call `add` for errors whose `disposition` overrides the `on_error` of the step."""
        if reasons is None or reasons.null_count == len(reasons) or disposition == "ignore":
            return self
        is_first_error = reasons.is_valid()
        if self:
            is_first_error = pc.and_(is_first_error, self.reasons.is_null())
        else:
            self.is_fatal = self.is_truncation = pa.repeat(FALSE, len(reasons))
        if disposition != "redirect":
            self.is_fatal = pc.or_(self.is_fatal, is_first_error)
        if is_truncation:
            self.is_truncation = pc.or_(self.is_truncation, is_first_error)
        return self.add(column, reasons)

    def add_where(self, mask: pa.Array, column: str | None, reason: str | pa.Array) -> Self:
        """Record `reason` in `column` for each row where `mask` is true."""
        if not mask.true_count:
            return self
        if isinstance(reason, str):
            reason = to_string_scalar(reason)
        return self.add(column, pc.if_else(mask, reason, NULL_TEXT))

    def add_by_index(self, row_count: int, errors: Mapping[int, RowError]) -> Self:
        """Record `errors`, which are keyed by row index, for a batch of `row_count` rows."""
        if not errors:
            return self
        entries = [errors.get(index, (None, None)) for index in range(row_count)]
        columns, reasons = zip(*entries, strict=True)
        return self.add(pa.array(columns, pa.string()), pa.array(reasons, pa.string()))
