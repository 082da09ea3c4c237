"""The SQLite session that executes translated SQL."""

import sqlite3
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast, override

lazy import pyarrow as pa

from packtrain.model.package import Isolation
from packtrain_sql.errors import DatabaseError, RejectedRowError
from packtrain_sql.script.splitter import Statement
from packtrain_sql.session.embedded import EmbeddedDatabase
from packtrain_sql.sqlite.session import SqliteSession
from packtrain_ssis.tsql.dialects.sqlite_functions import register_functions
from packtrain_ssis.tsql.schema import Column
lazy from packtrain_ssis.tsql.types.arrow_types import to_arrow_type


class ExtendedSqliteSession(SqliteSession):
    """A session on `file` that has the `tsql_*` functions, and uses T-SQL's result types."""

    def __init__(self, database: EmbeddedDatabase, file: Path) -> None:
        super().__init__(database, file)
        self._function_errors: list[Exception] = []
        self._schema_version_at_begin = 0
        self.next_query_columns: Sequence[Column] = ()
        """The result columns of the next query, as the translator inferred them."""

    def get_locked_schema_version(self) -> object:
        """Return a value that identifies the schema, or None if that needs a query.

        It is known in a transaction, until a statement of this session may have changed it.
        """
        if not self._transaction_depth or self._schema_version != self._schema_version_at_begin:
            return None
        _, header_values = cast(tuple[int, object], self._change_counters_at_begin)
        return header_values, self._schema_version

    @override
    async def _begin(self, isolation: Isolation | None) -> None:
        await super()._begin(isolation)
        self._schema_version_at_begin = self._schema_version

    @override
    async def _connect(self, file: Path | None) -> None:
        await super()._connect(file)
        await self._call_once(partial(register_functions, errors=self._function_errors))

    @override
    async def _call_once[T](self, function: Callable[[Any], T]) -> T:
        """Call `function`. If a `tsql_*` function fails, raise its message, not SQLite's."""
        self._function_errors.clear()
        try:
            return await super()._call_once(function)
        except DatabaseError:
            if self._function_errors:
                raise RejectedRowError(str(self._function_errors[0])) from None
            raise

    @override
    def _get_query_schema(self, query: Statement, db: sqlite3.Connection) -> pa.Schema:
        """Return the schema of `query`, inferring only the types that the translator could not."""
        fields = []
        inferred_schema = None
        for index, column in enumerate(self.next_query_columns):
            arrow_type = to_arrow_type(column.type)
            if arrow_type is not None:
                fields.append(pa.field(column.name, arrow_type))
                continue
            if inferred_schema is None:
                inferred_schema = super()._get_query_schema(query, db)
            fields.append(inferred_schema.field(index))
        return pa.schema(fields)
