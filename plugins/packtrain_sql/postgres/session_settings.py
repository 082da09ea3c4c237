"""Server settings that are scoped to a transaction, so that they outlast no pooled connection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from packtrain_sql.errors import DatabaseError
from packtrain_sql.postgres.errors import translate_errors

# The name, current value and required value of each setting that would change the text of values.
# TimeZone and lc_monetary are not among them, since they determine the values themselves.
_OUTPUT_OVERRIDES = """
    SELECT name, current_setting(name), required FROM (VALUES
        ('DateStyle', 'ISO', '^ISO'),
        ('IntervalStyle', 'postgres', '^postgres$'),
        ('extra_float_digits', '1', '^[1-3]$'),
        ('bytea_output', 'hex', '^hex$')
    ) AS settings (name, required, pattern)
    WHERE current_setting(name) !~ pattern
"""
_SET_LOCAL = (
    "SELECT set_config(name, value, true) FROM unnest($1::text[], $2::text[]) s (name, value)"
)
# Deferred triggers run first, since they may rely on the state that is discarded.
_DISCARD_STATE = """
    SET CONSTRAINTS ALL IMMEDIATE; CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE;
    RESET ALL; DEALLOCATE ALL; UNLISTEN *; SELECT pg_advisory_unlock_all(); DISCARD TEMP
"""


class SessionSettings:
    """Applies the settings of `connection`. If `read_only`, its transactions reject writes."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], *, read_only: bool) -> None:
        self._connection = connection
        self._read_only = read_only
        date_style = connection.info.parameter_status("DateStyle") or ""
        self._needs_iso_dates = not date_style.startswith("ISO")
        self._is_cacheable = not self._needs_iso_dates
        self._has_default_output = False

    async def _execute(self, sql: str, *values: object) -> list[Any]:
        with translate_errors():
            cursor = await self._connection.execute(sql, values or None)
            return await cursor.fetchall() if cursor.description else []

    @property
    def _status(self) -> TransactionStatus:
        return self._connection.info.transaction_status

    def build_begin(self, modes: str = "") -> str:
        """Return the SQL that starts a transaction with `modes`, such as an isolation level."""
        sql = f"BEGIN {modes}"
        if self._read_only:
            sql += " READ ONLY"
        if self._needs_iso_dates:
            sql += "; SET LOCAL DateStyle = ISO"
        return sql

    def disable_cache(self) -> None:
        """Call this when a statement may have changed a setting."""
        self._is_cacheable = False
        self._has_default_output = False

    async def restrict_transaction(self) -> None:
        """Apply `read_only` to a transaction that a script has started."""
        if self._read_only and self._status is TransactionStatus.INTRANS:
            await self._execute("SET TRANSACTION READ ONLY")

    @asynccontextmanager
    async def apply(self, *, returns_rows: bool) -> AsyncIterator[None]:
        """Run the block with `read_only`, and with the standard output formats if `returns_rows`.

        Outside a transaction, the block gets its own if it needs any setting.
        """
        overrides = await self._get_output_overrides() if returns_rows else []
        needs_transaction = self._read_only or bool(overrides)
        if needs_transaction and self._status is TransactionStatus.IDLE:
            async with self._open_transaction(), self._override_settings(overrides):
                yield
        else:
            async with self._override_settings(overrides):
                yield

    async def _get_output_overrides(self) -> list[Any]:
        if self._has_default_output:
            return []
        overrides = await self._execute(_OUTPUT_OVERRIDES)
        self._has_default_output = self._is_cacheable and not overrides
        return overrides

    @asynccontextmanager
    async def _open_transaction(self) -> AsyncIterator[None]:
        try:
            await self._execute(self.build_begin())
            yield
        except BaseException:
            with suppress(DatabaseError):  # the connection may be broken
                await self._execute("ROLLBACK")
            raise
        await self._execute("COMMIT")

    @asynccontextmanager
    async def _override_settings(self, overrides: list[Any]) -> AsyncIterator[None]:
        if not overrides:
            yield
            return
        names, current_values, required_values = map(list, zip(*overrides, strict=True))
        await self._execute(_SET_LOCAL, names, required_values)
        try:
            yield
        finally:
            if self._status is TransactionStatus.INTRANS:  # otherwise the rollback restores them
                await self._execute(_SET_LOCAL, names, current_values)

    async def discard_pooled_state(self) -> None:
        """Behind a pooler, discard the session state before the transaction's commit."""
        ((server_pid,),) = await self._execute("SELECT pg_backend_pid()")
        if server_pid != self._connection.info.backend_pid:  # a pooler reports an ID of its own
            await self._execute(_DISCARD_STATE)
