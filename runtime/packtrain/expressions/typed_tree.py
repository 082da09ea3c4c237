"""The typed tree, which the Python evaluator and the Arrow and SQL compilers read."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from packtrain.errors import ExpressionError
from packtrain.expressions.arrow.compute import Kernel
from packtrain.expressions.types import DataType, Family


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    """A value that is known during type checking. None is NULL."""

    type: DataType
    value: Any


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    """A variable or column, by its position in `Expr.references`."""

    type: DataType
    index: int


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """One operation: its result type, and its implementations in Python, SQL and Arrow.

    `apply` defines the semantics. Arguments are evaluated in order, and the first NULL makes the
    result NULL immediately, unless the call is `lazy`: then `apply` receives the value of its first
    argument, even if NULL, and a function for each of the others.

    `sql` is a DuckDB template over the arguments, `{0}` and so on. It must agree with `apply` or
    raise. Rows for which the SQL condition `unless` is true, and calls without a template, fall
    back to `apply`. DuckDB may also stop at a NULL, so the template must use the arguments in
    order.

    `kernel` takes a `Compute` and Arrow values. It too must agree with `apply` or raise, and its
    result is cast to `type`. In a `lazy` call, each argument after the first is a function of a
    mask, which selects the rows whose values the kernel uses.
    """

    type: DataType
    arguments: tuple[TypedNode, ...]
    apply: Callable[..., Any]
    sql: str | None = None
    _: KW_ONLY
    fallback_condition: str | None = None
    kernel: Kernel | None = None
    lazy: bool = False


type TypedNode = Constant | Input | Call
type Rule = Callable[..., TypedNode]
"""Checks the arguments of an operator or function, and builds its call."""


def flatten_call_chain(node: TypedNode) -> tuple[TypedNode, list[Call]]:
    """Return the leaf below the first arguments of `node`, and the calls from there upwards.

    With this, `a + b + c + ...` is processed without recursion.
    """
    calls = []
    while isinstance(node, Call) and node.arguments:
        calls.append(node)
        node = node.arguments[0]
    return node, calls[::-1]


def require_family(family: Family, *arguments: TypedNode) -> None:
    """Raise `ExpressionError` unless the type of each of `arguments` is in `family`."""
    for argument in arguments:
        if argument.type.family is not family:
            raise ExpressionError(f"needs {family}, not {argument.type.family}; add a cast")


def require_integer(*arguments: TypedNode) -> None:
    """Raise `ExpressionError` unless each of `arguments` has an integer type."""
    for argument in arguments:
        if not argument.type.is_integer:
            raise ExpressionError(f"needs an integer, not {argument.type}; add a cast")
