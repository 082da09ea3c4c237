"""Inserts and updates, ordered and split to avoid the limitations of DuckDB's foreign keys."""

from collections.abc import Sequence

from duckdb import DuckDBPyConnection
lazy import pyarrow as pa

from packtrain_sql.dialect import Dialect
from packtrain_sql.duckdb import catalog
from packtrain_sql.duckdb.operations import BATCH_VIEW, register_batch
from packtrain_sql.script import sql_builder
from packtrain_sql.script.sql_builder import join_columns

_PENDING_TABLE = "temp.packtrain_pending"


def insert_batch(
    dialect: Dialect,
    table: str,
    constrained_table: catalog.ConstrainedTable | None,
    batch: pa.RecordBatch,
    connection: DuckDBPyConnection,
) -> None:
    """Insert `batch` into `table`. `constrained_table` is its `catalog.find_constraints`."""
    with register_batch(batch, connection):
        query = f"FROM {BATCH_VIEW}"
        _insert_by_level(dialect, table, constrained_table, batch.schema.names, query, connection)


def insert_query(
    dialect: Dialect, table: str, columns: Sequence[str], query: str, connection: DuckDBPyConnection
) -> None:
    """Insert the rows of `query` into `columns` of `table`."""
    constrained_table = catalog.find_constraints(dialect, table, connection)
    _insert_by_level(dialect, table, constrained_table, columns, query, connection)


def _insert_by_level(
    dialect: Dialect,
    table: str,
    constrained_table: catalog.ConstrainedTable | None,
    columns: Sequence[str],
    query: str,
    connection: DuckDBPyConnection,
) -> None:
    """If `table` references itself, use one statement for each level of its hierarchy.

    DuckDB rejects a row that references a row of the same statement.
    """
    insert = f"INSERT INTO {dialect.quote_table(table)} ({join_columns(dialect, columns)})"
    has_parents = constrained_table and _build_parent_condition(dialect, constrained_table, columns)
    if not has_parents:
        connection.execute(f"{insert} {query}")
        return
    connection.execute(f"CREATE OR REPLACE TEMP TABLE {_PENDING_TABLE} AS {query}")
    level_query = f"SELECT rowid FROM {_PENDING_TABLE} AS s WHERE {has_parents}"
    level_rows = f"FROM {_PENDING_TABLE} WHERE rowid IN (FROM temp.packtrain_level)"
    while True:
        connection.execute(f"CREATE OR REPLACE TEMP TABLE packtrain_level AS {level_query}")
        if connection.execute(f"{insert} {level_rows}").fetchall() == [(0,)]:
            break
        connection.execute(f"DELETE {level_rows}")
    connection.execute(f"{insert} FROM {_PENDING_TABLE}")  # fails if any row has no parent
    connection.execute(f"DROP TABLE {_PENDING_TABLE}; DROP TABLE temp.packtrain_level")


def _build_parent_condition(
    dialect: Dialect, table: catalog.ConstrainedTable, columns: Sequence[str]
) -> str:
    """Return the condition that `table` has the rows that `s` references in it, if it can."""
    location, constraints = table
    written_names = set(map(str.lower, columns))
    conditions = []
    for key in constraints:
        if key.references(location.name) and written_names.issuperset(map(str.lower, key.columns)):
            has_null = join_columns(dialect, key.columns, "s.{0} IS NULL", " OR ")
            is_parent = " AND ".join(
                f"p.{dialect.quote(parent_name)} = s.{dialect.quote(name)}"
                for name, parent_name in zip(key.columns, key.parent_columns, strict=True)
            )
            parents = f"FROM {location.quote(dialect)} AS p WHERE {is_parent}"
            conditions.append(f"({has_null} OR EXISTS ({parents}))")
    return " AND ".join(conditions)


def merge_rows(
    dialect: Dialect,
    staging_table: str,
    table: str,
    columns: Sequence[str],
    keys: Sequence[str],
    connection: DuckDBPyConnection,
) -> None:
    """Upsert `columns` of `staging_table` into `table`, assigning restricted ones if changed."""
    target = dialect.quote_table(table)
    restricted_names = catalog.find_restricted_columns(dialect, table, connection)
    assigned = [name for name in columns if name not in keys]
    restricted = [name for name in assigned if name.lower() in restricted_names]
    unrestricted = [name for name in assigned if name not in restricted]
    # The bytes are compared, since a collation would hide a change of case.
    is_changed = "encode(s.{0}::VARCHAR) IS DISTINCT FROM encode(t.{0}::VARCHAR)"
    needs_all_columns = join_columns(dialect, restricted, is_changed, " OR ")
    if unrestricted:
        update = sql_builder.build_update(dialect, staging_table, target, unrestricted, keys)
        connection.execute(f"{update} AND NOT ({needs_all_columns or 'false'})")
    if restricted:
        update = sql_builder.build_update(dialect, staging_table, target, assigned, keys)
        connection.execute(f"{update} AND ({needs_all_columns})")
    new_rows = sql_builder.build_select_unmatched(dialect, staging_table, target, columns, keys)
    insert_query(dialect, table, columns, new_rows, connection)
