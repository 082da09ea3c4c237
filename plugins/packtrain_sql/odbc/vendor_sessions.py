"""ODBC sessions for specific databases, and the choice among them."""

import re

import pyodbc

from packtrain.contracts.database_session import Parameters, QueryResult
from packtrain_sql.dialect import BRACKETS, NAME, STRING, Dialect
from packtrain_sql.odbc import output_parameters
from packtrain_sql.odbc.generic_session import GenericOdbcSession
from packtrain_sql.odbc.postgres_session import PostgresOdbcSession
from packtrain_sql.odbc.queries import Column, describe_query
from packtrain_sql.odbc.session import OdbcSession, translate_errors
from packtrain_sql.script.splitter import Statement
from packtrain_sql.session.interface import DefaultSource, TextNormalization
from packtrain_sql.session.session_thread import SessionThread

_ROUTINE = r"(CREATE|ALTER)( OR ALTER)? (PROC|PROCEDURE|TRIGGER)\b"
_DEFAULT_SOURCES = """
    SELECT name, CASE WHEN is_identity = 1 THEN 'identity' ELSE 'default' END FROM sys.columns
    WHERE object_id = OBJECT_ID(?) AND (is_identity = 1 OR default_object_id != 0)
"""
_NORMALIZED_COLUMNS = """
    SELECT name, CASE WHEN TYPE_NAME(system_type_id) LIKE '%char' THEN 'padded' ELSE 'uuid' END
    FROM sys.columns WHERE object_id = OBJECT_ID(?)
        AND TYPE_NAME(system_type_id) IN ('char', 'nchar', 'uniqueidentifier')
"""
# With implicit transactions only a statement that touches a table starts one.
_LOCK_TABLE = """
    IF @@TRANCOUNT = 0 SELECT TOP 0 1 FROM sys.objects;
    DECLARE @resource NVARCHAR(255) = CONCAT('packtrain ', OBJECT_ID(?)), @result INT;
    EXEC @result = sp_getapplock @resource, 'Exclusive', 'Transaction', -1;
    IF @result < 0 RAISERROR('cannot lock the table: sp_getapplock returned %d', 16, 1, @result)
"""


class SqlServerSession(GenericOdbcSession):
    """A session on SQL Server, which runs a script as `GO`-separated batches."""

    dialect = "mssql"
    product_name = "SQL Server"
    accepts_nul = True
    syntax = Dialect(
        quoted=(STRING, NAME, BRACKETS),
        identifier_quotes=("[", "]"),
        sends_batches=True,
        # Anywhere in a batch, unless it only defines a routine.
        transaction_control_pattern=(
            rf"^(?!{_ROUTINE}).*?(?<![\w@#])"
            r"(?P<words>BEGIN (DISTRIBUTED )?TRAN(SACTION)?|COMMIT|ROLLBACK)\b"
        ),
        non_transactional_pattern=r"^(BACKUP|RESTORE|RECONFIGURE|(CREATE|ALTER|DROP) DATABASE)\b",
        column_types={
            "bool": "BIT",
            "string": "NVARCHAR(MAX)",
            "binary": "VARBINARY(MAX)",
            "timestamp": "DATETIME2",
            "timestamptz": "DATETIMEOFFSET",
        },
        key_column_types={"string": "NVARCHAR(450)", "binary": "VARBINARY(900)"},
        # With implicit transactions only a statement that touches a table starts one.
        savepoint_template=(
            "IF @@TRANCOUNT = 0 SELECT TOP 0 1 FROM sys.objects; SAVE TRANSACTION {}"
        ),
        rollback_savepoint_template="ROLLBACK TRANSACTION {}",
        release_savepoint_template="",
    )
    maintenance_scripts = frozendict(
        {
            "check_integrity": "DBCC CHECKDB WITH NO_INFOMSGS",
            "update_statistics": "EXEC sp_updatestats",
            "shrink": "DBCC SHRINKDATABASE (0) WITH NO_INFOMSGS",
        }
    )

    def _split_table_name(self, table: str) -> list[str]:
        database, separator, name = table.partition("..")  # `..` means the default schema
        if separator and re.fullmatch(r'\w+|\[[^\]]+\]|"[^"]+"', database):
            return [*super()._split_table_name(database), "", *super()._split_table_name(name)]
        return super()._split_table_name(table)

    def quote_table(self, table: str) -> str:
        return ".".join(part and self.quote(part) for part in self._split_table_name(table))

    async def get_default_sources(self, table: str) -> dict[str, DefaultSource]:
        return await self._query_column_attribute(_DEFAULT_SOURCES, table)

    async def get_normalized_columns(self, table: str) -> dict[str, TextNormalization]:
        return await self._query_column_attribute(_NORMALIZED_COLUMNS, table)

    async def lock_table(self, table: str) -> None:
        if self._transaction_depth:
            await self._execute_sql(_LOCK_TABLE, self.quote_table(table))

    def _bind_parameters(self, query: str, parameters: Parameters) -> list[Statement]:
        return output_parameters.bind_script(query, parameters, self.syntax)

    async def _fetch_all_results(self, statement: Statement) -> list[QueryResult]:
        results = await super()._fetch_all_results(statement)
        return output_parameters.extract_outputs(statement, results)

    def _read_columns(self, query: Statement, cursor: pyodbc.Cursor) -> list[Column]:
        """Describe `query` with FMTONLY, since a T-SQL subquery cannot have ORDER BY or WITH."""
        try:
            cursor.execute("SET FMTONLY ON")
            return describe_query(query, cursor)
        finally:
            try:
                cursor.execute("SET FMTONLY OFF")
            except pyodbc.Error:
                self._connection.close()  # with FMTONLY on, every write would be skipped
                raise

    async def _has_open_transaction(self, last_control: Statement) -> bool:
        result = await self._execute_sql("SELECT @@TRANCOUNT")
        return bool(result.values[0][0])


_SESSION_CLASS_BY_DBMS: frozendict[str, type[OdbcSession]] = frozendict(
    {"PostgreSQL": PostgresOdbcSession, "Microsoft SQL Server": SqlServerSession}
)


async def open_session(
    connection_string: str, login_timeout: int, *, read_only: bool
) -> OdbcSession:
    """Connect with `connection_string`, and return the session for the DBMS that answers.

    `login_timeout` is in seconds.
    """
    # A cancelled call discards its return value, so the connection is stored here for clean-up.
    connections: list[pyodbc.Connection] = []

    def connect() -> str:
        with translate_errors():
            connections.append(
                pyodbc.connect(connection_string, autocommit=True, timeout=login_timeout)
            )
            return str(connections[0].getinfo(pyodbc.SQL_DBMS_NAME))

    thread = SessionThread()
    try:
        dbms_name = await thread.run(connect)
        session_class = _SESSION_CLASS_BY_DBMS.get(dbms_name, GenericOdbcSession)
        session = session_class(connections[0], read_only=read_only)
    except BaseException:
        for connection in connections:
            await thread.run(connection.close)
        raise
    finally:
        thread.close()
    return session
