"""Type checking, which converts a syntax tree to a typed tree."""

from collections.abc import Mapping
from inspect import signature

from packtrain.errors import ExpressionError, format_unknown_name
from packtrain.expressions.casts import cast
from packtrain.expressions.evaluator import evaluate_constant
from packtrain.expressions.functions import arithmetic, dates, logic, text
from packtrain.expressions.syntax_tree import Cast, Literal, Node, Operation, Reference
from packtrain.expressions.typed_tree import Constant, Input, TypedNode, require_integer
from packtrain.expressions.types import create_ssis_type

_RULES = arithmetic.RULES | dates.RULES | logic.RULES | text.RULES
_ARITY = {name: len(signature(rule).parameters) for name, rule in _RULES.items()}


def check_types(node: Node, inputs: Mapping[Reference, Input]) -> TypedNode:
    """Return the typed tree of `node`, whose references are `inputs`, or raise."""
    chain = []  # first operands are followed in a loop, so `a + b + ...` needs no recursion
    while isinstance(node, Operation) and node.operands:
        chain.append(node)
        node = node.operands[0]
    typed = _check_leaf(node, inputs)
    for operation in reversed(chain):
        other_operands = [check_types(operand, inputs) for operand in operation.operands[1:]]
        typed = _apply_rule(operation.name, typed, *other_operands)
    return typed


def _check_leaf(node: Node, inputs: Mapping[Reference, Input]) -> TypedNode:
    if isinstance(node, Literal):
        return Constant(node.type, node.value)
    if isinstance(node, Operation):
        return _apply_rule(node.name)
    if not isinstance(node, Cast):
        return inputs[node]
    parameters = [check_types(parameter, inputs) for parameter in node.parameters]
    require_integer(*parameters)
    sizes = [evaluate_constant(size, f"a parameter of {node.type_name}") for size in parameters]
    target = create_ssis_type(node.type_name, sizes)
    if node.operand is None:
        return Constant(target, None)
    return cast(check_types(node.operand, inputs), target)


def _apply_rule(name: str, *arguments: TypedNode) -> TypedNode:
    if name not in _RULES:
        raise ExpressionError(format_unknown_name("function", name, filter(str.isalpha, _RULES)))
    arity = _ARITY[name]
    if len(arguments) != arity:
        plural = "" if arity == 1 else "s"
        raise ExpressionError(f"{name} takes {arity} argument{plural}, not {len(arguments)}")
    try:
        return _RULES[name](*arguments)
    except ExpressionError as error:
        label = name if name.isalpha() else f"operator {name}"
        raise ExpressionError(f"{label}: {error}") from None
