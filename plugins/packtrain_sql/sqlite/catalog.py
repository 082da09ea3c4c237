"""Queries on SQLite's schema. `table_parts` is a table's name, optionally after its database's."""

import re
import sqlite3
from collections.abc import Sequence

from packtrain_sql.dialect import Dialect
from packtrain_sql.session.interface import CascadingKey, DefaultSource

_DECLARED_TYPES = """
    SELECT name, upper(type) FROM pragma_table_xinfo(:name, :schema) WHERE hidden != 1
"""
_TABLE = """
    SELECT schema, strict FROM pragma_table_list(:name)
    WHERE schema = coalesce(:schema, schema) COLLATE NOCASE ORDER BY schema != 'temp'
"""
_UNIQUE_INDEX_COLLATIONS = """
    SELECT c.name, upper(min(c.coll))
    FROM pragma_index_list(:name, :schema) AS i, pragma_index_xinfo(i.name, :schema) AS c
    WHERE i."unique" AND NOT i.partial AND c.key AND c.name IS NOT NULL
    GROUP BY c.name HAVING count(DISTINCT upper(c.coll)) = 1
"""
_CASCADING_KEYS = """
    SELECT t.name, t.sql, k.on_delete, group_concat(k."from", char(0))
    FROM {schema}.sqlite_master AS t, pragma_foreign_key_list(t.name, :schema) AS k
    WHERE t.type = 'table' AND k."table" = :name COLLATE NOCASE AND t.name != :name COLLATE NOCASE
        AND k.on_delete IN ('CASCADE', 'SET NULL', 'SET DEFAULT')
    GROUP BY t.name, k.id
"""


def _bind_table(table_parts: Sequence[str]) -> dict[str, str | None]:
    *schema, name = table_parts
    return {"name": name, "schema": ".".join(schema) or None}


def get_declared_types(
    table_parts: Sequence[str], connection: sqlite3.Connection
) -> dict[str, str]:
    """Return the upper-case declared type of each column. It is empty if there is none."""
    parameters = _bind_table(table_parts)
    declared_types = dict(connection.execute(_DECLARED_TYPES, parameters).fetchall())
    if "ANY" in declared_types.values():
        _, is_strict = connection.execute(_TABLE, parameters).fetchall()[0]
        if is_strict:  # in other tables, ANY has NUMERIC affinity
            declared_types |= {name: "" for name in declared_types if declared_types[name] == "ANY"}
    return declared_types


def get_default_sources(
    table_parts: Sequence[str], connection: sqlite3.Connection
) -> dict[str, DefaultSource]:
    """Return the columns that have a default. Only an AUTOINCREMENT key counts as an identity."""
    query = "SELECT name, pk, dflt_value FROM pragma_table_xinfo(:name, :schema)"
    columns = connection.execute(query, _bind_table(table_parts)).fetchall()
    query = (
        "SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE AND sql LIKE '%AUTOINCREMENT%'"
    )
    has_autoincrement = bool(connection.execute(query, table_parts[-1:]).fetchall())
    sources: dict[str, DefaultSource] = {}
    for column, is_key, default in columns:
        if is_key and has_autoincrement:
            sources[column] = "identity"
        elif default is not None:
            sources[column] = "default"
    return sources


def get_collations(dialect: Dialect, table: str, connection: sqlite3.Connection) -> dict[str, str]:
    """Return the collation, unless BINARY, of each column of `table`, or of its unique indexes."""
    table_parts = dialect.split_table_name(table)
    collations = dict(connection.execute(_UNIQUE_INDEX_COLLATIONS, _bind_table(table_parts)))
    for name in get_declared_types(table_parts, connection):
        # No pragma reports a column's collation, but a compound query inherits it.
        ((collation,),) = connection.execute(
            "SELECT CASE WHEN value = 'A' THEN 'NOCASE' WHEN value = 'a ' THEN 'RTRIM' END FROM "
            f"(SELECT {dialect.quote(name)} AS value FROM {dialect.quote_table(table)} WHERE 0 "
            "UNION ALL SELECT 'a')"
        )
        if collation:
            collations[name] = collation
    return {name: collation for name, collation in collations.items() if collation != "BINARY"}


def has_partial_failures(dialect: Dialect, connection: sqlite3.Connection) -> bool:
    """Return True if a failed statement may retain changes: ON CONFLICT FAIL, or RAISE(FAIL)."""
    for (database,) in connection.execute("SELECT name FROM pragma_database_list").fetchall():
        query = f"SELECT sql FROM {dialect.quote(database)}.sqlite_master WHERE sql LIKE '%FAIL%'"
        if any(re.search(r"(?i)\bFAIL\b", sql) for (sql,) in connection.execute(query).fetchall()):
            return True
    return False


def find_cascading_keys(
    dialect: Dialect, table: str, connection: sqlite3.Connection
) -> list[CascadingKey]:
    """Return the enforced foreign keys through which deleting from `table` changes another."""
    parameters = _bind_table(dialect.split_table_name(table))
    matches = connection.execute(_TABLE, parameters).fetchall()
    ((is_enforced,),) = connection.execute("PRAGMA foreign_keys")
    if not (matches and is_enforced):
        return []
    parameters["schema"] = matches[0][0]
    schema = dialect.quote(matches[0][0])
    keys = []
    query = _CASCADING_KEYS.format(schema=schema)
    for child, definition, action, joined_columns in connection.execute(query, parameters):
        columns = joined_columns.split("\0")
        name = _find_key_name(definition, columns[0]) or f"{child}({', '.join(columns)})"
        keys.append(CascadingKey(name, f"{schema}.{dialect.quote(child)}", columns, action))
    return keys


def _find_key_name(table_definition: str, first_column: str) -> str | None:
    """Return the name of the foreign key on `first_column`, which no pragma reports."""
    column = rf"\b{re.escape(first_column)}\b"
    for pattern in (
        rf"CONSTRAINT\s+(\S+)\s+FOREIGN\s+KEY\W+{column}",
        rf"{column}[^,]*\sCONSTRAINT\s+(\S+)\s+REFERENCES",
    ):
        if match := re.search(pattern, table_definition, re.IGNORECASE):
            return match[1]
    return None
