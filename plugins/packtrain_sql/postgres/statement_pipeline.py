"""Runs a statement once for each row of a batch, in libpq's pipeline mode.

The statement is prepared without a name, so it is planned once and outlives no transaction.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import psycopg
import pyarrow as pa
from psycopg.abc import Buffer, PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Wait

from packtrain_sql.arrow.batches import decode_columns, split_batch
from packtrain_sql.arrow.precise_times import to_python_values
from packtrain_sql.postgres.copy_protocol import flush_output
from packtrain_sql.postgres.errors import translate_errors
from packtrain_sql.session.session_thread import SessionThread

_ROWS_PER_PIPELINE = 4096
_VALUES_PER_SEND = 1024
_UNKNOWN_TYPE_ID = 0


class _Parameters(NamedTuple):
    """The type OID of each parameter, and each row's values in the text format."""

    type_ids: list[int]
    rows: list[tuple[Buffer | None, ...]]


async def execute_for_each_row(
    connection: psycopg.AsyncConnection[Any], thread: SessionThread, sql: str, batch: pa.RecordBatch
) -> None:
    """Run `sql` with each row of `batch` as `$1`, `$2` and so on. `thread` encodes the rows."""
    encoding = connection.info.encoding
    with translate_errors():
        for chunk in split_batch(batch, _ROWS_PER_PIPELINE):
            parameters = await thread.run(_encode_parameters, Transformer(connection), chunk)
            pipeline = _run_pipeline(connection.pgconn, sql.encode(encoding), parameters)
            if failure := await connection.wait(pipeline):
                raise psycopg.errors.error_from_result(failure, encoding)


def _encode_parameters(transformer: psycopg.abc.Transformer, batch: pa.RecordBatch) -> _Parameters:
    type_ids = []
    columns: list[Sequence[Buffer | None]] = []
    for _, _, array in decode_columns(batch):
        values = to_python_values(array)
        present_values = [value for value in values if value is not None]
        if not present_values:
            type_ids.append(_UNKNOWN_TYPE_ID)
            columns.append(values)
            continue
        sample = present_values[0]
        if pa.types.is_integer(array.type):  # psycopg chooses the narrowest type for a value
            sample = max(max(present_values), ~min(present_values))
        dumper = transformer.get_dumper(sample, PyFormat.TEXT)
        type_ids.append(dumper.oid)
        columns.append([None if value is None else dumper.dump(value) for value in values])
    return _Parameters(type_ids, list(zip(*columns, strict=True)))


def _run_pipeline(libpq: PGconn, sql: bytes, parameters: _Parameters) -> PQGen[PGresult | None]:
    """Return the first failed result. The server skips the statements after that."""
    libpq.enter_pipeline_mode()
    libpq.send_prepare(b"", sql, parameters.type_ids)
    rows_per_send = max(1, _VALUES_PER_SEND // len(parameters.type_ids))
    for rows in batched(parameters.rows, rows_per_send, strict=False):
        for row in rows:
            libpq.send_query_prepared(b"", row)
        yield from flush_output(libpq)
        yield Wait.W  # lets the event loop run
    libpq.pipeline_sync()
    yield from flush_output(libpq)
    failure = None
    while libpq.status == ConnStatus.OK:
        if libpq.is_busy():
            yield Wait.R
            libpq.consume_input()
            continue
        result = libpq.get_result()
        if result is None:  # the end of one statement's results
            continue
        if result.status == ExecStatus.PIPELINE_SYNC:
            libpq.exit_pipeline_mode()
            return failure
        if result.status == ExecStatus.FATAL_ERROR and failure is None:
            failure = result
    if failure is None:
        raise psycopg.OperationalError("the connection is lost")
    return failure
