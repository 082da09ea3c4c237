"""Translates precedence constraints into each task's `after` and `join`."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from packtrain_ssis.control_flow.declarations import IDENTITY_ATTRIBUTES
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

_OUTCOMES = {"0": "success", "1": "failure", "2": "completion"}
_OPERATIONS = {"1": "expression", "2": "outcome", "3": "both", "4": "either"}


def read_constraints(
    container: Node,
    names: Mapping[str, str],
    forced_results: Mapping[str, str],
    context: TranslationContext,
) -> dict[str, RawSettings]:
    """Return the `after` and `join` keys for the tasks in `container`, by task name.

    `names` maps a refId to a task name, and `forced_results` a task name to its forced result.
    """
    edges: dict[str, list[Any]] = {}
    joins: dict[str, set[bool]] = {}
    for node in container.get_children("PrecedenceConstraints", "PrecedenceConstraint"):
        with context.collect_blockers(node):
            node.ignore(*IDENTITY_ATTRIBUTES)
            source = _resolve_endpoint(node, "From", names)
            target = _resolve_endpoint(node, "To", names)
            edges.setdefault(target, []).append(
                _read_edge(node, source, forced_results.get(source), context)
            )
            joins.setdefault(target, set()).add(node.get_flag("LogicalAnd"))
            if len(joins[target]) > 1:
                raise UnsupportedError("constraints that mix AND and OR", f"before '{target}'")
    constraints: dict[str, RawSettings] = {}
    for name, after in edges.items():
        constraints[name] = {"after": after}
        if len(after) > 1 and False in joins[name]:
            constraints[name]["join"] = "any"
    return constraints


def _resolve_endpoint(node: Node, attribute: str, names: Mapping[str, str]) -> str:
    reference = node.require(attribute)
    if reference not in names:
        raise node.create_error(f"a constraint names {reference}, which is not in its container")
    return names[reference]


def _read_edge(
    node: Node, source: str, forced_outcome: str | None, context: TranslationContext
) -> Any:
    """Return the `after` entry for the constraint `node` from the task `source`."""
    outcome = node.get_choice("Value", _OUTCOMES, "success")
    operation = node.get_choice("EvalOp", _OPERATIONS, "outcome")
    text = node.get("Expression")
    condition = None if operation == "outcome" else context.translate_expression(text, node)
    if (
        forced_outcome
        and operation != "expression"
        and outcome not in (forced_outcome, "completion")
    ):
        # The forced result makes this outcome impossible, so only an expression can apply.
        if operation != "either":
            condition = "FALSE"
        operation = "expression"
    if forced_outcome or operation == "expression":
        outcome = "completion"
    key = "or_when" if operation == "either" else "when"
    edge = omit_defaults({"task": source, "outcome": outcome, key: condition}, outcome="success")
    return edge if len(edge) > 1 else source


def sort_topologically(tasks: dict[str, RawSettings]) -> dict[str, RawSettings]:
    """Return `tasks` in dependency order. SSIS saves them sorted by name.

    If they contain a cycle, return them unchanged, for the model to report it.
    """
    graph = {
        name: list(map(get_predecessor, task.get("after", ()))) for name, task in tasks.items()
    }
    try:
        return {name: tasks[name] for name in TopologicalSorter(graph).static_order()}
    except CycleError:
        return tasks


def get_predecessor(edge: Any) -> str:
    """Return the name of the task that `edge`, an entry of `after`, depends on."""
    name: str = edge if isinstance(edge, str) else edge["task"]
    return name
