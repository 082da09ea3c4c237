"""Joins a stream of left rows with a right side that is in memory."""

from collections.abc import Generator, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.data.batch import Batch, get_batch_row_limit
from packtrain_flow.data.keys import KeyComparison
from packtrain_flow.steps.join.sides import JoinSide
from packtrain_flow.steps.lookup.key_index import KeyIndex
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar

_ZERO = to_int_scalar(0)
_ONE = to_int_scalar(1)


class InMemoryJoin:
    """Indexes the buffer of `right`, and joins batches of `left` with it. The methods block.

    `added_fields` has the right columns of `schema`, by output name. With `keeps_unmatched`, it is
    a left join, and otherwise an inner join.
    """

    def __init__(
        self,
        left: JoinSide,
        right: JoinSide,
        comparison: KeyComparison,
        added_fields: Mapping[str, pa.Field],
        schema: pa.Schema,
        *,
        keeps_unmatched: bool,
    ) -> None:
        self._key_names = left.operand_names
        self._schema = schema
        self._keeps_unmatched = keeps_unmatched
        self._right_row_bytes = right.buffer.row_bytes
        rows = right.buffer.take_all().rows
        self._added_columns = {name: rows[field.name] for name, field in added_fields.items()}
        self._key_index = KeyIndex([rows[name] for name in right.operand_names], comparison)
        codes = self._key_index.codes
        # The sort is stable and puts NULL last, so the rows of each code are adjacent and in order.
        self._rows_by_code = pc.sort_indices(codes)
        sorted_codes = codes.take(self._rows_by_code).drop_null()
        # One extra code is for a NULL key that occurs only on the left side.
        code_count = (pc.max(codes).as_py() or 0) + 2
        offsets = pc.search_sorted(sorted_codes, pa.arange(0, code_count + 1)).cast(pa.int64())
        self._match_counts = pc.subtract(offsets[1:], offsets[:-1])
        has_rows = pc.greater(self._match_counts, _ZERO)
        self._first_offsets = pc.if_else(has_rows, offsets[:-1], make_null_scalar(pa.int64()))

    def join_batches(self, batches: Sequence[Batch]) -> Generator[Batch]:
        """Yield the output for `batches`, which have the schema of the left side's buffer."""
        # Arrow hashes the right side's keys again for each search, so the batches share one.
        keys = [
            pa.concat_arrays([batch.rows[name] for batch in batches]) for name in self._key_names
        ]
        codes = self._key_index.find_codes(keys)
        start = 0
        for batch in batches:
            for left_rows, offsets in self._find_pairs(batch, codes.slice(start, len(batch))):
                indices = self._rows_by_code.take(offsets)
                added = {name: values.take(indices) for name, values in self._added_columns.items()}
                yield left_rows.with_columns(self._schema, added)
            start += len(batch)

    def _find_pairs(self, batch: Batch, codes: pa.Array) -> Iterator[tuple[Batch, pa.Array]]:
        """Yield the left rows of the output, with their matches' offsets in `_rows_by_code`."""
        first_offsets = self._first_offsets.take(codes)
        counts = self._match_counts.take(codes).fill_null(_ZERO)
        if pc.max(counts).as_py() <= 1:  # no left row is repeated, so none needs to be copied
            if not self._keeps_unmatched:
                batch = batch.filter(first_offsets.is_valid())
                first_offsets = first_offsets.drop_null()
            row_limit = get_batch_row_limit(self._right_row_bytes)
            for start in range(0, len(batch), row_limit):
                yield batch[start : start + row_limit], first_offsets[start : start + row_limit]
            return
        if self._keeps_unmatched:
            counts = pc.max_element_wise(counts, _ONE)
        ends = pc.cumulative_sum(counts)
        # An output position plus the shift of its left row is the offset of its right row.
        shifts = pc.subtract(first_offsets, pc.subtract(ends, counts))
        output_count = ends[-1].as_py()
        row_limit = get_batch_row_limit(self._right_row_bytes + batch.rows.nbytes // len(batch))
        for start in range(0, output_count, row_limit):
            positions = pa.arange(start, min(start + row_limit, output_count))
            left_indices = pc.search_sorted(ends, positions, side="right")
            yield batch.take(left_indices), pc.add(positions, shifts.take(left_indices))
