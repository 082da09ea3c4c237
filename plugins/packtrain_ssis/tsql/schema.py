"""T-SQL table names, and the tables and columns that they resolve to in the target database."""

from collections.abc import Sequence
from typing import NamedTuple

from packtrain.errors import format_unknown_name
from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.types.sql_types import ANY, SqlType

_SYSTEM_SCHEMAS = ("sys", "information_schema", "pg_catalog")
_SYSTEM_TABLES = ("sysobjects", "syscolumns", "sysindexes", "sysdatabases", "sysprocesses")


class TableName(NamedTuple):
    """The name of a table in T-SQL, without quotes."""

    schema: str
    """Empty for `dbo`."""
    name: str
    database: str = ""

    @classmethod
    def from_parts(cls, parts: Sequence[str]) -> TableName:
        """Build a name from its dot-separated `parts`. Reject linked servers and system tables."""
        dotted_name = ".".join(parts).lstrip(".")
        if len(parts) > 3:
            raise UnsupportedError(f"the linked server in {dotted_name}")
        database, schema, name = ("", "", *parts)[-3:]
        if name.startswith("#"):
            return cls("", name)
        if schema.lower() in _SYSTEM_SCHEMAS or name.lower() in _SYSTEM_TABLES:
            raise UnsupportedError(f"the system table {dotted_name}")
        if schema.lower() == "dbo":
            schema = ""
        return cls(schema, name, database)

    @property
    def is_temporary(self) -> bool:
        """True for a temporary table or a table variable."""
        return self.name.startswith(("#", "@"))

    @property
    def lookup_key(self) -> tuple[str, str]:
        """A key that is equal for names that resolve to the same table of the target database."""
        return self.schema.lower(), self.name.lower()

    def __str__(self) -> str:
        if self.schema:
            return f"{self.schema}.{self.name}"
        return self.name


class TableDatabases:
    """The SQL Server database that each table name has been qualified with.

    The target has only one database, so `a.dbo.t` and `b.dbo.t` would be the same table in it.
    """

    def __init__(self) -> None:
        self._databases: dict[tuple[str, str], str] = {}

    def register_table(self, table: TableName, database: str) -> None:
        """Record that `table` is in `database`. Raise if it is recorded in another database."""
        if table.is_temporary:
            return
        first_database = self._databases.setdefault(table.lookup_key, database.lower())
        if first_database != database.lower():
            raise UnsupportedError(
                f"the table {table} of two databases, which would be one table here"
            )


class Column(NamedTuple):
    """A column of a table or of a query's result."""

    name: str
    type: SqlType
    sql: str
    """The text that refers to the column in the generated SQL."""
    is_identity: bool = False
    is_stored: bool = False
    """True for a table's column, whose values may need conversion when they are read."""


WILDCARD_COLUMN = Column("*", ANY, "*")
"""The placeholder for all columns of a table, in a translation without a database."""


class Table(NamedTuple):
    """A table of the target database, or a common table expression."""

    sql: str
    """The text that refers to the table in the generated SQL."""
    columns: tuple[Column, ...]
    """Empty if the table does not exist."""
    sequence_name: str | None = None
    """The table's name in `sqlite_sequence`, which stores the last identity value."""
    missing_schema: str | None = None
    """The quoted name of the table's schema, if that schema does not exist."""
    is_recursive_reference: bool = False
    """True for a common table expression that is referenced from inside its definition."""

    @property
    def identity_column(self) -> Column | None:
        """The IDENTITY column, if there is one."""
        return next((column for column in self.columns if column.is_identity), None)


def find_columns(columns: Sequence[Column], name: str) -> list[Column]:
    """Return the `columns` that match `name`.

    Exact matches take precedence, then matches that ignore case and trailing spaces, then
    `WILDCARD_COLUMN`.
    """
    folded_name = name.lower().rstrip()
    matches = [column for column in columns if column.name.lower().rstrip() == folded_name]
    if matches:
        exact_matches = [column for column in matches if column.name == name]
        return exact_matches or matches
    for column in columns:
        if column.name == WILDCARD_COLUMN.name:
            return [column._replace(name=name)]
    return []


def get_column(columns: Sequence[Column], name: str) -> Column:
    """Return the first of `columns` that matches `name`, or raise `DatabaseError`."""
    matches = find_columns(columns, name)
    if not matches:
        raise DatabaseError(
            format_unknown_name("column", name, [column.name for column in columns])
        )
    return matches[0]


def has_wildcard(columns: Sequence[Column]) -> bool:
    """Return True if `columns` contains the wildcard, so that their names and count are unknown."""
    return any(column.name == WILDCARD_COLUMN.name for column in columns)
