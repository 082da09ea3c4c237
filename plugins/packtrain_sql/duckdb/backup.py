"""Copying of a DuckDB database into a new file."""

from contextlib import suppress
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from packtrain_sql.dialect import Dialect
from packtrain_sql.duckdb.operations import quote_text, translate_errors
from packtrain_sql.duckdb.writer import insert_query
from packtrain_sql.script.sql_builder import join_columns

_SELF_REFERENCES = """
    FROM duckdb_constraints()
    WHERE database_name = ? AND lower(referenced_table) = lower(table_name)
"""
# A table is created after the tables that it references, and so has a higher OID.
_STORED_COLUMNS = """
    SELECT t.schema_name, t.table_name, list(column_name ORDER BY column_index)
    FROM duckdb_tables() AS t JOIN duckdb_columns() USING (database_name, table_oid)
    WHERE database_name = ? AND NOT is_generated
    GROUP BY ALL ORDER BY min(table_oid)
"""


def back_up(dialect: Dialect, database: str, file: Path, connection: DuckDBPyConnection) -> None:
    """Attach `file` as a new database, and copy `database` into it."""
    mode = file.stat().st_mode
    file.unlink()  # DuckDB treats an empty file as corrupt
    alias = _get_backup_alias(file)
    with translate_errors():
        connection.execute(f"ATTACH {quote_text(str(file))} AS {alias} (TYPE duckdb)")
        file.chmod(mode)
        if connection.execute(_SELF_REFERENCES, [database]).fetchall():
            _copy_tables(dialect, database, alias, connection)
        else:
            connection.execute(f"COPY FROM DATABASE {dialect.quote(database)} TO {alias}")
        connection.execute(f"CHECKPOINT {alias}")


def _copy_tables(
    dialect: Dialect, database: str, alias: str, connection: DuckDBPyConnection
) -> None:
    """Copy one snapshot table by table, since COPY fails on a table that references itself."""
    source = dialect.quote(database)
    connection.begin()
    connection.execute(f"COPY FROM DATABASE {source} TO {alias} (SCHEMA)")
    for schema, name, columns in connection.execute(_STORED_COLUMNS, [alias]).fetchall():
        table = f"{dialect.quote(schema)}.{dialect.quote(name)}"
        query = f"SELECT {join_columns(dialect, columns)} FROM {source}.{table}"
        insert_query(dialect, f"{alias}.{table}", columns, query, connection)
    connection.commit()


def detach_backup(file: Path, connection: DuckDBPyConnection) -> None:
    """Detach the backup `file` if it is attached, and close `connection`."""
    with translate_errors(), connection:
        with suppress(duckdb.TransactionException):  # only a failed copy leaves one open
            connection.rollback()
        connection.execute(f"DETACH DATABASE IF EXISTS {_get_backup_alias(file)}")


def _get_backup_alias(file: Path) -> str:
    """Return an alias unique to `file`, since attachments are shared by all connections."""
    return f"packtrain_backup_{abs(hash(file))}"
