"""Translation of FROM clauses: tables, derived tables, VALUES and joins."""

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import (
    make_unsupported_error,
    reject_other_arguments,
)
from packtrain_ssis.tsql.schema import Column, TableName, has_wildcard
from packtrain_ssis.tsql.translator.scope import Query, Scope, Source
from packtrain_ssis.tsql.types import sql_types

type ClauseParts = list[Source | str]
"""SQL that is formatted last, because a later condition can add a computed column to a source."""


def format_clause(parts: ClauseParts) -> str:
    """Return the SQL for `parts`."""
    return "".join(map(str, parts))


def get_table_name(node: exp.Expr) -> TableName:
    """Return the name in the table reference `node`. Reject any other kind of source."""
    if not isinstance(node, exp.Table):
        raise make_unsupported_error(node)
    if isinstance(node.this, exp.Dot):
        raise UnsupportedError("a linked server")
    if not isinstance(node.this, exp.Identifier):
        raise UnsupportedError(f"the source {node.this.name.upper() or node.this.key.upper()}")
    return TableName.from_parts([node.text("catalog"), node.text("db"), node.name])


def apply_column_aliases(query: Query, node: exp.Expr) -> Query:
    """Return `query` with the column names from the alias of `node`, as in `AS t (a, b)`."""
    names = node.alias_column_names
    if not names or has_wildcard(query.columns):
        return query
    columns = tuple(
        column._replace(name=name) for column, name in zip(query.columns, names, strict=False)
    )
    return query._replace(columns=columns)


def translate_joins(first_source: exp.Expr, joins: Sequence[exp.Expr], scope: Scope) -> ClauseParts:
    """Translate `first_source` followed by `joins`, and add all their sources to `scope`."""
    parts = _translate_source(first_source, scope)
    # Outside a SELECT, sqlglot attaches the joins to the first source.
    for join in [*(first_source.args.get("joins") or ()), *joins]:
        reject_other_arguments(join, "this", "side", "kind", "on", "hint")
        side = join.text("side").upper()
        kind = join.text("kind").upper()
        if kind not in ("", "INNER", "OUTER", "CROSS"):
            raise UnsupportedError(f"{kind} JOIN")
        if side in ("RIGHT", "FULL") and ", " in parts:
            # A comma has lower precedence than JOIN in T-SQL, but not in SQLite.
            raise UnsupportedError(f"a {side} JOIN after a comma")
        left_source_count = len(scope.sources)
        right_parts = translate_joins(join.this, (), scope)
        if len(right_parts) > 1:
            right_parts = ["(", *right_parts, ")"]
        if condition := join.args.get("on"):
            parts += [f" {side} JOIN ", *right_parts, f" ON {scope.translate_condition(condition)}"]
        elif kind == "CROSS":
            # CROSS JOIN would prevent SQLite from reordering the tables.
            parts += [" JOIN ", *right_parts, " ON 1 = 1"]
        else:
            parts += [", ", *right_parts]
        if side in ("RIGHT", "FULL"):
            _mark_nullable(scope.sources[:left_source_count])
        if side in ("LEFT", "FULL"):
            _mark_nullable(scope.sources[left_source_count:])
    return parts


def _mark_nullable(sources: Sequence[Source]) -> None:
    for source in sources:
        source.is_nullable = True


def _translate_source(node: exp.Expr, scope: Scope) -> ClauseParts:
    if isinstance(node, exp.Subquery) and not node.alias:  # a join in parentheses
        reject_other_arguments(node, "this", "joins")
        return translate_joins(node.this, (), scope)
    # A derived table cannot refer to the other sources of its FROM clause.
    outer_scope = replace(scope, sources=[])
    if isinstance(node, exp.Subquery):
        reject_other_arguments(node, "this", "alias", "joins")
        query = outer_scope.translate_query(node.this)
    elif isinstance(node, exp.Values):
        reject_other_arguments(node, "expressions", "alias", "joins")
        query = _translate_values(node, outer_scope)
    else:
        return [add_table_source(node, scope)]
    return [scope.add_subquery(apply_column_aliases(query, node), node.alias)]


def add_table_source(node: exp.Expr, scope: Scope) -> Source:
    """Add the table or CTE that `node` refers to as a source of `scope`, and return that source."""
    name = get_table_name(node)
    reject_other_arguments(node, "this", "db", "catalog", "alias", "joins")
    cte = None
    if not node.text("db") and not name.database:
        cte = scope.ctes.get(name.name.lower())
    table = cte or scope.require_table(name)
    source = Source(
        name=node.alias or name.name,
        alias=scope.generate_name(),
        sql=table.sql,
        columns=table.columns,
        table_name=None if cte else name,
        has_explicit_alias=bool(node.alias),
        forbids_computed_columns=table.is_recursive_reference,
    )
    scope.sources.append(source)
    return source


def _translate_values(node: exp.Expr, scope: Scope) -> Query:
    rows = [list(map(scope.translate_expression, row.expressions)) for row in node.expressions]
    if len(set(map(len, rows))) != 1:
        raise UnsupportedError("rows of different lengths")
    terms_by_column = [scope.convert_to_common_type(terms) for terms in zip(*rows, strict=True)]
    row_sql = [
        f"({', '.join(term.sql for term in row)})" for row in zip(*terms_by_column, strict=True)
    ]
    # Both databases name the columns of VALUES `column1`, `column2` and so on.
    columns = tuple(
        Column("", sql_types.find_common_type(term.type for term in terms), f"column{number}")
        for number, terms in enumerate(terms_by_column, 1)
    )
    return Query(f"VALUES {', '.join(row_sql)}", columns)
