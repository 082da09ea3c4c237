"""Field metadata with which a flow and a session agree on which of them converts a column."""

lazy import pyarrow as pa

lazy from packtrain_sql.arrow.precise_times import get_native_type

_ROUNDING_KEY = b"packtrain.allows_rounding"
_LOCAL_TIMES_KEY = b"packtrain.accepts_local_times"


def allow_rounding(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` tagged so that the database may round its values to their columns' types."""
    schema = pa.schema(map(tag_rounding, batch.schema))
    return pa.RecordBatch.from_arrays(batch.columns, schema=schema)


def tag_rounding(field: pa.Field) -> pa.Field:
    """Return `field` tagged so that the database may round its values to their column's type."""
    return _add_flag(field, _ROUNDING_KEY)


def allows_rounding(field: pa.Field) -> bool:
    """Return True if `field` was tagged by `tag_rounding` or `allow_rounding`."""
    return _ROUNDING_KEY in (field.metadata or {})


def tag_local_times(column: pa.Field) -> pa.Field:
    """Return the zoned table `column`, tagged as reading naive times in the session's zone."""
    return _add_flag(column, _LOCAL_TIMES_KEY)


def choose_write_type(source: pa.Field, column: pa.Field) -> pa.DataType:
    """Return the type in which the session takes the values of `source` for the table `column`."""
    source_type = get_native_type(source.type)
    is_naive = pa.types.is_date(source_type) or (
        pa.types.is_timestamp(source_type) and not source_type.tz
    )
    if is_naive and _LOCAL_TIMES_KEY in (column.metadata or {}):
        return pa.timestamp(column.type.unit)
    return column.type


def _add_flag(field: pa.Field, key: bytes) -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), key: b"true"})
