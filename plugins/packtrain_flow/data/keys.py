"""Compares and formats the key columns of rows."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.model import Settings
from packtrain_flow.conversion.array_builders import join_text
from packtrain_flow.data.batch import RowError, RowErrors
from packtrain_flow.data.python_rows import to_python_column
from packtrain_sql.arrow.precise_times import (
    format_precise_times,
    get_storage,
    has_nanoseconds,
)
from packtrain_sql.arrow.scalars import to_bool_scalar, to_string_scalar


class KeyComparison(Settings):
    """How keys are compared. By default the comparison is exact, and NULL matches nothing."""

    ignore_case: bool = False
    ignore_trailing_spaces: bool = False
    match_nulls: bool = False

    def normalize_key(self, key: pa.Array) -> pa.Array:
        """Return the column `key` in a form in which matching values are identical."""
        if pa.types.is_floating(key.type):
            return pc.add(key, pa.scalar(0, key.type))  # converts -0.0 to 0.0
        if pa.types.is_string(key.type):
            if self.ignore_trailing_spaces:
                key = pc.utf8_rtrim(key, " ")
            if self.ignore_case:
                key = pc.utf8_lower(key)
        return get_storage(key)


def compares_as_in_sql(column_type: pa.DataType) -> bool:
    """Return whether Arrow and DuckDB agree on the equality and order of `column_type` values."""
    predicates = (
        pa.types.is_string,
        pa.types.is_integer,
        pa.types.is_decimal,
        pa.types.is_boolean,
        pa.types.is_date,
        pa.types.is_timestamp,
    )
    return any(predicate(column_type) for predicate in predicates)


def format_keys(rows: pa.RecordBatch, names: Sequence[str]) -> pa.Array:
    """Return the columns `names` of each row for a message, such as `code = 'A7', year = 2027`."""
    terms = []
    for name in names:
        column = rows[name]
        if pa.types.is_binary(column.type):
            column = pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
        quote = "'" if pa.types.is_string(column.type) else ""
        if has_nanoseconds(column.type):
            column = format_precise_times(column)
        values = join_text(quote, column.cast(pa.string()), quote)
        terms.append(join_text(f"{name} = ", values.fill_null(to_string_scalar("NULL"))))
    return join_text(*terms, separator=", ")


def are_equal(left: pa.Array, right: pa.Array) -> pa.Array:
    """Compare `left` and `right` row by row. NULL equals NULL, and NaN equals NaN."""
    is_equal = pc.equal(get_storage(left), get_storage(right))
    if pa.types.is_floating(left.type):
        is_equal = pc.or_(is_equal, pc.and_(pc.is_nan(left), pc.is_nan(right)))
    return pc.coalesce(is_equal, pc.and_(left.is_null(), right.is_null()))


class ConsecutiveKeyDetector:
    """Detects the rows that have the same key as the previous row, across batches."""

    def __init__(self) -> None:
        self._last_key: list[pa.Array] | None = None

    def find_repeats(self, keys: Sequence[pa.Array], row_count: int) -> pa.Array:
        """Return a mask of such rows, for the next `row_count` rows with key columns `keys`."""
        has_previous_row = pa.repeat(to_bool_scalar(self._last_key is not None), 1)
        is_repeat = pa.concat_arrays(
            [has_previous_row, pa.repeat(to_bool_scalar(True), row_count - 1)]
        )
        last_key = self._last_key or [key[:1] for key in keys]
        for key, last_value in zip(keys, last_key, strict=True):
            previous_values = pa.concat_arrays([last_value, key[:-1]])
            is_repeat = pc.and_(is_repeat, are_equal(key, previous_values))
        self._last_key = [key[-1:] for key in keys]
        return is_repeat


class DuplicateKeyDetector:
    """Detects the rows that repeat an earlier row in `key_names`. It keeps every key in memory."""

    def __init__(self, key_names: Sequence[str]) -> None:
        self._key_names = key_names
        self._seen_keys: set[tuple[object, ...]] = set()

    def find_duplicates(self, rows: pa.RecordBatch) -> RowErrors:
        """Return an error for each of `rows` whose key occurred in this or an earlier call."""
        errors: dict[int, RowError] = {}
        columns = [to_python_column(rows[name], name) for name in self._key_names]
        for index, key in enumerate(zip(*columns, strict=True)):
            if key in self._seen_keys:
                key_text = format_keys(rows.slice(index, 1), self._key_names)[0]
                errors[index] = (self._key_names[0], f"an earlier row has {key_text} too")
            self._seen_keys.add(key)
        return RowErrors().add_by_index(len(rows), errors)
