"""Translation of complete queries and their common table expressions (CTEs)."""

from dataclasses import replace

from sqlglot import exp

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import (
    get_max_recursion,
    make_unsupported_error,
    reject_other_arguments,
)
from packtrain_ssis.tsql.schema import Column, Table
from packtrain_ssis.tsql.translator.from_clause import apply_column_aliases
from packtrain_ssis.tsql.translator.scope import Projection, Query, Scope, Term
from packtrain_ssis.tsql.translator.select import (
    build_select,
    translate_select,
    translate_set_operation,
    wrap_as_subquery,
)
from packtrain_ssis.tsql.types import sql_types


def translate_query(node: exp.Expr, scope: Scope) -> Query:
    """Translate `node`, a SELECT or set operation with an optional WITH clause, in `scope`."""
    if isinstance(node, exp.Subquery):
        reject_other_arguments(node, "this")
        return translate_query(node.this, scope)
    with_sql, scope = translate_with_clause(node, scope)
    if isinstance(node, exp.Select):
        query = translate_select(node, scope.create_child())
    elif isinstance(node, exp.SetOperation):
        query = translate_set_operation(node, scope)
    else:
        raise make_unsupported_error(node)
    return query._replace(sql=with_sql + query.sql)


def translate_with_clause(node: exp.Expr, scope: Scope) -> tuple[str, Scope]:
    """Return the SQL of the WITH clause of `node`, or "", and `scope` extended with its CTEs."""
    with_clause = node.args.get("with_")
    if not with_clause:
        return "", scope
    reject_other_arguments(with_clause, "expressions")
    definitions = []
    for cte in with_clause.expressions:
        reject_other_arguments(cte, "this", "alias")
        alias = scope.generate_name()
        if _find_self_references(cte):
            query = _translate_recursive_cte(cte, alias, scope)
        else:
            query = apply_column_aliases(translate_query(cte.this, scope), cte)
        definitions.append(f"{alias} AS ({query.sql})")
        scope = _add_cte(scope, cte, Table(alias, query.columns))
    return f"WITH RECURSIVE {', '.join(definitions)} ", scope


def _add_cte(scope: Scope, cte: exp.Expr, table: Table) -> Scope:
    return replace(scope, ctes={**scope.ctes, cte.alias.lower(): table})


def _find_self_references(cte: exp.Expr) -> list[exp.Table]:
    name = cte.alias.lower()
    return [
        table for table in cte.find_all(exp.Table) if table.name.lower() == name and not table.db
    ]


def _validate_recursive_cte(cte: exp.Expr) -> None:
    union = cte.this
    references = _find_self_references(cte)
    is_union_all = type(union) is exp.Union and not union.args.get("distinct")
    if not is_union_all or len(references) != 1 or references[0].parent_select != union.expression:
        raise UnsupportedError("recursion, other than once in the last SELECT of a UNION ALL")
    if union.expression.find(exp.Window):
        raise UnsupportedError("a window function in recursion")


def _translate_recursive_cte(cte: exp.Expr, alias: str, scope: Scope) -> Query:
    """Translate `cte`, with a hidden last column that counts the depth to enforce MAXRECURSION."""
    _validate_recursive_cte(cte)
    union = cte.this
    anchor = apply_column_aliases(translate_query(union.this, scope), cte)
    columns = tuple(map(_widen_column, anchor.columns))
    self_reference = Table(alias, columns, is_recursive_reference=True)
    recursive_scope = _add_cte(scope.create_child(), cte, self_reference)

    def append_depth(projection: Projection, depth: Term) -> Projection:
        terms = [
            scope.convert_term(term, column.type)
            for (_, term), column in zip(projection, columns, strict=False)
        ]
        # PostgreSQL requires identical types and collations in both members of the union.
        annotate = scope.dialect.annotate_type_and_collation
        return [("", Term(annotate(term.sql, term.type), term.type)) for term in (*terms, depth)]

    def append_incremented_depth(projection: Projection) -> Projection:
        (source,) = (source for source in recursive_scope.sources if source.sql == alias)
        depth = Term(f"{source.alias}.c{len(columns) + 1}", sql_types.INT)
        max_depth = scope.make_constant(get_max_recursion(cte))
        return append_depth(projection, scope.call_function("increment_depth", depth, max_depth))

    projection, from_sql = wrap_as_subquery(anchor, scope)
    anchor_member = build_select(append_depth(projection, scope.make_constant(0)), from_sql)
    recursive_member = translate_select(union.expression, recursive_scope, append_incremented_depth)
    return Query(f"{anchor_member.sql} UNION ALL {recursive_member.sql}", columns)


def _widen_column(column: Column) -> Column:
    """Return an anchor's `column` with a type that also fits the later rows.

    The type of an integer literal has only as many digits as the literal.
    """
    if column.type.name in ("int", "null"):
        column = column._replace(type=sql_types.INT)
    return column._replace(is_identity=False)
