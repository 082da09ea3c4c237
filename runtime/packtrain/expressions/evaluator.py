"""Compiling a typed tree to a Python closure, and constant folding."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from packtrain.errors import ExpressionError
from packtrain.expressions.typed_tree import Call, Constant, Input, TypedNode, flatten_call_chain

type Evaluator = Callable[[Sequence[Any]], Any]
"""Takes the values of an expression's references, in order."""

type _Step = Callable[[Any, Sequence[Any]], Any]


def compile_evaluator(node: TypedNode) -> Evaluator:
    """Return a function that computes `node` from the values of its inputs."""
    leaf, calls = flatten_call_chain(node)
    evaluate_leaf = _compile_leaf(leaf)
    if not calls:
        return evaluate_leaf
    steps = tuple(map(_compile_step, calls))

    def evaluate(inputs: Sequence[Any]) -> Any:
        value = evaluate_leaf(inputs)
        for step in steps:
            value = step(value, inputs)
        return value

    return evaluate


def fold_constants(node: TypedNode, known_inputs: Mapping[int, Any]) -> TypedNode:
    """Return `node` with `known_inputs`, by index, substituted and constant subtrees evaluated.

    That includes the clock, which is read now. A subtree that raises is kept, to raise when it is
    used.
    """
    leaf, calls = flatten_call_chain(node)
    if isinstance(leaf, Input) and leaf.index in known_inputs:
        leaf = Constant(leaf.type, known_inputs[leaf.index])
    folded = leaf
    if isinstance(leaf, Call):
        folded = _fold_call(leaf)
    for call in calls:
        other_arguments = [
            fold_constants(argument, known_inputs) for argument in call.arguments[1:]
        ]
        folded = _fold_call(replace(call, arguments=(folded, *other_arguments)))
    return folded


def _fold_call(call: Call) -> TypedNode:
    if all(isinstance(argument, Constant) for argument in call.arguments):
        with suppress(ExpressionError):
            return Constant(call.type, compile_evaluator(call)(()))
    return call


def evaluate_constant(node: TypedNode, argument_name: str) -> Any:
    """Return the value of `node`, an argument that must be known during type checking."""
    try:
        value = compile_evaluator(node)(())
    except IndexError:
        value = None
    if value is None:
        raise ExpressionError(f"{argument_name} must be a constant")
    return value


def _compile_leaf(leaf: TypedNode) -> Evaluator:
    if isinstance(leaf, Input):
        return itemgetter(leaf.index)
    if isinstance(leaf, Constant):
        return lambda inputs: leaf.value
    return lambda inputs: leaf.apply()


def _compile_step(call: Call) -> _Step:
    """Return a function of the value of the first argument of `call`, and of the inputs."""
    apply = call.apply
    other_arguments = tuple(map(compile_evaluator, call.arguments[1:]))
    if call.lazy:
        return lambda first, inputs: apply(
            first, *[partial(argument, inputs) for argument in other_arguments]
        )
    if not other_arguments:
        return lambda first, inputs: None if first is None else apply(first)

    def step(first: Any, inputs: Sequence[Any]) -> Any:
        values = [first]
        for argument in other_arguments:
            if values[-1] is None:
                return None
            values.append(argument(inputs))
        return None if values[-1] is None else apply(*values)

    return step
