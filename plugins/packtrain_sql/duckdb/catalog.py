"""Queries on DuckDB's catalog, which covers the session's file and the attached files."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from packtrain_sql.dialect import Dialect

# The parts of a name bind as in DuckDB: the first of two is a schema, or else a database.
_FIND_TABLE = """
    SELECT database_name, schema_name, table_name, sql FROM duckdb_tables()
    WHERE lower(table_name) = lower($name) AND CASE
        WHEN $database IS NOT NULL
            THEN lower(database_name) = lower($database) AND lower(schema_name) = lower($schema)
        WHEN $schema IS NOT NULL
            THEN database_name = current_database() AND lower(schema_name) = lower($schema)
                OR lower(database_name) = lower($schema) AND schema_name = 'main'
        ELSE temporary OR in_search_path(database_name, schema_name)
    END
    ORDER BY temporary DESC, database_name = current_database() DESC,
        schema_name = current_schema() DESC
"""
_CONSTRAINTS = """
    SELECT table_name, constraint_type, constraint_text, constraint_column_names, expression,
        referenced_table, referenced_column_names
    FROM duckdb_constraints() WHERE database_name = ? AND schema_name = ?
"""
_HAS_CONSTRAINTS = "SELECT 1 FROM duckdb_constraints() WHERE lower(table_name) = lower(?) LIMIT 1"
_HAS_TRIGGERS_OR_UNIQUE_INDEXES = """
    SELECT 1 FROM duckdb_triggers() WHERE table_name = $1
    UNION ALL SELECT 1 FROM duckdb_indexes() WHERE table_name = $1 AND is_unique
"""
_INDEXES = """
    SELECT expressions FROM duckdb_indexes()
    WHERE database_name = ? AND schema_name = ? AND table_name = ?
"""


class TableLocation(NamedTuple):
    """The exact parts of a table's name, and its CREATE TABLE statement."""

    database: str
    schema: str
    name: str
    sql: str

    def quote(self, dialect: Dialect) -> str:
        """Return the table's quoted, fully qualified name."""
        return ".".join(map(dialect.quote, (self.database, self.schema, self.name)))


class Constraint(NamedTuple):
    """A constraint on `columns` of `table`. Only a foreign key has a `parent_table`."""

    table: str
    kind: str
    definition: str
    columns: list[str]
    expression: str | None
    parent_table: str | None
    parent_columns: list[str]

    def references(self, table: str) -> bool:
        """Return True if this is a foreign key to `table`, which is in the same schema."""
        return (self.parent_table or "").lower() == table.lower()


class ConstrainedTable(NamedTuple):
    """The table at `location`, with its `constraints`."""

    location: TableLocation
    constraints: list[Constraint]


def find_table(
    dialect: Dialect, table: str, connection: DuckDBPyConnection
) -> TableLocation | None:
    """Return the location of `table`, or None if it is missing or is a view."""
    database, schema, name = [None, None, *dialect.split_table_name(table)][-3:]
    parameters = {"database": database, "schema": schema, "name": name}
    rows = connection.execute(_FIND_TABLE, parameters).fetchall()
    return TableLocation(*rows[0]) if rows else None


def get_schema_constraints(
    location: TableLocation, connection: DuckDBPyConnection
) -> list[Constraint]:
    """Return the constraints of every table in the schema of `location`."""
    rows = connection.execute(_CONSTRAINTS, [location.database, location.schema]).fetchall()
    return [Constraint(*row) for row in rows]


def find_constraints(
    dialect: Dialect, table: str, connection: DuckDBPyConnection
) -> ConstrainedTable | None:
    """Return `table` with its constraints, or None if it has none."""
    # This takes a third of the time of `find_table`.
    if not connection.execute(_HAS_CONSTRAINTS, dialect.split_table_name(table)[-1:]).fetchall():
        return None
    location = find_table(dialect, table, connection)
    if location is None:
        return None
    schema_constraints = get_schema_constraints(location, connection)
    constraints = [item for item in schema_constraints if item.table == location.name]
    return ConstrainedTable(location, constraints)


def are_updates_independent(
    dialect: Dialect, table: str, columns: Sequence[str], connection: DuckDBPyConnection
) -> bool:
    """Return True if `table` has no trigger, and no key that may involve any of `columns`."""
    location = find_table(dialect, table, connection)
    if location is None:
        return False
    if connection.execute(_HAS_TRIGGERS_OR_UNIQUE_INDEXES, [location.name]).fetchall():
        return False
    return all(
        constraint.kind in ("NOT NULL", "CHECK") or set(columns).isdisjoint(constraint.columns)
        for constraint in get_schema_constraints(location, connection)
        if constraint.table == location.name
    )


def get_column_types(quoted_table: str, connection: DuckDBPyConnection) -> dict[str, DuckDBPyType]:
    """Return the type of each column of `quoted_table`."""
    relation = connection.sql(f"FROM {quoted_table}")
    return dict(zip(relation.columns, relation.types, strict=True))


def find_restricted_columns(
    dialect: Dialect, table: str, connection: DuckDBPyConnection
) -> set[str]:
    """Return the lower-case columns of `table` that cannot be assigned in a referenced row.

    DuckDB updates an indexed or nested column by deleting the row, which a foreign key rejects.
    """
    location = find_table(dialect, table, connection)
    if location is None:
        return set()
    constraints = get_schema_constraints(location, connection)
    if not any(constraint.references(location.name) for constraint in constraints):
        return set()
    names = set()
    for constraint in constraints:
        if constraint.table == location.name and constraint.kind not in ("NOT NULL", "CHECK"):
            names.update(constraint.columns)
    indexes = connection.execute(_INDEXES, [location.database, location.schema, location.name])
    index_expressions = " ".join(expressions for (expressions,) in indexes.fetchall())
    for name, sql_type in get_column_types(location.quote(dialect), connection).items():
        is_indexed = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", index_expressions, re.IGNORECASE)
        if is_indexed or sql_type.id in ("list", "array", "map", "struct", "variant"):
            names.add(name)
    return set(map(str.lower, names))
