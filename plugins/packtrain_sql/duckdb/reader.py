"""Conversion of a DuckDB query's result to Arrow batches. A value that would change is an error."""

from collections.abc import Sequence

import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from packtrain_sql.arrow.spool import Spool
from packtrain_sql.arrow.time_limits import find_out_of_range_time
from packtrain_sql.duckdb.operations import format_error, quote_text
from packtrain_sql.duckdb.type_mapping import get_read_type, make_field
from packtrain_sql.errors import DatabaseError
from packtrain_sql.script.splitter import Statement

_BATCH_ROWS = 16_384
_CAST_HINT = "filter it out, or CAST the column to VARCHAR in a query"


def describe_query(query: Statement, connection: DuckDBPyConnection) -> pa.Schema:
    """Return the schema of the result of `query` without reading any row."""
    _, schema = _plan_query(query, connection)
    return schema


def spool_query(query: Statement, spool: Spool, connection: DuckDBPyConnection) -> None:
    """Run `query`, and add its entire result to `spool`."""
    sql, schema = _plan_query(query, connection)
    try:
        for batch in connection.sql(sql, params=query.values).to_arrow_reader(_BATCH_ROWS):
            for name, values in zip(schema.names, batch.columns, strict=True):
                if description := find_out_of_range_time(values):
                    raise DatabaseError(f"the column '{name}' holds {description}; {_CAST_HINT}")
            spool.add(batch.rename_columns(schema.names).cast(schema))
    except OSError as error:  # Arrow raises the error of a later row as OSError
        raise DatabaseError(format_error(error)) from None


def _plan_query(query: Statement, connection: DuckDBPyConnection) -> tuple[str, pa.Schema]:
    """Return the SQL that selects the columns of `query` in their read types, and its schema."""
    sql = query.text
    relation = connection.sql(_build_empty_query(sql), params=query.values)
    names = relation.columns
    sql_types = relation.types
    if any(get_read_type(sql_type) != str(sql_type) for sql_type in sql_types):
        sql = _build_casting_query(sql, names, sql_types)
        relation = connection.sql(_build_empty_query(sql), params=query.values)
    exported_schema = relation.to_arrow_table().schema
    fields = [
        make_field(exported.with_name(name), sql_type)
        for exported, name, sql_type in zip(exported_schema, names, sql_types, strict=True)
    ]
    return sql, pa.schema(fields)


def _build_empty_query(sql: str) -> str:
    return f"SELECT * FROM ({sql}\n) LIMIT 0"


def _build_casting_query(sql: str, names: Sequence[str], sql_types: Sequence[DuckDBPyType]) -> str:
    expressions = []
    for position, (name, sql_type) in enumerate(zip(names, sql_types, strict=True), 1):
        read_type = get_read_type(sql_type)
        column = f"#{position}"
        expression = column
        if read_type != str(sql_type):
            expression = f"CAST({column} AS {read_type})"
        if sql_type.id in ("hugeint", "uhugeint"):  # the cast's own error names no column
            prefix = quote_text(f"the column '{name}' holds ")
            suffix = quote_text(f", which has more than 38 digits; {_CAST_HINT}")
            expression = (
                f"CASE WHEN {column} IS NOT NULL AND TRY_{expression} IS NULL "
                f"THEN error({prefix} || {column} || {suffix}) ELSE {expression} END"
            )
        expressions.append(f"{expression} AS c{position}")
    return f"SELECT {', '.join(expressions)} FROM ({sql}\n)"
