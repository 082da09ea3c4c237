"""A session's caches of table metadata and of translated statements."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from packtrain_sql.session.interface import SqlSession
from packtrain_ssis.tsql.dialects.base import SqlDialect
from packtrain_ssis.tsql.parser.script_nodes import SqlStatement
from packtrain_ssis.tsql.schema import Table, TableName
from packtrain_ssis.tsql.translator.script_validation import MAX_SHORT_TEXT_LENGTH
from packtrain_ssis.tsql.translator.statement import translate_statement
from packtrain_ssis.tsql.translator.translated_statement import TranslatedStatement
from packtrain_ssis.tsql.types.sql_types import SqlType

_MAX_CACHED_TRANSLATIONS = 512


class _CacheEntry(NamedTuple):
    """A translation, and the inputs for which it is valid."""

    translation: TranslatedStatement
    tables: dict[TableName, Table]
    variable_types: Mapping[str, SqlType]


class Catalog:
    """Looks up tables through `session`, and translates statements for them into `dialect`."""

    def __init__(self, session: SqlSession, dialect: SqlDialect) -> None:
        self._session = session
        self._dialect = dialect
        self._tables: dict[TableName, Table] = {}
        self._schema_version: object = None
        self._translations: dict[SqlStatement, _CacheEntry] = {}

    def invalidate_tables(self) -> None:
        """Discard the cached tables, because this session or another may have changed them."""
        self._tables.clear()
        self._schema_version = None

    def refresh_tables(self, schema_version: object) -> None:
        """Discard the cached tables, unless they are of `schema_version`. None means unknown."""
        if schema_version is None or schema_version != self._schema_version:
            self.invalidate_tables()
            self._schema_version = schema_version

    async def get_table(self, name: TableName) -> Table:
        """Return the table `name`. A missing table has no columns."""
        if name not in self._tables:
            self._tables[name] = await self._dialect.fetch_table(name, self._session)
        return self._tables[name]

    async def get_translation(
        self, statement: SqlStatement, variable_types: Mapping[str, SqlType]
    ) -> TranslatedStatement:
        """Return the translation of `statement` for the current tables and `variable_types`."""
        tables = {name: await self.get_table(name) for name in statement.tables}
        entry = self._translations.get(statement)
        if entry and entry.tables == tables and entry.variable_types == variable_types:
            return entry.translation
        if len(self._translations) >= _MAX_CACHED_TRANSLATIONS:
            self._translations.clear()
        translate = partial(translate_statement, statement, self._dialect, tables, variable_types)
        if len(statement.text) > MAX_SHORT_TEXT_LENGTH:
            translation, _ = await asyncio.to_thread(translate)
        else:
            translation, _ = translate()
        self._translations[statement] = _CacheEntry(translation, tables, variable_types)
        return translation
