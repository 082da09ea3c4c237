"""Validation of a complete script without a database, before any of its statements runs."""

from functools import lru_cache

from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.dialects.base import SqlDialect
from packtrain_ssis.tsql.errors import TranslationError, UnsupportedError
from packtrain_ssis.tsql.parser.script_nodes import Script, SqlStatement
from packtrain_ssis.tsql.parser.script_parser import parse_script
from packtrain_ssis.tsql.schema import TableDatabases
from packtrain_ssis.tsql.translator.scope import SYSTEM_VARIABLE_TYPES, extract_variables
from packtrain_ssis.tsql.translator.statement import translate_statement

MAX_SHORT_TEXT_LENGTH = 500
"""Text up to this length is translated in a millisecond or two, so it needs no thread."""


def load_script(text: str, dialect_class: type[SqlDialect]) -> Script:
    """Parse `text`, and validate it for `dialect_class`.

    Raise `DatabaseError` for every error that can be detected without a database. The result is
    cached, so that a run does not parse again what package validation has parsed.
    """
    if len(text) <= MAX_SHORT_TEXT_LENGTH:
        return _load_short_script(text, dialect_class)
    return _load_long_script(text, dialect_class)


def _parse_and_validate(text: str, dialect_class: type[SqlDialect]) -> Script:
    script = parse_script(text)
    dialect = dialect_class()
    has_inserted = False
    for batch in script.batches:
        variable_types = SYSTEM_VARIABLE_TYPES | batch.variable_types
        for statement in batch.sql_statements:
            translation, tables = translate_statement(statement, dialect, None, variable_types)
            statement.tables = tables
            statement.is_read_only = translation.is_read_only
            statement.assigns_variables = bool(translation.assigned_variables)
            _, variable_names = extract_variables(translation.sql)
            if "@@identity" in variable_names and not has_inserted:
                raise _make_error("the identity of another task's INSERT", statement)
            if translation.insert_target is not None:
                has_inserted = True
    register_tables(script, TableDatabases(), include_unqualified=True)
    return script


# Long scripts have a smaller cache, to limit memory use.
_load_short_script = lru_cache(maxsize=4096)(_parse_and_validate)
_load_long_script = lru_cache(maxsize=256)(_parse_and_validate)


def register_tables(
    script: Script, table_databases: TableDatabases, *, include_unqualified: bool = False
) -> None:
    """Register the tables of `script` in `table_databases`; a conflict raises `TranslationError`.

    With `include_unqualified`, a name without a database conflicts with one that has a database.
    That is right within one script. Across scripts, both names usually mean the same table.
    """
    for statement in script.sql_statements:
        for name in statement.tables:
            database = name.database or statement.database
            if not (database or include_unqualified):
                continue
            try:
                table_databases.register_table(name, database)
            except UnsupportedError as error:
                raise _make_error(error, statement) from None


def get_source_query(script: Script) -> SqlStatement:
    """Return the final SELECT of `script`, the query of a flow's source.

    A source runs several times, so the statements before that SELECT may only set variables.
    """
    if not script.sql_statements:
        raise DatabaseError("expected a query that returns rows")
    top_level_nodes = script.top_level_nodes
    *preceding_statements, query = script.sql_statements
    for statement in preceding_statements:
        if not statement.is_read_only:
            raise _make_error("a source that is not a SELECT", statement)
        if not statement.assigns_variables and statement in top_level_nodes:
            raise _make_error("a source with several results", statement)
    if not query.is_read_only or query.assigns_variables or query is not top_level_nodes[-1]:
        raise _make_error("a source that is not a SELECT", query)
    return query


def _make_error(construct: object, statement: SqlStatement) -> TranslationError:
    return TranslationError(construct, statement.text, statement.line)
