"""The SQL that sessions generate. Table names are passed quoted, and column names unquoted."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from packtrain_sql.dialect import Dialect

ROW_INDEX_COLUMN = "packtrain_row"
"""The column of a staging table that contains the index of each row in its batch."""


class NullOrAfter(NamedTuple):
    """The condition that `column` is NULL or, unless `value` is None, greater than `value`."""

    column: str
    value: Any = None


def join_columns(
    dialect: Dialect, columns: Iterable[str], template: str = "{0}", separator: str = ", "
) -> str:
    """Quote each of `columns`, substitute it into `template`, and join them with `separator`."""
    return separator.join(template.format(dialect.quote(column)) for column in columns)


def build_create_table(
    dialect: Dialect, table: str, column_types: Iterable[tuple[str, str]], keys: Sequence[str]
) -> str:
    """Return a CREATE TABLE for `table`. `column_types` has each column's name and SQL type."""
    definitions = []
    for name, column_type in column_types:
        definition = f"{dialect.quote(name)} {column_type}"
        if name in keys:
            definition += " NOT NULL"
        definitions.append(definition)
    if keys:
        definitions.append(f"PRIMARY KEY ({join_columns(dialect, keys)})")
    return f"CREATE TABLE {table} ({', '.join(definitions)})"


def build_insert(dialect: Dialect, table: str, columns: Sequence[str], row_count: int) -> str:
    """Return an INSERT into `columns` of `table`, with `?` markers for `row_count` rows."""
    row_markers = f"({','.join('?' * len(columns))})"
    rows = ",".join([row_markers] * row_count)
    return f"INSERT INTO {table} ({join_columns(dialect, columns)}) VALUES {rows}"


def build_create_staging_table(
    dialect: Dialect, staging_table: str, table: str, columns: Sequence[str]
) -> str:
    """Return a statement that creates the temporary `staging_table` with `columns` of `table`."""
    select_list = join_columns(dialect, columns, "t.{0}")
    return (
        f"CREATE TEMPORARY TABLE {staging_table} AS "
        f"SELECT {select_list}, CAST(0 AS BIGINT) AS {ROW_INDEX_COLUMN} FROM {table} AS t LIMIT 0"
    )


def build_delete_superseded(dialect: Dialect, staging_table: str, keys: Sequence[str]) -> str:
    """Return a DELETE that leaves in `staging_table` the last row for each key."""
    partition = join_columns(dialect, keys)
    return (
        f"DELETE FROM {staging_table} WHERE {ROW_INDEX_COLUMN} IN ("
        f"SELECT {ROW_INDEX_COLUMN} FROM (SELECT {ROW_INDEX_COLUMN}, "
        f"max({ROW_INDEX_COLUMN}) OVER (PARTITION BY {partition}) AS last_index "
        f"FROM {staging_table}) AS w WHERE {ROW_INDEX_COLUMN} < last_index)"
    )


def build_merge(
    dialect: Dialect, staging_table: str, table: str, columns: Sequence[str], keys: Sequence[str]
) -> list[str]:
    """Return the UPDATE and INSERT that upsert `columns` of `staging_table` into `table`."""
    non_key_columns = [name for name in columns if name not in keys]
    statements = []
    if non_key_columns:
        statements.append(build_update(dialect, staging_table, table, non_key_columns, keys))
    new_rows = build_select_unmatched(dialect, staging_table, table, columns, keys)
    statements.append(f"INSERT INTO {table} ({join_columns(dialect, columns)}) {new_rows}")
    return statements


def build_update(
    dialect: Dialect, staging_table: str, table: str, columns: Sequence[str], keys: Sequence[str]
) -> str:
    """Return an UPDATE of `columns` of `table` (alias `t`) from `staging_table` (alias `s`)."""
    assignments = join_columns(dialect, columns, "{0} = s.{0}")
    condition = _build_key_condition(dialect, keys)
    return f"UPDATE {table} AS t SET {assignments} FROM {staging_table} AS s WHERE {condition}"


def build_row_update(
    dialect: Dialect, table: str, columns: Sequence[str], keys: Sequence[str]
) -> str:
    """Return an UPDATE of `table` with a `?` marker for each of `columns`, and then of `keys`."""
    assignments = join_columns(dialect, columns, "{0} = ?")
    condition = join_columns(dialect, keys, "{0} = ?", " AND ")
    return f"UPDATE {table} SET {assignments} WHERE {condition}"


def build_update_condition(
    dialect: Dialect, condition: NullOrAfter | None, qualifier: str = ""
) -> tuple[str, list[object]]:
    """Return the text that adds `condition` to a WHERE clause, and the values of its markers."""
    if condition is None:
        return "", []
    column = qualifier + dialect.quote(condition.column)
    if condition.value is None:
        return f" AND {column} IS NULL", []
    return f" AND ({column} IS NULL OR {column} > ?)", [condition.value]


def build_select_unmatched(
    dialect: Dialect, staging_table: str, table: str, columns: Sequence[str], keys: Sequence[str]
) -> str:
    """Return a query for `columns` of the rows of `staging_table` whose `keys` `table` lacks."""
    return (
        f"SELECT {join_columns(dialect, columns, 's.{0}')} FROM {staging_table} AS s "
        f"LEFT JOIN {table} AS t ON {_build_key_condition(dialect, keys)} "
        f"WHERE t.{dialect.quote(keys[0])} IS NULL"
    )


def _build_key_condition(dialect: Dialect, keys: Sequence[str]) -> str:
    # SQLite uses the collation of the left operand.
    return join_columns(dialect, keys, "s.{0} = t.{0}", " AND ")
