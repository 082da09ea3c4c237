"""PostgreSQL's syntax, with column types that follow its type mapping."""

from functools import partial

lazy import pyarrow as pa

from packtrain_sql.dialect import POSTGRESQL, Dialect
lazy from packtrain_sql.postgres import type_mapping


class _PostgresDialect(Dialect):
    def get_column_type(self, column: pa.Field, *, is_key: bool) -> str:
        get_default = partial(super().get_column_type, is_key=is_key)
        return type_mapping.get_declaration(column, get_default, is_key=is_key)


SYNTAX = _PostgresDialect(**vars(POSTGRESQL))
