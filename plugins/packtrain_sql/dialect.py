"""The lexical rules, column types and savepoint syntax of each kind of database."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

lazy import pyarrow as pa

from packtrain_sql.errors import DatabaseError
lazy from packtrain_sql.arrow.batches import get_type_kind

# An unterminated quote matches to the end of the script, so that the database reports the error.
STRING = r"'[^']*'?"
NAME = r'"[^"]*"?'
BACKTICKS = r"`[^`]*`?"
BRACKETS = r"\[(?:[^\]]+|\]\])*+\]?"
ESCAPE_STRING = r"(?<![\w$])[eE]'(?:[^'\\]+|\\.|'')*+'?"
DOLLAR_STRING = r"(?<![\w$])(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=tag)|\Z)"

_TABLE_PART = r'\s*("(?:[^"]|"")+"|\[(?:[^\]]|\]\])+\]|`[^`]+`|[^.]*[^.\s])\s*'
_STANDARD_TYPES = {
    "bool": "BOOLEAN",
    "int8": "SMALLINT",
    "uint8": "SMALLINT",
    "int16": "SMALLINT",
    "uint16": "INTEGER",
    "int32": "INTEGER",
    "uint32": "BIGINT",
    "int64": "BIGINT",
    "uint64": "DECIMAL(20,0)",
    "float": "REAL",
    "double": "DOUBLE PRECISION",
    "string": "TEXT",
    "binary": "BLOB",
    "date": "DATE",
    "time": "TIME",
    "timestamp": "TIMESTAMP",
    "timestamptz": "TIMESTAMP WITH TIME ZONE",
}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The SQL syntax of one kind of database. The defaults are those of standard SQL."""

    quoted: tuple[str, ...] = (STRING, NAME)
    """Patterns for strings and quoted identifiers, which contain no markers or separators."""
    identifier_quotes: tuple[str, str] = ('"', '"')
    nests_comments: bool = True
    lowercases_identifiers: bool = False
    """Whether an unquoted identifier is folded to lower case."""
    sends_batches: bool = False
    """Whether only `GO` splits a script, because variables are scoped to their batch."""
    transaction_control_pattern: str = (
        r"^(BEGIN|START TRANSACTION|COMMIT|END|ABORT|PREPARE TRANSACTION)\b"
        r"|^ROLLBACK\b(?!( \w+)? TO\b)"
    )
    non_transactional_pattern: str = r"^VACUUM\b"
    """Matches the other statements that fail, or have no effect, in a transaction."""
    column_types: Mapping[str, str] = frozendict()
    """The SQL types that differ from the standard ones, by Arrow type kind."""
    key_column_types: Mapping[str, str] = frozendict()
    """The SQL types that differ for a primary key column, by Arrow type kind."""
    savepoint_template: str = "SAVEPOINT {}"
    rollback_savepoint_template: str = "ROLLBACK TO SAVEPOINT {}"
    release_savepoint_template: str = "RELEASE SAVEPOINT {}"

    def quote(self, name: str) -> str:
        """Return `name` as a quoted identifier."""
        opening, closing = self.identifier_quotes
        return opening + name.replace(closing, closing * 2) + closing

    def quote_table(self, table: str) -> str:
        """Return `table` with each part of its qualified name quoted."""
        return ".".join(map(self.quote, self.split_table_name(table)))

    def split_table_name(self, table: str) -> list[str]:
        """Return the one to three unquoted parts of `table`, or raise `DatabaseError`."""
        if not re.fullmatch(rf"{_TABLE_PART}(\.{_TABLE_PART}){{0,2}}", table):
            raise DatabaseError(f"'{table}' is not a table's name; write name or schema.name")
        return [self._unquote(part) for part in re.findall(rf"{_TABLE_PART}(?:\.|$)", table)]

    def _unquote(self, part: str) -> str:
        if len(part) > 2 and part[0] + part[-1] in ('""', "[]", "``"):
            return part[1:-1].replace(part[-1] * 2, part[-1])
        if self.lowercases_identifiers and part.isidentifier():
            return part.encode().lower().decode()  # only ASCII letters are folded
        return part

    def get_column_type(self, column: pa.Field, *, is_key: bool) -> str:
        """Return the SQL type for `column`, which is part of the primary key if `is_key`."""
        kind = get_type_kind(column)
        if kind == "decimal":
            return f"DECIMAL({column.type.precision},{column.type.scale})"
        if is_key and kind in self.key_column_types:
            return self.key_column_types[kind]
        return self.column_types.get(kind) or _STANDARD_TYPES[kind]


POSTGRESQL = Dialect(
    quoted=(ESCAPE_STRING, STRING, NAME, DOLLAR_STRING),
    lowercases_identifiers=True,
    column_types={"binary": "BYTEA"},
)
