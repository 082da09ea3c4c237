"""Conversion between Arrow batches and the CSV format of COPY.

In that format, only an unquoted empty field is NULL.
"""

import re
from collections.abc import Iterator

import psycopg
import pyarrow as pa
from pyarrow import csv

from packtrain_sql.arrow.batches import decode_columns, format_decimals, split_batch
from packtrain_sql.arrow.spool import Spool
from packtrain_sql.errors import DatabaseError

_ROWS_PER_CHUNK = 8192


def spool_csv(lines: bytearray, schema: pa.Schema, spool: Spool) -> None:
    """Parse `lines` into batches of `schema`, and add them to `spool`.

    `lines` starts with an empty line, or Arrow would strip a byte-order mark from the first value.
    It has each zoned timestamp in UTC, without an offset.
    """
    if len(lines) == 1:
        return
    names = [str(index) for index in range(len(schema))]
    try:
        table = csv.read_csv(
            pa.BufferReader(lines),
            csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(lines) + 1, skip_rows=1
            ),
            csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types=dict(zip(names, map(_drop_time_zone, schema.types), strict=True)),
                null_values=[""],
                true_values=["t"],
                false_values=["f"],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        match = re.match(r"In CSV column #(\d+): (?:Row #\d+: )?(?:CSV )?(.*)", str(error), re.S)
        details = str(error)
        if match:
            details = f"the column '{schema[int(match[1])].name}': {match[2]}"
        raise DatabaseError(f"cannot read {details}; cast it in a query") from None
    for batch in table.to_batches():
        columns = list(map(_unescape_bytea, batch.columns))
        spool.add(pa.RecordBatch.from_arrays(columns, schema=schema))


def _drop_time_zone(data_type: pa.DataType) -> pa.DataType:
    return pa.timestamp(data_type.unit) if pa.types.is_timestamp(data_type) else data_type


def _unescape_bytea(values: pa.Array) -> pa.Array:
    """Decode `values` from the hex format if they are binary."""
    if values.type != pa.binary():
        return values
    unescape = psycopg.pq.Escaping().unescape_bytea
    return pa.array([item and unescape(item) for item in values.to_pylist()], pa.binary())


def encode_rows(batch: pa.RecordBatch) -> Iterator[memoryview]:
    """Return a lazy iterator over the rows of `batch` as chunks of CSV."""
    return map(_encode_chunk, split_batch(batch, _ROWS_PER_CHUNK))


def _encode_chunk(batch: pa.RecordBatch) -> memoryview:
    columns = [_format_column(values, kind) for _, kind, values in decode_columns(batch)]
    sink = pa.BufferOutputStream()
    csv.write_csv(
        pa.RecordBatch.from_arrays(columns, batch.schema.names),
        sink,
        csv.WriteOptions(include_header=False, batch_size=len(batch)),
    )
    return memoryview(sink.getvalue())


def _format_column(values: pa.Array, kind: str) -> pa.Array:
    if kind == "binary":
        hex_strings = [None if item is None else f"\\x{item.hex()}" for item in values.to_pylist()]
        return pa.array(hex_strings, pa.string())
    if kind == "decimal" and values.type.scale > 6:  # Arrow uses no exponent up to scale 6
        return format_decimals(values)
    if kind == "timestamptz":  # Arrow would drop the seconds of a historical offset
        return values.cast(pa.timestamp(values.type.unit, "UTC"))
    if kind == "string":
        return values.cast(pa.string())
    return values
