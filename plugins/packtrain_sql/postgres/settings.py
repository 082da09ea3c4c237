"""The settings of a PostgreSQL connection. psycopg is imported only to connect."""

import asyncio
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import Field

from packtrain.contracts.urls import split_login
from packtrain.model import Duration, Text
from packtrain_sql.connection import SqlDatabase, require_driver
lazy from packtrain_sql.postgres.commit_status import get_commit_status
lazy from packtrain_sql.postgres.errors import parse_url
lazy from packtrain_sql.postgres.session import PostgresSession


class Postgres(SqlDatabase):
    """A PostgreSQL database: `postgresql://user@host:5432/name?sslmode=verify-full`."""

    password: Text | None = Field(None, repr=False)
    connect_timeout: Duration = 15.0

    async def open(self, folder: Path) -> PostgresSession:
        require_driver("psycopg", "postgres")
        return await PostgresSession.connect(self.get_libpq_options(), read_only=self.read_only)

    def get_libpq_options(self) -> dict[str, Any]:
        """Return the libpq connection options for the URL and the other settings."""
        user, password, url_remainder = split_login(self.url)
        options = {
            "application_name": "packtrain",
            "keepalives_idle": 60,
            "connect_timeout": max(2, round(self.connect_timeout)),
            **parse_url(f"postgresql://{quote(user or '', safe='')}@{url_remainder}"),
            "client_encoding": "UTF8",
        }
        password = self.password or password
        if password:
            options["password"] = password
        return options

    async def was_committed(self, folder: Path, receipt: Any) -> bool | None:
        session = await self.open(folder)
        abort_timer = asyncio.get_running_loop().call_later(2 * self.connect_timeout, session.abort)
        try:
            return await get_commit_status(receipt, session, timeout=self.connect_timeout)
        finally:
            abort_timer.cancel()
            await session.close()
