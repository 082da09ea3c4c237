"""Conversion between Arrow batches and the rows that database drivers accept and return."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain.errors import format_unknown_name
from packtrain_sql.arrow.precise_times import (
    get_microsecond_type,
    get_storage,
    has_nanoseconds,
    to_narrowest,
    to_python_values,
)
from packtrain_sql.arrow.scalars import to_arrow_array, to_float_scalar
from packtrain_sql.errors import DatabaseError, RejectedRowError

_TYPE_KIND = re.compile(
    r"(?:large_|fixed_size_)?(bool|u?int\d+|float|double|string|binary|decimal|date|timestamp|time)"
)
_INITIAL_FETCH_ROWS = 64
_MAX_FETCH_ROWS = 4096
_TARGET_FETCH_BYTES = 8 << 20


def get_type_kind(column: pa.Field) -> str:
    """Return the type kind of `column`: its type's name without length, precision or unit.

    Raise `DatabaseError` for a type that cannot be written to a database.
    """
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    if has_nanoseconds(data_type):
        data_type = get_microsecond_type(data_type)
    if pa.types.is_null(data_type):
        return "string"
    match = _TYPE_KIND.match(str(data_type))
    if not match:
        raise DatabaseError(f"cannot write the column '{column.name}', which has type {data_type}")
    if getattr(data_type, "tz", None):
        return "timestamptz"
    return match[1]


def decode_columns(batch: pa.RecordBatch) -> Iterator[tuple[str, str, pa.Array]]:
    """Yield the name, type kind and dictionary-decoded values of each column of `batch`."""
    for column, values in zip(batch.schema, batch.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            values = values.dictionary_decode()
        values = to_narrowest(values)
        yield column.name, get_type_kind(column.with_type(values.type)), values


def deduplicate_by_key(batch: pa.RecordBatch, keys: Sequence[str]) -> pa.RecordBatch:
    """Return the last row of `batch` for each value of `keys`. A NULL key is rejected."""
    if not keys:
        raise DatabaseError("an upsert needs at least one key")
    for key in keys:
        if key not in batch.schema.names:
            raise DatabaseError(format_unknown_name("key column", key, batch.schema.names))
        if batch[key].null_count:
            raise RejectedRowError(f"the key '{key}' is NULL, so it can match no row", key)
    key_names = [f"key {index}" for index in range(len(keys))]
    key_columns = [_normalize_zeros(get_storage(batch[key])) for key in keys]
    row_indices = pa.arange(0, len(batch))
    indexed_keys = pa.table([*key_columns, row_indices], [*key_names, "row"])
    groups = indexed_keys.group_by(key_names, use_threads=False)
    last_indices = groups.aggregate([("row", "max")])["row_max"]
    if len(last_indices) == len(batch):
        return batch
    return batch.take(last_indices.combine_chunks().sort())


def _normalize_zeros(values: pa.Array) -> pa.Array:
    """Replace -0.0, which equals 0.0 in SQL but not in Arrow's grouping."""
    if not pa.types.is_floating(values.type):
        return values
    return pc.add(values, to_float_scalar(0.0))


def group_values(
    columns: Sequence[list[Any]], max_rows: int
) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yield the row count and the parameters of each multi-row VALUES of up to `max_rows` rows."""
    iterators = [iter(column) for column in columns]
    full_group_count, remaining_rows = divmod(len(columns[0]), max_rows)
    for row_count, group_count in ((max_rows, full_group_count), (remaining_rows, 1)):
        # Each iterator is repeated once per row, so `zip` emits the values in row-major order.
        for values in islice(zip(*iterators * row_count, strict=False), group_count):
            yield row_count, values


def to_rows(batch: pa.RecordBatch) -> list[tuple[Any, ...]]:
    """Return the rows of `batch` as tuples of Python values."""
    columns = [to_python_values(values) for _, _, values in decode_columns(batch)]
    return list(zip(*columns, strict=True))


def split_batch(batch: pa.RecordBatch, max_rows: int) -> Iterator[pa.RecordBatch]:
    """Return consecutive slices of `batch` of up to `max_rows` rows."""
    return (batch.slice(start, max_rows) for start in range(0, batch.num_rows, max_rows))


def drop_rows[R: (pa.RecordBatch, pa.Array)](rows: R, indices: Sequence[int]) -> R:
    """Return `rows` without those at `indices`."""
    if not indices:
        return rows
    is_dropped = pc.is_in(pa.arange(0, len(rows)), to_arrow_array(indices))
    return rows.filter(pc.invert(is_dropped))


def fetch_batches(
    fetch_rows: Callable[[int], Sequence[Any]],
    schema: pa.Schema,
    convert_column: Callable[[Sequence[Any], pa.Field], pa.Array],
) -> Iterator[pa.RecordBatch]:
    """Yield batches of `schema` from `fetch_rows(row_count)`, with fewer rows if they are wide.

    `convert_column(values, field)` converts the driver's values of one column.
    """
    fetch_size = _INITIAL_FETCH_ROWS
    while rows := fetch_rows(fetch_size):
        columns = map(convert_column, zip(*rows, strict=True), schema, strict=True)
        batch = pa.RecordBatch.from_arrays(list(columns), schema=schema)
        target_rows = len(rows) * _TARGET_FETCH_BYTES // (batch.nbytes + 1)
        fetch_size = max(1, min(_MAX_FETCH_ROWS, target_rows))
        yield batch


def format_decimals(decimals: pa.Array) -> pa.Array:
    """Return `decimals` as strings without the exponent that Arrow uses for small values."""
    strings = decimals.cast(pa.string())
    if not pc.any(pc.match_substring(strings, "E")).as_py():
        return strings
    return pa.array([None if value is None else f"{value:f}" for value in decimals.to_pylist()])


def get_unscaled_values(decimals: pa.Array) -> pa.Array | None:
    """Return the unscaled integers of `decimals`, or None if int64 cannot represent them."""
    if not pa.types.is_decimal128(decimals.type) or decimals.type.scale < 0:
        return None
    try:
        return decimals.view(pa.decimal128(38, 0)).cast(pa.int64())
    except pa.ArrowInvalid:
        return None
