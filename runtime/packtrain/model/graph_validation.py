"""Validation of the names and precedence constraints of one container's tasks."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any

from packtrain.errors import format_unknown_name
from packtrain.model.base.error_collector import ErrorCollector

HANDLER_PREFIX = "on:"
_MAX_REPORTED_ERRORS = 50
_CONTAINER_KEYS = ("sequence", "for", "foreach")

type _Predecessors = dict[str, list[str]]


def validate_name(name: str) -> str:
    """Return `name` if it can be a segment of a path such as `load/stage[2]/copy/on:error`."""
    if not name or name.startswith(HANDLER_PREFIX) or "/" in name or "[" in name or "]" in name:
        raise ValueError(f"'{name}' cannot be a name: it is empty, has / [ or ], or starts 'on:'")
    return name


def validate_graph(tasks: Mapping[Any, Any], errors: ErrorCollector) -> None:
    """Add the unknown predecessors, duplicate predecessors and cycles of `tasks` to `errors`.

    `tasks` are raw values, so that these errors are reported even if a task is itself invalid.
    """
    predecessors = {str(name): _get_predecessors(task) for name, task in tasks.items()}
    _report_unknown_predecessors(predecessors, errors)
    for name, predecessor_names in predecessors.items():
        if len(set(predecessor_names)) < len(predecessor_names):
            errors.add("a task is named twice; 'outcome: completion' covers both", name, "after")
    _report_cycles(predecessors, errors)


def _report_unknown_predecessors(predecessors: _Predecessors, errors: ErrorCollector) -> None:
    unknown_edges = (
        (name, predecessor)
        for name in predecessors
        for predecessor in predecessors[name]
        if predecessor not in predecessors
    )
    for name, predecessor in islice(unknown_edges, _MAX_REPORTED_ERRORS):
        siblings = (sibling for sibling in predecessors if sibling != name)
        index = predecessors[name].index(predecessor)
        errors.add(format_unknown_name("task", predecessor, siblings), name, "after", index)


def _report_cycles(predecessors: _Predecessors, errors: ErrorCollector) -> None:
    """Report each cycle, and remove one of its edges from `predecessors` to find the next."""
    for _ in range(_MAX_REPORTED_ERRORS):
        try:
            TopologicalSorter(predecessors).prepare()
        except CycleError as error:
            cycle = error.args[1]
            source, target = cycle[:2]
            errors.add(f"these tasks form a cycle: {' -> '.join(cycle)}", target, "after")
            predecessors[target] = [name for name in predecessors[target] if name != source]
        else:
            break


def count_raw_tasks(container: Any) -> int:
    """Count the tasks at any depth in the raw `container`, which is faster than validating them.

    Tasks inside a value that is already a model object are not counted.
    """
    task_count = 0
    stack = [container]
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            tasks = _get_values(node.get("tasks"))
            task_count += len(tasks)
            stack += tasks
            stack += _get_values(node.get("handlers"))
            stack += [node[key] for key in _CONTAINER_KEYS if key in node]
    return task_count


def _get_values(raw_value: Any) -> Collection[Any]:
    return raw_value.values() if isinstance(raw_value, dict) else ()


def _get_predecessors(task: Any) -> list[str]:
    constraints = _get_field(task, "after") or []
    if not isinstance(constraints, list | tuple):
        constraints = [constraints]
    names = []
    for constraint in constraints:
        name = constraint
        if not isinstance(constraint, str | int):
            name = _get_field(constraint, "task")
        if name is not None:
            names.append(str(name))
    return names


def _get_field(dict_or_model: Any, name: str) -> Any:
    if isinstance(dict_or_model, dict):
        return dict_or_model.get(name)
    return getattr(dict_or_model, name, None)
