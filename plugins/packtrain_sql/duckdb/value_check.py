"""Rejection of the values that DuckDB's cast to a column's type would fail on, round or cut."""

import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from packtrain_sql.arrow.array_literals import to_list_array
from packtrain_sql.arrow.logical_types import LogicalType, get_logical_type
from packtrain_sql.arrow.precise_times import PreciseType, to_narrowest
from packtrain_sql.arrow.write_tags import allows_rounding
from packtrain_sql.dialect import Dialect
from packtrain_sql.duckdb.operations import BATCH_VIEW, quote_text, register_batch
from packtrain_sql.duckdb.type_mapping import get_import_type, get_read_type, get_type_rule
from packtrain_sql.errors import DatabaseError, RejectedRowError
from packtrain_sql.script.sql_builder import join_columns

_MAX_DISPLAYED_LENGTH = 200
_PLAIN_TYPES = frozendict(
    {
        pa.bool_(): "BOOLEAN",
        pa.int32(): "INTEGER",
        pa.int64(): "BIGINT",
        pa.float64(): "DOUBLE",
        pa.string(): "VARCHAR",
        pa.date32(): "DATE",
        pa.timestamp("us"): "TIMESTAMP",
    }
)
"""The types in which DuckDB imports the most common Arrow types."""


def convert_batch(
    dialect: Dialect, table: str, batch: pa.RecordBatch, connection: DuckDBPyConnection
) -> pa.RecordBatch:
    """Return `batch` in types that DuckDB imports, and that `table` stores without a change."""
    column_list = join_columns(dialect, batch.schema.names)
    target_types = connection.sql(f"SELECT {column_list} FROM {dialect.quote_table(table)}").types
    columns = map(_convert_column, batch.schema, batch.columns, target_types, strict=True)
    converted = pa.record_batch(list(columns), batch.schema.names)
    # Registering a batch takes longer than inserting a small one.
    if list(map(_PLAIN_TYPES.get, converted.schema.types)) == list(map(str, target_types)):
        return converted
    with register_batch(converted, connection):
        source_types = connection.sql(f"FROM {BATCH_VIEW}").types
        for field, source, target in zip(batch.schema, source_types, target_types, strict=True):
            if str(source) != str(target):
                _check_cast(dialect, field, source, target, connection)
    return converted


def _convert_column(field: pa.Field, values: pa.Array, target: DuckDBPyType) -> pa.Array:
    if isinstance(values.type, PreciseType):
        return to_narrowest(values)
    try:
        if get_logical_type(field) is LogicalType.ARRAY and target.id == "list":
            return to_list_array(values, field)
        import_type = get_import_type(values.type)
        return values if import_type == values.type else values.cast(import_type)
    except (pa.ArrowInvalid, DatabaseError) as error:
        raise RejectedRowError(f"cannot write '{field.name}': {error}", field.name) from None


def _check_cast(
    dialect: Dialect,
    field: pa.Field,
    source: DuckDBPyType,
    target: DuckDBPyType,
    connection: DuckDBPyConnection,
) -> None:
    value = dialect.quote(field.name)
    stored = f"TRY_CAST({value} AS {target})"
    conditions = [f"{stored} IS NULL"]
    if not allows_rounding(field):
        conditions += _build_loss_conditions(value, source, target)
    query = (
        f"SELECT CAST({value} AS VARCHAR) FROM {BATCH_VIEW} "
        f"WHERE {value} IS NOT NULL AND ({' OR '.join(conditions)}) LIMIT 1"
    )
    for (text,) in connection.execute(query).fetchall():
        # A truncated secret would not be masked.
        displayed = f"the value '{text}'" if len(text) < _MAX_DISPLAYED_LENGTH else "a long value"
        raise RejectedRowError(
            f"{displayed} does not fit the column '{field.name}', which has type {target}",
            field.name,
        )


def _build_loss_conditions(value: str, source: DuckDBPyType, target: DuckDBPyType) -> list[str]:
    """Return SQL conditions that hold if a successful cast of `value` to `target` changes it."""
    stored = f"TRY_CAST({value} AS {target})"
    is_nested = target.id in ("list", "array", "map", "struct")
    if target.id == "varchar":
        return []
    if source.id == "varchar" and not is_nested:
        rule = get_type_rule(target)
        patterns = [rule.lossy_text] if rule.lossy_text else []
        if rule.fraction_digits is not None:
            patterns.append(rf"\.\d{{{rule.fraction_digits}}}\d*[1-9]")
        conditions = [f"regexp_matches({value}, {quote_text(pattern)})" for pattern in patterns]
        if target.id in ("decimal", "float", "double"):
            stored_number = f"CAST(CAST({stored} AS VARCHAR) AS DOUBLE)"
            conditions.append(f"{stored_number} != TRY_CAST({value} AS DOUBLE)")
        return conditions
    restored = f"TRY_CAST(TRY_CAST({stored} AS {get_read_type(target)}) AS {source})"
    condition = f"{restored} IS DISTINCT FROM {value}"
    if target.id in ("float", "double"):  # 0.1 is unchanged if it is formatted as 0.1
        condition += (
            f" AND TRY_CAST(CAST({stored} AS VARCHAR) AS {source}) IS DISTINCT FROM {value}"
        )
    return [condition]
