"""Translation of scalar expressions."""

from collections.abc import Callable
from decimal import Decimal

from sqlglot import exp

from packtrain_sql.errors import DatabaseError
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.names import validate_collation
from packtrain_ssis.tsql.parser.sqlglot_adapter import (
    get_placeholder_value,
    make_unsupported_error,
    reject_other_arguments,
)
from packtrain_ssis.tsql.translator.conditions import translate_comparison
from packtrain_ssis.tsql.translator.dates import translate_clock_function
from packtrain_ssis.tsql.translator.functions import build_case, translate_function_call
from packtrain_ssis.tsql.translator.scope import Scope, Term
from packtrain_ssis.tsql.translator.windows import translate_window_function
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.sql_types import SqlType

# Some translations repeat an operand, so nested ones grow exponentially.
_MAX_SQL_LENGTH = 4_000_000
_ARITHMETIC_OPERATORS: frozendict[type, str] = frozendict(
    {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%"}
)
# Keywords that sqlglot parses as column names.
_VALUE_KEYWORDS = ("USER", "DEFAULT", "IDENTITYCOL", "ROWGUIDCOL")


def translate_expression(node: exp.Expr, scope: Scope) -> Term:
    """Translate the scalar expression `node` in `scope`."""
    translate = _TRANSLATORS.get(type(node))
    if not translate:
        raise make_unsupported_error(node)
    if scope.grouped_expressions and not node.find(exp.Window):
        ungrouped_term = translate(node, scope.without_grouping())
        if ungrouped_term.sql in scope.grouped_expressions:
            return Term(scope.grouped_expressions[ungrouped_term.sql], ungrouped_term.type)
    term = translate(node, scope)
    if len(term.sql) > _MAX_SQL_LENGTH:
        raise UnsupportedError(f"an expression whose SQL exceeds {_MAX_SQL_LENGTH} characters")
    return term


def _translate_column(node: exp.Expr, scope: Scope) -> Term:
    if not isinstance(node.this, exp.Identifier):
        raise UnsupportedError("'*' at this position")
    can_be_keyword = not node.this.quoted and not node.text("table")
    if can_be_keyword and node.name.upper() in _VALUE_KEYWORDS:
        raise UnsupportedError(node.name.upper())
    return scope.resolve_column(node)


def _translate_literal(node: exp.Expr, scope: Scope) -> Term:
    text = node.name
    if node.is_string:
        return scope.make_constant(text)
    if "e" in text.lower():
        return scope.make_constant(float(text))
    if text.isdecimal() and len(text) <= 10 and int(text) in sql_types.INTEGER_RANGES["int"]:
        # In decimal arithmetic, the precision of an integer literal is its number of digits.
        value = int(text)
        return scope.make_constant(value, SqlType("int", len(str(value))))
    return scope.make_constant(Decimal(text))


def _translate_binary_literal(node: exp.Expr, scope: Scope) -> Term:
    digits = node.name
    if len(digits) % 2:
        digits = f"0{digits}"
    return scope.make_constant(bytes.fromhex(digits))


def _translate_negation(node: exp.Expr, scope: Scope) -> Term:
    term = scope.translate_expression(node.this)
    if not (term.type.is_number or term.type.is_untyped):
        raise UnsupportedError(f"a minus before a {term.type.name}")
    if term.type == sql_types.NULL:
        return term
    if isinstance(term.constant, Decimal):
        return scope.make_constant(term.constant.copy_negate(), term.type)
    if term.constant is not None:
        return scope.make_constant(-term.constant, term.type)
    if term.type.name == "tinyint":  # which is unsigned
        return Term(f"(-{term.sql})", SqlType("smallint"))
    return Term(f"(-{term.sql})", term.type)


def _translate_arithmetic(node: exp.Expr, scope: Scope) -> Term:
    # A chain of `+` is translated by iteration, since a row hash can join hundreds of columns.
    operations = [node]
    while isinstance(operations[-1].this, exp.Add) and not scope.grouped_expressions:
        operations.append(operations[-1].this)
    result = scope.translate_expression(operations[-1].this)
    is_concatenation = False
    for operation in reversed(operations):
        operator = _ARITHMETIC_OPERATORS[type(operation)]
        right = scope.translate_expression(operation.expression)
        if operator in "*/%":
            _reject_negated_divisor(operation.this)
        common_type = sql_types.find_common_type((result.type, right.type))
        if operator == "+" and common_type.family == "text":
            if is_concatenation:
                left_sql = result.sql[1:-1]  # without parentheses, so that the chain stays flat
            else:
                left_sql = scope.convert_term(result, sql_types.TEXT).sql
            right_sql = scope.convert_term(right, sql_types.TEXT).sql
            result = Term(f"({left_sql} || {right_sql})", sql_types.TEXT)
        else:
            result = _apply_operator(operator, result, right, scope)
        is_concatenation = result.type.family == "text"
    return result


def _reject_negated_divisor(left_operand: exp.Expr) -> None:
    """Reject `a / -b * c`, which SQL Server evaluates as `a / -(b * c)`."""
    if isinstance(left_operand, exp.Div | exp.Mod) and isinstance(left_operand.expression, exp.Neg):
        raise UnsupportedError("a minus between / and another operator, without parentheses")


def _apply_operator(operator: str, left: Term, right: Term, scope: Scope) -> Term:
    common_type = sql_types.find_common_type((left.type, right.type))
    if common_type.family == "timestamp" and operator in "+-":
        return _add_datetimes(operator, left, right, scope)
    is_float = common_type.family == "float"
    # Without a declared type, it is unknown whether the division is an integer division.
    is_ambiguous = (
        operator in "/%" and sql_types.UNKNOWN in (left.type, right.type) and not is_float
    )
    if common_type == sql_types.UNKNOWN or is_ambiguous:
        raise UnsupportedError(f"'{operator}' on columns that declare no type")
    if not (common_type.is_number or common_type.is_untyped) or (operator == "%" and is_float):
        raise UnsupportedError(f"'{operator}' on a {common_type.name}")
    return scope.apply_arithmetic(operator, left, right)


def _add_datetimes(operator: str, left: Term, right: Term, scope: Scope) -> Term:
    """Return `left + right` or `left - right`, where a DATETIME is the days since 1900-01-01."""
    common_type = sql_types.find_common_type((left.type, right.type))
    left = scope.convert_term(left, common_type)
    right = scope.convert_term(right, common_type)
    milliseconds = scope.call_function("count_millisecond", right)
    offset = Term(f"({operator}{milliseconds.sql})", milliseconds.type)
    return scope.convert_term(scope.call_function("add_milliseconds", left, offset), common_type)


def _translate_case(node: exp.Expr, scope: Scope) -> Term:
    branches = node.args["ifs"]
    if node.this:
        conditions = [
            translate_comparison("=", node.this, branch.this, scope) for branch in branches
        ]
    else:
        conditions = [scope.translate_condition(branch.this) for branch in branches]
    results = [scope.translate_expression(branch.args["true"]) for branch in branches]
    results.append(scope.translate_expression(node.args.get("default") or exp.Null()))
    return build_case(conditions, results, scope)


def _translate_scalar_subquery(node: exp.Expr, scope: Scope) -> Term:
    query = scope.translate_query(node)
    if len(query.columns) != 1:
        raise DatabaseError(f"a scalar subquery must have 1 column, not {len(query.columns)}")
    column = query.columns[0]
    return Term(scope.dialect.format_scalar_subquery(query.sql, column.sql), column.type)


def _translate_collate(node: exp.Expr, scope: Scope) -> Term:
    validate_collation(node.expression.name)
    return scope.translate_expression(node.this)


def _translate_parentheses(node: exp.Expr, scope: Scope) -> Term:
    reject_other_arguments(node, "this")
    return scope.translate_expression(node.this)


def _translate_row_id(_: exp.Expr, scope: Scope) -> Term:
    """Translate the pseudocolumn that `translate_delete` adds to a query over one table."""
    return Term(scope.read_row_id(scope.sources[0]), SqlType("row"))


def _translate_current_timestamp(_: exp.Expr, scope: Scope) -> Term:
    return translate_clock_function(scope, function_name="getdate")


_TRANSLATORS: frozendict[type, Callable[[exp.Expr, Scope], Term]] = frozendict(
    {
        exp.Column: _translate_column,
        exp.Literal: _translate_literal,
        exp.Null: lambda _, scope: scope.make_constant(None),
        exp.HexString: _translate_binary_literal,
        exp.Placeholder: lambda node, scope: scope.read_variable(get_placeholder_value(node)),
        exp.Paren: _translate_parentheses,
        exp.Neg: _translate_negation,
        **dict.fromkeys(_ARITHMETIC_OPERATORS, _translate_arithmetic),
        exp.Case: _translate_case,
        exp.Subquery: _translate_scalar_subquery,
        exp.Collate: _translate_collate,
        exp.Anonymous: translate_function_call,
        exp.CurrentTimestamp: _translate_current_timestamp,
        exp.Window: translate_window_function,
        exp.Pseudocolumn: _translate_row_id,
    }
)
