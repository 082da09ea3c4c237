"""Converts rows between Arrow and Python, for object variables and users' functions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any

import pyarrow as pa

from packtrain.errors import TaskError
from packtrain.expressions.nanoseconds import get_nanosecond
from packtrain_sql.arrow.date_range import find_range_errors
from packtrain_sql.arrow.logical_types import LogicalType, tag_logical_type
from packtrain_sql.arrow.precise_times import build_precise_array, to_narrowest, to_python_values


def to_table(value: Any, label: str, column_names: Sequence[str] = ()) -> pa.Table:
    """Convert `value`, which is Arrow data, a mapping of columns or a list of rows, to a table.

    `column_names` names the columns of an empty list, and of rows that are not mappings.
    `label` names `value` in error messages.
    """
    if hasattr(value, "__arrow_c_stream__"):
        return _decode_logical_types(pa.table(value))
    if isinstance(value, list | tuple):
        value = _transpose_rows(value, label, column_names)
    if not isinstance(value, Mapping):
        raise TaskError(f"{label} must be rows, not {type(value).__name__}")
    columns = {str(name): _to_array(values, name, label) for name, values in value.items()}
    lengths = {len(column) for column in columns.values()}
    if len(lengths) > 1:
        raise TaskError(f"the columns of {label} differ in length: {sorted(lengths)}")
    return _decode_logical_types(pa.table(columns))


def _decode_logical_types(table: pa.Table) -> pa.Table:
    """Return `table` with Arrow's UUID and JSON columns as tagged text, as steps expect them."""
    for index, field in enumerate(table.schema):
        column = table.column(index)
        if isinstance(field.type, pa.UuidType):
            logical_type = LogicalType.UUID
            text = pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        elif isinstance(field.type, pa.JsonType):
            logical_type = LogicalType.JSON
            text = column.cast(pa.string())
        else:
            continue
        text_field = tag_logical_type(pa.field(field.name, pa.string()), logical_type)
        table = table.set_column(index, text_field, text)
    return table


def to_record_batch(table: pa.Table) -> pa.RecordBatch:
    """Return the rows of `table` as one record batch."""
    columns = [column.combine_chunks() for column in table.columns]
    return pa.record_batch(columns, schema=table.schema)


def to_function_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return `rows` for a user's function, with each time in its narrowest exact Arrow type."""
    columns = list(map(to_narrowest, rows.columns))
    fields = map(pa.Field.with_type, rows.schema, [column.type for column in columns], strict=True)
    return pa.record_batch(columns, schema=pa.schema(fields))


def to_python_column(values: pa.Array, name: str) -> list[Any]:
    """Return the column `name` as Python values, or raise a `TaskError` if Python lacks one."""
    reasons = find_range_errors(values)
    if reasons is not None:
        raise TaskError(f"column {name}: {reasons.drop_null()[0]}")
    try:
        return to_python_values(values)
    except (ValueError, OverflowError) as error:  # a time of 24:00, or a date in a nested value
        raise TaskError(f"column {name}: {error}") from None


def to_records(rows: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return each of `rows` as a mapping from column name to Python value."""
    names = rows.schema.names
    columns = map(to_python_column, rows.columns, names, strict=True)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _transpose_rows(
    rows: Sequence[Any], label: str, column_names: Sequence[str]
) -> dict[str, list[Any]]:
    if not rows:
        return {name: [] for name in column_names}
    if all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names}
    rows = [row if isinstance(row, list | tuple) else [row] for row in rows]
    if any(len(row) != len(column_names) for row in rows):
        raise TaskError(f"the rows of {label} must be mappings, or have one value for each column")
    columns = map(list, zip(*rows, strict=True))
    return dict(zip(column_names, columns, strict=True))


def _to_array(values: Any, name: str, label: str) -> pa.Array:
    """Convert `values` to an array, which is of text if they have no common Arrow type."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise TaskError(f"the column '{name}' of {label} must be a list of values")
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        if not pa.types.is_temporal(array.type) or hasattr(values, "dtype"):
            return array
        if not _has_lossy_temporal_values(values):
            return _restore_nanoseconds(array, values)
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _has_lossy_temporal_values(values: Any) -> bool:
    """Return True if Arrow, which infers a type from the first of `values`, would change any.

    It drops the times of timestamps among dates, and the offsets of times of day.
    """
    kinds = {
        (isinstance(value, date), isinstance(value, datetime | time), _has_zone(value))
        for value in values
        if value is not None
    }
    zoned_time = (False, True, True)
    return len(kinds) > 1 or zoned_time in kinds


def _has_zone(value: Any) -> bool:
    return getattr(value, "tzinfo", None) is not None


def _restore_nanoseconds(array: pa.Array, values: Any) -> pa.Array:
    """Return `array`, with the digits below a microsecond that Arrow dropped from `values`."""
    nanoseconds = set(map(get_nanosecond, values))
    if not any(nanoseconds):
        return array
    scale = 9 if any(nanosecond % 100 for nanosecond in nanoseconds) else 7
    return build_precise_array(values, array.type, scale)
