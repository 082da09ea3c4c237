"""Translation of SELECT, UNION, EXCEPT and INTERSECT.

In the generated SQL, the columns of every query are named `c1`, `c2` and so on. Only
`format_result_list` restores the T-SQL names.
"""

from collections.abc import Callable, Sequence

from sqlglot import exp

from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.dialects.base import quote_identifier
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import reject_other_arguments
from packtrain_ssis.tsql.schema import Column, find_columns, has_wildcard
from packtrain_ssis.tsql.translator.from_clause import ClauseParts, format_clause, translate_joins
from packtrain_ssis.tsql.translator.scope import VARIABLE_DELIMITER, Projection, Query, Scope, Term
from packtrain_ssis.tsql.translator.windows import format_sort_key
from packtrain_ssis.tsql.types import sql_types

_QUERY_ARGUMENTS = ("with_", "order", "limit", "offset")
# The column `side` is 0 in the rows of the left operand, and 1 in those of the right operand.
_SET_OPERATION_FILTERS: frozendict[type, str] = frozendict(
    {exp.Except: " HAVING max(side) = 0", exp.Intersect: " HAVING min(side) < max(side)"}
)


def build_select(projection: Projection, clauses_sql: str) -> Query:
    """Return a SELECT of `projection`, followed by `clauses_sql`."""
    columns = _make_columns(projection)
    select_list = ", ".join(
        f"{term.sql} AS {column.sql}" for (_, term), column in zip(projection, columns, strict=True)
    )
    return Query(f"SELECT {select_list}{clauses_sql}", columns)


def _make_columns(projection: Projection) -> tuple[Column, ...]:
    return tuple(
        Column(name, term.type, f"c{number}") for number, (name, term) in enumerate(projection, 1)
    )


def wrap_as_subquery(query: Query, scope: Scope) -> tuple[Projection, str]:
    """Return the projection and FROM clause with which a SELECT in `scope` reads all of `query`."""
    outer_scope = scope.create_child()
    source = outer_scope.add_subquery(query)
    projection = [
        (column.name, outer_scope.read_column(source, column)) for column in query.columns
    ]
    return projection, f" FROM {source}"


def format_result_list(projection: Projection, scope: Scope) -> tuple[str, list[Column]]:
    """Return the select list and columns that return `projection`, from `scope`, to the client."""
    columns = [
        Column(
            name or f"column_{number}", term.type, scope.dialect.encode_value(term.sql, term.type)
        )
        for number, (name, term) in enumerate(projection, 1)
    ]
    select_list = ", ".join(
        f"{column.sql} AS {quote_identifier(column.name)}" for column in columns
    )
    return select_list, columns


def translate_select_list(items: Sequence[exp.Expr], scope: Scope) -> Projection:
    """Translate the `items` of a select list in `scope`. An unnamed column has the name ""."""
    projection: list[tuple[str, Term]] = []
    for item in items:
        if isinstance(item, exp.Star) or (isinstance(item, exp.Column) and item.is_star):
            projection += _expand_star(item, scope)
        elif isinstance(item, exp.Alias):
            projection.append((item.alias, scope.translate_expression(item.this)))
        elif isinstance(item, exp.EQ) and item.this.is_string:  # 'alias' = value
            projection.append((item.this.name, scope.translate_expression(item.expression)))
        elif isinstance(item.unnest(), exp.Column):
            projection.append((item.unnest().name, scope.translate_expression(item)))
        else:
            projection.append(("", scope.translate_expression(item)))
    return projection


def _expand_star(item: exp.Expr, scope: Scope) -> Projection:
    star = item if isinstance(item, exp.Star) else item.this
    reject_other_arguments(star)
    sources = scope.find_sources(item)
    if not sources:
        raise DatabaseError(f"there is no table for '{item.text('table')}.*'")
    return [
        (column.name, scope.read_column(source, column))
        for source in sources
        for column in source.columns
    ]


def translate_where_clause(node: exp.Expr, scope: Scope) -> str:
    """Return the SQL of the WHERE clause of the statement `node` in `scope`; "" if it has none."""
    if where_clause := node.args.get("where"):
        return f" WHERE {scope.translate_condition(where_clause.this)}"
    return ""


def translate_select(
    node: exp.Expr, scope: Scope, transform_projection: Callable[[Projection], Projection] = list
) -> Query:
    """Translate the SELECT `node`, without its WITH clause, and add its sources to `scope`.

    `transform_projection` is applied to the translated select list.
    """
    reject_other_arguments(
        node, "expressions", "distinct", "from_", "joins", "where", "group", "having",
        *_QUERY_ARGUMENTS,
    )  # fmt: skip
    parts: ClauseParts = []
    if from_clause := node.args.get("from_"):
        parts = [" FROM ", *translate_joins(from_clause.this, node.args.get("joins") or (), scope)]
    parts.append(translate_where_clause(node, scope))
    if group_clause := node.args.get("group"):
        parts.append(_translate_group_by(group_clause, scope))
    if having_clause := node.args.get("having"):
        parts.append(f" HAVING {scope.translate_condition(having_clause.this)}")
    projection = transform_projection(translate_select_list(node.expressions, scope))
    if not projection:
        raise UnsupportedError("a SELECT without columns")
    columns = _make_columns(projection)
    terms = [term for _, term in projection]
    if distinct := node.args.get("distinct"):
        reject_other_arguments(distinct)
        sort_indices = _resolve_sort_indices(node, columns, terms, scope)
        query = _remove_duplicates(build_select(projection, format_clause(parts)), scope)
        return _sort_and_limit(query, node, sort_indices, scope)
    sort_terms = []
    for item in _get_order_items(node):
        index = _find_result_index(item.this, columns)
        if index is None:
            sort_terms.append(scope.translate_expression(item.this))
        else:
            sort_terms.append(terms[index])
    clauses_sql = format_clause(parts) + _format_order_and_limit(node, sort_terms, scope)
    if not group_clause:
        columns = _mark_identity_column(columns, terms, scope)
    return Query(build_select(projection, clauses_sql).sql, columns)


def _mark_identity_column(
    columns: tuple[Column, ...], terms: Sequence[Term], scope: Scope
) -> tuple[Column, ...]:
    """Mark the column that SELECT INTO makes an identity: that of a single table, selected once."""
    if len(scope.sources) != 1:
        return columns
    source = scope.sources[0]
    identity_column = next((column for column in source.columns if column.is_identity), None)
    if identity_column is None:
        return columns
    identity_term = scope.read_column(source, identity_column)
    if terms.count(identity_term) != 1:
        return columns
    return tuple(
        column._replace(is_identity=term == identity_term)
        for column, term in zip(columns, terms, strict=True)
    )


def _translate_group_by(group_clause: exp.Expr, scope: Scope) -> str:
    """Return the SQL of `group_clause`, and set `scope.grouped_expressions`."""
    reject_other_arguments(group_clause, "expressions")
    terms = [scope.translate_expression(item) for item in group_clause.expressions]
    # A later clause needs an aggregate to read a term that is grouped by its comparison key. So it
    # does for a term with a variable: PostgreSQL treats two markers as different expressions.
    scope.grouped_expressions = {
        term.sql: scope.dialect.format_any_value(term.sql)
        for term in terms
        if scope.format_comparison_key(term) != term.sql or VARIABLE_DELIMITER in term.sql
    }
    return f" GROUP BY {', '.join(map(scope.format_comparison_key, terms))}"


def _remove_duplicates(query: Query, scope: Scope, having_sql: str = "") -> Query:
    """Return `query` grouped by the comparison keys of all its columns."""
    projection, from_sql = wrap_as_subquery(query, scope)
    keys = []
    grouped_projection = []
    for name, term in projection:
        key = scope.format_comparison_key(term)
        keys.append(key)
        if key != term.sql:
            term = Term(scope.dialect.format_any_value(term.sql), term.type)
        grouped_projection.append((name, term))
    return build_select(grouped_projection, f"{from_sql} GROUP BY {', '.join(keys)}{having_sql}")


# ORDER BY, TOP and OFFSET


def _get_order_items(node: exp.Expr) -> list[exp.Expr]:
    if order_clause := node.args.get("order"):
        return list(order_clause.expressions)
    return []


def _find_result_index(sort_node: exp.Expr, columns: Sequence[Column]) -> int | None:
    """Return the index of the result column that `sort_node` names or numbers, if any."""
    if has_wildcard(columns):
        return None
    if sort_node.is_int:
        number = int(sort_node.name)
        if not 0 < number <= len(columns):
            raise DatabaseError(
                f"ORDER BY {number} is outside the {len(columns)} selected column(s)"
            )
        return number - 1
    is_unqualified_column = isinstance(sort_node, exp.Column) and not sort_node.table
    if is_unqualified_column and (matches := find_columns(columns, sort_node.name)):
        return columns.index(matches[0])
    return None


def _resolve_sort_indices(
    node: exp.Expr, columns: Sequence[Column], terms: Sequence[Term], scope: Scope
) -> list[int]:
    """Return the result column of each ORDER BY item, in a query that can sort only by those.

    `terms` is the select list of a SELECT DISTINCT, and is empty for a set operation.
    """

    def resolve_index(sort_node: exp.Expr) -> int:
        index = _find_result_index(sort_node, columns)
        if index is not None:
            return index
        if terms:
            term = scope.translate_expression(sort_node)
            if term in terms:
                return terms.index(term)
        elif isinstance(sort_node, exp.Column) and (
            matches := find_columns(columns, sort_node.name)
        ):
            return [column.sql for column in columns].index(matches[0].sql)
        if scope.has_database:
            raise UnsupportedError("sorting by an unselected expression, after DISTINCT or UNION")
        return 0  # a wildcard may select it, and this translation is never executed

    return [resolve_index(item.this) for item in _get_order_items(node)]


def _sort_and_limit(
    query: Query, node: exp.Expr, sort_indices: Sequence[int], scope: Scope
) -> Query:
    """Wrap `query` in a SELECT with the ORDER BY, TOP and OFFSET of `node`, if it has any."""
    projection, from_sql = wrap_as_subquery(query, scope)
    terms = [term for _, term in projection]
    clauses_sql = _format_order_and_limit(node, [terms[index] for index in sort_indices], scope)
    if not clauses_sql:
        return query
    return build_select(projection, from_sql + clauses_sql)


def _format_order_and_limit(node: exp.Expr, sort_terms: Sequence[Term], scope: Scope) -> str:
    sort_keys = [
        format_sort_key(term, item, scope)
        for term, item in zip(sort_terms, _get_order_items(node), strict=True)
    ]
    sql = ""
    if sort_keys:
        sql += f" ORDER BY {', '.join(sort_keys)}"
    limit = node.args.get("limit")
    offset = node.args.get("offset")
    if isinstance(limit, exp.Fetch):
        reject_other_arguments(limit.args.get("limit_options") or exp.LimitOptions(), "rows")
        sql += f" LIMIT {scope.translate_as(limit.args['count'], sql_types.BIGINT).sql}"
    elif limit:
        reject_other_arguments(limit, "expression")
        sql += f" LIMIT {scope.translate_as(limit.expression, sql_types.BIGINT).sql}"
    elif offset:
        sql += f" LIMIT {scope.dialect.no_limit_sql}"
    if offset:
        sql += f" OFFSET {scope.translate_as(offset.expression, sql_types.BIGINT).sql}"
    return sql


# Set operations


def translate_set_operation(node: exp.Expr, scope: Scope) -> Query:
    """Translate the UNION, EXCEPT or INTERSECT `node`, without its WITH clause, in `scope`.

    Each becomes a UNION ALL and a GROUP BY, because the native operators are case-sensitive.
    """
    reject_other_arguments(node, "this", "expression", "distinct", *_QUERY_ARGUMENTS)
    having_sql = _SET_OPERATION_FILTERS.get(type(node), "")
    query = _build_union_all(_list_operands(node), scope, add_side_column=bool(having_sql))
    if node.args.get("distinct"):
        query = _remove_duplicates(query, scope, having_sql)
    sort_indices = _resolve_sort_indices(node, query.columns, (), scope)
    return _sort_and_limit(query, node, sort_indices, scope)


def _list_operands(node: exp.Expr) -> list[exp.Expr]:
    """Return the operands of `node` from left to right. A chain of equal unions is flattened."""
    right_operands = [node.expression]
    left = node.this
    if type(node) not in _SET_OPERATION_FILTERS:
        while type(left) is exp.Union and left.args.get("distinct") == node.args.get("distinct"):
            right_operands.append(left.expression)
            left = left.this
    return [left, *reversed(right_operands)]


def _build_union_all(operands: Sequence[exp.Expr], scope: Scope, *, add_side_column: bool) -> Query:
    """Return the UNION ALL of `operands`, with each column converted to its common type."""
    subqueries = [wrap_as_subquery(scope.translate_query(operand), scope) for operand in operands]
    projections = [projection for projection, _ in subqueries]
    if len(set(map(len, projections))) > 1 and scope.has_database:
        raise DatabaseError("the operands of a set operation have different numbers of columns")
    columns = []
    for number, items in enumerate(zip(*projections, strict=False), 1):
        name, _ = items[0]
        common_type = sql_types.find_common_type(term.type for _, term in items)
        columns.append(Column(name, common_type, f"c{number}"))
    selects = []
    for side, (projection, from_sql) in enumerate(subqueries):
        converted_projection = [
            (column.name, scope.convert_term(term, column.type))
            for column, (_, term) in zip(columns, projection, strict=False)
        ]
        if add_side_column:
            from_sql = f", {side} AS side{from_sql}"
        selects.append(build_select(converted_projection, from_sql).sql)
    return Query(" UNION ALL ".join(selects), tuple(columns))
