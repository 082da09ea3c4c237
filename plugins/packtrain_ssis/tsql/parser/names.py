"""Parsing of the names of types, tables and collations."""

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.lexer import TokenCursor, tokenize
from packtrain_ssis.tsql.schema import TableName
from packtrain_ssis.tsql.types.sql_types import FLOAT, SqlType, resolve_type


def read_type(cursor: TokenCursor, *, default_length: int | None = 1) -> SqlType:
    """Consume a type from `cursor`. A text type without a size gets `default_length`."""

    def read_size() -> int | None:
        if cursor.accept("MAX"):
            return None
        return cursor.read_integer()

    if cursor.accept("DOUBLE PRECISION"):
        return FLOAT
    name = cursor.read_name()
    sizes = []
    if cursor.accept("("):
        sizes = cursor.read_list(read_size)
        cursor.expect(")")
    return resolve_type(name, sizes, default_length=default_length)


def parse_type(text: str) -> SqlType:
    """Return the type that `text` declares, such as `DECIMAL(10, 2)`."""
    return read_type(TokenCursor(tokenize(text)))


def read_table_name(cursor: TokenCursor) -> TableName:
    """Consume a table name from `cursor`."""
    return TableName.from_parts(cursor.read_dotted_name())


def parse_table_name(text: str) -> TableName:
    """Parse `text` from a flow step or OBJECT_ID, where a name with spaces needs no brackets."""
    if "[" not in text and '"' not in text:
        return TableName.from_parts([part.strip() for part in text.split(".")])
    cursor = TokenCursor(tokenize(text))
    parts = cursor.read_dotted_name()
    if not cursor.is_at_end:
        raise cursor.make_syntax_error()
    return TableName.from_parts(parts)


def validate_collation(name: str) -> None:
    """Reject the collation `name` unless it is case-insensitive and accent-sensitive."""
    if not (name.upper().endswith("_CI_AS") or name.upper() == "DATABASE_DEFAULT"):
        raise UnsupportedError(f"the collation {name}")
