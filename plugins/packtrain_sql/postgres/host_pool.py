"""A host's psycopg pool as a PostgreSQL connection."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg.types.json import JsonbDumper
from psycopg_pool import AsyncConnectionPool
from pydantic import field_validator

from packtrain_sql.postgres.errors import translate_errors
from packtrain_sql.postgres.session import PostgresSession
from packtrain_sql.postgres.settings import Postgres


class _RawCursor(psycopg.AsyncRawCursor[Any]):
    """Adapts values as a session's own connection does, without changing the host's adapters."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.adapters.register_dumper(dict, JsonbDumper)


_CONNECTION_ATTRIBUTES = frozendict(
    cursor_factory=_RawCursor, prepare_threshold=None, row_factory=tuple_row
)


class BorrowedSession(PostgresSession):
    """A session on a connection of a pool, to which `close` returns it."""

    is_borrowed = True

    _pool: AsyncConnectionPool[Any]
    _host_attributes: dict[str, Any]
    _host_autocommit: bool

    @classmethod
    async def borrow(cls, pool: AsyncConnectionPool[Any], *, read_only: bool) -> Self:
        """Wait for a connection of `pool`, for as long as that pool's `timeout` allows."""
        with translate_errors():
            connection = await pool.getconn()
        try:
            options = conninfo_to_dict(connection.info.dsn, password=connection.info.password)
            session = cls(connection, options, read_only=read_only)
            session._pool = pool
            session._host_autocommit = connection.autocommit
            session._host_attributes = {
                name: getattr(connection, name) for name in _CONNECTION_ATTRIBUTES
            }
            with translate_errors():
                await connection.set_autocommit(True)
        except BaseException:
            await connection.close()
            await pool.putconn(connection)
            raise
        _set_attributes(connection, _CONNECTION_ATTRIBUTES)
        return session

    async def _disconnect(self) -> None:
        """Return the connection as it was borrowed. The pool replaces one that is closed."""
        connection = self._connection
        is_restored = False
        try:
            if self._loader:
                await self._loader.close()
            is_idle = connection.info.transaction_status is TransactionStatus.IDLE
            if is_idle and self.is_reusable:
                _set_attributes(connection, self._host_attributes)
                await connection.set_autocommit(self._host_autocommit)
                is_restored = True
        finally:
            if not is_restored:
                await connection.close()
            await self._pool.putconn(connection)


def _set_attributes(connection: psycopg.AsyncConnection[Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        setattr(connection, name, value)


class HostPool(Postgres):
    """A PostgreSQL database that is reached through the host's `pool`."""

    pool: Any

    @field_validator("pool")
    @classmethod
    def _validate_pool(cls, pool: Any) -> Any:
        if not isinstance(pool, AsyncConnectionPool):
            raise ValueError(f"expected an AsyncConnectionPool, not a {type(pool).__name__}")
        return pool

    async def open(self, folder: Path) -> PostgresSession:
        return await BorrowedSession.borrow(self.pool, read_only=self.read_only)
