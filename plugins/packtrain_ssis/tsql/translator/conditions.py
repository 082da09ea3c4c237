"""Translation of search conditions: expressions that are true, false or unknown."""

import re
from collections.abc import Callable
from itertools import permutations, product

from sqlglot import exp

from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import (
    make_unsupported_error,
    reject_other_arguments,
)
from packtrain_ssis.tsql.translator.catalog_queries import evaluate_existence_test
from packtrain_ssis.tsql.translator.scope import Scope, Term

# These match generated SQL, in which every source has an alias from `Scope.generate_name`.
_SOURCE_ALIAS = re.compile(r"(tsql_\d+)\.")
_COLUMN_REFERENCE = re.compile(r'tsql_\d+\.(\w+|"[^"]*")')
_COMPARISON_OPERATORS: frozendict[type, str] = frozendict(
    {exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
)


def translate_condition(node: exp.Expr, scope: Scope) -> str:
    """Return the SQL for the search condition `node` in `scope`."""
    constant_result = evaluate_existence_test(node, scope)
    if constant_result is not None:
        return f"(1 = {constant_result:d})"
    if operator := _COMPARISON_OPERATORS.get(type(node)):
        return translate_comparison(operator, node.this, node.expression, scope)
    if type(node) not in _TRANSLATORS:
        raise make_unsupported_error(node)
    return _TRANSLATORS[type(node)](node, scope)


def translate_comparison(operator: str, left: exp.Expr, right: exp.Expr, scope: Scope) -> str:
    """Return the SQL for `left operator right` in `scope`, with T-SQL's comparison rules."""
    terms = [scope.translate_expression(left), scope.translate_expression(right)]
    keys = _format_comparison_keys(terms, scope)
    prefilter = ""
    needs_optimization = operator == "=" and not scope.dialect.optimizes_expression_joins
    if needs_optimization and _is_row_filter(left.parent):
        keys = _materialize_join_key(keys, [left, right], scope)
        prefilter = _format_range_prefilter(terms)
    return f"({prefilter}{keys[0]} {operator} {keys[1]})"


def _format_comparison_keys(terms: list[Term], scope: Scope) -> list[str]:
    """Return comparable SQL for `terms`. Numbers are not converted, so that indexes apply."""
    if not all(term.type.is_number for term in terms):
        terms = scope.convert_to_common_type(terms)
    return [scope.format_comparison_key(term) for term in terms]


def _is_row_filter(node: exp.Expr | None) -> bool:
    """Return True if the comparison `node` is a conjunct of a WHERE or ON clause."""
    while isinstance(node, exp.EQ | exp.And | exp.Paren):
        node = node.parent
    return isinstance(node, exp.Where | exp.Join | exp.Merge)


def _materialize_join_key(keys: list[str], operands: list[exp.Expr], scope: Scope) -> list[str]:
    """Return the two `keys` of an equi-join, with the later source's key as a computed column.

    SQLite builds an automatic index for a join only on columns, not on expressions.
    """
    aliases = [set(_SOURCE_ALIAS.findall(key)) for key in keys]
    if not all(aliases) or aliases[0] & aliases[1]:
        return keys
    keys = list(keys)
    for source, index in product(reversed(scope.sources), (0, 1)):
        if aliases[index] != {source.alias} or source.forbids_computed_columns:
            continue
        # After an outer join, ISNULL(b.x, '') must also be evaluated for the rows without a b.
        can_precompute = not source.is_nullable or isinstance(operands[index].unnest(), exp.Column)
        if can_precompute and not _COLUMN_REFERENCE.fullmatch(keys[index]):
            keys[index] = source.add_computed_column(keys[index])
        break
    return keys


def _format_range_prefilter(terms: list[Term]) -> str:
    """Return a conjunct for a comparison of a text column with a row-independent value, or "".

    With it, SQLite can exclude most rows natively or by an index, without calling Python.
    """
    for column, value in permutations(terms):
        are_text = column.type.family == value.type.family == "text"
        is_search = _COLUMN_REFERENCE.fullmatch(column.sql) and not _SOURCE_ALIAS.search(value.sql)
        if are_text and is_search:
            bounds = f"tsql_key_bound({value.sql}, 0) AND tsql_key_bound({value.sql}, 1)"
            return f"{column.sql} COLLATE NOCASE BETWEEN {bounds} AND "
    return ""


def _translate_and_or(node: exp.Expr, scope: Scope) -> str:
    separator = f" {node.key.upper()} "
    return f"({separator.join(map(scope.translate_condition, node.flatten()))})"


def _translate_is_null(node: exp.Expr, scope: Scope) -> str:
    reject_other_arguments(node, "this", "expression")
    if not isinstance(node.expression, exp.Null):
        raise UnsupportedError("IS without NULL")
    return f"({scope.translate_expression(node.this).sql} IS NULL)"


def _translate_between(node: exp.Expr, scope: Scope) -> str:
    reject_other_arguments(node, "this", "low", "high")
    lower_test = translate_comparison(">=", node.this, node.args["low"], scope)
    upper_test = translate_comparison("<=", node.this, node.args["high"], scope)
    return f"({lower_test} AND {upper_test})"


def _translate_in(node: exp.Expr, scope: Scope) -> str:
    reject_other_arguments(node, "this", "expressions", "query")
    operand = scope.translate_expression(node.this)
    subquery = node.args.get("query")
    if not subquery:
        items = map(scope.translate_expression, node.expressions)
        operand_key, *item_keys = _format_comparison_keys([operand, *items], scope)
        return f"({operand_key} IN ({', '.join(item_keys)}))"
    child_scope = scope.create_child()
    source = child_scope.add_subquery(scope.translate_query(subquery))
    if len(source.columns) != 1:
        raise DatabaseError(f"the subquery of an IN must have 1 column, not {len(source.columns)}")
    item = child_scope.read_column(source, source.columns[0])
    operand_key, item_key = _format_comparison_keys([operand, item], scope)
    return f"({operand_key} IN (SELECT {item_key} FROM {source}))"


def _translate_like(node: exp.Expr, scope: Scope) -> str:
    has_escape = isinstance(node, exp.Escape)
    like = node.this if has_escape else node
    if not isinstance(like, exp.Like):
        raise make_unsupported_error(like)
    pattern = scope.translate_expression(like.expression)
    if has_escape:
        escape = scope.translate_expression(node.expression)
        pattern = scope.make_constant(_replace_escapes(pattern.constant, escape.constant))
    is_match = scope.call_function("like", scope.translate_expression(like.this), pattern)
    if like.args.get("negate"):
        return f"({is_match.sql} = 0)"
    return f"({is_match.sql} = 1)"


def _replace_escapes(pattern: object, escape: object) -> str:
    """Rewrite the LIKE `pattern` so that it uses brackets instead of the `escape` character."""
    if not (isinstance(pattern, str) and isinstance(escape, str) and len(escape) == 1):
        raise UnsupportedError("ESCAPE with a pattern that is not constant")

    def replace_match(match: re.Match[str]) -> str:
        escaped_character = match[1]
        if escaped_character is None:
            if escape in match[0]:
                raise UnsupportedError("an escape between brackets")
            return match[0]
        if escaped_character in ("%", "_", "["):
            return f"[{escaped_character}]"
        return escaped_character

    return re.sub(rf"{re.escape(escape)}(.)|\[[^\]]*\]", replace_match, pattern, flags=re.DOTALL)


_TRANSLATORS: frozendict[type, Callable[[exp.Expr, Scope], str]] = frozendict(
    {
        exp.And: _translate_and_or,
        exp.Or: _translate_and_or,
        exp.Not: lambda node, scope: f"(NOT {scope.translate_condition(node.this)})",
        exp.Paren: lambda node, scope: scope.translate_condition(node.this),
        exp.Is: _translate_is_null,
        exp.Between: _translate_between,
        exp.In: _translate_in,
        exp.Like: _translate_like,
        exp.Escape: _translate_like,
        exp.Exists: lambda node, scope: f"EXISTS ({scope.translate_query(node.this).sql})",
    }
)
