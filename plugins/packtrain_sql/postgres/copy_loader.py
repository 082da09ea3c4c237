"""Bulk loading that sends consecutive batches for one table through a single COPY.

Each new COPY has a set-up cost, and the server is idle between two of them.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import psycopg
import pyarrow as pa

from packtrain_sql.errors import DatabaseError
from packtrain_sql.postgres import copy_binary, copy_csv
from packtrain_sql.postgres.copy_protocol import CopyIn
from packtrain_sql.session.session_thread import SessionThread

_MIN_BINARY_ROWS = 2000
"""For a smaller batch, querying the column types costs more than the binary format saves."""
_UTC_ZONES = ("UTC", "Etc/UTC", "GMT", "Etc/GMT")

type ColumnTypes = Mapping[str, str]
"""The PostgreSQL type name of each column."""


class _CopyTarget(NamedTuple):
    table: str
    column_list: str
    column_types: ColumnTypes | None
    """The types on which the binary format relies, or None for the CSV format."""


class CopyLoader:
    """Streams batches over `connection`, encoding them on `thread`.

    `get_column_types(table)` queries the catalog.
    """

    def __init__(
        self,
        connection: psycopg.AsyncConnection[Any],
        thread: SessionThread,
        get_column_types: Callable[[str], Awaitable[ColumnTypes]],
    ) -> None:
        self._connection = connection
        self._copy = CopyIn(connection)
        self._thread = thread
        self._get_column_types = get_column_types
        self._target: _CopyTarget | None = None
        """The target of the open COPY, if there is one."""
        self._type_cache: dict[str, ColumnTypes] = {}
        """The types of the last table loaded. They are valid while that COPY's lock is held."""

    def clear_type_cache(self) -> None:
        """Call this before other SQL runs, since it may alter the table or release its lock."""
        self._type_cache = {}

    async def send_batch(self, table: str, column_list: str, batch: pa.RecordBatch) -> None:
        """Send `batch` to the quoted `table` and `column_list`, and leave the COPY open."""
        column_types = await self._get_binary_types(table, len(batch))
        is_utc = self._connection.info.parameter_status("TimeZone") in _UTC_ZONES
        run_encoder = partial(self._thread.run_if_large, batch.nbytes)
        try:
            is_binary, chunk, later_chunks = await run_encoder(
                partial(_start_encoding, batch, column_types, is_utc=is_utc)
            )
            if not is_binary:
                column_types = None
            await self._ensure_copy_open(_CopyTarget(table, column_list, column_types))
            while chunk is not None:
                await self._copy.write(chunk)
                chunk = await run_encoder(next, later_chunks, None)
        except BaseException:
            await self._abort_copy()
            raise

    async def _get_binary_types(self, table: str, row_count: int) -> ColumnTypes | None:
        """Return the column types of `table`, or None if `row_count` rows are to be sent as CSV."""
        if self._target and self._target.table == table and self._target.column_types:
            return self._target.column_types
        if row_count < _MIN_BINARY_ROWS:
            return None
        return self._type_cache.get(table) or await self._get_column_types(table)

    async def _ensure_copy_open(self, target: _CopyTarget) -> None:
        if self._target == target:
            return
        await self.finish()
        self._target = target
        copy_format = "binary" if target.column_types else "csv"
        await self._copy.start(
            f"COPY {target.table} ({target.column_list}) FROM STDIN (FORMAT {copy_format})"
        )
        if target.column_types:
            await self._copy.write(copy_binary.HEADER)

    async def finish(self) -> None:
        """End the open COPY, if any, and raise the server's error if it rejected a row."""
        if self._target is None:
            return
        table = self._target.table
        column_types = self._target.column_types
        try:
            if column_types:
                await self._copy.write(copy_binary.TRAILER)
            await self._copy.end()
        except BaseException:
            await self._abort_copy()
            raise
        was_locked = table in self._type_cache
        self._target = None
        self.clear_type_cache()
        if column_types:
            # The types were read before COPY locked the table, so it may have been altered.
            if not was_locked and await self._get_column_types(table) != column_types:
                raise DatabaseError(f"the columns of {table} changed while it was being written")
            self._type_cache = {table: column_types}

    async def close(self) -> None:
        """Cancel the open COPY, if any, before the connection is closed."""
        if self._target:
            await self._copy.cancel()

    async def _abort_copy(self) -> None:
        was_open = self._target is not None
        self._target = None
        self.clear_type_cache()
        if was_open:
            await self._copy.cancel()
            with suppress(DatabaseError):  # the requested error, or the COPY has already ended
                await self._copy.end(b"abandoned")


def _start_encoding(
    batch: pa.RecordBatch, column_types: ColumnTypes | None, *, is_utc: bool
) -> tuple[bool, memoryview | None, Iterator[memoryview]]:
    """Return whether the format is binary, the first chunk, and a lazy iterator of the others."""
    binary_columns = None
    if column_types:
        binary_columns = copy_binary.convert_columns(batch, column_types, is_utc=is_utc)
    if binary_columns:
        chunks = copy_binary.encode_rows(binary_columns)
    else:
        chunks = copy_csv.encode_rows(batch)
    return bool(binary_columns), next(chunks, None), chunks
