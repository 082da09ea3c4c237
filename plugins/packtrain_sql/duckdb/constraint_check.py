"""Validation of a batch before it is written, since any DuckDB error aborts the transaction."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection

from packtrain_sql.dialect import Dialect
from packtrain_sql.duckdb import catalog
from packtrain_sql.duckdb.operations import BATCH_VIEW, register_batch
from packtrain_sql.errors import ConstraintError
from packtrain_sql.script.sql_builder import ROW_INDEX_COLUMN, join_columns
from packtrain_sql.session.interface import Rejections


class _Check(NamedTuple):
    """A `query` for invalid rows, with the `message` and `column` of their error.

    It returns each row's index and NULL. For rows that share a unique key, of which one may be
    valid, it returns the index of the first instead of NULL.
    """

    query: str
    message: str
    column: str | None


def check_constraints(
    dialect: Dialect,
    table: catalog.ConstrainedTable,
    batch: pa.RecordBatch,
    is_upsert: bool,
    connection: DuckDBPyConnection,
) -> None:
    """Raise `ConstraintError` if a row of `batch` violates a constraint of `table`.

    Unique constraints are not checked if `is_upsert`.
    """
    location, constraints = table
    with _register_rows(dialect, location, batch, connection) as from_batch:
        names = batch.schema.names
        for check in _build_checks(dialect, location, from_batch, names, constraints, is_upsert):
            if connection.execute(f"{check.query} LIMIT 1").fetchall():
                raise ConstraintError(check.message, check.column)


def find_violations(
    dialect: Dialect,
    table: catalog.ConstrainedTable,
    batch: pa.RecordBatch,
    connection: DuckDBPyConnection,
) -> Rejections | None:
    """Return the rows of `batch` that `table` would reject if they were inserted one by one.

    Return None if the table has a collation, or a foreign key to itself.
    """
    location, constraints = table
    if " COLLATE " in location.sql:
        return None
    if any(constraint.references(location.name) for constraint in constraints):
        return None
    failures: defaultdict[int, list[tuple[_Check, int | None]]] = defaultdict(list)
    with _register_rows(dialect, location, batch, connection) as from_batch:
        names = batch.schema.names
        for check in _build_checks(dialect, location, from_batch, names, constraints, False):
            for index, first_index in connection.execute(check.query).fetchall():
                failures[index].append((check, first_index))
    rejections: Rejections = {}
    # A row takes its unique keys only if it is accepted.
    taken_keys: set[tuple[_Check, int | None]] = set()
    for index in sorted(failures):
        for check, first_index in failures[index]:
            if first_index is None or (check, first_index) in taken_keys:
                rejections[index] = (check.column, check.message)
                break
        else:
            taken_keys.update(failures[index])
    return rejections


@contextmanager
def _register_rows(
    dialect: Dialect,
    location: catalog.TableLocation,
    batch: pa.RecordBatch,
    connection: DuckDBPyConnection,
) -> Iterator[str]:
    """Yield a FROM clause for `batch` as `b`, with row indices and the table's column types."""
    names = batch.schema.names
    target = location.quote(dialect)
    target_types = connection.sql(f"SELECT {join_columns(dialect, names)} FROM {target}").types
    select_list = ", ".join(
        f"CAST({dialect.quote(name)} AS {target_type}) AS {dialect.quote(name)}"
        for name, target_type in zip(names, target_types, strict=True)
    )
    indexed_batch = batch.append_column(ROW_INDEX_COLUMN, pa.arange(0, len(batch)))
    with register_batch(indexed_batch, connection):
        yield f"FROM (SELECT {select_list}, {ROW_INDEX_COLUMN} FROM {BATCH_VIEW}) AS b"


def _build_checks(
    dialect: Dialect,
    location: catalog.TableLocation,
    from_batch: str,
    names: Sequence[str],
    constraints: Sequence[catalog.Constraint],
    is_upsert: bool,
) -> Iterator[_Check]:
    """Yield the checks for each of `constraints` whose columns are all among `names`."""
    target = location.quote(dialect)
    select_rows = f"SELECT b.{ROW_INDEX_COLUMN}, NULL {from_batch}"
    batch_columns = set(map(str.lower, names))
    for constraint in constraints:
        _, kind, definition, columns, expression, parent_table, parent_keys = constraint
        if not columns or not batch_columns.issuperset(map(str.lower, columns)):
            continue
        not_null = join_columns(dialect, columns, "b.{0} IS NOT NULL", " AND ")
        column_list = join_columns(dialect, columns)
        message = f"a row breaks {definition}"
        queries = []
        if kind == "NOT NULL":
            queries = [f"{select_rows} WHERE NOT ({not_null})"]
            message += f" on '{columns[0]}'"
        elif kind == "CHECK":
            queries = [f"{select_rows} WHERE NOT ({expression})"]
        elif parent_table:
            parent = location._replace(name=parent_table).quote(dialect)
            parent_list = join_columns(dialect, parent_keys)
            parent_rows = f"SELECT {parent_list} FROM {parent}"
            if constraint.references(location.name):
                if not batch_columns.issuperset(map(str.lower, parent_keys)):
                    continue
                # DuckDB rejects a new row that references itself.
                parent_rows += (
                    f" UNION ALL SELECT {parent_list} {from_batch} "
                    f"WHERE ({parent_list}) IS DISTINCT FROM ({column_list})"
                )
            queries = [
                f"{select_rows} ANTI JOIN ({parent_rows}) AS p({column_list}) "
                f"USING ({column_list}) WHERE {not_null}"
            ]
        elif not is_upsert:
            queries = [
                f"SELECT unnest(list({ROW_INDEX_COLUMN})), min({ROW_INDEX_COLUMN}) {from_batch} "
                f"WHERE {not_null} GROUP BY {column_list} HAVING count(*) > 1",
                f"{select_rows} SEMI JOIN {target} AS t USING ({column_list})",
            ]
        column = columns[0] if len(columns) == 1 else None
        for query in queries:
            yield _Check(query, message, column)
