"""Comparisons, three-valued logic and the handling of NULL."""

import operator
import unicodedata
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from packtrain.errors import ExpressionError
from packtrain.expressions.arrow.compute import Compute, Values, build_kernel
from packtrain.expressions.casts import cast, cast_to_common_type
from packtrain.expressions.nanoseconds import replace_zone
from packtrain.expressions.typed_tree import Call, Constant, Rule, TypedNode, require_family
from packtrain.expressions.types import BOOL, Family, Kind

_ORDERED_FAMILIES = (Family.NUMBER, Family.TEXT, Family.DATE, Family.TIME)
_COMPARISONS = {
    "==": (operator.eq, "equal"),
    "!=": (operator.ne, "not_equal"),
    "<": (operator.lt, "less"),
    "<=": (operator.le, "less_equal"),
    ">": (operator.gt, "greater"),
    ">=": (operator.ge, "greater_equal"),
}
"""The Python function and the name of the Arrow function of each operator."""

type _Branch = Callable[[Values], Values]


def _get_collation_key(text: str) -> tuple[str, str, str, str]:
    """Return a key that sorts by letters, then by accents, then lower case before upper."""
    lower = unicodedata.normalize("NFD", text.lower())
    letters = "".join(character for character in lower if not unicodedata.combining(character))
    return letters, lower, text.swapcase(), text


def make_comparable(left: datetime, right: datetime) -> tuple[datetime, datetime]:
    """Return `left` and `right`, without offsets unless both have one."""
    if bool(left.tzinfo) == bool(right.tzinfo):
        return left, right
    return replace_zone(left, None), replace_zone(right, None)


def _build_comparison(symbol: str, left: TypedNode, right: TypedNode) -> TypedNode:
    operands = cast_to_common_type(left, right)
    operand_type = operands[0].type
    family = operand_type.family
    compare, function_name = _COMPARISONS[symbol]
    is_ordering = symbol not in ("==", "!=")
    if family is Family.OBJECT or (is_ordering and family not in _ORDERED_FAMILIES):
        raise ExpressionError(f"cannot compare {family}")
    if family is Family.TEXT and is_ordering:
        return Call(
            BOOL,
            operands,
            lambda a, b: compare(_get_collation_key(a), _get_collation_key(b)),
            f"lower({{0}}) {symbol} lower({{1}})",
            fallback_condition="strlen({0} || {1}) != length({0} || {1}) "
            "OR (lower({0}) = lower({1}) AND {0} != {1})",
        )
    sql = f"{{0}} {symbol} {{1}}"
    kernel = build_kernel(function_name)
    if family is Family.DATE and operand_type.kind is not Kind.DBDATE:
        return Call(
            BOOL, operands, lambda a, b: compare(*make_comparable(a, b)), sql, kernel=kernel
        )
    return Call(BOOL, operands, compare, sql, kernel=kernel)


def _build_logical(short_circuit_value: bool, left: TypedNode, right: TypedNode) -> TypedNode:
    """Build `||` (TRUE) or `&&` (FALSE). `short_circuit_value` on either side overrides NULL."""
    require_family(Family.BOOLEAN, left, right)

    def apply(first: bool | None, second: Callable[[], bool | None]) -> bool | None:
        if first is short_circuit_value:
            return first
        second_value = second()
        if first is None and second_value is not short_circuit_value:
            return None
        return second_value

    def combine_values(compute: Compute, first: Values, second: _Branch) -> Values:
        is_undecided = compute("coalesce", compute("not_equal", first, short_circuit_value), True)
        function_name = "or_kleene" if short_circuit_value else "and_kleene"
        return compute(function_name, first, second(is_undecided))

    # CASE keeps DuckDB from reordering the sides, which would hide an error on the left.
    keyword = "OR" if short_circuit_value else "AND"
    sql = (
        f"CASE WHEN {{0}} = {short_circuit_value} THEN {short_circuit_value} "
        f"ELSE {{0}} {keyword} {{1}} END"
    )
    return Call(BOOL, (left, right), apply, sql, kernel=combine_values, lazy=True)


def _build_not(operand: TypedNode) -> TypedNode:
    require_family(Family.BOOLEAN, operand)
    return Call(BOOL, (operand,), operator.not_, "NOT {0}", kernel=build_kernel("invert"))


def _build_conditional(
    condition: TypedNode, true_branch: TypedNode, false_branch: TypedNode
) -> TypedNode:
    require_family(Family.BOOLEAN, condition)
    for branch in (true_branch, false_branch):
        if isinstance(branch, Constant) and branch.type.kind is Kind.STR:
            raise ExpressionError("NULL(DT_STR, ...) cannot be a branch; use NULL(DT_WSTR, ...)")
    true_branch, false_branch = cast_to_common_type(true_branch, false_branch)

    def apply(is_true: bool | None, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        if is_true is None:
            return None
        return first() if is_true else second()

    def select_values(compute: Compute, is_true: Values, first: _Branch, second: _Branch) -> Values:
        return compute("if_else", is_true, first(is_true), second(compute("invert", is_true)))

    sql = "CASE {0} WHEN true THEN {1} WHEN false THEN {2} END"
    arguments = (condition, true_branch, false_branch)
    return Call(true_branch.type, arguments, apply, sql, kernel=select_values, lazy=True)


def _build_isnull(value: TypedNode) -> TypedNode:
    kernel = build_kernel("is_null")
    return Call(
        BOOL, (value,), lambda first: first is None, "{0} IS NULL", kernel=kernel, lazy=True
    )


def _build_replacenull(value: TypedNode, fallback: TypedNode) -> TypedNode:
    def fill_values(compute: Compute, first: Values, second: _Branch) -> Values:
        return compute("coalesce", first, second(compute("is_null", first)))

    return Call(
        value.type,
        (value, cast(fallback, value.type)),
        lambda first, second: second() if first is None else first,
        "coalesce({0}, {1})",
        kernel=fill_values,
        lazy=True,
    )


RULES: dict[str, Rule] = {
    **{symbol: partial(_build_comparison, symbol) for symbol in _COMPARISONS},
    "&&": partial(_build_logical, False),
    "||": partial(_build_logical, True),
    "unary !": _build_not,
    "?:": _build_conditional,
    "ISNULL": _build_isnull,
    "REPLACENULL": _build_replacenull,
}
