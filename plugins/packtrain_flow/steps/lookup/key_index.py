"""Indexes that find reference rows by key, in time that barely grows with the reference's size.

`KeyIndex` maps each key to an integer code. `FirstRowIndex` and `PeriodIndex` map codes to rows.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.conversion.array_builders import FALSE
from packtrain_flow.data.keys import KeyComparison
from packtrain_sql.arrow.scalars import make_null_scalar, to_int_scalar

_NULL_INDEX = make_null_scalar(pa.int64())


class SortedDictionary:
    """The distinct non-NULL values of `column`, in ascending order."""

    def __init__(self, column: pa.Array) -> None:
        self.values = pc.unique(_to_searchable(column)).drop_null().sort()

    def __len__(self) -> int:
        return len(self.values)

    def find_indices(self, search_keys: pa.Array) -> pa.Array:
        """Return the index in `values` of each of `search_keys`, or NULL where it is absent."""
        search_keys = _to_searchable(search_keys)
        # Hashing is faster for each key, but first builds a table of the whole dictionary.
        if len(self) <= 4 * len(search_keys):
            return pc.index_in(search_keys, self.values).cast(pa.int64())
        indices = pc.search_sorted(self.values, search_keys).cast(pa.int64())
        indices = pc.min_element_wise(indices, to_int_scalar(len(self) - 1), skip_nulls=False)
        return pc.if_else(pc.equal(self.values.take(indices), search_keys), indices, _NULL_INDEX)


def _to_searchable(column: pa.Array) -> pa.Array:
    """Cast decimals and booleans to text, which all of Arrow's search functions support."""
    if pa.types.is_decimal(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.string())
    return column


class KeyIndex:
    """Assigns a code, starting at 0, to each key in `key_columns` that `comparison` tells apart."""

    def __init__(self, key_columns: Sequence[pa.Array], comparison: KeyComparison) -> None:
        self._comparison = comparison
        self._column_dictionaries = [
            SortedDictionary(comparison.normalize_key(column)) for column in key_columns
        ]
        self._prefix_dictionaries: list[SortedDictionary] = []  # the first search fills this
        self.codes = self.find_codes(key_columns)
        """The code of each reference row."""

    def find_codes(self, key_columns: Sequence[pa.Array]) -> pa.Array:
        """Return the code of each key in `key_columns`, or NULL where the reference lacks it."""
        codes = None
        for column_index, column in enumerate(key_columns):
            dictionary = self._column_dictionaries[column_index]
            indices = dictionary.find_indices(self._comparison.normalize_key(column))
            if self._comparison.match_nulls:
                indices = pc.if_else(column.is_null(), to_int_scalar(len(dictionary)), indices)
            if codes is None:
                codes = indices
                continue
            # Renumbering each prefix of the key keeps the codes small for any number of columns.
            prefixes = pc.add(pc.multiply(codes, to_int_scalar(len(dictionary) + 1)), indices)
            if len(self._prefix_dictionaries) < column_index:
                self._prefix_dictionaries.append(SortedDictionary(prefixes))
            codes = self._prefix_dictionaries[column_index - 1].find_indices(prefixes)
        return codes


class FirstRowIndex:
    """Maps a code to the first reference row that has it. `codes` has one entry for each row."""

    def __init__(self, codes: pa.Array) -> None:
        # One extra code is for a NULL key that occurs only in the input.
        code_count = (pc.max(codes).as_py() or 0) + 2
        self._first_rows = pc.index_in(pa.arange(0, code_count), codes)
        is_duplicate = pc.not_equal(self.find(codes), pa.arange(0, len(codes)))
        self.duplicate_rows = pc.indices_nonzero(is_duplicate)
        """The indices of the rows that repeat the code of an earlier row."""

    def find(self, codes: pa.Array) -> pa.Array:
        """Return the row index for each of `codes`, or NULL."""
        return self._first_rows.take(codes)


class PeriodIndex:
    """Maps a code and a timestamp to the reference row that was in effect at that time.

    `codes`, `starts` and `ends` have one entry for each row. A NULL start or end is unbounded.
    """

    def __init__(self, codes: pa.Array, starts: pa.Array, ends: pa.Array | None = None) -> None:
        if ends is not None:  # an empty period was never in effect
            is_empty = pc.greater_equal(starts, ends).fill_null(FALSE)
            codes = pc.if_else(is_empty, _NULL_INDEX, codes)
        self._codes = codes
        self._ends = ends
        self._sorted_starts = SortedDictionary(starts).values
        period_keys = self._compute_sort_keys(codes, starts)
        periods = SortedDictionary(period_keys)
        self._sorted_period_keys = periods.values
        self._first_rows = FirstRowIndex(periods.find_indices(period_keys))
        self.duplicate_rows = self._first_rows.duplicate_rows
        """The indices of the rows that repeat the code and start of an earlier row."""

    def _compute_sort_keys(self, codes: pa.Array, timestamps: pa.Array) -> pa.Array:
        """Return integers that sort by code and then by timestamp, with NULL as the earliest."""
        ranks = pc.search_sorted(self._sorted_starts, timestamps, side="right")
        ranks = ranks.cast(pa.int64()).fill_null(0)
        return pc.add(pc.multiply(codes, to_int_scalar(len(self._sorted_starts) + 1)), ranks)

    def find(self, codes: pa.Array, timestamps: pa.Array) -> pa.Array:
        """Return the row index for each pair of `codes` and `timestamps`, or NULL."""
        sort_keys = self._compute_sort_keys(codes, timestamps)
        next_periods = pc.search_sorted(self._sorted_period_keys, sort_keys, side="right")
        periods = pc.subtract(next_periods.cast(pa.int64()), to_int_scalar(1))
        periods = pc.if_else(pc.less(periods, to_int_scalar(0)), _NULL_INDEX, periods)
        rows = self._first_rows.find(periods)
        is_match = pc.and_(pc.equal(self._codes.take(rows), codes), timestamps.is_valid())
        if self._ends is not None:
            is_before_end = pc.less(timestamps, self._ends.take(rows)).fill_null(True)
            is_match = pc.and_(is_match, is_before_end)
        return pc.if_else(is_match, rows, make_null_scalar(rows.type))
