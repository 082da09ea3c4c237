"""Aggregates parts of the input in Arrow, which starts and runs faster than DuckDB."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_flow.data.keys import compares_as_in_sql

MERGE_FUNCTIONS = frozendict(count="sum", sum="sum", min="min", max="max")
"""For each function that Arrow computes, the function that combines its partial results."""

_MAX_INT64 = (1 << 63) - 1
# This leaves 13 digits of a 38-digit sum for the row count.
_MAX_SUMMED_PRECISION = 25

type ColumnFunction = tuple[str, pa.Field | None]
"""The name of an aggregate function and its column, which is None for `count(*)`."""


def can_group_in_arrow(keys: Sequence[pa.Field], measures: Sequence[ColumnFunction]) -> bool:
    """Return whether Arrow gives exactly the result of SQL for `keys` and `measures`."""
    if not keys or not all(compares_as_in_sql(key.type) for key in keys):
        return False
    return all(
        field is None or _is_exact_function(function, field.type) for function, field in measures
    )


def _is_exact_function(function: str, column_type: pa.DataType) -> bool:
    if function == "sum" and pa.types.is_decimal128(column_type):
        return bool(column_type.precision <= _MAX_SUMMED_PRECISION)
    if function == "sum":
        return bool(pa.types.is_integer(column_type) and column_type != pa.uint64())
    return function in MERGE_FUNCTIONS and compares_as_in_sql(column_type)


def can_overflow(rows: pa.Table, measures: Sequence[ColumnFunction]) -> bool:
    """Return whether a sum over some `rows` could exceed int64, which Arrow would not detect."""
    for function, field in measures:
        if function == "sum" and field is not None and pa.types.is_integer(field.type):
            limits = pc.min_max(rows[field.name]).as_py().values()
            if max(abs(limit or 0) for limit in limits) * len(rows) > _MAX_INT64:
                return True
    return False


def group_rows(
    rows: pa.Table,
    keys: Sequence[pa.Field],
    measures: Sequence[ColumnFunction],
    result_schema: pa.Schema,
) -> pa.Table:
    """Return the unordered groups of `rows`. If `can_overflow`, each row is a group of its own."""
    columns = {f"key{index}": rows[key.name] for index, key in enumerate(keys)}
    result_names = list(columns)
    if can_overflow(rows, measures):
        columns["position"] = pa.arange(0, len(rows))
    key_names = list(columns)
    aggregations = []
    for index, (function, field) in enumerate(measures):
        name = f"value{index}"
        columns[name] = rows[(field or keys[0]).name]
        options = None if field else pc.CountOptions("all")
        aggregations.append((name, function, options))
        result_names.append(f"{name}_{function}")
    # One thread is enough, since the source produces the next rows meanwhile.
    groups = pa.table(columns).group_by(key_names, use_threads=False).aggregate(aggregations)
    return groups.select(result_names).rename_columns(result_schema.names).cast(result_schema)
