"""Translation of CREATE, DROP, TRUNCATE and SELECT INTO."""

from collections.abc import Sequence

from sqlglot import exp

from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.dialects.base import quote_identifier
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.ddl_parser import (
    ColumnDefinition,
    CreateIndex,
    CreateTable,
    DdlNode,
    DropIndex,
    DropTables,
    ForeignKey,
    TruncateTable,
)
from packtrain_ssis.tsql.schema import Column, Table, TableName, get_column
from packtrain_ssis.tsql.translator.dates import CLOCK_FUNCTIONS, get_clock_sql
from packtrain_ssis.tsql.translator.dml import build_insert_from_query, format_column_value
from packtrain_ssis.tsql.translator.scope import Query, Scope
from packtrain_ssis.tsql.translator.translated_statement import TranslatedStatement
from packtrain_ssis.tsql.types import sql_types


def translate_ddl(node: DdlNode, scope: Scope) -> TranslatedStatement:
    """Translate the DDL statement `node` in `scope`."""
    match node:
        case CreateTable():
            _, commands = _translate_create_table(node, scope)
        case DropTables(names, if_exists):
            get_table = scope.look_up_table if if_exists else scope.require_table
            commands = [
                f"DROP TABLE {table.sql}" for table in map(get_table, names) if table.columns
            ]
        case TruncateTable(name):
            commands = scope.dialect.build_truncate_commands(scope.require_table(name))
        case CreateIndex():
            commands = [_format_create_index(node, scope.require_table(node.table), scope)]
        case DropIndex():
            commands = [_format_drop_index(node, scope)]
    changes_schema = not isinstance(node, TruncateTable)
    return TranslatedStatement("", setup_commands=commands, changes_schema=changes_schema)


def translate_select_into(name: TableName, query: Query, scope: Scope) -> TranslatedStatement:
    """Return the commands that create the table `name` in `scope`, and insert `query` into it."""
    definitions = []
    for column in query.columns:
        if column.type.family == "other":
            raise UnsupportedError(f"SELECT INTO with a column of {column.type.name}")
        definition = ColumnDefinition(column.name, column.type)
        if column.type == sql_types.NULL:
            definition.type = sql_types.INT
        if column.is_identity:
            definition.identity = (1, 1)
        definitions.append(definition)
    table, commands = _translate_create_table(CreateTable(name, definitions), scope)
    insert = build_insert_from_query(table, (), query, scope)
    return insert._replace(setup_commands=commands, changes_schema=True)


def _format_index_name(name: str, table: TableName) -> str:
    """Append `table` to `name`, since SQL Server requires it to be unique only in its table."""
    return quote_identifier(f"{name}_{table}".lower())


def _format_create_index(index: CreateIndex, table: Table, scope: Scope) -> str:
    columns = [get_column(table.columns, name) for name in index.columns]
    keys = ", ".join(scope.dialect.format_index_key(column.sql, column.type) for column in columns)
    verb = "CREATE UNIQUE INDEX" if index.is_unique else "CREATE INDEX"
    return f"{verb} {_format_index_name(index.name, index.table)} ON {table.sql} ({keys})"


def _format_drop_index(index: DropIndex, scope: Scope) -> str:
    table = scope.look_up_table(index.table)
    name = scope.dialect.qualify_index_name(table, _format_index_name(index.name, index.table))
    if index.if_exists:
        return f"DROP INDEX IF EXISTS {name}"
    return f"DROP INDEX {name}"


def _translate_create_table(node: CreateTable, scope: Scope) -> tuple[Table, list[str]]:
    """Return the table that `node` defines, and the commands that create it."""
    existing_table = scope.look_up_table(node.name)
    if existing_table.columns and scope.has_database:
        raise DatabaseError(f"the table {node.name} already exists")
    if not all(column.name for column in node.columns):
        raise DatabaseError(f"a column of the new table {node.name} has no name")
    columns = tuple(
        Column(column.name, column.type, quote_identifier(column.name), bool(column.identity))
        for column in node.columns
    )
    table = Table(existing_table.sql, columns)
    elements = ", ".join(_format_table_elements(node, table, scope))
    verb = "CREATE TEMPORARY TABLE" if node.name.is_temporary else "CREATE TABLE"
    commands = [
        *scope.dialect.build_schema_commands(existing_table),
        f"{verb} {table.sql} ({elements})",
        *_format_case_insensitive_indexes(node, table, scope),
    ]
    return table, commands


def _format_table_elements(node: CreateTable, table: Table, scope: Scope) -> list[str]:
    """Return the column definitions and table constraints of `node`."""
    key_columns = [get_column(table.columns, name) for name in node.primary_key]
    elements = [
        _format_column_definition(definition, column, scope, is_key=column in key_columns)
        for definition, column in zip(node.columns, table.columns, strict=True)
    ]
    if key_columns:
        key_list = _format_column_list(table, node.primary_key)
        identity_columns = [column for column in table.columns if column.is_identity]
        if not (identity_columns and scope.dialect.identity_is_primary_key):
            elements.append(f"PRIMARY KEY ({key_list})")
        elif key_columns != identity_columns:
            # The identity column is already the primary key, and a table can have only one.
            elements.append(f"UNIQUE ({key_list})")
    for names in node.unique_keys:
        elements.append(f"UNIQUE ({_format_column_list(table, names)})")
    for foreign_key in node.foreign_keys:
        elements.append(_format_foreign_key(foreign_key, node.name, table, scope))
    return elements


def _format_case_insensitive_indexes(node: CreateTable, table: Table, scope: Scope) -> list[str]:
    """Return a CREATE UNIQUE INDEX for each key of `node` that has a text column."""
    format_key = scope.dialect.format_index_key
    commands = []
    for number, names in enumerate([node.primary_key, *node.unique_keys]):
        columns = [get_column(table.columns, name) for name in names]
        if any(format_key(column.sql, column.type) != column.sql for column in columns):
            index = CreateIndex(f"key{number}", node.name, list(names), is_unique=True)
            commands.append(_format_create_index(index, table, scope))
    return commands


def _format_column_list(table: Table, names: Sequence[str]) -> str:
    return ", ".join(get_column(table.columns, name).sql for name in names)


def _format_column_definition(
    definition: ColumnDefinition, column: Column, scope: Scope, *, is_key: bool
) -> str:
    dialect = scope.dialect
    if definition.identity:
        return f"{column.sql} {dialect.format_identity_type(column.type, *definition.identity)}"
    sql = f"{column.sql} {dialect.format_column_type(column.type)}"
    if definition.is_not_null or is_key:
        sql += " NOT NULL"
    if definition.default:
        sql += f" DEFAULT ({_translate_default(definition.default, column, scope)})"
    return sql + dialect.format_column_constraints(column.sql, column.type)


def _translate_default(node: exp.Expr, column: Column, scope: Scope) -> str:
    """Translate a DEFAULT without `tsql_*` functions, since other programs also use the table."""
    term = scope.translate_expression(node)
    call = node.unnest()
    function_name = "getdate" if isinstance(call, exp.CurrentTimestamp) else call.name.lower()
    is_clock = function_name in CLOCK_FUNCTIONS and term.constant is None
    if is_clock and column.type.family == "timestamp":
        clock_sql = get_clock_sql(function_name, scope)
        if column.type == sql_types.DATE:
            return f"date({clock_sql})"
        return clock_sql
    if term.type != sql_types.NULL and scope.convert_term(term, column.type).constant is None:
        raise UnsupportedError("a DEFAULT that is neither a constant nor the current time")
    return format_column_value(term, column, scope)


def _format_foreign_key(
    foreign_key: ForeignKey, table_name: TableName, table: Table, scope: Scope
) -> str:
    referenced_table = table
    if foreign_key.referenced_table.lookup_key != table_name.lookup_key:
        referenced_table = scope.require_table(foreign_key.referenced_table)
    reference = referenced_table.sql
    if foreign_key.referenced_columns:
        reference += f" ({_format_column_list(referenced_table, foreign_key.referenced_columns)})"
    column_list = _format_column_list(table, foreign_key.columns)
    return f"FOREIGN KEY ({column_list}) REFERENCES {reference} {foreign_key.actions}"
