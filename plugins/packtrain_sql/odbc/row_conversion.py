"""Reading and writing of Arrow batches through a pyodbc cursor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyodbc

from packtrain_sql.arrow.batches import (
    decode_columns,
    fetch_batches,
    get_type_kind,
    group_values,
    split_batch,
)
from packtrain_sql.arrow.date_range import find_range_errors
from packtrain_sql.arrow.precise_times import to_python_values
from packtrain_sql.arrow.spool import Spool
from packtrain_sql.dialect import Dialect
from packtrain_sql.errors import RejectedRowError
from packtrain_sql.odbc.queries import drain_results, execute_query, fetch_rows
from packtrain_sql.odbc.value_conversion import to_odbc_value
from packtrain_sql.script import sql_builder
from packtrain_sql.script.splitter import Statement

# SQL Server accepts under 2,100 parameters per statement, and 1,000 rows per VALUES.
_MAX_PARAMETERS = 2000
_MAX_ROWS = 1000
_STATEMENTS_PER_CHUNK = 10


def spool_query(
    query: Statement,
    schema: pa.Schema,
    convert_column: Callable[[Sequence[Any], pa.Field], pa.Array],
    spool: Spool,
    cursor: pyodbc.Cursor,
) -> None:
    """Run `query`, and add its rows to `spool` as batches of `schema`, by `convert_column`."""
    execute_query(query, cursor)
    for batch in fetch_batches(partial(fetch_rows, cursor), schema, convert_column):
        spool.add(batch)
    drain_results(cursor)


def _to_odbc_columns(batch: pa.RecordBatch, *, accepts_nul: bool) -> list[list[Any]]:
    """Return the parameters for each column of `batch`, or raise `RejectedRowError`."""
    columns = []
    for name, kind, array in decode_columns(batch):
        if kind == "timestamptz":  # in another zone, a valid instant can be in the year 10000
            array = array.view(pa.timestamp(array.type.unit, "UTC"))
        if (reasons := find_range_errors(array)) is not None:
            raise RejectedRowError(f"cannot write '{name}': {reasons.drop_null()[0]}", name)
        if kind == "string" and not accepts_nul and _contains_nul(array):
            raise RejectedRowError(f"cannot write '{name}': its text contains NUL", name)
        values = to_python_values(array)
        if kind.startswith("time") or kind == "uint64":
            values = list(map(to_odbc_value, values))
        columns.append(values)
    return columns


def _contains_nul(texts: pa.Array) -> bool:
    return bool(pc.match_substring(texts.cast(pa.large_string()), "\0").true_count)


@dataclass(frozen=True, kw_only=True)
class TableWriter:
    """Writes batches to the quoted `table`."""

    dialect: Dialect
    table: str
    insert_modifier: str
    """The clause of an INSERT that precedes VALUES, if any."""
    accepts_nul: bool

    def insert(self, batch: pa.RecordBatch, cursor: pyodbc.Cursor) -> None:
        """Insert `batch` with multi-row INSERT statements."""
        rows_per_statement = max(1, min(_MAX_ROWS, _MAX_PARAMETERS // batch.num_columns))
        for chunk in split_batch(batch, rows_per_statement * _STATEMENTS_PER_CHUNK):
            columns = _to_odbc_columns(chunk, accepts_nul=self.accepts_nul)
            for row_count, values in group_values(columns, rows_per_statement):
                cursor.execute(self._build_insert(batch.schema.names, row_count), values)
                drain_results(cursor)

    def _build_insert(self, column_names: Sequence[str], row_count: int) -> str:
        sql = sql_builder.build_insert(self.dialect, self.table, column_names, row_count)
        target, keyword, markers = sql.rpartition("VALUES")
        return f"{target}{self.insert_modifier} {keyword}{markers}"

    def upsert(self, batch: pa.RecordBatch, keys: Sequence[str], cursor: pyodbc.Cursor) -> None:
        """Update each row that matches `batch` on `keys`, and insert the rest."""
        non_key_columns = [name for name in batch.schema.names if name not in keys]
        condition = sql_builder.join_columns(self.dialect, keys, "{0} = ?", " AND ")
        # NOCOUNT, triggers and unchanged rows make an UPDATE's row count unreliable.
        count_sql = f"SELECT count(*) FROM {self.table} WHERE {condition}"
        assignments = sql_builder.join_columns(self.dialect, non_key_columns, "{0} = ?")
        update_sql = f"UPDATE {self.table} SET {assignments} WHERE {condition}"
        column_names = [*non_key_columns, *keys]
        insert_sql = self._build_insert(column_names, 1)
        # Only the database knows which strings are equal, so it must see each before the next.
        has_text_key = any(get_type_kind(batch.field(key)) == "string" for key in keys)
        columns = _to_odbc_columns(batch.select(column_names), accepts_nul=self.accepts_nul)
        new_row_indices = []
        for index, row in enumerate(zip(*columns, strict=True)):
            is_new = not cursor.execute(count_sql, row[len(non_key_columns) :]).fetchval()
            if is_new and not has_text_key:
                new_row_indices.append(index)
            elif is_new or non_key_columns:
                cursor.execute(insert_sql if is_new else update_sql, row)
                drain_results(cursor)
        if new_row_indices:
            self.insert(batch.take(new_row_indices), cursor)


def execute_many(
    statement: str, batch: pa.RecordBatch, cursor: pyodbc.Cursor, *, accepts_nul: bool
) -> None:
    """Run `statement` once per row of `batch`."""
    for row in zip(*_to_odbc_columns(batch, accepts_nul=accepts_nul), strict=True):
        cursor.execute(statement, row)
        drain_results(cursor)
