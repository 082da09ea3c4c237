"""The parser for CREATE, DROP and TRUNCATE statements, and the nodes that it produces."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlglot import exp

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.lexer import Token, TokenCursor
from packtrain_ssis.tsql.parser.names import read_table_name, read_type, validate_collation
from packtrain_ssis.tsql.parser.sqlglot_adapter import parse_statement
from packtrain_ssis.tsql.schema import TableName
from packtrain_ssis.tsql.types.sql_types import SqlType

_CONSTRAINT_KEYWORDS = "CONSTRAINT|PRIMARY|UNIQUE|FOREIGN|CHECK"
_REFERENTIAL_ACTIONS = ("CASCADE", "SET NULL", "NO ACTION")
_UNSUPPORTED_OPTIONS = ("IGNORE_DUP_KEY", "SYSTEM_VERSIONING", "DROP_EXISTING")


@dataclass
class ColumnDefinition:
    """A column in CREATE TABLE."""

    name: str
    type: SqlType
    is_not_null: bool = False
    identity: tuple[int, int] | None = None
    """The seed and increment of an IDENTITY column."""
    default: exp.Expr | None = None


class ForeignKey(NamedTuple):
    """A FOREIGN KEY or REFERENCES constraint."""

    columns: list[str]
    referenced_table: TableName
    referenced_columns: list[str]
    """Empty for the primary key of `referenced_table`."""
    actions: str
    """The ON DELETE and ON UPDATE clauses, as SQL."""


@dataclass
class CreateTable:
    """CREATE TABLE, or the declaration of a table variable."""

    name: TableName
    columns: list[ColumnDefinition] = field(default_factory=list)
    primary_key: Sequence[str] = ()
    unique_keys: list[Sequence[str]] = field(default_factory=list)
    foreign_keys: list[ForeignKey] = field(default_factory=list)


class DropTables(NamedTuple):
    """DROP TABLE."""

    names: list[TableName]
    if_exists: bool


class TruncateTable(NamedTuple):
    """TRUNCATE TABLE."""

    name: TableName


class CreateIndex(NamedTuple):
    """CREATE INDEX."""

    name: str
    table: TableName
    columns: list[str]
    is_unique: bool


class DropIndex(NamedTuple):
    """DROP INDEX."""

    name: str
    table: TableName
    if_exists: bool


type DdlNode = CreateTable | DropTables | TruncateTable | CreateIndex | DropIndex


def read_ddl_statement(cursor: TokenCursor) -> DdlNode:
    """Consume one DDL statement from `cursor`, or raise `UnsupportedError`."""
    if cursor.accept("TRUNCATE TABLE"):
        return TruncateTable(read_table_name(cursor))
    if cursor.accept("DROP TABLE"):
        if_exists = cursor.accept("IF EXISTS")
        return DropTables(cursor.read_list(lambda: read_table_name(cursor)), if_exists)
    if cursor.accept("DROP INDEX"):
        return _read_drop_index(cursor)
    if cursor.accept("CREATE TABLE"):
        return read_table_definition(cursor, read_table_name(cursor))
    leading_keywords = f"{cursor.peek().keyword} {cursor.peek(1).keyword}"
    if cursor.accept("CREATE"):
        is_unique = cursor.accept("UNIQUE")
        cursor.accept("CLUSTERED|NONCLUSTERED")
        if cursor.accept("INDEX"):
            return _read_create_index(cursor, is_unique)
    raise UnsupportedError(leading_keywords)


def read_table_definition(cursor: TokenCursor, name: TableName) -> CreateTable:
    """Consume the parenthesized columns and constraints of the table `name` from `cursor`."""
    table = CreateTable(name)
    cursor.expect("(")
    while not cursor.accept(")"):
        if cursor.matches(_CONSTRAINT_KEYWORDS):
            _read_constraint(cursor, table, default_columns=[])
        else:
            _read_column(cursor, table)
        cursor.accept(",")
    _skip_storage_options(cursor)
    return table


def _read_drop_index(cursor: TokenCursor) -> DropIndex:
    """Consume `index ON table`, or the older form `table.index`."""
    if_exists = cursor.accept("IF EXISTS")
    name_parts = cursor.read_dotted_name()
    if cursor.accept("ON"):
        table = read_table_name(cursor)
    else:
        table = TableName.from_parts(name_parts[:-1] or name_parts)
    _skip_storage_options(cursor)
    return DropIndex(name_parts[-1], table, if_exists)


def _read_create_index(cursor: TokenCursor, is_unique: bool) -> CreateIndex:
    name = cursor.read_name()
    cursor.expect("ON")
    table = read_table_name(cursor)
    columns = _read_column_names(cursor)
    if cursor.accept("INCLUDE"):
        cursor.read_parenthesized()
    _skip_storage_options(cursor)
    return CreateIndex(name, table, columns, is_unique)


def _read_column_names(cursor: TokenCursor) -> list[str]:
    def read_column_name() -> str:
        name = cursor.read_name()
        cursor.accept("ASC|DESC")
        return name

    cursor.expect("(")
    names = cursor.read_list(read_column_name)
    cursor.expect(")")
    return names


def _skip_storage_options(cursor: TokenCursor) -> None:
    """Consume filegroups and WITH options. Reject the options that change behaviour."""
    while True:
        if cursor.matches("WITH ("):
            cursor.read_token()
            options = " ".join(token.keyword for token in cursor.read_parenthesized())
            for option in _UNSUPPORTED_OPTIONS:
                if f"{option} = ON" in options:
                    raise UnsupportedError(option)
        elif cursor.accept("ON|TEXTIMAGE_ON"):
            cursor.read_name()
        else:
            return


def _read_column(cursor: TokenCursor, table: CreateTable) -> None:
    """Consume a column definition, and add the column and its constraints to `table`."""
    name = cursor.read_name()
    if cursor.matches("AS"):
        raise UnsupportedError("a computed column")
    column = ColumnDefinition(name, read_type(cursor))
    table.columns.append(column)
    while not cursor.matches(",|)"):
        if cursor.accept("CONSTRAINT"):
            cursor.read_name()
        elif cursor.accept("NOT NULL"):
            column.is_not_null = True
        elif cursor.accept("IDENTITY"):
            column.identity = _read_identity(cursor)
        elif cursor.accept("DEFAULT"):
            column.default = _read_default(cursor)
        elif cursor.accept("COLLATE"):
            validate_collation(cursor.read_name())
        elif cursor.accept("NULL|ROWGUIDCOL|SPARSE") or cursor.accept("NOT FOR REPLICATION"):
            continue
        else:
            _read_constraint(cursor, table, default_columns=[name])


def _read_identity(cursor: TokenCursor) -> tuple[int, int]:
    if not cursor.accept("("):
        return 1, 1
    seed = cursor.read_integer()
    cursor.expect(",")
    increment = cursor.read_integer()
    cursor.expect(")")
    return seed, increment


def _read_default(cursor: TokenCursor) -> exp.Expr:
    """Consume a literal, a function call or a parenthesized expression."""
    start = cursor.position
    cursor.accept("-")
    if not cursor.matches("("):
        cursor.read_token()
    if cursor.matches("("):
        cursor.read_parenthesized()
    query = parse_statement([Token("word", "SELECT"), *cursor.get_tokens_since(start)])
    value: exp.Expr = query.expressions[0]
    return value


def _read_constraint(cursor: TokenCursor, table: CreateTable, default_columns: list[str]) -> None:
    """Consume a constraint and add it to `table`. It has `default_columns` if it lists none."""
    if cursor.accept("CONSTRAINT"):
        cursor.read_name()
    if cursor.accept("PRIMARY KEY"):
        table.primary_key = _read_key_columns(cursor, default_columns)
    elif cursor.accept("UNIQUE"):
        table.unique_keys.append(_read_key_columns(cursor, default_columns))
    elif cursor.matches("CHECK"):
        raise UnsupportedError("a CHECK constraint")
    else:
        table.foreign_keys.append(_read_foreign_key(cursor, default_columns))


def _read_key_columns(cursor: TokenCursor, default_columns: list[str]) -> list[str]:
    cursor.accept("CLUSTERED|NONCLUSTERED")
    columns = default_columns
    if cursor.matches("("):
        columns = _read_column_names(cursor)
    _skip_storage_options(cursor)
    return columns


def _read_foreign_key(cursor: TokenCursor, default_columns: list[str]) -> ForeignKey:
    columns = default_columns
    if cursor.accept("FOREIGN KEY") and cursor.matches("("):
        columns = _read_column_names(cursor)
    cursor.expect("REFERENCES")
    referenced_table = read_table_name(cursor)
    referenced_columns = []
    if cursor.matches("("):
        referenced_columns = _read_column_names(cursor)
    actions_start = cursor.position
    while any(cursor.accept(f"ON DELETE|UPDATE {action}") for action in _REFERENTIAL_ACTIONS):
        pass
    actions = " ".join(token.keyword for token in cursor.get_tokens_since(actions_start))
    return ForeignKey(columns, referenced_table, referenced_columns, actions)
