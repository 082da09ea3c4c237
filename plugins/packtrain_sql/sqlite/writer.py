"""Conversion of Arrow batches to SQLite rows. A value that would change is rejected."""

import sqlite3
from decimal import Decimal
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packtrain_sql.arrow.batches import (
    format_decimals,
    get_type_kind,
    get_unscaled_values,
    group_values,
    split_batch,
)
from packtrain_sql.arrow.precise_times import (
    format_precise_times,
    has_nanoseconds,
    split_nanoseconds,
)
from packtrain_sql.arrow.scalars import to_float_scalar
from packtrain_sql.arrow.time_limits import find_out_of_range_time
from packtrain_sql.dialect import Dialect
from packtrain_sql.errors import ConstraintError, RejectedRowError
from packtrain_sql.script.sql_builder import build_insert
from packtrain_sql.session.interface import Rejections
from packtrain_sql.sqlite.affinity import check_text
from packtrain_sql.sqlite.catalog import get_declared_types, has_partial_failures
from packtrain_sql.sqlite.connection import translate_error
from packtrain_sql.sqlite.type_mapping import Affinity, get_affinity
from packtrain_sql.sqlite.value_conversion import (
    EXACT_DIGITS,
    convert_decimal,
    make_nan_error,
    to_sqlite_value,
)

_PARAMETERS_PER_STATEMENT = 2000
_STATEMENTS_PER_CHUNK = 50
_EXECUTE_MANY_ROWS = 4096
_MAX_EXACT_POWER_OF_TEN = 22
_DEFAULT_DECIMAL_SCALE = 18
"""The scale of an unsized `decimal`, whose trailing zeros are only padding."""


def insert_batch(
    dialect: Dialect, table: str, batch: pa.RecordBatch, connection: sqlite3.Connection
) -> None:
    """Insert `batch` into `table` with multi-row INSERT statements."""
    declared_types = _get_types_by_lowercase_name(dialect, table, connection)
    get_sql = cache(partial(build_insert, dialect, dialect.quote_table(table), batch.schema.names))
    rows_per_statement = max(1, _PARAMETERS_PER_STATEMENT // batch.num_columns)
    for chunk in split_batch(batch, rows_per_statement * _STATEMENTS_PER_CHUNK):
        columns = _convert_columns(chunk, declared_types)
        for row_count, values in group_values(columns, rows_per_statement):
            connection.execute(get_sql(row_count), values)


def insert_valid_rows(
    dialect: Dialect, table: str, batch: pa.RecordBatch, connection: sqlite3.Connection
) -> Rejections | None:
    """Insert each row of `batch` with its own statement, which SQLite undoes if it fails."""
    if has_partial_failures(dialect, connection):
        return None
    declared_types = _get_types_by_lowercase_name(dialect, table, connection)
    sql = build_insert(dialect, dialect.quote_table(table), batch.schema.names, 1)
    execute = connection.cursor().execute
    rejections: Rejections = {}
    for start in range(0, len(batch), _EXECUTE_MANY_ROWS):
        columns = _convert_columns(batch.slice(start, _EXECUTE_MANY_ROWS), declared_types)
        for index, row in enumerate(zip(*columns, strict=True), start):
            try:
                execute(sql, row)
            except sqlite3.IntegrityError as driver_error:
                if not connection.in_transaction:  # ON CONFLICT ROLLBACK
                    raise
                error = translate_error(driver_error)
                assert isinstance(error, ConstraintError)
                rejections[index] = (error.column, str(error))
    return rejections


def _get_types_by_lowercase_name(
    dialect: Dialect, table: str, connection: sqlite3.Connection
) -> dict[str, str]:
    declared_types = get_declared_types(dialect.split_table_name(table), connection)
    return {name.lower(): sql_type for name, sql_type in declared_types.items()}


def execute_many(sql: str, batch: pa.RecordBatch, connection: sqlite3.Connection) -> None:
    """Run `sql` once per row of `batch`."""
    for chunk in split_batch(batch, _EXECUTE_MANY_ROWS):
        connection.executemany(sql, zip(*_convert_columns(chunk, {}), strict=True))


def _convert_columns(batch: pa.RecordBatch, declared_types: dict[str, str]) -> list[list[Any]]:
    return [
        _convert_column(column, values, declared_types.get(column.name.lower(), ""))
        for column, values in zip(batch.schema, batch.columns, strict=True)
    ]


def _convert_column(column: pa.Field, values: pa.Array, declared_type: str) -> list[Any]:
    name = column.name
    kind = get_type_kind(column)
    affinity = get_affinity(declared_type)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if kind == "decimal":
        return _convert_decimals(values, name, affinity)
    if kind in ("float", "double"):
        if pc.any(pc.is_nan(values)).as_py():
            raise make_nan_error(name)
        if affinity == "TEXT":  # some versions of SQLite would format only 15 digits
            return [None if value is None else repr(value) for value in values.to_pylist()]
    elif kind == "string":
        check_text(values, name, declared_type)
    elif kind == "uint64" or (kind == "int64" and affinity == "REAL"):
        if not _are_exact_floats(values):
            return _convert_decimals(values.cast(pa.decimal128(38, 0)), name, affinity)
    elif description := find_out_of_range_time(values):
        raise RejectedRowError(f"the column '{name}' cannot store {description}", name)
    if has_nanoseconds(values.type):
        return _convert_precise_times(values, kind)
    return _convert_values(values, kind)


def _convert_precise_times(values: pa.Array, kind: str) -> list[Any]:
    """Format whole microseconds as any other column does, so that equal keys have equal text."""
    microseconds, nanoseconds = split_nanoseconds(values)
    microsecond_texts = pa.array(_convert_values(microseconds, kind), pa.string())
    has_more_digits = nanoseconds.cast(pa.bool_())
    return _to_list(pc.if_else(has_more_digits, format_precise_times(values), microsecond_texts))


def _convert_values(values: pa.Array, kind: str) -> list[Any]:
    """Convert as `to_sqlite_value` does, so that a parameter equals the value that a flow wrote."""
    if kind == "bool":
        values = values.cast(pa.int8())
    elif kind == "date":
        values = values.cast(pa.string())
    elif kind in ("time", "timestamp"):
        microsecond_type = pa.time64("us") if kind == "time" else pa.timestamp("us")
        strings = values.cast(microsecond_type).cast(pa.string())
        values = pc.replace_substring(strings, ".000000", "")
    elif kind == "timestamptz":
        return list(map(to_sqlite_value, values.to_pylist()))
    return _to_list(values)


def _convert_decimals(values: pa.Array, name: str, affinity: Affinity) -> list[Any]:
    scale = values.type.scale
    if affinity == "TEXT":
        strings = format_decimals(values)
        if scale >= _DEFAULT_DECIMAL_SCALE:
            strings = pc.ascii_rtrim(pc.ascii_rtrim(strings, "0"), ".")
        return _to_list(strings)
    unscaled = get_unscaled_values(values)
    if unscaled is not None and not scale and affinity != "REAL":
        return _to_list(unscaled)
    # Both operands are exact, so the quotient is the nearest float. Arrow's cast is less accurate.
    if unscaled is not None and scale <= _MAX_EXACT_POWER_OF_TEN and _are_exact_floats(unscaled):
        return _to_list(pc.divide(unscaled.cast(pa.float64()), to_float_scalar(10.0**scale)))
    strings = values.cast(pa.string())
    max_length = pc.max(pc.binary_length(pc.ascii_rtrim(strings, "0"))).as_py() or 0
    is_lossless = scale > 0 and max_length <= EXACT_DIGITS
    if is_lossless:
        return _to_list(strings.cast(pa.float64()))
    convert = partial(convert_decimal, column=name, as_real=affinity == "REAL")
    return [text and convert(Decimal(text)) for text in strings.to_pylist()]


def _to_list(values: pa.Array) -> list[Any]:
    items: list[Any] = values.to_pylist()
    return items


def _are_exact_floats(integers: pa.Array) -> bool:
    bounds = pc.min_max(integers).as_py().values()
    return all(abs(bound or 0) < 10**EXACT_DIGITS for bound in bounds)
