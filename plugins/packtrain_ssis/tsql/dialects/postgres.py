"""The `SqlDialect` for PostgreSQL."""

import re
from collections.abc import Sequence
from typing import Any, override

from packtrain_sql.dialect import POSTGRESQL
from packtrain_sql.session.interface import SqlSession
from packtrain_ssis.tsql.dialects.base import SqlDialect, quote_identifier, quote_string
from packtrain_ssis.tsql.dialects.postgres_conversion import PostgresConversion
from packtrain_ssis.tsql.dialects.scalar_functions import ICU_COLLATION, SCALAR_FUNCTIONS
from packtrain_ssis.tsql.schema import Column, Table, TableName
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.sql_types import SqlType

# If several table names differ only in case, the exact match is selected.
_COLUMNS_QUERY = """
    SELECT table_sql, attname, format_type(atttypid, atttypmod),
        pg_get_serial_sequence(table_sql, attname)
    FROM (
        SELECT t.oid, format('%I.%I', nspname, relname) AS table_sql
        FROM pg_class t JOIN pg_namespace s ON s.oid = relnamespace
        WHERE lower(relname) = lower(CAST(:name AS name)) AND relkind IN ('r', 'p', 'v', 'm', 'f')
            AND CASE CAST(:schema AS text)
                WHEN '' THEN nspname <> 'pg_catalog' AND pg_table_is_visible(t.oid)
                ELSE lower(nspname) = lower(CAST(:schema AS name))
            END
        ORDER BY nspname <> :schema, relname <> :name, nspname, relname LIMIT 1
    ) AS found JOIN pg_attribute ON attrelid = found.oid AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum
"""
_SCHEMA_QUERY = (
    "SELECT nspname FROM pg_namespace WHERE lower(nspname) = lower(CAST(? AS name)) ORDER BY 1"
)
_COLUMN_TYPES = frozendict(
    {
        "bit": "boolean",
        "tinyint": "smallint",
        "int": "integer",
        "money": "numeric(19,4)",
        "float": "double precision",
        "smalldatetime": "timestamp(0)",
        "datetime": "timestamp(3)",
        "uniqueidentifier": "uuid",
        "binary": "bytea",
        "null": "integer",
    }
)
# The SQL Server type for each result of `format_type`.
_SQL_TYPES = frozendict(
    {
        **{name: SqlType(name) for name in ("smallint", "bigint", "real", "date")},
        "boolean": sql_types.BIT,
        "integer": sql_types.INT,
        "numeric": sql_types.DECIMAL,
        "double precision": sql_types.FLOAT,
        "text": sql_types.TEXT,
        "character varying": sql_types.TEXT,
        "timestamp(3) without time zone": sql_types.DATETIME,
        "timestamp without time zone": sql_types.DATETIME2,
        "time without time zone": sql_types.TIME,
        "uuid": sql_types.GUID,
        "bytea": sql_types.BINARY,
    }
)
_SIZED_TYPE_NAMES = frozendict(
    {
        "numeric": "decimal",
        "character varying": "varchar",
        "character": "char",
        "timestamp without time zone": "datetime2",
        "time without time zone": "time",
    }
)


class PostgresDialect(SqlDialect):
    """Generates SQL for PostgreSQL, using only its built-in functions."""

    local_now_sql = "CAST(statement_timestamp() AS timestamp(3))"
    utc_now_sql = "CAST(statement_timestamp() AT TIME ZONE 'UTC' AS timestamp(3))"
    new_guid_sql = "gen_random_uuid()"
    no_limit_sql = "ALL"
    row_id_template = "CAST({0}.tableoid || CAST({0}.ctid AS text) AS text)"
    identity_is_primary_key = False
    optimizes_expression_joins = True

    @override
    def format_literal(self, value: Any, sql_type: SqlType) -> str:
        if value is None:
            if sql_type.is_untyped:
                return "NULL"
            return self.annotate_type("NULL", sql_type)
        if sql_type.name in ("bit", "int"):
            return f"({value:d})" if value < 0 else f"{value:d}"
        if isinstance(value, bytes):
            value = f"\\x{value.hex()}"
        return self.annotate_type(quote_string(str(value)), sql_type)

    @override
    def annotate_type(self, sql: str, sql_type: SqlType) -> str:
        if sql_type.name == "bit":
            return f"CAST({sql} AS integer)"
        if sql_type.family == "text":
            return f"CAST({sql} AS text)"
        return f"CAST({sql} AS {self.format_column_type(sql_type)})"

    @override
    def decode_column(self, column: str, sql_type: SqlType) -> str:
        if sql_type.name == "char":
            return f"rpad({column}, {sql_type.size})"
        if sql_type.name == "bit":
            return self.annotate_type(column, sql_type)
        return column

    @override
    def encode_value(self, sql: str, sql_type: SqlType) -> str:
        if sql_type.name == "bit":
            return f"({sql} <> 0)"
        if sql_type.is_number or sql_type == sql_types.NULL:
            return self.annotate_type(sql, sql_type)
        return sql

    @override
    def format_conversion(
        self, sql: str, source: SqlType, target: SqlType, style: int | None, *, null_on_error: bool
    ) -> str:
        return PostgresConversion(self, source, target, style, null_on_error).format_sql(sql)

    @override
    def format_comparison_key(self, sql: str, sql_type: SqlType) -> str:
        if sql_type.family == "text":
            return f"lower(rtrim({sql}) {ICU_COLLATION})"
        return sql

    @override
    def apply_collation(self, sql: str) -> str:
        return f"({sql} {ICU_COLLATION})"

    @override
    def format_any_value(self, sql: str) -> str:
        return f"min({sql})"

    @override
    def format_call(self, function_name: str, arguments: Sequence[str]) -> str:
        return SCALAR_FUNCTIONS[function_name].postgres_template.format(*arguments)

    @override
    def format_arithmetic(self, operator: str, left: str, right: str, result_type: SqlType) -> str:
        if result_type.family != "exact":
            return f"({self.annotate_type(left, result_type)} {operator} {right})"
        if operator == "/":
            scale = 17 if result_type.scale is None else result_type.scale
            return f"trunc(CAST({left} AS numeric(120,60)) / {right}, {scale})"
        return self.annotate_type(f"{left} {operator} {right}", result_type)

    @override
    def format_sum(self, sql: str, result_type: SqlType, quantifier: str, over_clause: str) -> str:
        argument = self.annotate_type(sql, result_type)
        return self.annotate_type(f"sum({quantifier}{argument}){over_clause}", result_type)

    @override
    async def fetch_table(self, name: TableName, session: SqlSession) -> Table:
        rows = (await session.execute(_COLUMNS_QUERY, name._asdict())).values
        if rows:
            columns = tuple(
                Column(
                    column_name,
                    _parse_column_type(declared_type),
                    quote_identifier(column_name),
                    is_identity=bool(sequence_name),
                    is_stored=True,
                )
                for _, column_name, declared_type, sequence_name in rows
            )
            return Table(sql=rows[0][0], columns=columns)
        table_sql = _quote_new_name(name.name)
        if not name.schema:
            return Table(table_sql, ())
        schema_rows = (await session.execute(_SCHEMA_QUERY, [name.schema])).values
        if schema_rows:
            return Table(f"{quote_identifier(schema_rows[0][0])}.{table_sql}", ())
        schema_sql = _quote_new_name(name.schema)
        return Table(f"{schema_sql}.{table_sql}", (), missing_schema=schema_sql)

    @override
    def format_column_type(self, sql_type: SqlType) -> str:
        name, size, scale = sql_type
        if name == "decimal":
            return f"numeric({size},{scale})" if size else "numeric"
        if sql_type.family == "text":
            return f"{name}({size})" if size else "text"
        fraction_digits = min(scale or 0, 6)
        if name == "time":
            return f"time({fraction_digits})"
        if name == "datetime2":
            return f"timestamp({fraction_digits})"
        return _COLUMN_TYPES.get(name, name)

    @override
    def format_identity_type(self, sql_type: SqlType, seed: int, increment: int) -> str:
        if sql_type.family != "integer":
            sql_type = sql_types.BIGINT
        bound = f"MINVALUE {min(seed, 1)}" if increment > 0 else f"MAXVALUE {max(seed, -1)}"
        options = f"START {seed} INCREMENT {increment} {bound}"
        return f"{self.format_column_type(sql_type)} GENERATED BY DEFAULT AS IDENTITY ({options})"

    @override
    def format_index_key(self, column: str, sql_type: SqlType) -> str:
        if sql_type.family == "text":
            return self.format_comparison_key(self.decode_column(column, sql_type), sql_type)
        return column

    @override
    def qualify_index_name(self, table: Table, index_name: str) -> str:
        qualifiers = POSTGRESQL.split_table_name(table.sql)[:-1]
        return ".".join([*map(quote_identifier, qualifiers), index_name])

    @override
    def format_last_identity_query(self, table: Table) -> str:
        return f"SELECT currval({_format_sequence_name(table)})"

    @override
    def build_truncate_commands(self, table: Table) -> list[str]:
        return [f"TRUNCATE {table.sql} RESTART IDENTITY"]

    @override
    def build_schema_commands(self, table: Table) -> list[str]:
        if not table.missing_schema:
            return []
        # Without the lock, two concurrent tasks could both create the schema, and one would fail.
        lock_name = quote_string(f"packtrain {table.missing_schema}")
        return [
            f"SELECT pg_advisory_xact_lock(hashtext({lock_name}))",
            f"CREATE SCHEMA IF NOT EXISTS {table.missing_schema}",
        ]

    @override
    def build_lock_commands(self, table: Table) -> list[str]:
        return [f"LOCK TABLE {table.sql} IN SHARE ROW EXCLUSIVE MODE"]

    @override
    def build_reseed_commands(self, table: Table) -> list[str]:
        if not table.identity_column:
            return []
        return [
            "SELECT setval(seqrelid, highest) FROM pg_sequence, "
            f"(SELECT max({table.identity_column.sql}) AS highest FROM {table.sql}) AS found "
            f"WHERE seqrelid = to_regclass({_format_sequence_name(table)}) AND seqincrement > 0 "
            "AND highest >= coalesce(pg_sequence_last_value(seqrelid), seqstart)"
        ]


def _format_sequence_name(table: Table) -> str:
    """Return an expression for the name of the sequence behind the identity of `table`."""
    assert table.identity_column
    column_name = quote_string(table.identity_column.name)
    return f"pg_get_serial_sequence({quote_string(table.sql)}, {column_name})"


def _quote_new_name(name: str) -> str:
    """Quote `name`, case-folded so that other PostgreSQL clients can use it without quotes."""
    if name.isidentifier():
        name = POSTGRESQL.split_table_name(name)[0]
    return quote_identifier(name)


def _parse_column_type(declared_type: str) -> SqlType:
    if declared_type in _SQL_TYPES:
        return _SQL_TYPES[declared_type]
    name = re.sub(r"\(.*\)", "", declared_type)
    sizes = [int(digits) for digits in re.findall(r"\d+", declared_type)]
    if name == "numeric" and sizes[0] > sql_types.MAX_PRECISION:
        return sql_types.DECIMAL
    if name in _SIZED_TYPE_NAMES:
        return sql_types.resolve_type(_SIZED_TYPE_NAMES[name], sizes, default_length=None)
    return SqlType(f"PostgreSQL's {name}")
