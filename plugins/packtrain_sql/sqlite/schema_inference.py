"""Arrow types for SQLite columns, whose declared types are optional and unenforced."""

import re
import sqlite3
from collections.abc import Container, Mapping, Sequence
from typing import Any

import pyarrow as pa

from packtrain_sql.arrow.logical_types import tag_logical_type, tag_placeholder
from packtrain_sql.errors import DatabaseError
from packtrain_sql.script.splitter import Statement
from packtrain_sql.sqlite.catalog import get_declared_types
from packtrain_sql.sqlite.type_mapping import (
    TypeRule,
    get_type_rule,
    make_table_field,
    tag_source_type,
    to_arrow_type,
)
from packtrain_sql.sqlite.value_conversion import to_sqlite_value

_PARENTHESIZED = re.compile(r"\([^()]*\)")
_NUMERIC_EXPRESSIONS = {  # ~ replaces a parenthesized group
    "INT": r"\b(COUNT|LENGTH|INSTR) ?~",
    "REAL": r"(\b(SUM|AVG|TOTAL|ROUND|ABS|JULIANDAY) ?~|[^, ] ?[-+*/%] ?[\w.~]+)",
}


def get_table_schema(
    table_parts: Sequence[str], connection: sqlite3.Connection
) -> pa.Schema | None:
    """Return the schema of the table named by `table_parts`, or None if it does not exist."""
    databases = {row[1].lower() for row in connection.execute("PRAGMA database_list")} | {"temp"}
    if len(table_parts) > 1 and table_parts[0].lower() not in databases:
        return None
    declared_types = get_declared_types(table_parts, connection)
    if not declared_types:
        return None
    return pa.schema(make_table_field(name, sql_type) for name, sql_type in declared_types.items())


def infer_query_schema(query: Statement, connection: sqlite3.Connection) -> pa.Schema:
    """Return the schema of `query`. An undeclared column gets a type that holds all its values."""
    if not query.only_reads:
        raise DatabaseError(f"expected a query that only reads, not {query.keyword}")
    unbound_sql = query.render(lambda _: " NULL ")
    # This comes first, because a view would hide the query's errors.
    source_types = _get_source_column_types(unbound_sql, connection)
    view_types = _probe_column_types("VIEW", unbound_sql, connection)
    names = [_restore_duplicate_name(name, view_types) for name in view_types]
    declared_types = list(view_types.values())
    if "BLOB" not in source_types:
        # A view also reports BLOB for a source column that has no declared type.
        declared_types = ["" if sql_type == "BLOB" else sql_type for sql_type in declared_types]

    fields: dict[int, pa.Field] = {}
    for index, declared_type in enumerate(declared_types):
        arrow_type = to_arrow_type(declared_type)
        if arrow_type is not None and declared_type != "BLOB":  # which may be any expression
            fields[index] = tag_source_type(pa.field(names[index], arrow_type), declared_type)

    untyped_rules = {
        index: get_type_rule(declared_type)
        for index, declared_type in enumerate(declared_types)
        if index not in fields
    }
    if untyped_rules:
        empty_query = f"SELECT * FROM ({unbound_sql}\n) LIMIT 0"
        affinities = list(_probe_column_types("TABLE", empty_query, connection).values())
        storage_classes = _scan_storage_classes(query, untyped_rules, len(names), connection)
        for (index, rule), classes in zip(untyped_rules.items(), storage_classes, strict=True):
            cast_type = declared_types[index] or affinities[index]
            type_hint = cast_type or _guess_expression_type(names[index], query)
            field = _infer_field(names[index], classes, type_hint, is_cast=bool(cast_type))
            if rule.logical_type and field.type == pa.string() and "invalid" not in classes:
                field = tag_logical_type(field, rule.logical_type)
            if declared_types[index] != "BLOB":
                field = tag_source_type(field, declared_types[index])
            fields[index] = field
    return pa.schema(fields[index] for index in range(len(names)))


def _restore_duplicate_name(name: str, view_columns: Container[str]) -> str:
    """Remove the `:N` suffix that a view appends to a repeated column name."""
    original_name = re.sub(r":\d+$", "", name)
    return original_name if original_name in view_columns else name


def _get_source_column_types(query: str, connection: sqlite3.Connection) -> set[str]:
    """Compile `query`, and return the declared types of the table columns that it reads."""
    columns_by_table: dict[tuple[str, ...], set[str]] = {}

    def record_read(action: int, table: Any, column: Any, schema: Any, _: Any) -> int:
        if action == sqlite3.SQLITE_READ and schema:
            columns_by_table.setdefault((schema, table), set()).add(column)
        return sqlite3.SQLITE_OK

    connection.set_authorizer(record_read)
    try:
        connection.execute(f"EXPLAIN {query}").close()
    finally:
        connection.set_authorizer(None)
    return {
        declared_type
        for table, columns in columns_by_table.items()
        for column, declared_type in get_declared_types(table, connection).items()
        if column in columns
    }


def _probe_column_types(
    object_type: str, query: str, connection: sqlite3.Connection
) -> dict[str, str]:
    """Return the declared types of a temporary VIEW or TABLE (`object_type`) made from `query`."""
    name = f"packtrain_{object_type}"
    connection.execute(f"DROP {object_type} IF EXISTS temp.{name}")
    connection.execute(f"CREATE TEMP {object_type} {name} AS {query}")
    declared_types = get_declared_types(("temp", name), connection)
    connection.execute(f"DROP {object_type} temp.{name}")
    return declared_types


def _scan_storage_classes(
    query: Statement,
    rules: Mapping[int, TypeRule],
    column_count: int,
    connection: sqlite3.Connection,
) -> list[set[str]]:
    """Run `query`, and return the non-null storage classes in each column index of `rules`.

    Text that is not valid for its rule's logical type has the class "invalid".
    """
    aliases = ", ".join(f"c{index}" for index in range(column_count))
    aggregates = ", ".join(
        f"group_concat(DISTINCT {_build_class_sql(f'c{index}', rule)})"
        for index, rule in rules.items()
    )
    sql = (
        f"WITH packtrain_rows({aliases}) AS ({query.text}\n) "
        f"SELECT {aggregates} FROM packtrain_rows"
    )
    (row,) = connection.execute(sql, list(map(to_sqlite_value, query.values))).fetchall()
    return [set((classes or "null").split(",")) - {"null"} for classes in row]


def _build_class_sql(column: str, rule: TypeRule) -> str:
    if not rule.logical_type:
        return f"typeof({column})"
    is_invalid = f"typeof({column}) = 'text' AND NOT {rule.validity_sql.format(column)}"
    return f"iif({is_invalid}, 'invalid', typeof({column}))"


def _guess_expression_type(name: str, query: Statement) -> str:
    """Guess the type of column `name` from its SQL, so that a sum of no rows is still numeric."""
    alias = re.escape(name.upper())
    code = f"{query.code}, {name.upper()} AS {name.upper()}"
    while True:
        for sql_type, pattern in _NUMERIC_EXPRESSIONS.items():
            if re.search(rf"{pattern} (AS )?{alias}(?!\w)", code):
                return sql_type
        code, replacement_count = _PARENTHESIZED.subn("~", code)
        if not replacement_count:
            return ""


def _infer_field(
    name: str, storage_classes: set[str], type_hint: str, *, is_cast: bool
) -> pa.Field:
    """Choose a type from `storage_classes`, or else from `type_hint`, a guess unless `is_cast`."""
    if "blob" in storage_classes:
        return pa.field(name, pa.binary())
    if storage_classes & {"text", "invalid"}:
        return pa.field(name, pa.string())
    rule = get_type_rule(type_hint)
    is_any_number = rule.is_numeric and rule.arrow_type is None
    if "real" in storage_classes or (is_cast and is_any_number):
        return pa.field(name, pa.float64())
    if storage_classes:
        return pa.field(name, pa.int64())
    arrow_type = to_arrow_type(type_hint)
    if arrow_type is not None and is_cast:
        return pa.field(name, arrow_type)
    return tag_placeholder(pa.field(name, arrow_type or pa.string()))
