"""Recognizes the expressions that read the clock, such as the load time of an audit column."""

from collections.abc import Sequence

from packtrain.expressions import Column, Family, Variable
from packtrain.expressions.typed_tree import Call, TypedNode

_CLOCK_VARIABLES = frozenset({"starttime", "containerstarttime", "eventhandlerstarttime"})


def is_clock_reading(tree: TypedNode, references: Sequence[Column | Variable]) -> bool:
    """Return True if the unfolded `tree` is a time from the clock, and `references` has no column.

    The precision of such a time is arbitrary, so a target with fewer digits loses no data.
    """
    variables = [reference for reference in references if isinstance(reference, Variable)]
    if tree.type.family is not Family.DATE or len(variables) < len(references):
        return False
    return _calls_clock_function(tree) or any(map(_is_clock_variable, variables))


def _calls_clock_function(tree: TypedNode) -> bool:
    """The clock functions are the only date functions without arguments."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, Call):
            if not node.arguments and node.type.family is Family.DATE:
                return True
            pending += node.arguments
    return False


def _is_clock_variable(variable: Variable) -> bool:
    is_system = (variable.namespace or "").casefold() == "system"
    return is_system and variable.name.casefold() in _CLOCK_VARIABLES
