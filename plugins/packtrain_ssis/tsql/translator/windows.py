"""Translation of aggregates, window functions and sort keys."""

from sqlglot import exp

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import reject_other_arguments
from packtrain_ssis.tsql.translator.scope import Scope, Term
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.sql_types import SqlType

AGGREGATE_FUNCTIONS = ("count", "count_big", "sum", "avg", "min", "max")
_RANKING_FUNCTIONS = ("row_number", "rank", "dense_rank")
_COUNT_TYPES = frozendict(count=sql_types.INT, count_big=sql_types.BIGINT)


def format_sort_key(term: Term, order_item: exp.Expr, scope: Scope) -> str:
    """Return the SQL in `scope` that sorts by `term`, in the direction of `order_item`.

    As on SQL Server, NULL is the lowest value.
    """
    reject_other_arguments(order_item, "this", "desc", "nulls_first")
    if term.type == sql_types.GUID and term.sql != scope.dialect.new_guid_sql:
        raise UnsupportedError("sorting by a uniqueidentifier")
    key = scope.format_comparison_key(term)
    if term.constant is not None:
        key = "(SELECT 0)"  # the database would read an integer literal as a column number
    if order_item.args.get("desc"):
        return f"{key} DESC NULLS LAST"
    return f"{key} NULLS FIRST"


def translate_aggregate(node: exp.Expr, scope: Scope, over_clause: str = "") -> Term:
    """Translate the aggregate call `node` in `scope`, followed by the translated `over_clause`."""
    name = node.name.lower()
    arguments = node.expressions
    quantifier = ""
    if arguments and isinstance(arguments[0], exp.Distinct):
        arguments = arguments[0].expressions
        quantifier = "DISTINCT "
    if len(arguments) != 1:
        raise UnsupportedError(f"{name.upper()} with {len(arguments)} argument(s)")
    if name in _COUNT_TYPES and isinstance(arguments[0], exp.Star):
        term = scope.make_constant(1)
    else:
        term = scope.translate_expression(arguments[0])
    if name in _COUNT_TYPES:
        argument_sql = scope.format_comparison_key(term) if quantifier else term.sql
        count_sql = f"count({quantifier}{argument_sql}){over_clause}"
        return _make_typed_term(count_sql, _COUNT_TYPES[name], scope)
    if name in ("min", "max"):
        return _translate_min_or_max(name, term, over_clause, scope)
    result_type = _infer_sum_type(term.type)
    sum_sql = scope.dialect.format_sum(term.sql, result_type, quantifier, over_clause)
    if name == "sum":
        return Term(sum_sql, result_type)
    if result_type.name == "decimal" and result_type.size:
        result_type = result_type._replace(scale=max(result_type.scale or 0, 6))
    count_sql = f"nullif(count({quantifier}{term.sql}){over_clause}, 0)"
    return Term(scope.dialect.format_arithmetic("/", sum_sql, count_sql, result_type), result_type)


def _translate_min_or_max(name: str, term: Term, over_clause: str, scope: Scope) -> Term:
    if term.type.family in ("guid", "binary"):
        raise UnsupportedError(f"{name.upper()} of a {term.type.name}")
    if term.type.family in ("text", "unknown"):
        argument_sql = scope.dialect.apply_collation(term.sql)
    else:
        argument_sql = scope.format_comparison_key(term)
    return Term(f"{name}({argument_sql}){over_clause}", term.type)


def _make_typed_term(sql: str, sql_type: SqlType, scope: Scope) -> Term:
    return Term(scope.dialect.annotate_type(sql, sql_type), sql_type)


def _infer_sum_type(argument_type: SqlType) -> SqlType:
    if argument_type.family == "integer":
        return sql_types.find_common_type((sql_types.INT, argument_type))
    if argument_type.family == "float":
        return sql_types.FLOAT
    if argument_type.name == "decimal" and argument_type.size:
        return argument_type._replace(size=sql_types.MAX_PRECISION)
    if not (argument_type.is_number or argument_type.is_untyped):
        raise UnsupportedError(f"the sum of a {argument_type.name}")
    return argument_type


def translate_window_function(node: exp.Expr, scope: Scope) -> Term:
    """Translate `node`, a function call with an OVER clause, in `scope`."""
    reject_other_arguments(node, "this", "partition_by", "order", "spec", "over")
    call = node.this
    over_clause = _translate_over_clause(node, scope)
    name = call.name.lower() if isinstance(call, exp.Anonymous) else call.key
    if name in AGGREGATE_FUNCTIONS:
        return translate_aggregate(call, scope, over_clause)
    arguments = [scope.translate_expression(argument) for argument in call.expressions]
    match name, arguments:
        case _, [] if name in _RANKING_FUNCTIONS:
            return Term(f"{name}(){over_clause}", sql_types.BIGINT)
        case "ntile", [group_count]:
            count_sql = scope.convert_term(group_count, sql_types.INT).sql
            return _make_typed_term(f"ntile({count_sql}){over_clause}", sql_types.BIGINT, scope)
        case "first_value" | "last_value", [value]:
            return Term(f"{name}({value.sql}){over_clause}", value.type)
        case "lag" | "lead", [value, *offset_and_default] if len(offset_and_default) <= 2:
            if value.type.name == "int":
                value = scope.convert_term(value, sql_types.INT)  # drops a literal's digit count
            argument_types = (sql_types.INT, value.type)
            other_terms = map(scope.convert_term, offset_and_default, argument_types, strict=False)
            argument_list = ", ".join(term.sql for term in (value, *other_terms))
            return Term(f"{name}({argument_list}){over_clause}", value.type)
    raise UnsupportedError(f"the window function {name.upper()}")


def _translate_over_clause(window: exp.Expr, scope: Scope) -> str:
    clauses = []
    if partition_items := window.args.get("partition_by"):
        terms = map(scope.translate_expression, partition_items)
        clauses.append(f"PARTITION BY {', '.join(map(scope.format_comparison_key, terms))}")
    if order_clause := window.args.get("order"):
        sort_keys = [
            format_sort_key(scope.translate_expression(item.this), item, scope)
            for item in order_clause.expressions
        ]
        clauses.append(f"ORDER BY {', '.join(sort_keys)}")
    if frame := window.args.get("spec"):
        reject_other_arguments(frame, "kind", "start", "start_side", "end", "end_side")
        unit = "ROWS" if frame.text("kind").upper() == "ROWS" else "RANGE"
        start = _format_frame_bound(frame, "start")
        end = _format_frame_bound(frame, "end")
        clauses.append(f"{unit} BETWEEN {start} AND {end}")
    return f" OVER ({' '.join(clauses)})"


def _format_frame_bound(frame: exp.Expr, bound_name: str) -> str:
    """Return the SQL for one bound of the window `frame`. `bound_name` is "start" or "end"."""
    offset = frame.text(bound_name).upper()
    if not frame.args.get(bound_name) or offset == "CURRENT ROW":
        return "CURRENT ROW"
    if not (offset == "UNBOUNDED" or offset.isdecimal()):
        raise UnsupportedError("a window frame whose bound is not an integer literal")
    if frame.text(f"{bound_name}_side").upper() == "PRECEDING":
        return f"{offset} PRECEDING"
    return f"{offset} FOLLOWING"
