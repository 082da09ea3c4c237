"""The `tsql+sqlite` and `tsql+postgresql` connection types.

sqlglot is slow to import, so the modules that need it are imported on first use.
"""

import asyncio
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from packtrain_sql.connection import SqlDatabase
from packtrain_sql.errors import DatabaseError
from packtrain_sql.postgres import Postgres
from packtrain_sql.session.base import BaseSession
from packtrain_sql.sqlite import Sqlite
from packtrain_ssis.tsql.dialects.base import SqlDialect
from packtrain_ssis.tsql.dialects.postgres import PostgresDialect
from packtrain_ssis.tsql.dialects.sqlite import SqliteDialect
from packtrain_ssis.tsql.execution.sqlite_session import ExtendedSqliteSession
from packtrain_ssis.tsql.schema import TableDatabases
lazy from packtrain_ssis.tsql.execution.session import TranslatedSession
lazy from packtrain_ssis.tsql.parser.script_nodes import Script
lazy from packtrain_ssis.tsql.translator.script_validation import (
    MAX_SHORT_TEXT_LENGTH,
    load_script,
    register_tables,
)


class _TranslatedDatabase(SqlDatabase):
    """The part of a translated connection that is independent of the target database."""

    dialect_class: ClassVar[type[SqlDialect]]
    _has_imported_parser: bool = False

    @property
    def max_inline_script_length(self) -> int:
        """0 at first, since the first script imports sqlglot."""
        return MAX_SHORT_TEXT_LENGTH if self._has_imported_parser else 0

    @cached_property
    def _table_databases(self) -> TableDatabases:
        return TableDatabases()

    def _register_script(self, text: str) -> Script | None:
        """Parse `text` and register its tables. Return None if it cannot be translated.

        Package validation calls this through `is_read_only_script`. Two tasks that use one table
        name in different databases therefore fail before either of them runs.
        """
        try:
            script = load_script(text, self.dialect_class)
        except DatabaseError:
            # The task reports the error when it runs, since an expression can still change `text`.
            return None
        self._has_imported_parser = True
        register_tables(script, self._table_databases)
        return script

    async def _wrap_session(self, session: BaseSession) -> TranslatedSession:
        # Resolving the lazy name imports sqlglot, which must not block the event loop.
        session_class = await asyncio.to_thread(lambda: TranslatedSession)
        return session_class(session, self.dialect_class(), self._table_databases)


class TranslatedSqlite(_TranslatedDatabase, Sqlite):
    """A SQLite file that accepts T-SQL: `tsql+sqlite:///relative.db`."""

    dialect_class = SqliteDialect
    session_class = ExtendedSqliteSession

    def is_read_only_script(self, script: str) -> bool:
        """Return True if `script` can be translated and needs no write access."""
        parsed_script = self._register_script(script)
        if parsed_script is None:
            return False
        return all(batch.is_read_only for batch in parsed_script.batches)

    async def open(self, folder: Path) -> TranslatedSession:  # type: ignore[override]
        """Open a session that accepts T-SQL. A relative path is resolved against `folder`."""
        return await self._wrap_session(await super().open(folder))


class TranslatedPostgres(_TranslatedDatabase, Postgres):
    """A PostgreSQL database that accepts T-SQL: `tsql+postgresql://user@host:5432/name`."""

    dialect_class = PostgresDialect

    def is_read_only_script(self, script: str) -> bool:
        """Register the tables of `script`, and return False: on a server any query can write."""
        self._register_script(script)
        return False

    async def open(self, folder: Path) -> TranslatedSession:  # type: ignore[override]
        """Open a session that accepts T-SQL. `folder` is the project directory."""
        return await self._wrap_session(await super().open(folder))

    async def was_committed(self, folder: Path, receipt: Any) -> bool | None:
        """Look up `receipt` through an untranslated connection, since the query is not T-SQL."""
        settings = {name: getattr(self, name) for name in Postgres.model_fields}
        return await Postgres(**settings).was_committed(folder, receipt)
