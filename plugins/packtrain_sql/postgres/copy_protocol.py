"""The COPY protocol, implemented on libpq.

psycopg's `Copy.write` does not read from the socket while it sends. A server with much output,
such as a trigger's notices, then blocks and stops reading, and the two sides deadlock.

Only this module and `statement_pipeline` use psycopg's undocumented API (`generators`, `waiting`,
`AsyncConnection.wait`, `error_from_result`), which is the reason for its upper version bound.
"""

from contextlib import suppress
from typing import Any

import psycopg
from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn
from psycopg.waiting import Wait

from packtrain_sql.errors import DatabaseError
from packtrain_sql.postgres.errors import translate_errors

_CHUNK_BYTES = 128 << 10  # libpq shifts its entire unsent buffer after each partial send


class CopyIn:
    """Runs one COPY FROM STDIN at a time on `connection`."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection
        self._libpq = connection.pgconn

    async def start(self, command: str) -> None:
        """Send the COPY `command`, and wait until the server is ready for data."""
        with translate_errors():
            self._libpq.send_query(command.encode(self._connection.info.encoding))
            await self._wait_for_results()

    async def write(self, data: bytes | memoryview) -> None:
        """Send `data`, reading the server's output meanwhile."""
        with translate_errors():
            await self._connection.wait(self._send_chunks(data))

    def _send_chunks(self, data: bytes | memoryview) -> PQGen[None]:
        for start in range(0, len(data), _CHUNK_BYTES):
            if not self._libpq.put_copy_data(data[start : start + _CHUNK_BYTES]):
                raise DatabaseError("libpq cannot allocate memory for the COPY data")
            yield from flush_output(self._libpq)

    async def end(self, error_message: bytes | None = None) -> None:
        """End the COPY and raise its error, if any. With `error_message`, make it fail."""
        with translate_errors():
            self._libpq.put_copy_end(error_message)
            await self._wait_for_results()

    async def cancel(self) -> None:
        """Send a cancel request: a server blocked on a lock notices neither `end` nor a close."""
        if self._libpq.transaction_status == TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                await self._connection.cancel_safe(timeout=1)

    async def _wait_for_results(self) -> None:
        await self._connection.wait(flush_output(self._libpq))
        for result in await self._connection.wait(generators.fetch_many(self._libpq)):
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, self._connection.info.encoding)


def flush_output(libpq: PGconn) -> PQGen[None]:
    """Flush the buffer of `libpq`. Unlike `generators.send`, this resumes after a cancellation."""
    while libpq.flush():
        yield Wait.RW
        libpq.consume_input()


async def read_copy_rows(copy: psycopg.AsyncCopy, buffer: bytearray, min_bytes: int) -> bool:
    """Append rows of a COPY TO STDOUT until `buffer` has `min_bytes`. Return False at the end.

    Rows that have already arrived are read directly from libpq, which is faster than `copy.read`.
    """
    libpq = copy.connection.pgconn
    while len(buffer) < min_bytes:
        size, row = libpq.get_copy_data(1)
        if size > 0:
            buffer += row
        elif size == 0:
            awaited_row = await copy.read()
            if not awaited_row:
                return False
            buffer += awaited_row
        else:
            for result in list(iter(libpq.get_result, None)):
                if result.status != ExecStatus.COMMAND_OK:
                    raise psycopg.errors.error_from_result(result)
            return False
    return True
