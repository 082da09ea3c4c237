"""The `SqlDialect` for SQLite."""

import re
from collections.abc import Sequence
from typing import Any, override

from packtrain_sql.session.interface import SqlSession
from packtrain_sql.sqlite.value_conversion import to_sqlite_value
from packtrain_ssis.tsql.dialects.base import SqlDialect, quote_identifier, quote_string
from packtrain_ssis.tsql.dialects.sqlite_functions import decode_value, serialize_type
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.schema import Column, Table, TableName
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.sql_types import SqlType

_COLUMNS_QUERY = """
    SELECT t.name, t.sql LIKE '%AUTOINCREMENT%', c.name, lower(c.type), c.pk
    FROM (SELECT * FROM sqlite_temp_master UNION ALL SELECT * FROM sqlite_master) AS t,
        pragma_table_xinfo(t.name) AS c
    WHERE t.type IN ('table', 'view') AND t.name = ? COLLATE NOCASE AND c.hidden != 1
    ORDER BY c.cid
"""
# The declared types that T-SQL lacks, or that mean something else in SQLite.
_SQL_TYPES = frozendict(
    {
        "": sql_types.UNKNOWN,
        "integer": sql_types.BIGINT,
        "boolean": sql_types.BIT,
        "bool": sql_types.BIT,
        "real": sql_types.FLOAT,
        "double": sql_types.FLOAT,
        "double precision": sql_types.FLOAT,
        "numeric": sql_types.DECIMAL,
        "decimal": sql_types.DECIMAL,
        "timestamp": sql_types.DATETIME2,
        "blob": sql_types.BINARY,
        "uuid": sql_types.GUID,
    }
)
_COLUMN_TYPES = frozendict(
    money="DECIMAL(19,4)", binary="BLOB", float="DOUBLE PRECISION", unknown=""
)


class SqliteDialect(SqlDialect):
    """Generates SQL for SQLite. Its `tsql_*` functions are defined in `sqlite_functions`."""

    local_now_sql = "strftime('%Y-%m-%d %H:%M:%f', 'now', 'localtime')"
    utc_now_sql = "strftime('%Y-%m-%d %H:%M:%f', 'now')"
    new_guid_sql = "tsql_new_guid()"
    no_limit_sql = "-1"
    row_id_template = "{0}._rowid_"
    identity_is_primary_key = True
    optimizes_expression_joins = False

    @override
    def format_literal(self, value: Any, sql_type: SqlType) -> str:
        match to_sqlite_value(value):
            case None:
                return "NULL"
            case str(text):
                return quote_string(text)
            case bytes(data):
                return f"x'{data.hex()}'"
            case number if number < 0:
                return f"({number})"
            case number:
                return f"{+number}"  # the unary plus turns a bool into an int

    @override
    def decode_column(self, column: str, sql_type: SqlType) -> str:
        if sql_type.name == "char":
            return f"({column} || printf('%*s', max(0, {sql_type.size} - length({column})), ''))"
        return column

    @override
    def decode_result(self, value: Any, sql_type: SqlType) -> Any:
        return decode_value(value, sql_type)

    @override
    def format_conversion(
        self, sql: str, source: SqlType, target: SqlType, style: int | None, *, null_on_error: bool
    ) -> str:
        if sql_types.is_subtype(source, target):
            return sql
        source_sql = quote_string(serialize_type(source))
        target_sql = quote_string(serialize_type(target))
        style_sql = self.format_literal(style, sql_types.INT)
        return f"tsql_convert({sql}, {source_sql}, {target_sql}, {style_sql}, {null_on_error:d})"

    @override
    def format_comparison_key(self, sql: str, sql_type: SqlType) -> str:
        if sql_type.family in ("text", "unknown"):
            return f"tsql_key({sql})"
        if sql_type.family in ("timestamp", "time", "guid"):
            # These are stored as text, and one value has several representations.
            return f"tsql_normalize({sql}, {quote_string(serialize_type(sql_type))})"
        return sql

    @override
    def apply_collation(self, sql: str) -> str:
        return f"({sql} COLLATE tsql)"

    @override
    def format_any_value(self, sql: str) -> str:
        return sql  # SQLite evaluates a non-aggregate expression on one row of the group

    @override
    def format_call(self, function_name: str, arguments: Sequence[str]) -> str:
        return f"tsql_{function_name}({', '.join(arguments)})"

    @override
    def format_arithmetic(self, operator: str, left: str, right: str, result_type: SqlType) -> str:
        if result_type.family == "exact":
            scale = self.format_literal(result_type.scale, sql_types.INT)
            return f"tsql_exact({left}, '{operator}', {right}, {scale})"
        if result_type.family == "float":
            left = f"CAST({left} AS REAL)"
        if operator in "/%":
            right = f"tsql_divisor({right})"
        return f"({left} {operator} {right})"

    @override
    def format_sum(self, sql: str, result_type: SqlType, quantifier: str, over_clause: str) -> str:
        if result_type.family != "exact" or not result_type.scale:
            return f"sum({quantifier}{sql}){over_clause}"
        # Scale to integers, whose sum is exact even in floating point.
        factor = f"1e{result_type.scale}"
        return f"(sum({quantifier}round({sql} * {factor})){over_clause} / {factor})"

    @override
    def evaluate_once(self, sql: str) -> str:
        return f"(SELECT {sql})"

    @override
    def format_scalar_subquery(self, query: str, column: str) -> str:
        return f"(SELECT tsql_single({column}, count(*)) FROM ({query}))"

    @override
    async def fetch_table(self, name: TableName, session: SqlSession) -> Table:
        sqlite_name = name.name
        if name.schema:
            sqlite_name = f"{name.schema}_{name.name}"
        rows = (await session.execute(_COLUMNS_QUERY, [sqlite_name])).values
        key_column_count = sum(bool(is_key) for *_, is_key in rows)
        columns = []
        sequence_name = None
        for table_name, has_autoincrement, column_name, declared_type, is_key in rows:
            if has_autoincrement:
                sequence_name = table_name
            column = Column(
                column_name,
                _parse_column_type(declared_type),
                quote_identifier(column_name),
                is_identity=bool(is_key) and key_column_count == 1 and declared_type == "integer",
                is_stored=True,
            )
            columns.append(column)
        return Table(quote_identifier(sqlite_name), tuple(columns), sequence_name)

    @override
    def format_column_type(self, sql_type: SqlType) -> str:
        name, size, scale = sql_type
        if name == "decimal" and size:
            return f"DECIMAL({size},{scale})"
        if sql_type.family == "text":
            return f"{name.upper()}({size})" if size else "TEXT"
        if name in ("time", "datetime2"):
            return f"{name.upper()}({scale})"
        return _COLUMN_TYPES.get(name, name.upper())

    @override
    def format_identity_type(self, sql_type: SqlType, seed: int, increment: int) -> str:
        if (seed, increment) != (1, 1):
            raise UnsupportedError(f"IDENTITY({seed},{increment}) for SQLite")
        return "INTEGER PRIMARY KEY AUTOINCREMENT"

    @override
    def format_column_constraints(self, column: str, sql_type: SqlType) -> str:
        if sql_type.family != "text":
            return ""
        constraints = " COLLATE NOCASE"
        if sql_type.size:
            constraints += f" CHECK (length(rtrim({column})) <= {sql_type.size})"
        return constraints

    @override
    def format_index_key(self, column: str, sql_type: SqlType) -> str:
        if sql_type.family == "text":
            return f"{column} COLLATE NOCASE"
        return column

    @override
    def format_last_identity_query(self, table: Table) -> str:
        return "SELECT last_insert_rowid()"

    @override
    def build_truncate_commands(self, table: Table) -> list[str]:
        commands = [f"DELETE FROM {table.sql}"]
        if table.sequence_name:
            schema = "temp" if table.sequence_name.startswith(("#", "@")) else "main"
            name = quote_string(table.sequence_name)
            commands.append(f"DELETE FROM {schema}.sqlite_sequence WHERE name = {name}")
        return commands


def _parse_column_type(declared_type: str) -> SqlType:
    if declared_type in _SQL_TYPES:
        return _SQL_TYPES[declared_type]
    name = declared_type.partition("(")[0].strip()
    sizes = [int(digits) for digits in re.findall(r"\d+(?= *[,)])", declared_type)]
    try:
        return sql_types.resolve_type(name, sizes, default_length=None)
    except UnsupportedError:
        if "zone" in declared_type or declared_type.startswith(("datetimeoffset", "timestamptz")):
            return SqlType("datetimeoffset")
        return _SQL_TYPES.get(name, sql_types.UNKNOWN)
