"""Translation of calls of built-in functions. A function that is not listed here is rejected."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature

from sqlglot import exp

from packtrain_ssis.tsql.dialects.scalar_functions import SCALAR_FUNCTIONS
from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.parser.sqlglot_adapter import get_placeholder_value
from packtrain_ssis.tsql.translator.dates import DATE_FUNCTION_TRANSLATORS
from packtrain_ssis.tsql.translator.scope import Scope, Term
from packtrain_ssis.tsql.translator.windows import AGGREGATE_FUNCTIONS, translate_aggregate
from packtrain_ssis.tsql.types import sql_types
from packtrain_ssis.tsql.types.sql_types import SqlType

# The functions that have the same name and parameters in T-SQL and in `SCALAR_FUNCTIONS`.
_DIRECT_FUNCTIONS = (
    "len", "lower", "upper", "ltrim", "rtrim", "trim", "reverse", "substring", "left", "right",
    "replace", "replicate", "stuff", "sqrt", "datefromparts",
)  # fmt: skip
# The direct functions whose result has the maximum length of their argument.
_SIZE_PRESERVING_FUNCTIONS = ("lower", "upper", "ltrim", "rtrim", "trim", "reverse")


def translate_function_call(node: exp.Expr, scope: Scope) -> Term:
    """Translate `node`, a function call without an OVER clause, in `scope`."""
    name = node.name.lower()
    arguments = node.expressions
    if name in AGGREGATE_FUNCTIONS:
        return translate_aggregate(node, scope.without_grouping())
    if name in _DIRECT_FUNCTIONS:
        if len(arguments) == len(SCALAR_FUNCTIONS[name].parameter_types):
            return _translate_direct_call(name, arguments, scope)
    elif name in _TRANSLATORS:
        if _accepts_arguments(_TRANSLATORS[name], scope, *arguments):
            return _TRANSLATORS[name](scope, *arguments)
    else:
        raise UnsupportedError(f"the function {name.upper()}")
    raise UnsupportedError(f"{name.upper()} with {len(arguments)} argument(s)")


def build_case(conditions: Sequence[str], results: Sequence[Term], scope: Scope) -> Term:
    """Return a CASE in `scope`. `results` has a term for each of `conditions`, then the ELSE."""
    *branch_results, else_result = scope.convert_to_common_type(results)
    branches = " ".join(
        f"WHEN {condition} THEN {result.sql}"
        for condition, result in zip(conditions, branch_results, strict=True)
    )
    result_type = sql_types.find_common_type(result.type for result in results)
    return Term(f"CASE {branches} ELSE {else_result.sql} END", result_type)


def _accepts_arguments(function: Callable[..., Term], *arguments: object) -> bool:
    try:
        signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def _translate_direct_call(name: str, arguments: Sequence[exp.Expr], scope: Scope) -> Term:
    terms = [scope.translate_expression(argument) for argument in arguments]
    result = scope.call_function(name, *terms)
    if name in _SIZE_PRESERVING_FUNCTIONS and terms[0].type.family == "text":
        return result._replace(type=SqlType("varchar", terms[0].type.size))
    return result


def _evaluate_integer_constant(node: exp.Expr, scope: Scope, description: str) -> int:
    value = scope.translate_expression(node).constant
    if not isinstance(value, int):
        raise UnsupportedError(f"{description} that is not a constant")
    return value


# Conversion and NULL handling


def _translate_convert(
    scope: Scope,
    target: exp.Expr,
    value: exp.Expr,
    style: exp.Expr | None = None,
    *,
    null_on_error: bool,
) -> Term:
    target_type = get_placeholder_value(target)
    if not isinstance(target_type, SqlType):
        raise UnsupportedError("a cast without a type")
    style_number = None
    if style:
        style_number = _evaluate_integer_constant(style, scope, "a style")
    term = scope.translate_expression(value)
    return scope.convert_term(term, target_type, style_number, null_on_error=null_on_error)


def _translate_cast(
    scope: Scope, value: exp.Expr, target: exp.Expr, *, null_on_error: bool
) -> Term:
    return _translate_convert(scope, target, value, null_on_error=null_on_error)


def _translate_isnull(scope: Scope, value: exp.Expr, replacement: exp.Expr) -> Term:
    """Unlike COALESCE, ISNULL has the type of `value`, even if that truncates `replacement`."""
    value_term = scope.translate_expression(value)
    replacement_term = scope.translate_expression(replacement)
    result_type = value_term.type
    if result_type == sql_types.NULL:
        result_type = replacement_term.type
    if result_type.family == "integer":
        result_type = SqlType(result_type.name)  # without the digit count of a literal
    value_sql = scope.convert_term(value_term, result_type).sql
    replacement_sql = scope.convert_term(replacement_term, result_type).sql
    return Term(f"coalesce({value_sql}, {replacement_sql})", result_type)


def _translate_coalesce(scope: Scope, first: exp.Expr, second: exp.Expr, *others: exp.Expr) -> Term:
    terms = [scope.translate_expression(node) for node in (first, second, *others)]
    terms = scope.convert_to_common_type(terms)
    result_type = sql_types.find_common_type(term.type for term in terms)
    return Term(f"coalesce({', '.join(term.sql for term in terms)})", result_type)


def _translate_nullif(scope: Scope, value: exp.Expr, other: exp.Expr) -> Term:
    are_equal = scope.translate_condition(exp.EQ(this=value.copy(), expression=other.copy()))
    results = [scope.make_constant(None), scope.translate_expression(value)]
    return build_case([are_equal], results, scope)


def _translate_iif(
    scope: Scope, condition: exp.Expr, true_value: exp.Expr, false_value: exp.Expr
) -> Term:
    condition_sql = scope.translate_condition(condition)
    results = [scope.translate_expression(true_value), scope.translate_expression(false_value)]
    return build_case([condition_sql], results, scope)


# Text


def _translate_concat(scope: Scope, first: exp.Expr, *others: exp.Expr) -> Term:
    terms = [scope.translate_as(node, sql_types.TEXT) for node in (first, *others)]
    concatenation = " || ".join(f"coalesce({term.sql}, '')" for term in terms)
    return Term(f"({concatenation})", sql_types.TEXT)


def _translate_concat_ws(
    scope: Scope, separator: exp.Expr, first: exp.Expr, *others: exp.Expr
) -> Term:
    """Prefix each value that is not NULL with `separator`, and remove the first prefix."""
    separator_sql = f"coalesce({scope.translate_as(separator, sql_types.TEXT).sql}, '')"
    terms = [scope.translate_as(node, sql_types.TEXT) for node in (first, *others)]
    concatenation = " || ".join(f"coalesce({separator_sql} || {term.sql}, '')" for term in terms)
    return Term(f"substr({concatenation}, length({separator_sql}) + 1)", sql_types.TEXT)


def _translate_charindex(
    scope: Scope, substring: exp.Expr, text: exp.Expr, start: exp.Expr | None = None
) -> Term:
    start_term = scope.make_constant(1)
    if start:
        start_term = scope.translate_expression(start)
    substring_term = scope.translate_expression(substring)
    text_term = scope.translate_expression(text)
    return scope.call_function("charindex", substring_term, text_term, start_term)


def _translate_char(scope: Scope, code: exp.Expr) -> Term:
    byte = _evaluate_integer_constant(code, scope, "a character code")
    if not 0 < byte < 256:
        raise UnsupportedError(f"the character {byte}")
    # A byte that Windows-1252 leaves undefined is the control character with that code point.
    return scope.make_constant(bytes([byte]).decode("cp1252", "ignore") or chr(byte))


def _translate_nchar(scope: Scope, code: exp.Expr) -> Term:
    code_point = _evaluate_integer_constant(code, scope, "a character code")
    is_surrogate = 0xD800 <= code_point < 0xE000
    if is_surrogate or not 0 < code_point < 0x10000:
        raise UnsupportedError(f"the character {code_point}")
    return scope.make_constant(chr(code_point))


def _translate_space(scope: Scope, count: exp.Expr) -> Term:
    space = scope.make_constant(" ")
    return scope.call_function("replicate", space, scope.translate_expression(count))


# Numbers


def _translate_numeric_argument(scope: Scope, node: exp.Expr) -> Term:
    """Translate `node`, converted to the type that a mathematical function returns for it."""
    term = scope.translate_expression(node)
    if term.type.name in ("tinyint", "smallint", "int"):
        return scope.convert_term(term, sql_types.INT)
    if term.type.name in ("bigint", "money", "decimal", "any"):
        return term
    return scope.convert_term(term, sql_types.FLOAT)


def _translate_isnumeric(scope: Scope, value: exp.Expr) -> Term:
    result = scope.call_function("isnumeric", scope.translate_expression(value))
    return Term(f"coalesce({result.sql}, 0)", sql_types.INT)


def _translate_round(
    scope: Scope, value: exp.Expr, scale: exp.Expr, truncate: exp.Expr | None = None
) -> Term:
    function_name = "round"
    if truncate and _evaluate_integer_constant(truncate, scope, "a third argument of ROUND"):
        function_name = "truncate"
    number = _translate_numeric_argument(scope, value)
    result = scope.call_function(function_name, number, scope.translate_expression(scale))
    return scope.convert_term(result, number.type)


def _translate_floor_or_ceiling(scope: Scope, value: exp.Expr, *, function_name: str) -> Term:
    number = _translate_numeric_argument(scope, value)
    result_type = number.type
    if result_type.name == "decimal" and result_type.size:
        result_type = result_type._replace(scale=0)
    return scope.convert_term(scope.call_function(function_name, number), result_type)


def _translate_abs(scope: Scope, value: exp.Expr) -> Term:
    number = _translate_numeric_argument(scope, value)
    return Term(f"abs({number.sql})", number.type)


def _translate_power(scope: Scope, value: exp.Expr, exponent: exp.Expr) -> Term:
    base = _translate_numeric_argument(scope, value)
    result_type = base.type
    if result_type.name == "decimal" and result_type.size:
        result_type = result_type._replace(size=sql_types.MAX_PRECISION)
    result = scope.call_function("power", base, scope.translate_expression(exponent))
    return scope.convert_term(result, result_type)


# Each translator takes the scope, and then the call's argument nodes. Its signature determines
# which argument counts are valid.
_TRANSLATORS: frozendict[str, Callable[..., Term]] = frozendict(
    {
        "cast": partial(_translate_cast, null_on_error=False),
        "try_cast": partial(_translate_cast, null_on_error=True),
        "convert": partial(_translate_convert, null_on_error=False),
        "try_convert": partial(_translate_convert, null_on_error=True),
        "isnull": _translate_isnull,
        "coalesce": _translate_coalesce,
        "nullif": _translate_nullif,
        "iif": _translate_iif,
        "concat": _translate_concat,
        "concat_ws": _translate_concat_ws,
        "charindex": _translate_charindex,
        "char": _translate_char,
        "nchar": _translate_nchar,
        "space": _translate_space,
        "isnumeric": _translate_isnumeric,
        "round": _translate_round,
        "floor": partial(_translate_floor_or_ceiling, function_name="floor"),
        "ceiling": partial(_translate_floor_or_ceiling, function_name="ceiling"),
        "abs": _translate_abs,
        "power": _translate_power,
        "newid": lambda scope: Term(scope.dialect.new_guid_sql, sql_types.GUID),
        "scope_identity": lambda scope: scope.read_variable("@@identity"),
        "error_message": lambda scope: scope.read_variable("@@error_message"),
        "error_severity": lambda scope: scope.make_constant(16),
        "error_state": lambda scope: scope.make_constant(1),
        **DATE_FUNCTION_TRANSLATORS,
    }
)
